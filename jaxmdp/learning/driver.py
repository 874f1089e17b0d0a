"""Running the loop from a plain call: in short segments, so that it can report progress and be interrupted."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._core.compiling import compiled
from jaxmdp._core.floats import in_float64
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.memory import cores
from jaxmdp._core.progress import in_segments, progress_bar
from jaxmdp._core.tracing import is_traced, is_tracing
from jaxmdp.learning.derivatives import advance_differentiably
from jaxmdp.learning.loop import Plan, Run, advance, pad_seeds
from jaxmdp.learning.stepping import program_of, shapes_of

_SEGMENT_SECONDS, _ENTRY_SECONDS = 0.25, 4e-8
# The first segment is this many updates, or reads this many table entries, whichever is less.
_FIRST_UPDATES, _FIRST_ENTRIES = 2**20, 2**28


def drive(plan: Plan, run: Run, count: int, *, path: str, sharding: Any, progress: bool) -> Run:
    """Takes `count` steps, or episodes if the run keeps those."""
    if is_traced((plan, run)):
        return advance_differentiably(plan, run, count, path, sharding)
    segment = functools.partial(advance, plan, path=path, sharding=sharding)
    shape, carry = run.shape, run.seeds.carry
    num_seeds, by_episode = max(math.prod(shape), 1), carry.episodes is not None
    entries = max(sum(x.size for x in jax.tree.leaves(carry.memory)), 1)
    length = 1 if by_episode else max(1, min(_FIRST_UPDATES // num_seeds, _FIRST_ENTRIES // entries))
    # A segment copies the memory, so it must be long enough to pay for that.
    seconds = max(_SEGMENT_SECONDS, _ENTRY_SECONDS * entries * on_cpu())
    if seconds > _SEGMENT_SECONDS and not by_episode and _takes_scalar_steps(plan, run):
        length = max(length, entries // num_seeds)
    # XLA runs a sequential loop on one core, so each core gets some of the seeds and a call of its own.
    threads = num_seeds > 1 and on_cpu() and sharding is None
    num_parts = min(cores(), num_seeds) if threads else 1
    if (num_parts == 1 and count <= length and not progress) or is_tracing():
        return segment(run, np.int32(0), np.int32(count))

    parts = _split(run, num_parts) if num_parts > 1 else [run]
    if num_parts > 1 or not count:
        # This compiles once for all threads. A run of no steps still makes any record of step 0.
        begun = 1 if count else len(parts)
        parts[:begun] = [segment(part, np.int32(0), np.int32(0)) for part in parts[:begun]]

    unit = "episodes" if by_episode else "steps"
    with ThreadPoolExecutor(len(parts)) as pool, progress_bar(progress, unit, count) as show:

        def take_segment(done: int, length: int) -> int | None:
            work = functools.partial(_wait_for, segment, in_float64(), done, done + length)
            parts[:] = pool.map(work, parts) if len(parts) > 1 else map(work, parts)
            show(done + length)
            return None if any(_fell_short(part, done + length) for part in parts) else done + length

        in_segments(take_segment, count, length, seconds)
    return _join(parts, shape) if num_parts > 1 else parts[0]


def _takes_scalar_steps(plan: Plan, run: Run) -> bool:
    return program_of(plan.process, shapes_of(run.seeds.carry, len(run.shape))).is_scalar


def _fell_short(run: Run, count: int) -> bool:
    """Whether a seed failed before the end of these episodes. The call will raise, so the rest need not go on."""
    episodes = run.seeds.carry.episodes
    return episodes is not None and bool((episodes.finished < count).any())


def _wait_for(segment: Callable[..., Run], x64: bool, begin: int, end: int, run: Run) -> Run:
    # A thread does not inherit its caller's setting.
    with jax.enable_x64(x64):
        return jax.block_until_ready(segment(run, np.int32(begin), np.int32(end)))


@functools.partial(compiled, static_argnums=1)
def _split(run: Run, num_parts: int) -> list[Run]:
    count, rank = math.prod(run.shape), len(run.shape)
    flat = jax.tree.map(lambda x: pad_seeds(x.reshape(count, *x.shape[rank:]), num_parts), run)
    return [jax.tree.map(lambda x, i=i: jnp.split(x, num_parts)[i], flat) for i in range(num_parts)]


@functools.partial(compiled, static_argnums=1)
def _join(parts: list[Run], shape: tuple[int, ...]) -> Run:
    return jax.tree.map(
        lambda *xs: jnp.concatenate(xs)[: math.prod(shape)].reshape(shape + xs[0].shape[1:]), *parts
    )
