"""What Pallas lacks for a thread to run a seed: loads and stores at its own index, and some arithmetic."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, math, memref, scf, vector

# The threads of a block, and of a warp, whose threads take each instruction together.
BLOCK, WARP = 128, 32
_LAYOUT = plgpu.Layout.WG_STRIDED((BLOCK,), vec_size=1)
# Those of JAX's primitives that Mosaic lacks, on one JAX or on all.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("floor", "ceil", "sqrt", "expm1", "log1p")},
    "pow": math.powf,
    "mulhi": lambda x, y: arith.MulUIExtendedOp(x, y).high,
}


def in_each(x: Any) -> Array:
    """A number for each thread of the block."""
    return x if jnp.ndim(x) else plgpu.layout_cast(jnp.full((BLOCK,), x), _LAYOUT)


def numbers() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=_LAYOUT)


def _own(array: Any) -> Any:
    """The running thread's entry."""
    return vector.extract(array.registers.item(), [], ir.DenseI64ArrayAttr.get([0]))


def _place(*indices: Any) -> list[Any]:
    # Kept apart, a row and a column can address more entries than 32 bits count.
    return [arith.index_castui(ir.IndexType.get(), index) for index in indices]


def _each_its_own(function: Callable[..., Any], dtype: Any, refs: tuple[Any, ...], *arrays: Array) -> Array:
    """`function(*refs, *numbers)` writes MLIR for one thread."""
    kinds = *[plgpu.RefType()] * len(refs), *[_LAYOUT] * len(arrays)
    is_signed = None if dtype.kind == "f" else dtype.kind == "i"

    @plgpu.inline_mgpu(arg_types=kinds, return_type=plgpu.ShapeDtypeStruct((BLOCK,), dtype, _LAYOUT))
    def inline(_: Any, *operands: Any) -> Any:
        result, like = function(*operands[: len(refs)], *map(_own, operands[len(refs) :])), operands[-1]
        registers = np.empty_like(like.registers)
        registers.flat[0] = vector.broadcast(ir.VectorType.get((1,), result.type), result)
        return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=is_signed)

    return inline(*refs, *arrays)


def apply(name: str, *arrays: Array) -> Array:
    """One of `OPERATIONS`."""
    return _each_its_own(OPERATIONS[name], arrays[0].dtype, (), *(x.astype(arrays[0].dtype) for x in arrays))


def load(table: Any, row: Array, column: Array) -> Array:
    return _each_its_own(
        lambda table, *at: memref.load(table, _place(*at)), table.dtype, (table,), row, column
    )


def store(table: Any, row: Array, column: Array, value: Array, is_active: Array) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[_LAYOUT] * 4))
    def scatter(_: Any, table: Any, row: Any, column: Any, value: Any, is_active: Any) -> None:
        branch: Any = scf.IfOp(_own(is_active))  # type: ignore[call-arg, unused-ignore]
        with ir.InsertionPoint(branch.then_block):
            memref.store(_own(value), table, _place(_own(row), _own(column)))
            scf.yield_([])

    scatter(table, row, column, value, is_active)


def launch(run_block: Callable[..., None], num_blocks: int, arrays: Any, inputs: Any) -> Any:
    """Calls `run_block(block, arrays, inputs)` on references, and returns the arrays, which it changes in place."""

    @pl.run_state
    def in_place(arrays: Any) -> None:
        pl.kernel(
            lambda arrays, inputs: run_block(lax.axis_index("block"), arrays, inputs),
            out_type=(),
            mesh=plgpu.Mesh(grid=(num_blocks,), grid_names=("block",)),
            # The default lowering does not show a thread its own registers.
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(arrays, inputs)

    return in_place(arrays)
