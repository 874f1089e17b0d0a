"""Sweeps in blocks, with Anderson acceleration between them, and an exact method if that is still slow.

Closed classes and short periods make a few slow modes, which a block leaves almost alone. The mix of the last
blocks that best cancels the residual is taken only if it halves it, so nothing gets slower.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.indexing import take
from jaxmdp._core.xla import sums
from jaxmdp.planning.linear.system import Attempt, Goal, System

# A block of 12 sweeps turns the periods 2, 3, 4 and 6 into one slow mode. The first two blocks are half as long.
BLOCK, _RUN, _LONGEST_BLOCK, _DEPTH = 12, 6, 192, 3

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
        wanted = jnp.minimum(jnp.where(before.sweeps < BLOCK, _RUN, length), goal.max_sweeps - before.sweeps)
        runs = lax.div(wanted + (_RUN - 1), jnp.int32(_RUN))
        # At size 1, no square underflows.
        size = system.size(before.residual)
        b = before.residual / size
        further, step = system.on_shortest(functools.partial(_sweeps, b, runs))
        left = further - step
        blocks = [(step, b - left), *earlier]
        shares, own_share = _best_mix([effect for _, effect in blocks], left)
        extra, cancelled = (sum(share * part[i] for share, part in zip(shares, blocks)) for i in (0, 1))
        plain, mixed = system.size(left), system.size(left - cancelled)
        helps = mixed < plain / 2
        is_slow = ~helps & (plain > 1 / 2) & (before.sweeps >= (_DEPTH + 1) * BLOCK)
        # On a periodic chain, a whole block only turns the residual round, and a part of it damps that.
        undone = jnp.where(is_slow & (plain > 0.95), jnp.clip(-own_share, 0, 1 / 2), 0)
        step = jnp.where(helps, step + extra, step - undone * step)
        left = jnp.where(helps, left - cancelled, left + undone * (b - left))
        after = Attempt(before.solution + size * step, size * left, before.sweeps + wanted)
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
        # Where mixing does not help, longer blocks make its cost vanish. Each length damps other periods.
        longer = jnp.where(length < _LONGEST_BLOCK, 2 * length, jnp.where(undone > 0, BLOCK, length))
        return after, blocks[:-1], lax.select(is_slow, longer, length)

    nothing = jnp.zeros_like(start.solution)
    first = start, [(nothing, nothing)] * (_DEPTH - 1), jnp.int32(BLOCK)
    with jax.named_scope("jaxmdp.anderson"):
        return lax.while_loop(lambda carry: goal.is_open(system, carry[0]), block, first)[0]


@jax.named_scope("jaxmdp.sweeps")
def _sweeps(b: Array, runs: Array, system: System) -> tuple[Array, Array]:
    """The last two iterates. A gather cannot write over its input, so two sweeps in a turn swap two buffers."""

    def run(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.scan(lambda z, _: ((b + system.apply(z[0]), z[0]), None), last, length=_RUN, unroll=2)[0]

    return lax.fori_loop(jnp.int32(0), runs, run, (b, b))


def _best_mix(effects: list[Array], left: Array) -> tuple[tuple[Array, ...], Array]:
    """The shares of the effects whose sum is nearest to `left`, and that of the first if it were alone."""
    vectors, columns = [*effects, left], range(len(effects) + 1)
    pairs = [(i, j) for i in range(len(effects)) for j in columns if i <= j]
    products = dict(zip(pairs, sums(*(vectors[i] * vectors[j] for i, j in pairs))))
    table = jnp.stack([products[min(i, j), max(i, j)] for i in range(len(effects)) for j in columns])
    table = table.reshape(len(effects), -1)
    # The ridge keeps nearly parallel effects, and the empty ones of the first blocks, solvable.
    diagonal = jnp.eye(len(effects), len(vectors), dtype=bool)
    table = jnp.where(diagonal, table * (1 + 100 * jnp.finfo(left.dtype).eps) + 1e-30, table)

    def clear_column(k: Array, table: Array) -> Array:
        row = take(table, k) / take(take(table, k), k)
        return jnp.where(take(diagonal.T, k)[:, None], row[None], table - jnp.outer(take(table.T, k), row))

    solved = lax.fori_loop(jnp.int32(0), jnp.int32(len(effects)), clear_column, table)
    return jnp.unstack(solved[:, -1]), table[0, -1] / table[0, 0]
