"""How often a policy visits each state and action."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp.arrays import is_traced, stand_in
from jaxmdp.inputs import require_choice
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.choice import Choice, as_probabilities
from jaxmdp.planning.failure import nan_unless, watch_derivatives
from jaxmdp.planning.fixed_point import Controls, screen
from jaxmdp.planning.linear import EVALUATIONS, System
from jaxmdp.planning.refinement import solve_accurately
from jaxmdp.planning.solution import SolveError, Status
from jaxmdp.planning.stopping import default_max_iterations


def occupancy(mdp: MDP, policy: Any, *, evaluation: str | None = None) -> Array:
    """The expected discounted visits `[S, A]` from `mdp.initial`: `sum_t discount**t P(s_t = s, a_t = a)`.

    They are 0 in terminal states. `(occupancy * mdp.rewards).sum()` is the policy's value at the start.

    Args:
        policy, evaluation: As in `evaluate`.

    Raises:
        SolveError: If the visits cannot be found to rounding. Under `jit` or `vmap`, they are NaN.

    >>> round(float(jaxmdp.occupancy(jaxmdp.problems.retail_store(), [2] * 16).sum()), 2)
    50.0
    """
    require_model(mdp)
    require_choice(evaluation, "evaluation", (*EVALUATIONS, None))
    policy, valid = as_policy(mdp, policy)
    visits, usable = _occupancy(*watch_derivatives((mdp, policy)), valid, evaluation)
    if is_traced(usable):
        return visits
    if not usable:
        raise SolveError(
            "The occupancy could not be found. It needs a valid model and policy, and a discount that the "
            'float type can tell from 1. On a chain that mixes very slowly, try evaluation="direct".'
        )
    return watch_derivatives(visits)


@functools.partial(jax.jit, static_argnums=3)
def _occupancy(mdp: MDP, policy: Array, valid: Array, evaluation: str | None) -> tuple[Array, Array]:
    refusal, mdp, _ = screen(mdp.for_planning(), Choice(policy), Controls(None, None, None, valid))
    accepted, system = refusal == Status.CONVERGED, System.of(mdp, policy)
    # The start's value is `initial @ z + drift(z) / complement`, and the visits are its gradient in the rewards.
    source = mdp.initial.at[-1].add(system.drift(jnp.ones(1, mdp.dtype)) / mdp.complement)
    limit = jnp.where(accepted, default_max_iterations(mdp), 0)
    visits = solve_accurately(
        system.transpose, jnp.where(accepted, source, 0), jnp.zeros(()), limit, evaluation
    )
    usable = accepted & jnp.isfinite(visits).all()
    shares = jnp.where(mdp.live, as_probabilities(mdp, policy), 0)
    return nan_unless(usable, stand_in(visits, visits > 0, 0)[:, None] * shares), usable
