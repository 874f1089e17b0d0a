"""The discounted criterion: a fast search, and a refinement for the models that it does not serve in every state."""

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.batching import repeat, when
from jaxmdp._core.reductions import magnitude
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.engine.centred import Centred
from jaxmdp.planning.engine.certificate import Setup, conclude, solve_and_certify
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.compensated import Criterion
from jaxmdp.planning.engine.loop import Iterate, Method, run
from jaxmdp.planning.engine.methods import Sweeps, finishing
from jaxmdp.planning.engine.outcome import LOOSE_BOUND, UNREFINED, Outcome, decide, judge
from jaxmdp.planning.solution import Status

# Values count as of one size if the largest rounding is at most this many times what any state meets by itself
# within a few steps.
_ONE_SIZE, _FEW_STEPS = 16, 4


def search(
    mdp: MDP, choice: Choice, method: Method, start: Array | None, tol: Array | None, done: int, limit: Array
) -> Outcome:
    centred = Centred.of(mdp, choice, tol, keeps_actions=not isinstance(method, Sweeps))
    found, iterations, *_ = run(centred, method, centred.first(start), done, limit)
    offset, bound = centred.offset(found), centred.bound(found)
    # Where Q-values or rewards cancel, a value is as uncertain as its parts are large.
    sizes = choice.rounding(mdp, found.q + offset, found.backed_up + offset)[0] + mdp.cancellation
    size = jnp.where(jnp.isfinite(bound), magnitude(sizes), jnp.inf)
    status = judge(bound, size, tol, found.settled, found.stopped)
    unrefined = status == Status.PRECISION_LIMIT
    if tol is None:
        mixed = _has_mixed_sizes(centred, found, sizes, status == Status.CONVERGED)
        unrefined |= (status == Status.CONVERGED) & (mixed | (bound > LOOSE_BOUND * size + 1e-20))
    return Outcome(
        values=found.backed_up,
        q=found.q,
        offset=offset,
        decision=decide(choice, found.q, centred.policy(found)),
        bounds=jnp.where(mdp.terminal, 0, bound),
        status=jnp.where(unrefined, UNREFINED, status),
        iterations=iterations,
        by_state=jnp.bool_(False),
    )


def _has_mixed_sizes(centred: Centred, found: Iterate, sizes: Array, wanted: Array) -> Array:
    mdp = centred.mdp
    largest = magnitude(centred.choice.rounding(mdp, found.q, found.backed_up)[0] + mdp.cancellation)

    def any_is_small(sizes: Array) -> Array:
        return (~mdp.terminal & (_ONE_SIZE * sizes < largest)).any()

    def look_ahead(_: Array) -> Array:
        # A value that is near 0 by chance, among larger ones, could not be made any more accurate.
        system = centred.system(found).rough
        return any_is_small(
            repeat(lambda x: jnp.maximum(x, system.discount * system.chain.expect(x)), sizes, _FEW_STEPS)
        )

    return when(wanted & any_is_small(sizes), look_ahead, jnp.bool_(False))


def refine(
    mdp: MDP, choice: Choice, method: Method, start: Array, tol: Array | None, done: Array | int, limit: Array
) -> Outcome:
    # The bound pays for the residual, for the margin and for an action nearly as good: under 8 residuals in all.
    floor = 0.0 if tol is None else tol * mdp.complement / 8
    certified = solve_and_certify(
        mdp, choice, Criterion(), finishing(method), Setup(start, None, floor, done, limit)
    )
    errors = certified.errors + jnp.maximum(certified.excess.max(), 0) / mdp.complement
    return conclude(mdp, choice, certified, errors, tol)
