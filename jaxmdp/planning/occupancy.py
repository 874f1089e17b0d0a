"""How often a policy visits each state: discounted, or in the long run."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import compiled, is_traced, stand_in
from jaxmdp.inputs import require_choice
from jaxmdp.models.graph import can_reach, highest_successor, settle, undiscounted
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.choice import Choice, as_probabilities
from jaxmdp.planning.failure import nan_unless, watch_derivatives
from jaxmdp.planning.fixed_point import Controls, screen, screen_criterion
from jaxmdp.planning.linear import EVALUATIONS
from jaxmdp.planning.refinement import solve_accurately
from jaxmdp.planning.solution import SolveError, Status
from jaxmdp.planning.stopping import default_max_iterations
from jaxmdp.planning.system import System


def occupancy(mdp: MDP, policy: Any, *, evaluation: str | None = None) -> Array:
    """The expected discounted visits `[S, A]` from `mdp.initial`: `sum_t discount**t P(s_t = s, a_t = a)`.

    They are 0 in terminal states. `(occupancy * mdp.rewards).sum()` is the policy's value at the start.

    Args:
        policy, evaluation: As in `evaluate`.

    Raises:
        SolveError: If the visits cannot be found to rounding. Under `jit` or `vmap`, they are NaN.

    Examples:
        >>> round(float(jaxmdp.occupancy(jaxmdp.problems.retail_store(), [2] * 16).sum()), 2)
        50.0
    """
    require_model(mdp)
    solver = functools.partial(_occupancy, total=undiscounted(mdp))
    return _run(solver, mdp, policy, evaluation, "At a discount of 1, the policy must end from every state.")


def stationary_distribution(mdp: MDP, policy: Any, *, evaluation: str | None = None) -> Array:
    """The long-run share of the time `[S]` that a policy spends in each state. The chain may be periodic.

    It ignores the discount. A terminal state takes no time, and restarts from `mdp.initial`.

    Args:
        policy, evaluation: As in `evaluate`.

    Raises:
        SolveError: If the chain has more than one recurrent class. Under `jit` or `vmap`, the shares are NaN.

    Examples:
        >>> robot = jaxmdp.problems.transport_robot()
        >>> (6 * jaxmdp.stationary_distribution(robot, jaxmdp.solve(robot).policy)).round(3).tolist()
        [1.0, 1.0, 1.0, 1.0, 1.0, 1.0]
    """
    require_model(mdp)
    need = "The policy must have one recurrent class, or end from every state: otherwise the answer is not unique."
    return _run(_stationary, mdp, policy, evaluation, need)


def _run(solver: Any, mdp: MDP, policy: Any, evaluation: str | None, need: str) -> Array:
    require_choice(evaluation, "evaluation", (*EVALUATIONS, None))
    policy, valid = as_policy(mdp, policy)
    visits, accepted, usable = solver(*watch_derivatives((mdp, policy)), valid, evaluation=evaluation)
    if is_traced(usable):
        return visits
    if not accepted:
        raise SolveError(f"The visits do not exist. {need}")
    if not usable:
        raise SolveError('The visits could not be found to rounding. Use float64, or evaluation="direct".')
    return watch_derivatives(visits)


def _visits(
    mdp: MDP, system: System, source: Array, accepted: Array, evaluation: str | None, periodic: bool = False
) -> tuple[Array, Array]:
    limit = jnp.where(accepted, default_max_iterations(mdp), 0)
    visits = solve_accurately(
        system.transpose, jnp.where(accepted, source, 0), jnp.zeros(()), limit, evaluation, periodic
    )
    return stand_in(visits, (visits > 0) & ~mdp.terminal, 0) * ~mdp.terminal, accepted & jnp.isfinite(
        visits
    ).all()


@functools.partial(compiled, static_argnames=("evaluation", "total"))
def _occupancy(
    mdp: MDP, policy: Array, valid: Array, *, evaluation: str | None, total: bool | None
) -> tuple[Array, Array, Array]:
    initial = mdp.initial
    refusal, mdp, _ = screen_criterion(mdp, Choice(), Controls(valid=valid), total)
    accepted, system = refusal == Status.CONVERGED, System.of(mdp, policy)
    if total is not False:
        accepted &= can_reach(mdp, policy, mdp.terminal | (mdp.complement > 0)).all()
    # The start's value is `initial @ z + drift(z) / complement`, and the visits are its gradient in the rewards.
    source = initial.at[-1].add(
        system.drift(jnp.ones(1, mdp.dtype)) / jnp.where(mdp.complement > 0, mdp.complement, 1)
    )
    visits, usable = _visits(mdp, system, source, accepted, evaluation)
    return (
        nan_unless(usable, visits[:, None] * jnp.where(mdp.live, as_probabilities(mdp, policy), 0)),
        accepted,
        usable,
    )


@functools.partial(compiled, static_argnames="evaluation")
def _stationary(
    mdp: MDP, policy: Array, valid: Array, *, evaluation: str | None
) -> tuple[Array, Array, Array]:
    refusal, mdp, _ = screen(mdp.with_complement(0), Choice(), Controls(valid=valid), True)
    system, states = System.of(mdp, policy), jnp.arange(mdp.num_states, dtype=jnp.int32)
    frozen, taken = lax.stop_gradient(mdp), as_probabilities(mdp, policy) > 0
    # Label each state with the highest that it can reach. The lowest label is a recurrent state.
    labels = settle(
        lambda x: jnp.maximum(x, jnp.where(taken, highest_successor(frozen, x), 0).max(1)), states
    )
    hubs = jnp.where(system.deflated, states == labels.min(), mdp.terminal)
    accepted = (refusal == Status.CONVERGED) & can_reach(mdp, policy, hubs).all()
    source = jnp.where(system.deflated, states == states[-1], mdp.initial)
    visits, usable = _visits(mdp, system, source, accepted, evaluation, periodic=True)
    usable &= visits.sum() > 0
    return nan_unless(usable, visits / stand_in(visits.sum(), usable, 1)), accepted, usable
