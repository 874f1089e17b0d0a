"""A fixed number of steps: the best policy, and the values and the distributions of a given one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import take
from jaxmdp._core.inputs import as_count
from jaxmdp._core.memory import require_memory
from jaxmdp._core.tracing import is_traced, stand_in
from jaxmdp._core.types import Labelled, Policy, Scalar, Start
from jaxmdp.models.chain import chain_of
from jaxmdp.models.mdp import MDP, require_steps
from jaxmdp.models.operators import prepare_for_planning
from jaxmdp.models.stages import StagedModel, Stages, explain, policies_by_stage
from jaxmdp.planning.bellman import as_values
from jaxmdp.planning.criteria.finite import induct
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, as_temperature
from jaxmdp.planning.engine.failure import nan_unless
from jaxmdp.planning.engine.solver import run_solver
from jaxmdp.planning.solution import Solution, SolveError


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
        temperature: As in `solve`. The policy is then `[H, S, A]`.
        keep_q_values: If False, `q_values` is None in place of `[H, S, A]`.

    Examples:
        >>> jaxmdp.solve_finite_horizon(jaxmdp.problems.transport_robot(discount=1), 12).values[0].tolist()
        [20.0, 20.0, 20.0, 20.0, 20.0, 20.0]
    """
    choice, horizon = Choice(None, as_temperature(temperature)), as_count(horizon, "horizon", 0)
    return _solve(mdp, _as_stages(mdp), choice, horizon, final_values, bool(keep_q_values))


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
    table, valid, _, horizon = policies_by_stage(mdp, stages, policy)
    if horizon is None:
        raise ValueError(
            "The policy must have an axis of stages, which sets the horizon: [H, S] or [H, S, A]."
        )
    return _solve(
        mdp,
        stages,
        Choice(table, as_temperature(temperature)),
        horizon,
        final_values,
        bool(keep_q_values),
        valid,
    )


def distributions(
    mdp: StagedModel, policy: Policy, horizon: int | None = None, initial: Start = None
) -> Array:
    """The chance of being in each state at each stage, `[H + 1, S]`. A terminal state keeps what reaches it.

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
    table, valid, _, num_stages = policies_by_stage(mdp, stages, policy, (), horizon)
    horizon = num_stages if horizon is None else horizon
    if horizon is None:
        raise ValueError("Pass a horizon, or a policy for each stage.")
    _require_room(stages.outline, horizon, 0, "Use stationary_distribution for the long run.")
    return _distributions(stages, table, valid, horizon, num_stages is not None)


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
    solver = functools.partial(induct, horizon=horizon, keep_q_values=keep_q_values, forbids=forbids)
    try:
        return run_solver(solver, stages, choice, Controls(final, valid=(valid, final_valid)), True)  # type: ignore[arg-type]
    except SolveError as error:
        failure = error
    explain(model, range(horizon))
    raise failure


@functools.partial(compiled, static_argnums=(3, 4))
def _distributions(stages: Stages, policy: Array, valid: Array, horizon: int, has_stages: bool) -> Array:
    first, valid = stages.at(0), valid & stages.valid
    fixed = None if stages.change else prepare_for_planning(first)
    only_chain = None if has_stages or fixed is None else chain_of(fixed, policy)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(mass: Array, stage: Array) -> tuple[Array, Array]:
        chain = only_chain or chain_of(fixed or stages.at(stage), take(policy, stage))
        moved = chain.spread(mass) + jnp.where(first.terminal, mass, 0)
        # Rows sum to 1 only up to rounding, which a long horizon would multiply.
        moved /= lax.stop_gradient(stand_in(moved.sum(), valid, 1))
        return moved, moved

    later = lax.scan(step, first.initial, jnp.arange(horizon, dtype=jnp.int32))[1]
    return nan_unless(valid, jnp.concatenate([first.initial[None], later]))
