"""A fixed number of steps: the best policy, and the values and the distributions of a given one."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.inputs import as_count
from jaxmdp._core.memory import require_memory
from jaxmdp._core.tracing import is_abstract, is_traced, stand_in
from jaxmdp._core.types import Labelled, Policy, Scalar, Start
from jaxmdp.models.chain import chain_of
from jaxmdp.models.ends import may_lack_actions
from jaxmdp.models.mdp import MDP, require_steps
from jaxmdp.models.operators import prepare_for_planning
from jaxmdp.models.policies import Policies, as_policies, as_policy, read_policies
from jaxmdp.models.stages import StagedModel, Stages, explain
from jaxmdp.planning.bellman import as_values
from jaxmdp.planning.criteria.finite import induct
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, as_temperature
from jaxmdp.planning.engine.failure import dead_start_advice, nan_unless, raise_on_failure, watch_derivatives
from jaxmdp.planning.solution import Solution, SolveError, Status


def solve_finite_horizon(
    mdp: StagedModel,
    horizon: int,
    *,
    final_values: Labelled | None = None,
    temperature: Scalar | None = None,
    keep_q_values: bool = True,
) -> Solution:
    """The optimal values `[H + 1, S]` and policy `[H, S]` over `H = horizon` steps. The discount may be 1.

    Row t is for the step that has t steps behind it. `simulate` and `monte_carlo` take the policy.

    Args:
        mdp: A model, or a function that builds one from the stage, a traced integer from 0 to H - 1. The stages
            must have the same shapes and terminal states.
        final_values: `[S]`, earned after the last step, in a state that is not terminal. Zero by default. A state
            in which one may not finish gets `-inf`, and so does any that cannot surely avoid those.
        temperature: As in `solve`, or `[H]` or `[H, S]`. The policy is then `[H, S, A]`.
        keep_q_values: If False, `q_values` is None in place of `[H, S, A]`.

    Examples:
        >>> jaxmdp.solve_finite_horizon(jaxmdp.problems.transport_robot(discount=1), 12).values[0].tolist()
        [20.0, 20.0, 20.0, 20.0, 20.0, 20.0]
    """
    stages, horizon = _as_stages(mdp), as_count(horizon, "horizon", 0)
    choice = Choice(None, as_temperature(temperature, stages.outline, horizon))
    return _solve(mdp, stages, choice, horizon, final_values, bool(keep_q_values))


def evaluate_finite_horizon(
    mdp: StagedModel,
    policy: Policy,
    final_values: Labelled | None = None,
    *,
    temperature: Scalar | None = None,
    keep_q_values: bool = True,
) -> Solution:
    """The values `[H + 1, S]` of a policy for each stage: actions `[H, S]` or probabilities `[H, S, A]`.

    The other arguments are those of `solve_finite_horizon` and `evaluate`.

    Examples:
        >>> robot = jaxmdp.problems.transport_robot(discount=1)
        >>> jaxmdp.evaluate_finite_horizon(robot, [[2, 0, 0, 1, 1, 3]] * 3).values[0].tolist()
        [0.0, 0.0, 0.0, 10.0, 10.0, 10.0]
    """
    stages = _as_stages(mdp)
    table, valid, _, horizon = _policies(stages, policy, None)
    if horizon is None:
        raise ValueError(
            "The policy must have an axis of stages, which sets the horizon: [H, S] or [H, S, A]."
        )
    return _solve(
        mdp,
        stages,
        Choice(table, as_temperature(temperature, stages.outline, horizon)),
        horizon,
        final_values,
        bool(keep_q_values),
        valid,
    )


def distributions(
    mdp: StagedModel, policy: Policy, horizon: int | None = None, initial: Start = None
) -> Array:
    """The chance of being in each state at each stage, `[H + 1, S]`. A terminal state keeps what reaches it, as does
    one without an action.

    It ignores the discount. If a traced model or policy is invalid, the chances are NaN.

    Args:
        mdp: As in `solve_finite_horizon`.
        policy: Actions `[S]` or probabilities `[S, A]`, or either for each stage.
        horizon: By default, the policy's number of stages.
        initial: A state or a distribution. By default that of the model's first stage.

    Examples:
        >>> robot = jaxmdp.problems.transport_robot()
        >>> jaxmdp.distributions(robot, [2, 0, 0, 1, 1, 3], 3, initial="1U").argmax(1).tolist()
        [0, 3, 4, 5]
    """
    stages = _as_stages(mdp).starting_at(initial, "initial")
    horizon = None if horizon is None else as_count(horizon, "horizon", 0)
    table, valid, _, num_stages = _policies(stages, policy, horizon)
    horizon = num_stages if horizon is None else horizon
    if horizon is None:
        raise ValueError("Pass a horizon, or a policy for each stage.")
    _require_room(stages.outline, horizon, 0, "Use stationary_distribution for the long run.")
    found, valid = _distributions(stages, table, valid, horizon, num_stages is not None)
    if not is_traced(valid) and not valid:
        explain(mdp, range(horizon), table, num_stages is not None)
    return found


def _policies(stages: Stages, policy: Any, horizon: int | None) -> Policies:
    """Where the model changes, a policy is checked in the loop that builds its stage."""
    return (read_policies if stages.change else as_policies)(stages.outline, policy, (), horizon)


def _as_stages(model: StagedModel) -> Stages:
    stages = Stages.of(model)
    require_steps(stages.outline, "A finite horizon")
    return stages


def _require_room(mdp: MDP, horizon: int, tables: int, advice: str) -> None:
    size = 2 * horizon * mdp.num_states * (2 + tables * mdp.num_actions) * mdp.dtype.itemsize
    require_memory(size, f"A solution for {horizon:,} steps and {mdp.num_states:,} states", advice)


def _solve(
    model: StagedModel,
    stages: Stages,
    choice: Choice,
    horizon: int,
    final_values: Any,
    keep_q_values: bool,
    valid: Any = (),
) -> Solution:
    advice = "Pass keep_q_values=False, or use solve, whose one policy serves a long horizon."
    _require_room(stages.outline, horizon, keep_q_values + 2 * (choice.temperature is not None), advice)
    final, final_valid = as_values(
        stages.outline, 0.0 if final_values is None else final_values, "final_values", -np.inf
    )
    forbids = final_values is not None and (is_traced(final) or bool(np.isinf(final).any()))
    forbids = forbids or stages.change or may_lack_actions(stages.outline)
    controls = Controls(final, valid=(valid, final_valid))
    if not is_abstract(controls):
        stages, choice = watch_derivatives((stages, choice))
    solution = induct(stages, choice, controls, horizon=horizon, keep_q_values=keep_q_values, forbids=forbids)
    if is_traced(solution.status):
        return solution
    if solution.status == Status.NEVER_ENDS:
        raise SolveError(dead_start_advice("A starting state", "a state that has no allowed action"))
    if not solution.converged:
        explain(model, range(horizon), choice.policy, True)
        raise_on_failure(solution, stages.outline, choice)
    return dataclasses.replace(solution, values=watch_derivatives(solution.values))


@functools.partial(compiled, static_argnums=(3, 4))
def _distributions(
    stages: Stages, policy: Array, valid: Array, horizon: int, has_stages: bool
) -> tuple[Array, Array]:
    first, valid = stages.at(0), valid & stages.valid
    fixed = None if stages.change else prepare_for_planning(first)
    only_chain = None if has_stages or fixed is None else chain_of(fixed, policy)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(mass: Array, inputs: tuple[Array, Any]) -> tuple[Array, tuple[Array, Array]]:
        mdp, own, is_valid = fixed or stages.at(inputs[0]), inputs[1] if has_stages else policy, valid
        if stages.change:
            own, is_policy_valid = as_policy(mdp, own)
            is_valid = valid & is_policy_valid & mdp.valid
        stays = first.terminal | ~mdp.allowed.any(1)
        moved = (only_chain or chain_of(mdp, own)).spread(jnp.where(stays, 0, mass)) + jnp.where(
            stays, mass, 0
        )
        # Rows sum to 1 only up to rounding, which a long horizon would multiply.
        moved /= lax.stop_gradient(stand_in(moved.sum(), is_valid, 1))
        return moved, (moved, is_valid)

    inputs = jnp.arange(horizon, dtype=jnp.int32), policy[:horizon] if has_stages else None
    later, are_valid = lax.scan(step, first.initial, inputs)[1]
    valid &= are_valid.all()
    return nan_unless(valid, jnp.concatenate([first.initial[None], later])), valid
