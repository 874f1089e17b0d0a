"""How often a policy visits each state: discounted, or in the long run."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.inputs import require_choice
from jaxmdp._core.tracing import is_traced, stand_in
from jaxmdp._core.types import Policy
from jaxmdp.models.chain import average
from jaxmdp.models.graph import can_end, can_reach, recurrent_state, undiscounted, with_loops_ended
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.operators import with_complement
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.criteria.dead_ends import without_dead_ends
from jaxmdp.planning.criteria.growth import grows, lifetimes
from jaxmdp.planning.engine.choice import Choice, as_probabilities
from jaxmdp.planning.engine.controls import Controls, admit
from jaxmdp.planning.engine.failure import nan_unless, watch_derivatives
from jaxmdp.planning.engine.loop import default_max_iterations
from jaxmdp.planning.engine.methods import MAX_SWEEPS
from jaxmdp.planning.linear.choose import EVALUATIONS, Evaluation, is_direct
from jaxmdp.planning.linear.shares import long_run_shares, visits
from jaxmdp.planning.linear.system import System
from jaxmdp.planning.solution import SolveError, Status


def occupancy(mdp: MDP, policy: Policy, *, evaluation: Evaluation = None) -> Array:
    """The expected discounted visits `[S, A]` from `mdp.initial`: `sum_t discount**t P(s_t = s, a_t = a)`.

    They are 0 in terminal states. `(occupancy * mdp.rewards).sum()` is the policy's value at the start. In
    continuous time they are the discounted time spent, which the reward rates multiply.

    Args:
        policy, evaluation: As in `evaluate`.

    Raises:
        SolveError: If the visits cannot be found to rounding. Under `jit` or `vmap`, they are NaN.

    Examples:
        >>> round(float(jaxmdp.occupancy(jaxmdp.problems.retail_store(), [2] * 16).sum()), 2)
        50.0
    """
    require_model(mdp)
    solver = functools.partial(_occupancy, undiscounted=undiscounted(mdp))
    return _run(
        solver,
        mdp,
        policy,
        evaluation,
        "Where discounts reach 1, the policy must end from every start, and they must shrink.",
    )


def stationary_distribution(mdp: MDP, policy: Policy, *, evaluation: Evaluation = None) -> Array:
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
    require_choice(evaluation, "evaluation", EVALUATIONS)
    policy, valid = as_policy(mdp, policy)
    mdp = without_dead_ends(mdp, policy)
    found, accepted, usable = solver(*watch_derivatives((mdp, policy)), valid, evaluation=evaluation)
    if is_traced(usable):
        return found
    if not accepted:
        raise SolveError(f"The visits do not exist. {need}")
    if not usable:
        raise SolveError(
            'The visits could not be certified: the chain mixes too slowly. Use evaluation="direct", or float64.'
        )
    return watch_derivatives(found)


def _limit(mdp: MDP, accepted: Array) -> Array:
    return jnp.where(accepted, jnp.minimum(default_max_iterations(mdp), MAX_SWEEPS), 0)


@functools.partial(compiled, static_argnames=("evaluation", "undiscounted"))
def _occupancy(
    mdp: MDP, policy: Array, valid: Array, *, evaluation: Evaluation, undiscounted: bool | None
) -> tuple[Array, Array, Array]:
    initial, mdp = mdp.initial, mdp if undiscounted is False else with_loops_ended(mdp)
    mdp, _, controls = admit(mdp, Choice(), Controls(valid=valid), undiscounted)
    accepted = controls.refusal == Status.CONVERGED
    if undiscounted is not False:
        # A state that the policy never visits need not end.
        endless = can_reach(mdp, policy, ~can_end(mdp, policy))
        accepted &= ~(endless & (initial > 0)).any()
        mdp = dataclasses.replace(mdp, terminal=mdp.terminal | endless)
        if mdp.discount_varies:
            accepted &= (
                ~grows(mdp)
                | lifetimes(mdp, functools.partial(average, mdp, lax.stop_gradient(policy)), grows(mdp))[1]
            )
    # Deflation passes rounding to rare states, so it is kept for horizons that nothing else can take.
    deflated = mdp.is_unpinned & (mdp.complement < 1000 * unit_roundoff(mdp.dtype))
    system = System.of(mdp, policy, False if is_direct(len(initial), evaluation) else deflated)
    horizon = 1 / jnp.where(mdp.complement > 0, mdp.complement, 1)
    source = initial.at[system.anchor_state].add(jnp.where(system.deflated, system.discount * horizon, 0))
    found = visits(system, jnp.where(accepted, source, 0), _limit(mdp, accepted), evaluation)
    usable = accepted & jnp.isfinite(found).all()
    # Without an end the total is known, and it holds most of the error. That belongs to the states which the
    # chain keeps returning to, and not to those that it passes, whose visits are far below the mean.
    shares = lax.stop_gradient(
        found * jnp.minimum(10 * found / stand_in(found.mean(), found.mean() > 0, 1), 1)
    )
    missing = (horizon - found.sum()) / stand_in(shares.sum(), shares.sum() > 0, 1)
    found += jnp.where(mdp.is_unpinned & usable, missing, 0) * stand_in(shares, usable, 0)
    by_pair = found[:, None] * jnp.where(mdp.live, as_probabilities(mdp, policy), 0)
    by_pair *= 1 if mdp.clock is None else mdp.clock.step_time
    return nan_unless(usable, by_pair), accepted, usable


@functools.partial(compiled, static_argnames="evaluation")
def _stationary(
    mdp: MDP, policy: Array, valid: Array, *, evaluation: Evaluation
) -> tuple[Array, Array, Array]:
    mdp, _, controls = admit(with_complement(mdp, 0), Choice(), Controls(valid=valid))
    system, states = System.of(mdp, policy, mdp.is_unpinned), jnp.arange(mdp.num_states, dtype=jnp.int32)
    hubs = jnp.where(system.deflated, states == recurrent_state(mdp, policy), mdp.terminal)
    accepted = (controls.refusal == Status.CONVERGED) & mdp.without_dead(
        can_reach(mdp, policy, hubs), True
    ).all()
    shares = long_run_shares(system, mdp.initial, _limit(mdp, accepted), evaluation)[0]
    shares = jnp.where(mdp.terminal, 0, shares)
    usable = accepted & jnp.isfinite(shares.sum()) & (shares.sum() > 0)
    return nan_unless(usable, shares / stand_in(shares.sum(), usable, 1)), accepted, usable
