"""Sweeps in blocks, with Anderson acceleration between them, and an exact method if that is still slow.

Closed classes and short periods make a few slow modes, which a block leaves almost alone. The mix of the last
blocks that best cancels the residual is taken only if it lowers it, so nothing gets slower.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.floats import contract
from jaxmdp._core.indexing import take
from jaxmdp.planning.linear.system import Attempt, Goal, System

# A block of 12 sweeps turns the periods 2, 3, 4 and 6 into one slow mode. The first two are half as long.
BLOCK, _LONGEST_BLOCK, _DEPTH = 12, 192, 3

# The attempt, each earlier block's step and its effect on the residual, and the length of the next block.
_Carry = tuple[Attempt, list[tuple[Array, Array]], Array]


class Remedy(NamedTuple):
    """An exact method. Sweeping for as long as it would take, and then using it, is never far from the best."""

    finish: Callable[[System, Attempt], Attempt]
    cost: int  # in sweeps


def accelerate(remedy: Remedy | None, system: System, start: Attempt, goal: Goal) -> Attempt:
    first_size = system.size(start.residual)

    def block(carry: _Carry) -> _Carry:
        before, earlier, length = carry
        count = jnp.minimum(
            jnp.where(before.sweeps < BLOCK, BLOCK // 2, length), goal.max_sweeps - before.sweeps
        )
        # At size 1, no square underflows.
        size = system.size(before.residual)
        b = before.residual / size
        further, step = system.repeat(lambda system, z: (b + system.apply(z[0]), z[0]), (b, b), count)
        left = further - step
        blocks = [(step, b - left), *earlier]
        shares = _best_mix([effect for _, effect in blocks], left)
        extra, cancelled = (sum(share * part[i] for share, part in zip(shares, blocks)) for i in (0, 1))
        plain, mixed = system.size(left), system.size(left - cancelled)
        # On a periodic chain, sweeps alone gain nothing, so any real gain is welcome.
        helps = mixed < plain * jnp.where(plain > 0.99, 0.9, 0.5).astype(plain.dtype)
        step, left = jnp.where(helps, step + extra, step), jnp.where(helps, left - cancelled, left)
        after = Attempt(before.solution + size * step, size * left, before.sweeps + count)
        if remedy is not None:
            is_due = jnp.where(
                goal.is_slow & (before.sweeps == 0),
                True,
                lax.div(after.sweeps, jnp.int32(remedy.cost))
                > lax.div(before.sweeps, jnp.int32(remedy.cost)),
            )
            # Sweeps that have gained three digits get as long again.
            is_due &= (size * plain > first_size / 1000) | (before.sweeps >= remedy.cost)
            after = when(is_due, functools.partial(remedy.finish, system), after)
        # Where mixing does not help, longer blocks make its cost vanish.
        slow = ~helps & (plain > 1 / 2) & (after.sweeps > (_DEPTH + 1) * BLOCK)
        return after, blocks[:-1], jnp.where(slow, jnp.minimum(2 * length, _LONGEST_BLOCK), length)

    nothing = jnp.zeros_like(start.solution)
    first = start, [(nothing, nothing)] * (_DEPTH - 1), jnp.int32(BLOCK)
    with jax.named_scope("jaxmdp.anderson"):
        return lax.while_loop(lambda carry: goal.is_open(system, carry[0]), block, first)[0]


def _best_mix(effects: list[Array], left: Array) -> tuple[Array, ...]:
    """The shares of the effects whose sum is nearest to `left`, from the normal equations."""
    vectors = jnp.stack([*effects, left])
    table = contract("is,js->ij", vectors[:-1], vectors)
    # The ridge keeps nearly parallel effects, and the empty ones of the first blocks, solvable.
    diagonal = jnp.eye(*table.shape, dtype=bool)
    table = jnp.where(diagonal, table * (1 + 100 * jnp.finfo(left.dtype).eps) + 1e-30, table)

    def clear_column(k: Array, table: Array) -> Array:
        row = take(table, k) / take(take(table, k), k)
        return jnp.where(take(diagonal.T, k)[:, None], row[None], table - jnp.outer(take(table.T, k), row))

    return jnp.unstack(lax.fori_loop(jnp.int32(0), jnp.int32(len(effects)), clear_column, table)[:, -1])
