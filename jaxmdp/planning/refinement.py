"""A differentiable linear solve that is accurate or NaN."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import unit_roundoff
from jaxmdp.planning.linear import Attempt, Goal, solve_system
from jaxmdp.planning.system import System

# In units of rounding, a residual that is not worth refining, and one that rounding cannot explain.
_NOISE, _FAILURE = 4, 1024


def solve_accurately(
    system: System, b: Array, accuracy: Array, max_sweeps: Array, evaluation: str | None, periodic: bool
) -> Array:
    """Solves `z = b + system.apply(z)` to a residual of `accuracy` times `b`, or to rounding.

    `periodic` says that there is no discount to damp a periodic chain.
    """
    frozen = dataclasses.replace(lax.stop_gradient(system), lazy=periodic)
    accuracy, share = lax.stop_gradient(accuracy), 0.5 if periodic else 1
    return lax.custom_linear_solve(
        lambda z: z - system.apply(z),
        b,
        solve=lambda _, b: _refine(frozen, share * b, accuracy, max_sweeps, evaluation),
        transpose_solve=lambda _, b: _refine(frozen.transpose, share * b, accuracy, max_sweeps, evaluation),
    )


def _refine(system: System, b: Array, accuracy: Array, max_sweeps: Array, evaluation: str | None) -> Array:
    """Solves again for the true residual, for as long as that halves it."""
    size, roundoff = system.size(b), unit_roundoff(b.dtype)
    system = system.coarsened(roundoff)
    rough = system.rough
    # At size 1, no residual underflows.
    unit = b / jnp.where(size > 0, size, 1)

    def allowance(attempt: Attempt, roundings: int) -> Array:
        return accuracy + roundings * roundoff * (1 + system.size(attempt.solution))

    def worth_refining(carry: tuple[Attempt, Array]) -> Array:
        attempt, before = carry
        left = system.size(attempt.residual)
        return (left > allowance(attempt, _NOISE)) & (left < before / 2) & (attempt.sweeps < max_sweeps)

    def refine(carry: tuple[Attempt, Array]) -> tuple[Attempt, Array]:
        attempt = carry[0]
        goal = Goal(allowance(attempt, _NOISE) / 2, max_sweeps - attempt.sweeps)
        step = solve_system(rough, attempt.residual, goal, evaluation)
        z = attempt.solution + (step.solution + step.residual)
        return Attempt(z, (unit - z) + system.apply(z), attempt.sweeps + step.sweeps), system.size(
            attempt.residual
        )

    start = Attempt(jnp.zeros_like(b), unit, jnp.int32(0))
    attempt, _ = lax.while_loop(worth_refining, refine, (start, jnp.full_like(size, jnp.inf)))
    solved = system.size(attempt.residual) <= allowance(attempt, _FAILURE)
    # A singular system has huge solutions, whose residuals are lost in their rounding.
    return jnp.where(solved & (allowance(attempt, _NOISE) < 0.1), attempt.solution * size, jnp.nan)
