"""States and actions made of several integer fields."""

import collections
import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmdp._core.indexing import MAX_INT32
from jaxmdp._core.inputs import as_count, as_indices
from jaxmdp._core.tracing import is_traced


class Fields:
    """Numbers the combinations of several fields, each from 0 to its size - 1. The last varies fastest.

    Attributes:
        shape: The fields' sizes. `solution.policy.reshape(fields.shape)` has an axis for each field.
        size: The number of combinations.

    Examples:
        >>> fields = jaxmdp.Fields(stock=11, weekday=7)
        >>> int(fields.index(stock=2, weekday=3)), int(fields.unpack(17).weekday), fields.size
        (17, 3, 77)
    """

    def __init__(self, **sizes: int) -> None:
        self.shape = tuple(as_count(size, name) for name, size in sizes.items())
        self.size = math.prod(self.shape)
        if not sizes or self.size > MAX_INT32:
            raise ValueError(f"There must be a field, and at most 2**31 - 1 combinations, not {self.size:,}.")
        self._record: Any = collections.namedtuple("Fields", sizes)  # type: ignore[misc]

    def index(self, *values: ArrayLike, **named: ArrayLike) -> Any:
        """The index of these fields, given in order or by name. They may be arrays.

        A traced field that is out of range gives -1, which a model reports as a successor that does not exist.
        """
        record = self._record(*values, **named)
        fields = [as_indices(value, name) for name, value in record._asdict().items()]
        index, exists = 0, [_in_range(*item) for item in zip(fields, self.shape, record._fields)]
        for field, size in zip(fields, self.shape):
            index = index * size + field.astype(np.int32)
        return jnp.where(functools.reduce(operator.and_, exists), index, -1) if is_traced(index) else index

    def unpack(self, index: ArrayLike) -> Any:
        """The fields of an index, or of an array of them, as a named tuple. A traced -1 gives fields of -1."""
        index = as_indices(index, "index")
        exists = _in_range(index, self.size, "index")
        # Unsigned division needs no correction for the sign.
        rest, fields = index.astype(np.uint32), []
        for size in reversed(self.shape):
            quotient = rest // size
            fields.append((rest - quotient * size).astype(np.int32))
            rest = quotient
        return self._record(*(jnp.where(exists, x, -1) if is_traced(index) else x for x in reversed(fields)))

    def __repr__(self) -> str:
        return repr(self._record(*self.shape))


def _in_range(value: Any, size: int, name: str) -> Any:
    exists = (value >= 0) & (value < size)
    if value.dtype.kind == "f":
        exists &= value % 1 == 0
    if not is_traced(exists) and not exists.all():
        raise ValueError(
            f"{name} must be a whole number from 0 to {size - 1}, not {np.asarray(value)[~exists][0]}."
        )
    return exists
