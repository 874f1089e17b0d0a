"""A fixed number of steps, by backward induction."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import compiled, computed_once, magnitude
from jaxmdp.inputs import as_count
from jaxmdp.memory import require_memory
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.bellman import as_values, backup, reward_table
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.failure import nan_unless, policy_if
from jaxmdp.planning.fixed_point import Controls, as_temperature, run_solver, screen
from jaxmdp.planning.outcome import first_of
from jaxmdp.planning.solution import Solution, Status


def solve_finite_horizon(
    mdp: MDP, horizon: int, *, final_values: Any = None, temperature: Any = None, keep_q_values: bool = True
) -> Solution:
    """The optimal values `[H + 1, S]` and policy `[H, S]` over `H = horizon` steps. The discount may be 1.

    Row t is for the step that has t steps behind it. `simulate` and `monte_carlo` take the policy.

    Args:
        final_values: `[S]`, earned after the last step, in a state that is not terminal. Zero by default.
        temperature: As in `solve`. The policy is then `[H, S, A]`.
        keep_q_values: If False, `q_values` is None in place of `[H, S, A]`.

    Examples:
        >>> jaxmdp.solve_finite_horizon(jaxmdp.problems.transport_robot(discount=1), 12).values[0].tolist()
        [20.0, 20.0, 20.0, 20.0, 20.0, 20.0]
    """
    require_model(mdp)
    horizon, temperature = as_count(horizon, "horizon", 0), as_temperature(temperature)
    tables = bool(keep_q_values) + 2 * (temperature is not None)
    require_memory(
        2 * horizon * mdp.num_states * (2 + tables * mdp.num_actions) * mdp.dtype.itemsize,
        f"A solution for {horizon:,} steps and {mdp.num_states:,} states",
        "Pass keep_q_values=False, or use solve, whose one policy serves a long horizon.",
    )
    final_values, valid = as_values(mdp, 0.0 if final_values is None else final_values, "final_values")
    solver = functools.partial(_induct, horizon=horizon, keep_q_values=bool(keep_q_values))
    return run_solver(solver, mdp, Choice(None, temperature), Controls(final_values, valid=valid), True)


@functools.partial(compiled, static_argnames=("horizon", "keep_q_values", "strict"))
def _induct(
    mdp: MDP, choice: Choice, controls: Controls, *, horizon: int, keep_q_values: bool, strict: bool
) -> Solution:
    refusal, mdp, choice = screen(mdp, choice, controls, True)
    rewards = reward_table(mdp)

    # Checkpointed, so that a derivative keeps one vector of values for each stage.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def stage(later: Array, _: None) -> tuple[Array, Any]:
        q = computed_once(lambda: backup(mdp, rewards, later), rewards)
        values = choice.values(mdp, q)
        return values, (values, q if keep_q_values else None, choice.log_policy(mdp, q), choice.act(mdp, q))

    assert controls.start is not None
    values, q, log_policy, policy = lax.scan(stage, controls.start, length=horizon, reverse=True)[1]
    values = jnp.concatenate([values, controls.start[None]])
    bound = _error_bound(*lax.stop_gradient((mdp, choice, values)), horizon)
    status = first_of((refusal != Status.CONVERGED, refusal), (~jnp.isfinite(bound), Status.NOT_FINITE))
    usable = status == Status.CONVERGED
    values, q, log_policy = nan_unless(usable, (values, q, log_policy))
    policy = policy_if(usable, policy)
    history = jnp.zeros((0, mdp.num_states), mdp.dtype)
    return Solution(
        values,
        q,
        policy,
        jnp.where(usable, bound, jnp.inf),
        usable,
        status,
        jnp.int32(horizon),
        history,
        log_policy,
    )


def _error_bound(mdp: MDP, choice: Choice, values: Array, horizon: int) -> Array:
    """Each stage adds its rounding to the discounted error of the next."""
    size = magnitude(values)
    q_size, choice_error = choice.rounding(mdp, mdp.rewards, size)
    each_stage = mdp.backup_error(size, q_size) + choice_error * q_size + mdp.reward_error
    return 1.01 * each_stage * jnp.minimum(horizon, 1 / mdp.complement)
