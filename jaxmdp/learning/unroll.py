"""Rewriting code on short rows as code on scalars.

Rules and exploration are written with ordinary array operations. Entry by entry, a CPU vectorises them across
seeds, about twice as fast, and a GPU warp, which has scalar instructions only, can run them at all.

A row is an array with at most one axis longer than 1. Here it is a list of scalars.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxmdp._core.jaxprs import literal_value

MAX_ROW = 32

ARITHMETIC = {
    *("add", "sub", "mul", "div", "rem", "neg", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("select_n", "convert_element_type", "stop_gradient"),
}
# `run` drops stop_gradient, which only the kernel can afford: nothing differentiates it.
ELEMENTWISE = ARITHMETIC - {"stop_gradient"}
ELEMENTWISE |= {"abs", "exp", "integer_pow", "is_finite", "log", "log1p", "pow", "sign", "sqrt", "tanh"}

_FOLDS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_RESHAPES = {"reshape", "squeeze"}
_READS = {"gather", "dynamic_slice"}
_WRITES = {"scatter", "scatter-add"}
_ON_ROWS = {
    *_FOLDS,
    *("argmax", "argmin", "broadcast_in_dim", "concatenate", "cumsum", "iota", "slice", "stack", "unstack"),
}


@dataclasses.dataclass(frozen=True)
class Table:
    """An array that stays in memory: a slice of a flat reference, which is updated in place."""

    ref: Any
    start: Any
    dtype: Any

    def load(self, index: Any) -> Any:
        return _convert(self.ref[self.start + index], self.dtype)

    def store(self, index: Any, value: Any) -> None:
        self.ref[self.start + index] = _convert(value, self.ref.dtype)


def _convert(x: Any, dtype: Any) -> Any:
    """A warp has no conversion to or from a single bit, so those compare and select."""
    source, target = jnp.result_type(x), np.dtype(dtype)
    if source != target and target.kind == "b":
        return lax.ne(x, source.type(0))
    if source != target and source.kind == "b":
        return lax.select(x, target.type(1), target.type(0))
    return lax.convert_element_type(x, target)


def unrolled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, on scalars if all that it does can be."""

    def call(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        inputs = [*closed.consts, *jax.tree.leaves(arguments)]
        if obstacle(closed.jaxpr, ELEMENTWISE) or not all(map(_is_row, inputs)):
            return function(*arguments)
        rows = [list(jnp.unstack(jnp.ravel(x))) if jnp.ndim(x) else [x] for x in inputs]
        leaves, structure = jax.tree.flatten(shapes)
        results = zip(run(closed.jaxpr, rows), leaves)
        return jax.tree.unflatten(
            structure, [jnp.stack(row).reshape(x.shape) if x.shape else row[0] for row, x in results]
        )

    return call


def obstacle(jaxpr: Any, elementwise: Collection[str], writable: Sequence[Any] = ()) -> str | None:
    """What keeps `run` from running this jaxpr, if anything does. `writable` are its updated inputs."""
    tables = set(writable)
    for equation in _needed(jaxpr):
        name, operands = equation.primitive.name, equation.invars
        if name == "jit":
            if found := obstacle(equation.params["jaxpr"].jaxpr, elementwise):
                return found
            continue
        if name in _RESHAPES:
            known, rows = equation.params.get("dimensions") is None or name == "squeeze", []
        elif name in _READS:
            known, rows = _reads_one_slice(equation), [*operands[1:], *equation.outvars]
        elif name in _WRITES:
            known, rows = operands[0] in tables and operands[2].aval.size == 1, operands[1:]
            tables.add(equation.outvars[0])
        else:
            known, rows = name in elementwise or name in _ON_ROWS, [*operands, *equation.outvars]
        if not known:
            return f"it lacks the operation {name}"
        if not all(_is_row(atom.aval) for atom in rows):
            return f"it cannot apply {name} to more than one row of {MAX_ROW} entries"
    return None


def run(jaxpr: Any, inputs: Sequence[list[Any] | Table]) -> list[Any]:
    """Evaluates a jaxpr that has no `obstacle`. `inputs` start with its constants."""
    known: dict[Any, Any] = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def value(atom: Any) -> Any:
        return list(literal_value(atom).ravel()) if isinstance(atom, core.Literal) else known[atom]

    for equation in _needed(jaxpr):
        operands = list(map(value, equation.invars))
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            results = run(inner.jaxpr, [*(list(np.ravel(c)) for c in inner.consts), *operands])
        elif equation.primitive.name == "unstack":
            row, size = _entries(operands[0], equation.invars[0]), equation.outvars[0].aval.size
            results = [row[start : start + size] for start in range(0, len(row), size)]
        else:
            results = [_apply(equation, operands)]
        known.update(zip(equation.outvars, results))
    return list(map(value, jaxpr.outvars))


def variables_read(jaxpr: Any) -> set[Any]:
    atoms = itertools.chain(jaxpr.outvars, *(equation.invars for equation in _needed(jaxpr)))
    return {atom for atom in atoms if not isinstance(atom, core.Literal)}


def _needed(jaxpr: Any) -> Iterator[Any]:
    """The equations that the outputs depend on, in order."""
    wanted, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not wanted.isdisjoint(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            kept.append(equation)
    return reversed(kept)


def _is_row(array: Any) -> bool:
    shape = getattr(array, "shape", ())
    return 0 < math.prod(shape) == max(shape, default=1) <= MAX_ROW


def _reads_one_slice(equation: Any) -> bool:
    if equation.primitive.name == "dynamic_slice":
        return True
    numbers = equation.params["dimension_numbers"]
    one_index = equation.invars[1].aval.size == len(numbers.start_index_map)
    return one_index and not numbers.operand_batching_dims and equation.params["mode"].name != "FILL_OR_DROP"


def _entries(value: list[Any] | Table, atom: Any) -> list[Any]:
    return [value.load(i) for i in range(atom.aval.size)] if isinstance(value, Table) else value


def _apply(equation: Any, operands: list[Any]) -> Any:
    name, params = equation.primitive.name, equation.params
    if name in _RESHAPES or name == "stop_gradient":
        return operands[0]
    if name in _READS or name in _WRITES:
        return _access(equation, operands[0], list(map(_entries, operands[1:], equation.invars[1:])))
    rows, result = list(map(_entries, operands, equation.invars)), equation.outvars[0].aval
    if name == "iota":
        return list(np.indices(result.shape, result.dtype)[params["dimension"]].ravel())
    if name in ("concatenate", "stack"):
        return list(itertools.chain(*rows))
    if name == "convert_element_type":
        return [_convert(entry, result.dtype) for entry in rows[0]]
    if name == "broadcast_in_dim":
        return rows[0] * (result.size // len(rows[0]))
    if name not in _ON_ROWS:
        columns = zip(*(row * (result.size // len(row)) for row in rows))
        return [equation.primitive.bind(*column, **params) for column in columns]

    # The rest work along axes, and an axis of length 1 leaves the row as it is.
    row, shape = rows[0], equation.invars[0].aval.shape
    if name == "slice":
        cuts = map(
            slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape)
        )
        return [row[i] for i in np.arange(len(row)).reshape(shape)[tuple(cuts)].ravel()]
    if name == "cumsum":
        order = -1 if params["reverse"] else 1
        return (
            list(itertools.accumulate(row[::order], lax.add))[::order] if shape[params["axis"]] > 1 else row
        )
    groups = [row] if result.size == 1 else [[entry] for entry in row]
    if name in _FOLDS:
        return [functools.reduce(_FOLDS[name], group) for group in groups]
    return [_first_extreme(group, lax.gt if name == "argmax" else lax.lt, result.dtype) for group in groups]


def _first_extreme(row: list[Any], beats: Callable[[Any, Any], Any], dtype: Any) -> Any:
    best, index = row[0], dtype.type(0)
    for position, entry in enumerate(row[1:], 1):
        better = beats(entry, best)
        best, index = lax.select(better, entry, best), lax.select(better, dtype.type(position), index)
    return index


def _access(equation: Any, source: list[Any] | Table, others: list[list[Any]]) -> Any:
    """Reads a slice or writes an entry. As in XLA, an index past the end is moved back inside."""
    name, params, shape = equation.primitive.name, equation.params, equation.invars[0].aval.shape
    sizes = params.get("slice_sizes", (1,) * len(shape))
    if name == "dynamic_slice":
        starts = {axis: row[0] for axis, row in enumerate(others)}
    elif name == "gather":
        starts = dict(zip(params["dimension_numbers"].start_index_map, others[0]))
    else:
        starts = dict(zip(params["dimension_numbers"].scatter_dims_to_operand_dims, others[0]))
    first: Any = np.int32(0)
    for axis, start in starts.items():
        inside = lax.max(
            lax.min(lax.convert_element_type(start, np.int32), np.int32(shape[axis] - sizes[axis])),
            np.int32(0),
        )
        first = first + inside * np.int32(math.prod(shape[axis + 1 :]))

    if name in _WRITES:
        assert isinstance(source, Table)
        source.store(first, others[1][0] if name == "scatter" else source.load(first) + others[1][0])
        return source
    offsets = np.ravel_multi_index(tuple(np.indices(sizes)), shape).ravel().astype(np.int32)
    if isinstance(source, Table):
        return [source.load(first + offset) for offset in offsets]
    return [_choose(source, first + offset) for offset in offsets]


def _choose(row: list[Any], index: Any) -> Any:
    chosen = row[0]
    for position, entry in enumerate(row[1:], 1):
        chosen = lax.select(index == position, entry, chosen)
    return chosen
