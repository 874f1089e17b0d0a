"""Sums and maxima that are fast on short rows and accurate on long ones."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.xla import maxima, unfused

# The terms that one level of a tree of sums adds up.
_SUM_WIDTH = 8
# Rows up to the first length are folded by hand, and those past the second avoid `argmax`.
_SHORT_ROW, _LONG_ROW, _EXACT_IN_FLOAT32 = 8, 32, 2**24


def magnitude(x: Array) -> Array:
    """The largest absolute entry. Like `maxima`, it keeps NaN."""
    return jnp.maximum(*maxima(x.ravel(), -x.ravel()))


def _fold_columns(combine: Callable[[Array, Array], Array], x: Array) -> Array:
    """Written out, a few columns fuse into one pass. A CPU's reduction is ten times as slow on such short rows."""
    return functools.reduce(combine, jnp.unstack(x, axis=-1))


def row_sum(x: Array) -> Array:
    return _fold_columns(jnp.add, x) if x.shape[-1] <= _SHORT_ROW else x.sum(-1)


@jax.custom_jvp
def row_max(x: Array) -> Array:
    """At a tie its derivative is that of the first entry, where `max` would share it among them."""
    return _fold_columns(jnp.maximum, x) if x.shape[-1] <= _SHORT_ROW else x.max(-1)


@row_max.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    first = jax.nn.one_hot(row_argmax(primals[0]), primals[0].shape[-1], dtype=bool)
    return row_max(*primals), row_sum(jnp.where(first, tangents[0], 0))


def row_argmax(x: Array) -> Array:
    """The first of each row's largest entries. A CPU's argmax is slow, so a long row takes two plain reductions."""
    x, length = lax.stop_gradient(x), x.shape[1]
    if not _LONG_ROW < length <= _EXACT_IN_FLOAT32 or not on_cpu():
        return lax.argmax(x, 1, jnp.int32)
    first = jnp.where(
        x == x.max(1, keepdims=True), lax.broadcasted_iota(jnp.float32, x.shape, 1), length
    ).min(1)
    # A row finds no match if it holds NaN, or if XLA has computed it twice and rounded it differently.
    return when((first == length).any(), lambda _: lax.argmax(x, 1, jnp.int32), first.astype(jnp.int32))


def split_last_axis(x: Array, pieces: int, multiple: int = 1) -> Array:
    """Reshapes `[..., n]` to `[..., pieces, width]`, padding with zeros to the least width that is a `multiple`."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % (pieces * multiple))])
    return padded.reshape(*x.shape[:-1], pieces, -1)


def accurate_sum(x: Array) -> Array:
    """Sums the last axis as a tree, so that no term meets more than `sum_depth` roundings."""
    while x.shape[-1] > 2 * _SUM_WIDTH:
        # XLA would otherwise merge the levels back into one long sum.
        x = unfused(split_last_axis(x, _SUM_WIDTH).sum(-2))
    return row_sum(x)


def sum_depth(length: int) -> int:
    if length <= 2 * _SUM_WIDTH:
        return length - 1
    return _SUM_WIDTH - 1 + sum_depth(-(-length // _SUM_WIDTH))
