"""Reading and adding to tables at indices that are known to be in range."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.xla import unfused

MAX_INT32 = 2**31 - 1


def take(table: Array, index: Any) -> Array:
    """`table[index]` for indices that are known to be in range."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _flat_view(table: Array, indices: tuple[Array, ...]) -> tuple[Array, Any]:
    """One flat index gathers and scatters faster, where it fits."""
    if table.size > MAX_INT32:
        return table, indices
    flat = indices[0]
    for index, length in zip(indices[1:], table.shape[1:]):
        flat = flat * length + index
    return table.ravel(), flat


def lookup(table: Array, *indices: Array) -> Array:
    """Single entries of a table."""
    return take(*_flat_view(table, indices))


def add_at(table: Array, indices: tuple[Array, ...], amounts: Array) -> Array:
    """Adds to single entries, which are known to be in range."""
    flat, places = _flat_view(table, indices)
    return (
        flat.at[places]
        .add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)
        .reshape(table.shape)
    )


def pick(table: Array, actions: Array) -> Array:
    """Each state's entry of an `[S, A]` table at that state's action."""
    return lookup(table, jnp.arange(len(table), dtype=jnp.int32), actions)


def choose_rows(table: Array, actions: Array) -> Array:
    """`[n, S, 1, width]` from `[n, S, A, width]`, at each state's action."""
    count, num_states, num_actions, width = table.shape
    if count * num_states * num_actions > MAX_INT32:
        return jnp.take_along_axis(table, actions[None, :, None, None], 2, mode="promise_in_bounds")
    rows = (
        jnp.arange(count * num_states, dtype=jnp.int32).reshape(count, -1) * num_actions + actions[None]
    ).ravel()
    flat = table.reshape(-1, width) if width > 1 else table.ravel()
    # Gathered straight into axes of length 1, the result gets a layout that XLA then copies.
    return unfused(take(flat, rows)).reshape(count, num_states, 1, width)
