"""Pointer doubling: where each state has one successor, k rounds do the work of 2**k sweeps."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.indexing import take
from jaxmdp.planning.linear.system import Attempt, System

_MAX_ROUNDS = 48


def double(system: System, attempt: Attempt) -> Attempt:
    def jump(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        z, successors, weights, rounds = carry
        z = z.at[successors].add(weights * z) if system.transposed else z + weights * take(z, successors)
        return z, take(successors, successors), weights * take(weights, successors), rounds + 1

    def reaches_further(carry: tuple[Array, ...]) -> Array:
        return (carry[2].max() > jnp.finfo(b.dtype).eps) & (carry[3] < _MAX_ROUNDS)

    # The jumps solve the system as it is before deflation.
    b, shrink = attempt.residual, jnp.where(system.deflated, system.discount, 0)
    b = b.at[system.anchor_state].add(-shrink * b.sum()) if system.transposed else b
    successors, weights = system.chain.jumps()
    start: tuple[Array, ...] = b, successors, system.discount * weights, jnp.int32(0)
    z = lax.while_loop(reaches_further, jump, start)[0]
    return attempt.finished(z if system.transposed else z - system.drift(z))
