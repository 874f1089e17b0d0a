"""An agent's steps inside one Mosaic GPU kernel, with a thread for each seed.

The kernel holds no logic of its own. It runs the step's `Program` entry by entry, on tables that stay in memory.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxmdp._core import hardware
from jaxmdp._core.floats import in_float64
from jaxmdp._core.jaxprs import interpret, literal_value, needed
from jaxmdp.learning.gpu import threads
from jaxmdp.learning.rewriting import entries
from jaxmdp.learning.rewriting.entries import Entries, each, entries_of
from jaxmdp.learning.rewriting.operations import ARITHMETIC, REARRANGING, is_small
from jaxmdp.learning.rewriting.program import Program
from jaxmdp.learning.rewriting.tables import Writes

# What a thread can do to a number.
_OPERATIONS = {
    *ARITHMETIC,
    *threads.OPERATIONS,
    *("abs", "sign", "round", "clamp", "exp", "exp2", "log", "logistic", "tanh", "sin", "cos", "erf"),
    *("square", "integer_pow", "rsqrt", "bitcast_convert_type", "add_any"),
}
# Of those, the ones that it cannot do to this kind of number.
_EXCEPTIONS = {("rem", "f"), ("mulhi", "i"), ("select_n", "i"), ("select_n", "u")}
_MOST_OPERATIONS = 3000
_TYPES = [np.dtype(code) for code in ("?", "u4", "i4", "f4")]


def obstacle(program: Program) -> str | None:
    """What keeps the kernel from running this step, if anything does."""
    if in_float64():
        return "it works in float32, and float64 is enabled"
    if any(x.size > hardware.UNROLLED_ENTRIES for x in program.results if not isinstance(x, Writes)):
        return "it takes one transition a step, and changes a few entries of each large array"
    equations, read = needed(program.in_turn, look_inside=False)
    if len(equations) > _MOST_OPERATIONS:
        return f"the step has {len(equations):,} operations, which would take too long to compile"
    for equation in [*equations, *(x for x in program.in_turn.eqns if x.effects)]:
        name = equation.primitive.name
        if name not in _OPERATIONS | REARRANGING | {"dynamic_slice"}:
            return f"it lacks the operation {equation.params.get('name', name)}"
        first = [atom.aval.dtype for atom in equation.invars[:1]]
        if (name, *(x.kind for x in first if x in _TYPES)) in _EXCEPTIONS:
            return f"it lacks the operation {name} on {first[0]}"
        operands = () if name == "dynamic_slice" else equation.invars
        if not is_small(*operands, *equation.outvars) and not _is_view(equation):
            return f"it cannot apply {name} to more than {hardware.UNROLLED_ENTRIES} entries"
    return next((f"it has no {x.aval.dtype}" for x in read if x.aval.dtype not in _TYPES), None)


def _is_view(equation: Any) -> bool:
    return equation.primitive.name == "reshape" and not equation.params["dimensions"]


@dataclasses.dataclass(frozen=True)
class Table:
    """Each thread's array, as a row of a reference."""

    ref: Any
    row: Array
    shape: tuple[int, ...]
    dtype: Any

    def load(self, place: Sequence[Any]) -> Array:
        return _convert(threads.load(self.ref, self.row, self._column(place)), self.dtype)

    def store(self, place: Sequence[Any], value: Array, is_active: Array) -> None:
        threads.store(self.ref, self.row, self._column(place), _convert(value, self.ref.dtype), is_active)

    def read(self, starts: Sequence[Any], sizes: Sequence[int]) -> Entries:
        places = ([i + offset for i, offset in zip(starts, offsets)] for offsets in np.ndindex(*sizes))
        return entries_of(map(self.load, places), sizes)

    @functools.cached_property
    def entries(self) -> Entries:
        return self.read([0] * len(self.shape), self.shape)

    def _column(self, place: Sequence[Any]) -> Array:
        return threads.in_each(
            sum((i * math.prod(self.shape[axis + 1 :]) for axis, i in enumerate(place)), np.int32(0))
        )


def _entries(x: Table | Entries) -> Entries:
    return x.entries if isinstance(x, Table) else x


def _convert(x: Array, dtype: Any) -> Array:
    """Mosaic has no conversion to or from a single bit, so those compare and select."""
    if x.dtype == dtype or bool not in (x.dtype, dtype):
        return x.astype(dtype)
    one, zero = (threads.in_each(np.dtype(x.dtype if x.dtype != bool else dtype).type(n)) for n in (1, 0))
    return lax.select(x, one, zero) if x.dtype == bool else x != zero


def _apply(equation: Any, operands: list[Table | Entries]) -> list[Table | Entries]:
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    if name == "dynamic_slice":
        return [_slice(operands[0], [_entries(x).item() for x in operands[1:]], result.shape)]
    if _is_view(equation) and isinstance(operands[0], Table):
        return [dataclasses.replace(operands[0], shape=result.shape)]
    arrays = list(map(_entries, operands))
    if name in REARRANGING:
        return [each(threads.in_each, x) for x in entries.rearranged(name, params, arrays, result)]
    if name in threads.OPERATIONS:
        return [each(functools.partial(threads.apply, name), *arrays)]
    if name == "convert_element_type":
        return [each(functools.partial(_convert, dtype=result.dtype), *arrays)]
    return [each(functools.partial(equation.primitive.bind, **params), *arrays)]


def _slice(table: Table | Entries, starts: list[Array], sizes: tuple[int, ...]) -> Entries:
    """The rewriting has already moved the starts inside."""
    if isinstance(table, Table):
        return table.read(starts, sizes)
    found = table[tuple(map(slice, sizes))]
    for corner in np.ndindex(*(n - size + 1 for n, size in zip(table.shape, sizes))):
        is_here = functools.reduce(lax.bitwise_and, (x == i for x, i in zip(starts, corner)))
        block = table[tuple(slice(i, i + size) for i, size in zip(corner, sizes))]
        found = each(functools.partial(lax.select, is_here), block, found)
    return found


def _literal(atom: Any) -> Entries:
    value = literal_value(atom)
    return entries_of(map(threads.in_each, value.flat), value.shape)


def _run_seeds(program: Program, refs: Any, inputs: Any, seed: Array, is_active: Array) -> None:
    """Takes each thread's steps. The noise has a row for each step and seed."""
    (constants, rows, noise, count), jaxpr, num_seeds = inputs, program.in_turn, refs[0].shape[0]
    avals, zero = iter(atom.aval for atom in jaxpr.invars), threads.in_each(np.int32(0))

    def table(ref: Any, row: Array, aval: Any) -> Table:
        return Table(ref, row, aval.shape, aval.dtype)

    shared: list[Any] = [
        table(ref, zero if row is None else threads.load(row, seed, zero), aval)
        for ref, row, aval in zip(constants, rows, avals)
    ]
    # Single numbers are read once, before the loop.
    shared = [x if x.shape or x.ref is None else x.entries for x in shared]
    own, drawn = [table(ref, seed, aval) for ref, aval in zip(refs, avals)], list(avals)
    # A table that is only written to stays in memory, and any other array in registers.
    held = {i: list(own[i].entries.flat) for i, x in enumerate(program.results) if not isinstance(x, Writes)}

    def step(index: Array, held: dict[int, list[Array]]) -> dict[int, list[Array]]:
        carry = [
            entries_of(held[i], x.shape) if i in held else dataclasses.replace(x) for i, x in enumerate(own)
        ]
        words = [table(ref, index * num_seeds + seed, aval) for ref, aval in zip(noise, drawn)]
        views = [dataclasses.replace(x) if isinstance(x, Table) else x for x in shared]
        flat = interpret(jaxpr, [*views, *carry, *words], _apply, _literal)
        results = program.as_results(list(map(_entries, flat)))
        for i in sorted(set(range(len(own))) - held.keys()):
            for place, values in results[i].items:
                for along in np.ndindex(values.shape):
                    offsets = iter(along)
                    at = [next(offsets) if x is None else x.item() for x in place]
                    own[i].store(at, values[along], is_active)
        return {i: list(results[i].flat) for i in held}

    for i, values in lax.fori_loop(np.int32(0), count[0], step, held).items():
        for place, value in zip(np.ndindex(own[i].shape), values):
            own[i].store(place, value, is_active)


def kernel_steps(
    program: Program, constants: list[Array], arrays: list[Array], noise: list[Array], count: Array
) -> list[Array]:
    """The same steps as the scan's."""
    read = needed(program.in_turn, look_inside=False)[1]
    shared = [jnp.asarray(x) if atom in read else None for x, atom in zip(constants, program.in_turn.invars)]
    return _joining(program)(shared, [None] * len(shared), arrays, noise, count)


def _joining(program: Program) -> Any:
    """Under `vmap`, the batch joins the seeds in one launch. Each seed reads its row of a constant that varies."""
    steps = jax.custom_batching.custom_vmap(functools.partial(_launched, program))

    @steps.def_vmap
    def _(size: int, batched: Any, constants: Any, rows: Any, arrays: Any, noise: Any, count: Array) -> Any:
        def joined(axis: int, x: Array, is_batched: bool) -> Array:
            x = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)

        rows, arrays = jax.tree.map(functools.partial(joined, 0), (rows, arrays), tuple(batched[1:3]))
        noise = jax.tree.map(functools.partial(joined, 1), noise, batched[3])
        element = jnp.arange(size, dtype=jnp.int32).repeat(len(arrays[0]) // max(size, 1))
        for i in itertools.compress(itertools.count(), batched[0]):
            held = constants[i].size // max(size * program.in_turn.invars[i].aval.size, 1)
            rows[i] = element * held + (0 if rows[i] is None else rows[i])
        results = steps(constants, rows, arrays, noise, count)
        return [x.reshape(size, len(x) // max(size, 1), *x.shape[1:]) for x in results], [True] * len(results)

    return steps


def _launched(
    program: Program, constants: Any, rows: Any, arrays: list[Array], noise: list[Array], count: Array
) -> list[Array]:
    if not (num_seeds := len(arrays[0])):
        return list(arrays)
    # The threads of a warp wait for each other's loads. So few seeds spread out, and leave most threads idle.
    in_a_warp = min(1 << ((num_seeds - 1) // hardware.GPU_WARPS).bit_length(), threads.WARP)
    in_a_block = in_a_warp * threads.BLOCK // threads.WARP
    needed_blocks = -(-num_seeds // in_a_block)
    num_blocks = min(needed_blocks, hardware.GPU_BLOCKS)

    def run_block(first: Array, refs: Any, inputs: Any) -> None:
        @pl.loop(0, -(-needed_blocks // num_blocks))
        def _(wave: Array) -> None:
            thread = threads.numbers()
            warp, lane = thread >> (threads.WARP - 1).bit_length(), thread & (threads.WARP - 1)
            # An idle thread reads what an active one does, and writes nothing.
            seed = (wave * num_blocks + first) * in_a_block + warp * in_a_warp + (lane & (in_a_warp - 1))
            is_active = (lane < in_a_warp) & (seed < num_seeds)
            _run_seeds(program, refs, inputs, jnp.minimum(seed, num_seeds - 1), is_active)

    def as_rows(x: Array | None, atom: Any) -> Array | None:
        return (
            None
            if x is None
            else x.astype(np.int32 if x.dtype == bool else x.dtype).reshape(-1, atom.aval.size)
        )

    atoms = iter(program.in_turn.invars)
    constants, words, drawn = ([as_rows(x, next(atoms)) for x in part] for part in (constants, arrays, noise))
    rows = [None if x is None else x[:, None] for x in rows]
    words = threads.launch(run_block, num_blocks, words, (constants, rows, drawn, count.reshape(1)))
    return [x.reshape(like.shape).astype(like.dtype) for x, like in zip(words, arrays)]
