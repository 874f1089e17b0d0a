"""Branches, loops and whole solves that stay cheap under `vmap`."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core import hardware
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.indexing import take

T = TypeVar("T")


def select(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), if_true, if_false)


def over_axes(function: Callable[..., T], axes: Sequence[Collection[int]], depth: int) -> Callable[..., T]:
    """`vmap` over the first `depth` axes of a batch. For each argument, `axes` lists those that lead it."""
    for axis in reversed(range(depth)):
        function = jax.vmap(function, tuple(0 if axis in own else None for own in axes))
    return function


def when(condition: Array | bool, update: Callable[[T], T], value: T) -> T:
    """`update(value)` if the condition holds. Unlike `cond`, free under `vmap` if it holds nowhere."""
    if isinstance(condition, bool):
        return update(value) if condition else value
    return lax.cond(batch_max(condition), lambda x: select(condition, update(x), x), lambda x: x, value)


def sweeps_in_a_block() -> int:
    return 1 if on_cpu() else hardware.GPU_SWEEPS


@jax.named_scope("jaxmdp.sweeps")
def repeat(
    step: Callable[[T], T], value: T, count: Array | int, done: Callable[[T], Array] | None = None
) -> T:
    """Takes `count` steps, or fewer if `done`, which is asked once for each block of them."""
    if isinstance(count, int) and done is None:
        return lax.fori_loop(0, count, lambda _, x: step(x), value)
    block = sweeps_in_a_block()

    def goes_on(carry: tuple[Array, T]) -> Array:
        return (carry[0] < count) & (True if done is None else ~done(carry[1]))

    def take_step(_: Any, carry: tuple[Array, T]) -> tuple[Array, T]:
        taken, value = carry
        return taken + 1, step(value) if block == 1 else select(taken < count, step(value), value)

    # A gather cannot write over its input. Two steps in a turn swap two buffers, where one would copy.
    body = (
        functools.partial(take_step, 0)
        if block == 1
        else functools.partial(lax.fori_loop, 0, block, take_step, unroll=2)
    )
    return lax.while_loop(goes_on, body, (jnp.int32(0), value))[1]


@jax.custom_batching.custom_vmap
def batch_max(x: Array) -> Array:
    """Under `vmap`, the largest `x` of the batch. A branch or a loop that it steers then stays unbatched."""
    return x


batch_max.def_vmap(lambda _, __, x: (batch_max(x.max(0, initial=0)), False))


def _has_one_cpu_device() -> bool:
    """With several, the batch may be sharded over them, and a loop over it would gather it onto each."""
    return on_cpu() and jax.device_count() == 1


def in_blocks(function: Callable[..., T], scratch: int) -> Callable[..., T]:
    """Under `vmap`, a CPU runs this function on as many elements at a time as fit in its cache.

    A loop then reads memory once, and waits only for the slowest of its block. `scratch` counts the entries that
    one call works on besides its batched arguments. The function must not be differentiated.
    """
    if not _has_one_cpu_device():
        return function
    blocked = jax.custom_batching.custom_vmap(function)

    @blocked.def_vmap
    def _(count: int, batched: Any, *arguments: Any) -> tuple[T, Any]:
        flags = tuple(batched)
        own = sum(x.size for x, flag in zip(*map(jax.tree.leaves, (arguments, flags))) if flag)
        entries = max(own // max(count, 1), scratch, 1)
        together = jax.vmap(function, jax.tree.map(lambda flag: 0 if flag else None, flags))
        num_blocks = -(-count * entries // hardware.CACHE_ENTRIES)

        def part(cut: Callable[[Array], Array]) -> Any:
            return jax.tree.map(lambda x, flag: cut(x) if flag else x, arguments, flags)

        # Each branch stays ready for a `vmap` further out.
        if count and entries > hardware.LARGE_ELEMENT:
            results = lax.map(lambda i: blocked(*part(lambda x: take(x, i))), jnp.arange(count))
        elif num_blocks > 1:
            size = -(-count // num_blocks)
            run, starts = in_blocks(together, size * entries), jnp.arange(0, count, size)
            results = lax.map(lambda i: run(*part(lambda x: lax.dynamic_slice_in_dim(x, i, size))), starts)
            # A slice that would pass the end starts earlier, so the last block overlaps the one before it.
            results = jax.tree.map(
                lambda x: jnp.concatenate([lax.collapse(x[:-1], 0, 2), x[-1, -count % size :]]), results
            )
        else:
            results = in_blocks(together, count * entries)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return blocked
