"""A fixed number of steps, by backward induction."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.compiling import compiled
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.inputs import as_count
from jaxmdp._core.memory import require_memory
from jaxmdp._core.reductions import magnitude
from jaxmdp._core.types import Labelled, Scalar
from jaxmdp._core.xla import computed_once
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.operators import backup_error, discounted, reward_error
from jaxmdp.planning.bellman import as_values, backup
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, admit, as_temperature
from jaxmdp.planning.engine.failure import nan_unless, policy_if
from jaxmdp.planning.engine.outcome import first_of
from jaxmdp.planning.engine.solver import run_solver
from jaxmdp.planning.solution import Solution, Status

# The values are as accurate either way. A bound for each state costs two more passes, so it is worked out only
# where some first value is this many times smaller than the largest.
_ONE_SIZE = 1000
# Covers the products of roundings, which the account leaves out.
_SLACK = 1.01


def solve_finite_horizon(
    mdp: MDP,
    horizon: int,
    *,
    final_values: Labelled | None = None,
    temperature: Scalar | None = None,
    keep_q_values: bool = True,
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
    mdp, choice, controls = admit(mdp, choice, controls)

    # Checkpointed, so that a derivative keeps one vector of values for each stage.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def stage(later: Array, _: None) -> tuple[Array, Any]:
        q = computed_once(lambda: backup(mdp, later), mdp.rewards)
        values = choice.values(mdp, q)
        return values, (values, q if keep_q_values else None, choice.log_policy(mdp, q), choice.act(mdp, q))

    assert controls.start is not None
    values, q, log_policy, policy = lax.scan(stage, controls.start, length=horizon, reverse=True)[1]
    values = jnp.concatenate([values, controls.start[None]])
    bounds, refusal = _error_bounds(*lax.stop_gradient((mdp, choice, values))), controls.refusal
    bound = magnitude(bounds)
    status = first_of((refusal != Status.CONVERGED, refusal), (~jnp.isfinite(bound), Status.NOT_FINITE))
    usable = status == Status.CONVERGED
    values, q, log_policy = nan_unless(usable, (values, q, log_policy))
    return Solution(
        values=values,
        q_values=q,
        policy=policy_if(usable, policy),
        error_bound=jnp.where(usable, bound, jnp.inf),
        error_bounds=jnp.broadcast_to(jnp.where(usable, bounds, jnp.inf), values.shape),
        converged=usable,
        status=status,
        iterations=jnp.int32(horizon),
        history=None,
        log_policy=log_policy,
    )


def _error_bounds(mdp: MDP, choice: Choice, values: Array) -> Array:
    """Each stage adds its rounding to the discounted error of the next."""
    size, roundoff = magnitude(values), unit_roundoff(mdp.dtype)
    q_size, choice_error = choice.rounding(mdp, mdp.rewards, size)
    each_stage = backup_error(mdp, size, q_size) + choice_error * q_size + reward_error(mdp).max()
    overall = _SLACK * each_stage * jnp.minimum(len(values) - 1, 1 / mdp.complement) + roundoff * size

    def stage(later_errors: Array, later: Array) -> tuple[Array, Array]:
        q, inherited = backup(mdp, later), later_errors + 2 * backup_error(mdp, jnp.abs(later), 0.0)
        now = choice.values(mdp, q)
        # This backup may round differently from the one that made the values, so both roundings count.
        own = 2 * backup_error(mdp, 0.0, jnp.abs(jnp.where(mdp.allowed, q, 0)))
        highest = (q - now[:, None]) + (own + discounted(mdp, inherited))
        errors = choice.values(mdp, highest) + 3 * choice_error * choice.rounding(mdp, q, now)[0]
        errors = (1 + backup_error(mdp, 1.0, 0.0)) * errors + reward_error(mdp)
        return errors, errors

    def by_state(_: Array) -> Array:
        last = roundoff * jnp.abs(values[-1])
        return jnp.concatenate([lax.scan(stage, last, values[1:], reverse=True)[1], last[None]])

    mixed = jnp.isfinite(size) & (~mdp.terminal & (_ONE_SIZE * jnp.abs(values[0]) < size)).any()
    return when(mixed, by_state, jnp.full_like(values, overall))
