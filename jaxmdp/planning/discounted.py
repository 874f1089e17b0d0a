"""The discounted criterion: the loop, its bound, and a tighter one for episodes that end early."""

import jax.numpy as jnp
from jax import Array

from jaxmdp.arrays import magnitude, unit_roundoff
from jaxmdp.batching import when
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.iteration import Method, iterate
from jaxmdp.planning.lifetime import lifetime_bound
from jaxmdp.planning.outcome import LOOSE_BOUND, Outcome, first_of
from jaxmdp.planning.stopping import error_bound, offset, target_spread
from jaxmdp.planning.system import floats_freely


def search_discounted(
    mdp: MDP,
    choice: Choice,
    method: Method,
    start: Array | None,
    tol: Array | None,
    limit: Array,
    history: int,
) -> Outcome:
    mdp = mdp.coarsened(unit_roundoff(mdp.dtype))
    frame, progress = iterate(mdp, choice, method, start, tol, limit, history)
    point = progress.point
    values, level = frame.base + point.backed_up, offset(mdp, frame, point)
    size = jnp.maximum(magnitude(values + level), point.q_size + mdp.cancellation)
    bound = error_bound(mdp, frame, point)
    if mdp.episodic:
        loose = (limit > 0) & ~floats_freely(mdp) & (bound > (LOOSE_BOUND * size if tol is None else tol))
        bound = when(loose, lambda b: jnp.fmin(b, lifetime_bound(mdp, choice, frame, point)), bound)
    return Outcome(
        values=values,
        q=point.q + frame.base[:, None],
        offset=level,
        actions=choice.act(mdp, point.q) if choice.is_greedy else None,
        bound=bound,
        policy_bound=bound,
        size=size,
        settled=point.spread <= target_spread(mdp, frame, point, tol),
        fault=first_of(),
        iterations=progress.iterations,
        history=progress.history,
    )
