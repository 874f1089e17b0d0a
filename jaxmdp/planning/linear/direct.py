"""Solving by a factorisation of the whole matrix."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from jaxmdp._core.batching import when
from jaxmdp.planning.linear import gth
from jaxmdp.planning.linear.system import Attempt, System

# Factorising beats any iteration up to the first size. Up to the second, it is the remedy for slow mixing.
ALWAYS_DIRECT, SOMETIMES_DIRECT = 128, 3000
_TINY = 24


def factorise(system: System, attempt: Attempt) -> Attempt:
    b, careful = attempt.residual, system.careful
    gth.require_room(b)
    deflation = jnp.where(system.deflated, system.discount, 0)

    def without_subtraction(_: Array) -> Array:
        return gth.solve(system if system.has_gain else dataclasses.replace(system, deflated=False), b)

    def solve(undeflated: Array, b: Array) -> Array:
        is_anchor = jnp.zeros(len(b), bool).at[system.anchor_state].set(True)
        matrix = undeflated + jnp.where(is_anchor, deflation, 0)[None]
        if len(b) <= _TINY:
            # Without deflation the diagonal dominates, and swapping rows would only mix the states' rounding.
            return gauss_jordan(matrix.T if system.transposed else matrix, b, system.deflated)
        # LAPACK reads columns. Handed rows as columns, it spares every sweep's chain a copy in that layout.
        return lu_solve(lu_factor(matrix.T), b, trans=int(not system.transposed))

    def quickly(b: Array) -> Array:
        return solve(jnp.eye(len(b), dtype=b.dtype) - system.discount * system.chain.matrix(), b)

    if careful is None:
        z = quickly(b)
    elif len(b) <= ALWAYS_DIRECT:
        z = lax.cond(careful, without_subtraction, quickly, b)
    else:
        # LAPACK is several times as fast. Every state exits for certain, which shows how many digits it lost.
        moves, _, exits = gth.moves_and_exits(system)
        z, certainty = solve(jnp.diag(moves.sum(1) + exits) - moves, jnp.stack([b, exits + deflation], 1)).T
        z = when(careful & ~(jnp.abs(certainty - 1) < 1e-3).all(), without_subtraction, z)
    return attempt.finished(2 * z if system.lazy else z)


def gauss_jordan(matrix: Array, b: Array, pivoting: Array | bool) -> Array:
    """On tiny systems, this compiles faster than LAPACK loads."""
    index = jnp.arange(len(b), dtype=jnp.int32)
    line = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    # Rows stay in place, and each remembers the column that it cleared. A turn begins by subtracting the last
    # turn's pivot row, because XLA copies a table that is read before it is updated.
    def choose_pivot(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        columns, row, factors, cleared, pivots = carry
        columns -= row[:, None] * factors[None]
        column = line(columns, k, 0)
        best = jnp.where(pivoting, lax.argmax(jnp.where(cleared < 0, jnp.abs(column), -1), 0, jnp.int32), k)
        row, chosen = line(columns, best, 1), index == best
        factors = jnp.where(chosen, 0, column / line(row, k, 0))
        return columns, row, factors, jnp.where(chosen, k, cleared), jnp.where(chosen, column, pivots)

    columns, zeros = jnp.concatenate([matrix.T, b[None]]), jnp.zeros_like(b)
    start = columns, jnp.zeros_like(columns[:, 0]), zeros, jnp.full_like(index, -1), zeros
    columns, row, factors, cleared, pivots = lax.fori_loop(
        jnp.int32(0), jnp.int32(len(b)), choose_pivot, start
    )
    solved = (columns[-1] - row[-1] * factors) / pivots
    return jnp.where(cleared[None] == index[:, None], solved[None], 0).sum(1)
