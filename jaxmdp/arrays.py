"""Array operations that every layer shares."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxmdp.compiling import compiled as compiled

T = TypeVar("T")

MAX_INT32 = 2**31 - 1
_SUM_WIDTH = 8
_SHORT_ROW, _LONG_ROW, _SEARCHED_BLOCK = 8, 32, 16
with jax.core.eval_context():
    _EAGER = core.get_opaque_trace_state()


def float_type() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)


def in_float64() -> bool:
    return float_type() == np.float64


def unit_roundoff(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) / 2


def is_traced(tree: Any) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(tree))))


def is_abstract(tree: Any) -> bool:
    """Whether its numbers are unknown, as under `jit` or `vmap`. Under plain `grad` they are traced, but known."""
    traced = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    return bool(traced) and is_traced(lax.stop_gradient(traced))


def is_tracing() -> bool:
    """Whether a compiled call that is made now will be traced, even if its arguments are concrete."""
    return core.get_opaque_trace_state() != _EAGER


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def contract(subscripts: str, *operands: Array) -> Array:
    """An einsum at full precision: by default a GPU rounds float32 products to 10 bits."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def take(table: Array, index: Any) -> Array:
    """`table[index]` for indices that are known to be in range."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _flat_view(table: Array, indices: tuple[Array, ...]) -> tuple[Array, Any]:
    """One flat index gathers and scatters faster, where it fits."""
    if table.size > MAX_INT32:
        return table, indices
    flat = indices[0]
    for index, length in zip(indices[1:], table.shape[1:]):
        flat = flat * length + index
    return table.ravel(), flat


def lookup(table: Array, *indices: Array) -> Array:
    """Single entries of a table."""
    return take(*_flat_view(table, indices))


def add_at(table: Array, indices: tuple[Array, ...], amounts: Array) -> Array:
    """Adds to single entries, which are known to be in range."""
    flat, places = _flat_view(table, indices)
    return (
        flat.at[places]
        .add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)
        .reshape(table.shape)
    )


def pick(table: Array, actions: Array) -> Array:
    """Each state's entry of an `[S, A]` table at that state's action."""
    return lookup(table, jnp.arange(len(table), dtype=jnp.int32), actions)


def choose_rows(table: Array, actions: Array) -> Array:
    """`[n, S, 1, width]` from `[n, S, A, width]`, at each state's action."""
    count, num_states, num_actions, width = table.shape
    if count * num_states * num_actions > MAX_INT32:
        return jnp.take_along_axis(table, actions[None, :, None, None], 2, mode="promise_in_bounds")
    rows = (
        jnp.arange(count * num_states, dtype=jnp.int32).reshape(count, -1) * num_actions + actions[None]
    ).ravel()
    flat = table.reshape(-1, width) if width > 1 else table.ravel()
    # Gathered straight into axes of length 1, the result gets a layout that XLA then copies.
    return lax.optimization_barrier(take(flat, rows)).reshape(count, num_states, 1, width)


def magnitude(x: Array) -> Array:
    """The largest absolute entry. Like `maxima`, it keeps NaN."""
    return jnp.maximum(*maxima(x.ravel(), -x.ravel()))


def maxima(*vectors: Array) -> tuple[Array, ...]:
    """The largest entry of each of several vectors, in one kernel.

    A NaN reaches the result. On a CPU, JAX 0.10's `max` and `min` pass over NaN in a large array.
    """
    lowest = (np.array(-np.inf, vectors[0].dtype),) * len(vectors)
    return lax.reduce(vectors, lowest, lambda xs, ys: tuple(map(lax.max, xs, ys)), (0,))


def _fold_columns(combine: Callable[[Array, Array], Array], x: Array) -> Array:
    """Written out, a few columns fuse into one pass. A CPU's reduction is ten times as slow on such short rows."""
    return functools.reduce(combine, [x[..., i] for i in range(x.shape[-1])])


def row_sum(x: Array) -> Array:
    return _fold_columns(jnp.add, x) if x.shape[-1] <= _SHORT_ROW else x.sum(-1)


@jax.custom_jvp
def row_max(x: Array) -> Array:
    """At a tie its derivative is that of the first entry, where `max` would share it among them."""
    return _fold_columns(jnp.maximum, x) if x.shape[-1] <= _SHORT_ROW else x.max(-1)


@row_max.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    first = row_argmax(primals[0])[..., None] == jnp.arange(primals[0].shape[-1], dtype=jnp.int32)
    return row_max(*primals), row_sum(jnp.where(first, tangents[0], 0))


def row_argmax(x: Array) -> Array:
    """The first of each row's largest entries. A CPU's argmax is slow, so in a long row it searches one block."""
    if x.shape[1] <= _LONG_ROW or not on_cpu():
        return lax.argmax(x, 1, jnp.int32)
    padded = jnp.pad(x, [(0, 0), (0, -x.shape[1] % _SEARCHED_BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(len(x), -1, _SEARCHED_BLOCK)
    best = lax.argmax(blocks.max(2), 1, jnp.int32)
    searched = take(blocks, (jnp.arange(len(x), dtype=jnp.int32), best))
    return best * _SEARCHED_BLOCK + lax.argmax(searched, 1, jnp.int32)


def split_last_axis(x: Array, pieces: int, multiple: int = 1) -> Array:
    """Reshapes `[..., n]` to `[..., pieces, width]`, padding with zeros to the least width that is a `multiple`."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % (pieces * multiple))])
    return padded.reshape(*x.shape[:-1], pieces, -1)


def accurate_sum(x: Array) -> Array:
    """Sums the last axis as a tree, so that no term meets more than `sum_depth` roundings."""
    while x.shape[-1] > 2 * _SUM_WIDTH:
        # The barrier keeps XLA from merging the levels back into one long sum.
        x = lax.optimization_barrier(split_last_axis(x, _SUM_WIDTH).sum(-2))
    return row_sum(x)


def kahan_add(total: Array, remainder: Array, term: Array) -> tuple[Array, Array]:
    """Adds to a running total and keeps what rounding took: in float32, small late terms would vanish."""
    term += remainder
    new_total = total + term
    return new_total, term - (new_total - total)


def two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding took (Knuth)."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def sum_depth(length: int) -> int:
    if length <= 2 * _SUM_WIDTH:
        return length - 1
    return _SUM_WIDTH - 1 + sum_depth(-(-length // _SUM_WIDTH))


@jax.custom_jvp
def stand_in(x: Array, usable: Array, substitute: Any) -> Array:
    """`x` where usable, else a harmless number.

    Unlike `where` it lets derivatives through, so a failure's NaN still reaches the input at fault.
    """
    return jnp.where(usable, x, substitute)


stand_in.defjvps(lambda tangent, result, *_: jnp.broadcast_to(tangent, result.shape), None, None)


def computed_once(function: Callable[[], Array], like: Array) -> Array:
    """Keeps a CPU from fusing `function` into each of its users. JAX 0.10 fuses across a barrier, but no branch."""
    return lax.cond(lax.optimization_barrier(True), function, lambda: like) if on_cpu() else function()


def partial_jvp(function: Callable[[T], Any], primal: T, tangent: T) -> Any:
    """The tangent of `function(primal)` inside a `custom_jvp` rule with symbolic zeros.

    Leaves that are not being differentiated stay constants, and cost nothing.
    """
    leaves, structure = jax.tree.flatten(primal)
    moving = {
        position: leaf
        for position, leaf in enumerate(jax.tree.leaves(tangent))
        if not isinstance(leaf, jax.custom_derivatives.SymbolicZero) and leaf.dtype != jax.dtypes.float0
    }

    def of_moving(values: dict[int, Array]) -> Any:
        return function(jax.tree.unflatten(structure, [values.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({position: leaves[position] for position in moving},), (moving,))[1]
