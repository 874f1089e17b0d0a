"""Workarounds for XLA, each with the versions of JAX that need it. `pytrees.py` holds one more, for `jit`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmdp._core.hardware import on_cpu

T = TypeVar("T")


def maxima(*vectors: Array) -> tuple[Array, ...]:
    """The largest entry of each of several vectors, in one kernel.

    A NaN reaches the result. On a CPU, JAX 0.10's `max` and `min` pass over NaN in a large array.
    """
    lowest = (np.array(-np.inf, vectors[0].dtype),) * len(vectors)
    return lax.reduce(vectors, lowest, lambda xs, ys: tuple(map(lax.max, xs, ys)), (0,))


def sums(*vectors: Array) -> tuple[Array, ...]:
    """The sum of each of several vectors, in one kernel that also computes them."""
    zeros = (np.array(0, vectors[0].dtype),) * len(vectors)
    return lax.reduce(vectors, zeros, lambda xs, ys: tuple(map(lax.add, xs, ys)), (0,))


def full_precision(dtype: Any) -> Any:
    """For a product of matrices. By default a GPU rounds float32 inputs to 10 bits.

    On a CPU, JAX 0.12 answers `HIGHEST` with a routine that is up to ten times slower. So there we name float32's
    algorithm. Float64 is exact by default on every device, and XLA fails to compile some shapes if it is named.
    """
    if not on_cpu():
        return lax.Precision.HIGHEST
    return lax.Precision.DEFAULT if dtype == np.float64 else lax.DotAlgorithmPreset.F32_F32_F32


def computed_once(function: Callable[[], T], like: T) -> T:
    """Keeps a CPU from fusing `function` into each of its users. JAX 0.10 fuses across a barrier, but no branch."""
    return lax.cond(lax.optimization_barrier(True), function, lambda: like) if on_cpu() else function()


def stored(function: Callable[[], T], like: T) -> T:
    """`computed_once`, by a barrier where that is enough. A branch also keeps what leads to it from fusing."""
    return unfused(function()) if jax.__version_info__ >= (0, 12) else computed_once(function, like)


_FOLDABLE = 1024


def unfolded(x: Any) -> Any:
    """A model that a user's `jit` closes over is a constant, which XLA would spend minutes interpreting.

    JAX 0.10 to 0.12 need this.
    """
    return lax.optimization_barrier(x) if isinstance(x, jax.core.Tracer) and x.size > _FOLDABLE else x


def unfused(x: T) -> T:
    """Keeps XLA from rewriting the steps before and after as one, in JAX 0.10 to 0.12.

    It would merge the levels of a sum, cancel a rounding that we keep, repeat a sum for each of its users, or give
    a gather a layout that it must then copy.
    """
    return lax.optimization_barrier(x)


def has_native_vector_loops() -> bool:
    """From JAX 0.12, XLA compiles a loop over short vectors into one function too, if its arrays are small."""
    return jax.__version_info__ >= (0, 12)


def native_loop(loop: Callable[[Array, Array, Any], T], count: Array, arrays: Any) -> T:
    """`loop(0, count, arrays)`, which counts from the one to the other, compiled for a CPU into one function.

    In JAX 0.10, XLA does that by itself only if a turn touches under 1 kB, and otherwise dispatches each operation,
    at a tenth of the speed. The loop must hold scalar operations alone, so `vmap` must not reach it. The arrays
    must hold numbers, and none may be empty.
    """

    @jax.jit
    def native(count: Array, arrays: Any) -> T:
        # JAX 0.10 aborts the process if such a function ignores an argument, so the first index reads them all.
        touched = sum(x[(0,) * x.ndim].astype(np.int32) for x in jax.tree.leaves(arrays))
        return loop(lax.select(count < 0, touched, np.int32(0)), count, arrays)

    # The mark lands on the call that made these results.
    return set_xla_metadata(native(unfused(count), arrays), xla_cpu_small_call="true", inlineable="false")
