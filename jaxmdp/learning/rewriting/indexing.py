"""JAX's four ways to index an array, as reads and writes of a `Table`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxmdp.learning.rewriting.entries import Entries, convert, entries_of
from jaxmdp.learning.rewriting.tables import Index, Table, inside, shifted

READS = {"gather", "dynamic_slice"}
_COMBINE = {
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}
WRITES = {"scatter", "dynamic_update_slice", *_COMBINE}


def is_plain(equation: Any) -> bool:
    """Whether it is free of `vmap`'s batching axes, and of the function that `.at[].apply` takes."""
    params = equation.params
    applies = equation.primitive.name == "scatter" and params["update_jaxpr"] is not None
    return not applies and not getattr(params.get("dimension_numbers"), "operand_batching_dims", ())


def read(equation: Any, table: Table, indices: list[Entries], wide: bool) -> Entries | Table | None:
    """A `wide` result stays an array. It is None if that would take more than one slice."""
    params, shape = equation.params, equation.outvars[0].aval.shape
    sizes = params["slice_sizes"]
    if equation.primitive.name == "dynamic_slice":
        starts, _ = _locate(table, dict(enumerate(index.item() for index in indices)), sizes, False)
        return Table(table.read_wide(starts, sizes)) if wide else table.read(starts, sizes)
    numbers, batch, fills = params["dimension_numbers"], indices[0].shape[:-1], _drops(params)
    located = [
        _locate(table, dict(zip(numbers.start_index_map, indices[0][at])), sizes, fills)
        for at in np.ndindex(*batch)
    ]
    if wide:
        return (
            None if len(located) > 1 or fills else Table(table.read_wide(located[0][0], sizes).reshape(shape))
        )
    found = []
    for starts, outside in located:
        for entry in table.read(starts, sizes).flat:
            found.append(
                lax.select(outside, entry.dtype.type(params["fill_value"]), entry) if fills else entry
            )
    window = [shape[axis] for axis in numbers.offset_dims]
    return np.moveaxis(
        entries_of(found, (*batch, *window)), range(len(batch), len(shape)), numbers.offset_dims
    )


def write(equation: Any, table: Table, operands: list[Entries]) -> Table:
    name, params = equation.primitive.name, equation.params
    if name == "dynamic_update_slice":
        blocks = [(dict(enumerate(index.item() for index in operands[1:])), operands[0])]
    else:
        numbers, (indices, updates) = params["dimension_numbers"], operands
        windows = numbers.update_window_dims
        updates = np.moveaxis(updates, windows, range(-len(windows), 0))
        blocks = [
            (
                dict(zip(numbers.scatter_dims_to_operand_dims, indices[at])),
                np.expand_dims(updates[*at, ...], numbers.inserted_window_dims),
            )
            for at in np.ndindex(*indices.shape[:-1])
        ]
    for given, block in blocks:
        starts, outside = _locate(table, given, block.shape, _drops(params))
        for offsets in np.ndindex(*block.shape):
            place = shifted(starts, offsets)
            value: Any = block[offsets]
            value = _COMBINE[name](table.entry(place), value) if name in _COMBINE else value
            table = table.written(place, value, unless=outside)
    return table


def _drops(params: Any) -> bool:
    return params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP


def _locate(
    table: Table, given: dict[int, Any], sizes: Sequence[int], checks: bool
) -> tuple[list[Index], Any]:
    """Where a slice starts, and, if it `checks`, whether it had to be moved to fit."""
    starts = [inside(given.get(axis, 0), *lengths) for axis, lengths in enumerate(zip(sizes, table.shape))]
    outside: Any = np.False_ if checks else None
    for axis in given if checks else ():
        start = np.int32(starts[axis]) if isinstance(starts[axis], int) else starts[axis]
        outside = lax.bitwise_or(outside, lax.ne(convert(given[axis], np.int32), start))
    return starts, outside
