"""Running an event model's functions over many pairs, in memory that does not grow with the events."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core import hardware
from jaxmdp._core.batching import batch_max, when
from jaxmdp._core.capture import Captured
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.pytrees import pytree, static
from jaxmdp.models.rows import normalise
from jaxmdp.models.storage.pairs import Pairs

T = TypeVar("T")

UNROLLED_EVENTS = 6


@pytree
class Dynamics:
    """The user's functions and what they read."""

    params: Any
    step: Captured
    probabilities: Captured | Array
    num_states: int = static()
    num_actions: int = static()
    num_events: int = static()

    @property
    def shares_probabilities(self) -> bool:
        return not isinstance(self.probabilities, Captured)

    def pairs(self, states: Array | None = None, actions: Array | None = None) -> Pairs:
        return Pairs.of((self.num_states, self.num_actions), states, actions)

    def outcomes(self, state: Array, action: Array) -> tuple[Array, Array]:
        events = jnp.arange(self.num_events, dtype=jnp.int32)
        return jax.vmap(self.step, (None, None, None, 0))(self.params, state, action, events)

    def chances(self, state: Any = None, action: Any = None) -> Array:
        """The events' probabilities, not yet normalised."""
        if isinstance(self.probabilities, Captured):
            return self.probabilities(self.params, state, action)
        return self.probabilities

    def successors(self, pairs: Pairs, event: Array) -> Array:
        """`[A, S]`. Those of outcomes that do not count may be strays, and are brought into range."""
        found = pairs.map_by_action(lambda *pair: self.step(self.params, *pair, event)[0])
        return jnp.clip(found.astype(jnp.int32), 0, self.num_states - 1)

    def group_events(self, size: int, skippable: Any = None) -> "Groups":
        """Shared probabilities in groups. Given `skippable`, the likeliest come first, and that much is left out."""
        size = min(size, self.num_events)
        padding = (0, -self.num_events % size)
        chances, events = normalise(self.chances())[0], jnp.arange(self.num_events, dtype=jnp.int32)
        needed = None
        if skippable is not None:
            chances, events = lax.top_k(chances, self.num_events)
            needed = batch_max((lax.cumsum(chances, reverse=True)[::size] > skippable).sum(dtype=jnp.int32))
        return Groups(
            jnp.pad(events, padding).reshape(-1, size), jnp.pad(chances, padding).reshape(-1, size), needed
        )


class Groups(NamedTuple):
    events: Array  # [groups, size]
    chances: Array
    needed: Array | None  # the groups that count, if not all do
    successors: Array | None = None  # [groups, size, A, S], kept for the first groups

    def fold(self, add: Callable[[T, Array], T], total: T, first: int = 0, stop: int | None = None) -> T:
        """Folds `add(total, group)` over the groups from `first` to `stop` that count."""
        stop = len(self.events) if stop is None else stop
        if first == stop:
            return total
        if self.needed is None:
            return lax.fori_loop(
                first, stop, jax.checkpoint(lambda i, x: add(x, i), prevent_cse=False), total
            )
        last = jnp.minimum(self.needed, stop)

        def loop(total: T) -> T:
            return lax.fori_loop(jnp.int32(first), last, lambda i, x: add(x, i), total)

        # XLA hoists work out of a loop, and does it even if the loop never turns.
        return when(last > first, loop, total) if first else loop(total)


def group_size(pairs: Pairs) -> int:
    """With two events at a time, a CPU fuses `step`, the gather and the sum into one pass along the states."""
    count = math.prod(pairs.shape)
    if on_cpu():
        return max(2, hardware.CPU_MIN_OUTCOMES // count)
    return hardware.GPU_EVENTS if count <= hardware.GPU_OUTCOMES else hardware.GPU_FEW_EVENTS


def add_terms(
    totals: tuple[Array, ...], terms: Callable[..., list[Array]], *group: Array
) -> tuple[Array, ...]:
    """Adds the `terms` of each event of a group. Written out, a few fuse into one pass along the states."""
    if len(group[0]) > UNROLLED_EVENTS:
        return tuple(total + x.sum(0) for total, x in zip(totals, jax.vmap(terms)(*group)))
    by_event = (terms(*(x[i] for x in group)) for i in range(len(group[0])))
    return tuple(sum(xs, total) for total, *xs in zip(totals, *by_event))
