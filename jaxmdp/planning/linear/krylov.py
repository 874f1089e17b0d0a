"""Restarted BiCGStab. It breaks down on cycles, so sweeps replace any round that does not help."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import select
from jaxmdp.planning.linear.sweeps import sweep
from jaxmdp.planning.linear.system import Attempt, Goal, System

_STEPS, _SWEEPS_AFTER_BREAKDOWN = 100, 1000


def bicgstab(system: System, attempt: Attempt, goal: Goal) -> Attempt:
    def product(z: Array) -> Array:
        # JAX asks for the transpose, which it cannot derive through a loop over events. An identity solve is the
        # public way to give a linear map its own.
        forward, backward = (lambda _, z, s=s: z - s.apply(z) for s in (system, system.transpose))
        return lax.custom_linear_solve(lambda z: z, z, forward, backward)

    def restart(attempt: Attempt) -> Attempt:
        b, size = attempt.residual, system.size(attempt.residual)
        reduction = jnp.maximum(goal.residual / size, 10 * jnp.finfo(b.dtype).eps) / 2
        steps = jnp.minimum(goal.max_sweeps - attempt.sweeps, _STEPS)
        unit, _ = jax.scipy.sparse.linalg.bicgstab(product, b / size, tol=reduction, maxiter=steps)
        left = b - size * (unit - system.apply(unit))
        helped = system.size(left) < size / 2
        attempt = select(helped, Attempt(attempt.solution + size * unit, left, attempt.sweeps + 1), attempt)
        return sweep(
            system, attempt, goal.within(attempt.sweeps + jnp.where(helped, 0, _SWEEPS_AFTER_BREAKDOWN))
        )

    return lax.while_loop(lambda attempt: goal.is_open(system, attempt), restart, attempt)
