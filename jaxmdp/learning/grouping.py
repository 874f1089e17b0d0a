"""How many seeds a CPU runs side by side. The choice changes the speed, and never a result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxmdp._core import hardware
from jaxmdp._core.xla import has_native_vector_loops
from jaxmdp.learning.process import Carry
from jaxmdp.learning.rewriting.program import Program


class Grouping(NamedTuple):
    size: int  # 1 runs each seed alone, without `vmap`
    is_native: bool  # whether XLA compiles the group's loop into one function


def grouping(program: Callable[[bool], Program], carry: Carry, num_seeds: int) -> Grouping:
    """`program(True)` is the step of a seed that stops by itself, and `carry` is one seed's shapes."""
    alone, in_cache = Grouping(1, False), Grouping(hardware.CPU_SEEDS, False)
    by_episode = carry.episodes is not None
    is_few = num_seeds <= hardware.SEEDS_ALONE
    step = program(by_episode and is_few)
    # Side by side, every seed would take a costly branch in every step.
    if step.branches:
        return alone
    if not step.is_scalar:
        return in_cache
    fitting = hardware.NATIVE_BYTES // _bytes(carry) // hardware.LANES * hardware.LANES
    if has_native_vector_loops():
        if fitting and num_seeds > 2:
            return Grouping(min(fitting, hardware.CPU_SEEDS), True)
        # Tables that leave the cache make a seed wait for memory, and seeds side by side share that wait.
        waits = _bytes(carry) > hardware.CACHE_BYTES and num_seeds >= hardware.LANES
        return alone if is_few and not waits else in_cache
    return alone if is_few or _bytes(carry) > hardware.LARGE_ARRAY_BYTES else in_cache


def padded_size(num_seeds: int) -> int:
    """A native loop is four times slower on a number of seeds that does not fill its vector registers."""
    return 4 if num_seeds <= 4 else num_seeds + -num_seeds % hardware.LANES


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
