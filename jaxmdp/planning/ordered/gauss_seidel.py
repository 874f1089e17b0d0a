"""Gauss-Seidel sweeps over one block of states after another, as loops over scalars."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.scalars import read, write

# A change of this many roundings of a value is noise.
_NOISE = 4


class Tables(NamedTuple):
    """Blocks hold places, which hold rows, which hold outcomes. Each list has where its ranges start."""

    block_starts: Array
    place_starts: Array
    row_starts: Array
    successors: Array
    weights: Array


@compiled
def sweep_blocks(
    tables: Tables, allowances: Array, rewards: Array, floor: Array, values: Array, first: Array
) -> tuple[Array, Array]:
    """Sweeps each block from `first` until no value would move by more than its `floor`.

    It stops at the first block that uses up its allowance of sweeps, and returns that too. An allowance of 0 is for
    a block with no cycle, which needs one sweep, and a negative one ends the list.
    """
    noise, lowest = _NOISE * unit_roundoff(values.dtype), jnp.full((), -jnp.inf, values.dtype)

    def update(carry: Any) -> Any:
        place, row, values, moved = carry
        last = read(tables.place_starts, place + 1)

        def improve(carry: Any) -> Any:
            row, best, _ = carry
            outcomes = read(tables.row_starts, row), read(tables.row_starts, row + 1)
            worth = lax.fori_loop(*outcomes, add, read(rewards, row))
            # The old value is read in this loop too, by an index that XLA cannot move out of it.
            return row + 1, lax.max(best, worth), read(values, lax.max(place, -row))

        def add(outcome: Array, total: Array) -> Array:
            return total + read(tables.weights, outcome) * read(values, read(tables.successors, outcome))

        row, best, old = lax.while_loop(lambda c: c[0] < last, improve, (row, lowest, lowest))
        moves = lax.abs(best - old) > read(floor, place) + noise * lax.abs(best)
        return place + 1, row, write(values, place, lax.select(moves, best, old)), moved | moves

    def sweep(carry: Any) -> Any:
        values, block, count = carry
        place, stop = read(tables.block_starts, block), read(tables.block_starts, block + 1)
        start = place, read(tables.place_starts, place), values, jnp.bool_(False)
        values, moved = lax.while_loop(lambda c: c[0] < stop, update, start)[2:]
        again = moved & (read(allowances, block) > 0)
        return values, lax.select(again, block, block + 1), lax.select(again, count + 1, jnp.int32(0))

    start = values, first, jnp.int32(0)
    return lax.while_loop(lambda c: c[2] <= read(allowances, c[1]), sweep, start)[:2]
