"""Running a user's function over the states and actions, for the forms that compute their rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core import hardware
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.indexing import lookup, take

# From a state and an action to the pair that stands in for them.
Borrow = Callable[[Array, Array], tuple[Array, Array]]


class Pairs(NamedTuple):
    states: Array  # [S]
    actions: Array  # [A], or [S, 1] for one in each state

    @classmethod
    def of(cls, shape: tuple[int, ...], states: Array | None = None, actions: Array | None = None) -> "Pairs":
        """By default, all those of a model of this shape."""
        return cls(
            jnp.arange(shape[0], dtype=jnp.int32) if states is None else states,
            jnp.arange(shape[1], dtype=jnp.int32) if actions is None else actions[:, None],
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), self.actions.shape[-1]

    def map(self, function: Callable[[Array, Array], Any]) -> Any:
        return jax.vmap(jax.vmap(function, (None, 0)), (0, 0 if self.actions.ndim == 2 else None))(*self)

    def map_by_action(self, function: Callable[[Array, Array], Any]) -> Any:
        """As `[A, S]`. With the long axis last, the function runs on whole vector registers."""
        over_states = jax.vmap(function, (0, 0 if self.actions.ndim == 2 else None))
        return jax.vmap(over_states, (None, -1))(*self)

    def map_in_chunks(self, function: Callable[[Array, Array], Any], row_length: int) -> Any:
        """For a function that works on a whole row, a chunk of the states at a time."""
        count, work = len(self.states), math.prod(self.shape) * row_length
        num_chunks = min(-(-work // (hardware.CPU_OUTCOMES if on_cpu() else hardware.GPU_OUTCOMES)), count)

        # Checkpointed, so that a derivative stores no chunk's outcomes either.
        @jax.checkpoint
        def rows(chunk: Array) -> Any:
            actions = take(self.actions, chunk) if self.actions.ndim == 2 else self.actions
            return Pairs(take(self.states, chunk), actions).map(function)

        if num_chunks == 1:
            return self.map(function)
        chunks = jnp.pad(jnp.arange(count, dtype=jnp.int32), (0, -count % num_chunks), "edge")
        results = lax.map(rows, chunks.reshape(num_chunks, -1))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


def live_stand_in(live: Array) -> Borrow:
    """Maps a pair that counts to itself, and any other to one that counts.

    A user's function may give NaN for a pair that does not count, which no mask afterwards would keep out of a
    derivative.
    """
    spare_state = live.any(1).argmax().astype(jnp.int32)
    spare_action = take(live, spare_state).argmax().astype(jnp.int32)

    def borrow(state: Array, action: Array) -> tuple[Array, Array]:
        counts = lookup(live, state, action)
        return jnp.where(counts, state, spare_state), jnp.where(counts, action, spare_action)

    return borrow
