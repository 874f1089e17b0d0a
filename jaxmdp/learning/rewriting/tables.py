"""Arrays that stay in memory, whose writes are put off until nothing needs the old entries.

XLA updates an array in place only if each read of it feeds the write or comes after it. Otherwise it copies the
array, and a step costs as much as the table is large. So a step only lists its writes, and a read that follows one
takes the listed value where the places match. The loop makes the writes at the top of its next turn.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.pytrees import pytree
from jaxmdp.learning.rewriting.entries import Entries, convert, entries_of

# A Python int where it is known, so that most pairs of places can be told apart without any code.
Index: TypeAlias = Any
# Each read is compared with every write before it, so a long list costs more than it saves.
_MOST_WRITES = 64


class Write(NamedTuple):
    """Of one entry, or of a row: the place is None along the axes that the value has."""

    place: tuple[Index, ...]
    value: Any

    def entry(self, place: Sequence[Index]) -> Any:
        along = [i for i, own in zip(place, self.place) if own is None]
        return Table(self.value).entry(along) if along else self.value

    def block(self, starts: Sequence[Index], sizes: Sequence[int]) -> Array:
        axes = [axis for axis, own in enumerate(self.place) if own is None]
        value = (
            _slice(self.value, *([x[axis] for axis in axes] for x in (starts, sizes))) if axes else self.value
        )
        return lax.broadcast_in_dim(value, sizes, axes)


@pytree
class Writes:
    """What a step returns in place of a table that it has only written to."""

    items: tuple[Write, ...]


def inside(start: Any, size: int, length: int) -> Index:
    """As in XLA, a slice that would pass an end is moved back inside."""
    if size == length or isinstance(start, int | np.integer):
        return 0 if size == length else min(max(int(start), 0), length - size)
    start = start if start.dtype == np.int64 else convert(start, np.int32)
    return convert(lax.max(lax.min(start, start.dtype.type(length - size)), start.dtype.type(0)), np.int32)


def shifted(starts: Sequence[Index], offsets: Sequence[int]) -> tuple[Index, ...]:
    return tuple(start + offset if offset else start for start, offset in zip(starts, offsets))


def _if_same(first: Sequence[Index], second: Sequence[Index], value: Any, otherwise: Any) -> Any:
    tests: list[Any] = []
    for x, y in zip(first, second):
        if isinstance(x, int) and isinstance(y, int):
            if x != y:
                return otherwise
        elif x is not y and y is not None:
            tests.append(lax.eq(*(np.int32(i) if isinstance(i, int) else i for i in (x, y))))
    return lax.select(functools.reduce(lax.bitwise_and, tests), value, otherwise) if tests else value


def _as_int32(place: Sequence[Index]) -> tuple[Any, ...]:
    return tuple(np.int32(i) if isinstance(i, int) else i for i in place)


def _slice(array: Array, starts: Sequence[Index], sizes: Sequence[int]) -> Array:
    return lax.dynamic_slice(array, _as_int32(starts), sizes, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """`base` after `writes`. The base is an array, the `Entries` of a small one, or memory that can `read`."""

    base: Any
    writes: tuple[Write, ...] = ()
    filler: Any = None  # the scalar that fills it, if it is a broadcast

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def is_in_memory(self) -> bool:
        return self.base.dtype != object

    def read(self, starts: Sequence[Index], sizes: Sequence[int]) -> Entries:
        """A small slice that is inside the table."""
        places = [shifted(starts, offsets) for offsets in np.ndindex(*sizes)]
        if not self.is_in_memory:
            found = [self._choose(place) for place in places]
        elif hasattr(self.base, "read"):
            found = list(map(self.base.read, places))
        elif not self.shape:
            found = [self.base]
        else:
            found = list(jnp.unstack(lax.reshape(_slice(self.base, starts, sizes), (len(places),))))
        for write in self.writes:
            found = [
                _if_same(place, write.place, write.entry(place), old) for place, old in zip(places, found)
            ]
        return entries_of(found, sizes)

    def read_wide(self, starts: Sequence[Index], sizes: Sequence[int]) -> Array:
        block = _slice(self.base, starts, sizes)
        if self.writes:
            places = [
                lax.broadcasted_iota(np.int32, sizes, axis) + start for axis, start in enumerate(starts)
            ]
        for write in self.writes:
            block = _if_same(places, write.place, write.block(starts, sizes), block)
        return block

    def written(self, place: tuple[Index, ...], value: Any, unless: Any = None) -> "Table":
        if unless is not None:
            value = lax.select(unless, self.entry(place), value)
        if self.is_in_memory and (self.is_settled or len(self.writes) == _MOST_WRITES):
            return Table(self.array, (Write(place, value),))
        return Table(self.base, (*self.writes, Write(place, value)))

    def entry(self, place: Sequence[Index]) -> Any:
        """Or the row, if the place has None in it."""
        if all(i is not None for i in place):
            return self.read(place, (1,) * len(place)).item()
        starts, sizes = zip(*((0, n) if i is None else (i, 1) for i, n in zip(place, self.shape)))
        return lax.squeeze(
            self.read_wide(starts, sizes), [axis for axis, i in enumerate(place) if i is not None]
        )

    @property
    def is_settled(self) -> bool:
        """Whether something needed it whole. To put off its writes as well would keep two copies."""
        return bool(self.writes) and "array" in vars(self)

    @functools.cached_property
    def entries(self) -> Entries:
        if not self.is_in_memory and not self.writes:
            return self.base
        return self.read((0,) * len(self.shape), self.shape)

    @functools.cached_property
    def array(self) -> Array:
        return apply_writes(self.base, self.writes)

    def _choose(self, place: Sequence[Index]) -> Any:
        known = tuple(range(i, i + 1) if isinstance(i, int) else range(n) for i, n in zip(place, self.shape))
        first, *others = (shifted([r[0] for r in known], at) for at in np.ndindex(*map(len, known)))
        return functools.reduce(lambda x, at: _if_same(place, at, self.base[at], x), others, self.base[first])


def merged(condition: Any, if_true: Table, if_false: Table) -> Table:
    """One of two versions of a table, at the cost of the writes in which they differ."""
    pairs = zip(if_true.writes, if_false.writes)
    shared = next(
        (i for i, (x, y) in enumerate(pairs) if x is not y), min(len(if_true.writes), len(if_false.writes))
    )
    table = Table(if_true.base, if_true.writes[:shared])
    for version, skipped in ((if_true, lax.bitwise_not(condition)), (if_false, condition)):
        for write in version.writes[shared:]:
            table = table.written(*write, unless=skipped)
    return table


def listed(table: Table) -> Writes:
    return Writes(tuple(Write(_as_int32(place), value) for place, value in table.writes))


def apply_writes(array: Array, writes: Sequence[Write]) -> Array:
    for place, value in writes:
        block = lax.expand_dims(value, [axis for axis, i in enumerate(place) if i is not None])
        starts = _as_int32([0 if i is None else i for i in place])
        array = lax.dynamic_update_slice(array, block, starts, allow_negative_indices=False)
    return array


class Carried(NamedTuple):
    """A loop's carry: its arrays, and the writes that each still lacks."""

    arrays: list[Array]
    pending: list[tuple[Write, ...]]

    @classmethod
    def of(cls, arrays: Sequence[Array], results: Sequence[Any]) -> "Carried":
        """For a loop whose turns give results like these. The first turn's writes change nothing."""

        def idle(array: Array, like: Write) -> Write:
            corner = tuple(None if i is None else np.int32(0) for i in like.place)
            return Write(corner, Table(array).entry(corner))

        lists = [result.items if isinstance(result, Writes) else () for result in results]
        return cls(list(arrays), [tuple(idle(x, like) for like in items) for x, items in zip(arrays, lists)])

    def settled(self) -> list[Array]:
        return list(map(apply_writes, self.arrays, self.pending))

    @classmethod
    def after(cls, arrays: Sequence[Array], results: Sequence[Any]) -> "Carried":
        """From the settled arrays that a turn read, and what it made of them."""
        return cls(
            [old if isinstance(new, Writes) else new for old, new in zip(arrays, results)],
            [new.items if isinstance(new, Writes) else () for new in results],
        )
