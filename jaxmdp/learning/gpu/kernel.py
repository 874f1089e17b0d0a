"""An agent's step inside one Mosaic GPU kernel: a warp for each seed, with its memory in the GPU's shared memory.

The kernel holds no logic of its own. It runs the step's `Program`, entry by entry.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmdp._core import hardware
from jaxmdp._core.floats import in_float64
from jaxmdp._core.jaxprs import needed
from jaxmdp.learning.rewriting.entries import convert
from jaxmdp.learning.rewriting.operations import ARITHMETIC, is_small
from jaxmdp.learning.rewriting.program import Program
from jaxmdp.learning.rewriting.tables import Writes
from jaxmdp.learning.rewriting.unroll import Unroller
from jaxmdp.learning.world import Carry

WARPS = 4
# The 128 threads of a block copy this many words at a time.
_COPY_WIDTH = 512
_WORDS = np.dtype(np.float32), np.dtype(np.int32)
# How a `Program` reads a few entries of an array.
_READING = {"dynamic_slice", "reshape", "squeeze", "slice", "unstack"}


def _word(dtype: Any) -> np.dtype:
    return _WORDS[not jnp.issubdtype(dtype, jnp.floating)]


@dataclasses.dataclass(frozen=True)
class Table:
    """An array that stays in memory: a slice of a flat reference, which is updated in place."""

    ref: Any
    start: Any
    shape: tuple[int, ...]
    dtype: Any

    def load(self, index: Any) -> Any:
        return convert(self.ref[self.start + index], self.dtype)

    def store(self, index: Any, value: Any) -> None:
        self.ref[self.start + index] = convert(value, self.ref.dtype)

    def read(self, place: Sequence[Any]) -> Any:
        return self.load(self.index(place))

    def reshape(self, shape: tuple[int, ...]) -> "Table":
        return dataclasses.replace(self, shape=shape)

    def index(self, place: Sequence[Any]) -> Any:
        return sum(
            (i * np.int32(math.prod(self.shape[axis + 1 :])) for axis, i in enumerate(place)), np.int32(0)
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a seed's carry lies: its arrays side by side, in words of two types."""

    program: Program
    arrays: list[Any]  # shapes

    def fields(self, word: np.dtype) -> list[int]:
        return [i for i, array in enumerate(self.arrays) if _word(array.dtype) == word]

    def width(self, word: np.dtype) -> int:
        """The words of each seed, rounded up so that a block's are whole copies."""
        used, unit = sum(self.arrays[i].size for i in self.fields(word)), _COPY_WIDTH // WARPS
        return -(-used // unit) * unit

    def run_seed(self, memory: Any, slot: Any, inputs: tuple[Any, ...], first: Any, count: Any) -> None:
        """Takes `count` steps on the carry at `slot` of `memory`, with the noise from step `first` on.

        `inputs` holds a flat reference for each constant that is read, one for each part of the noise, and this
        seed's row of each constant.
        """
        jaxpr, tables = self.program.in_turn, {}
        for ref, word in zip(memory, _WORDS):
            offsets = itertools.accumulate((self.arrays[i].size for i in self.fields(word)), initial=0)
            for i, offset in zip(self.fields(word), offsets):
                array = self.arrays[i]
                tables[i] = Table(ref, slot * self.width(word) + offset, array.shape, array.dtype)

        def read(ref: Any, step: Any, aval: Any) -> Any:
            table = Table(ref, step * aval.size, aval.shape, aval.dtype)
            return table if aval.shape or ref is None else table.load(0)

        constants = [read(ref, row, atom.aval) for ref, row, atom in zip(inputs[0], inputs[2], jaxpr.invars)]
        drawn = jaxpr.invars[len(constants) + len(tables) :]

        def step(index: Any, scalars: dict[int, Any]) -> dict[int, Any]:
            noise = [read(ref, first + index, atom.aval) for ref, atom in zip(inputs[1], drawn)]
            carry = [
                convert(scalars[i], table.dtype) if i in scalars else table
                for i, table in sorted(tables.items())
            ]
            flat = Unroller(for_kernel=True).step(jaxpr, [*constants, *carry, *noise], range(0))
            results = self.program.as_results(flat)
            for i in sorted(tables.keys() - scalars.keys()):
                for place, value in results[i].items:
                    tables[i].store(tables[i].index(place), value)
            return {i: jnp.asarray(convert(results[i], x.dtype)) for i, x in scalars.items()}

        scalars = {
            i: convert(table.load(0), _word(table.dtype)) for i, table in tables.items() if not table.shape
        }
        for i, value in lax.fori_loop(np.int32(0), count, step, scalars).items():
            tables[i].store(0, value)


def obstacle(program: Program, carry: Carry, shared_memory: int) -> str | None:
    """What keeps the kernel from running this step, if anything does. `carry` is one seed's shapes."""
    if in_float64():
        return "it works in float32, and float64 is enabled"
    layout, jaxpr = Layout(program, jax.tree.leaves(carry)), program.in_turn
    used = WARPS * sum(layout.width(word) * word.itemsize for word in _WORDS)
    if used > shared_memory:
        return f"the tables of {WARPS} seeds take {used:,} bytes, which is too much for shared memory"
    if any(x.shape and not isinstance(result, Writes) for x, result in zip(layout.arrays, program.results)):
        return "it takes one transition a step, and changes a few entries of each array"
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name not in ARITHMETIC | _READING:
            return f"it lacks the operation {equation.params.get('name', name)}"
        if (name, equation.invars[0].aval.dtype.kind) in (("rem", "f"), ("select_n", "i"), ("select_n", "u")):
            return f"it lacks the operation {name} on {equation.invars[0].aval.dtype}"
        operands = () if name == "dynamic_slice" else equation.invars
        if not is_small(*operands, *equation.outvars) and (
            name != "reshape" or equation.params["dimensions"]
        ):
            return f"it cannot apply {name} to more than {hardware.UNROLLED_ENTRIES} entries"
    for variable in _variables_read(jaxpr):
        if variable.aval.dtype not in (bool, np.uint32, *_WORDS):
            return f"it has no {variable.aval.dtype}"
    return None


def _variables_read(jaxpr: Any) -> set[Any]:
    return needed(jaxpr, look_inside=False)[1]


def kernel_steps(
    program: Program, constants: list[Array], arrays: list[Array], noise: list[Array], count: Array
) -> list[Array]:
    """The same steps as the scan's."""
    read = _variables_read(program.in_turn)
    shared = [jnp.asarray(x) if atom in read else None for x, atom in zip(constants, program.in_turn.invars)]
    return _joining(program)(shared, [None] * len(shared), arrays, [x.swapaxes(0, 1) for x in noise], count)


def _joining(program: Program) -> Any:
    """Under `vmap`, the batch joins the seeds in one launch. Each seed reads its row of a constant that varies."""
    steps = jax.custom_batching.custom_vmap(functools.partial(_launched, program))

    @steps.def_vmap
    def _(size: int, batched: Any, constants: Any, rows: Any, *rest: Any) -> Any:
        def joined(x: Array, is_batched: bool) -> Array:
            return lax.collapse(x if is_batched else jnp.broadcast_to(x, (size, *x.shape)), 0, 2)

        rows, arrays, noise = jax.tree.map(joined, (rows, *rest[:2]), tuple(batched[1:4]))
        element = jnp.arange(size, dtype=jnp.int32).repeat(len(arrays[0]) // max(size, 1))
        for i in itertools.compress(itertools.count(), batched[0]):
            held = constants[i].size // max(size * program.in_turn.invars[i].aval.size, 1)
            rows[i] = element * held + (0 if rows[i] is None else rows[i])
        results = steps(constants, rows, arrays, noise, rest[2])
        return [x.reshape(size, len(x) // max(size, 1), *x.shape[1:]) for x in results], [True] * len(results)

    return steps


def _launched(
    program: Program, constants: Any, rows: Any, arrays: list[Array], noise: list[Array], count: Array
) -> list[Array]:
    arrays, num_seeds, chunk = list(arrays), len(arrays[0]), noise[0].shape[1] if noise else 0
    if not num_seeds:
        return arrays
    layout = Layout(program, [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in arrays])

    def pack(word: np.dtype) -> Array:
        rows = jnp.concatenate(
            [arrays[i].reshape(num_seeds, -1).astype(word) for i in layout.fields(word)], 1
        )
        rows = jnp.pad(rows, ((0, -num_seeds % WARPS), (0, layout.width(word) - rows.shape[1])))
        return rows.reshape(-1, WARPS * layout.width(word))

    def as_words(x: Any) -> Array:
        x = jnp.ravel(jnp.asarray(x))
        return x if x.dtype.itemsize == 4 else x.astype(jnp.int32)

    def run_seed(memory: Any, slot: Any, seed: Any, inputs: Any, count: Any) -> None:
        # The last block may have warps to spare.
        own, steps = (
            lax.min(seed, np.int32(num_seeds - 1)),
            lax.select(seed < num_seeds, count[0], np.int32(0)),
        )
        rows = [np.int32(0) if ref is None else ref[own] for ref in inputs[2]]
        layout.run_seed(memory, slot, (*inputs[:2], rows), own * chunk, steps)

    inputs = jax.tree.map(as_words, (constants, noise, rows))
    for word, packed in zip(_WORDS, launch(run_seed, tuple(map(pack, _WORDS)), inputs, count.reshape(1))):
        words, offset = packed.reshape(-1, layout.width(word))[:num_seeds], 0
        for i in layout.fields(word):
            size = layout.arrays[i].size
            arrays[i] = words[:, offset : offset + size].reshape(arrays[i].shape).astype(arrays[i].dtype)
            offset += size
    return arrays


def launch(run_seed: Callable[..., None], packed: tuple[Array, ...], inputs: Any, count: Array) -> Any:
    """Copies each row of `packed` to a block's shared memory, lets each warp run its seed, and copies back."""

    def kernel(sources: Any, inputs: Any, count: Any, *refs: Any) -> None:
        results, memory, block = refs[: len(packed)], refs[len(packed) :], lax.axis_index("block")
        for source, tables in zip(sources, memory):
            _copy(source.at[block], tables)

        # Scalar stores have no barrier between warps, so no two warps touch the same word.
        @plgpu.warp_map
        def _(warp: Any) -> None:
            run_seed(memory, warp, block * WARPS + warp, inputs, count)

        for tables, result in zip(memory, results):
            _copy(tables, result.at[block])

    return plgpu.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in packed),
        grid=(len(packed[0]),),
        grid_names=("block",),
        scratch_types=[plgpu.SMEM(x.shape[1:], x.dtype) for x in packed],
        # The default lowering has no scalar loads at warp level.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(packed, inputs, count)


def _copy(source: Any, target: Any) -> None:
    @pl.loop(0, source.shape[0] // _COPY_WIDTH)
    def _(piece: Any) -> None:
        words = pl.ds(piece * _COPY_WIDTH, _COPY_WIDTH)
        target[words] = source[words]
