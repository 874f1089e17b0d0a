"""Running the loop from a plain call: in short segments, so that it can report progress and be interrupted."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._core import hardware
from jaxmdp._core.compiling import compiled
from jaxmdp._core.floats import in_float64
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.memory import cores
from jaxmdp._core.progress import in_segments, progress_bar
from jaxmdp._core.tracing import is_traced
from jaxmdp.learning.loop import Plan, Run, advance, pad_seeds

_SEGMENT_SECONDS = 0.25
# The first segment is this many updates, or reads this many table entries, whichever is less.
_FIRST_UPDATES, _FIRST_ENTRIES = 2**20, 2**28


def drive(plan: Plan, run: Run, num_steps: int, *, path: str, sharding: Any, progress: bool) -> Run:
    segment = functools.partial(advance, plan, path=path, sharding=sharding)
    shape = run.state.steps.shape
    num_seeds, entries = max(math.prod(shape), 1), max(run.state.agent.q.size, 1)
    length = max(1, min(_FIRST_UPDATES // num_seeds, _FIRST_ENTRIES // entries))
    # XLA runs a sequential loop on one core, so each core gets some of the seeds and a call of its own.
    shares = num_seeds // hardware.SEEDS_FOR_A_THREAD if on_cpu() and sharding is None else 1
    num_parts = min(cores(), shares) if shares > 1 else 1
    if (num_parts == 1 and num_steps <= length and not progress) or is_traced((plan, run)):
        return segment(run, np.int32(0), np.int32(num_steps))

    parts = _split(run, num_parts) if num_parts > 1 else [run]
    if num_parts > 1 or not num_steps:
        # This compiles once for all threads, and makes any record of step 0.
        parts = [segment(part, np.int32(0), np.int32(0)) for part in parts]

    with ThreadPoolExecutor(len(parts)) as pool, progress_bar(progress, "steps", num_steps) as show:

        def take_segment(done: int, length: int) -> int:
            work = functools.partial(_wait_for, segment, in_float64(), done, done + length)
            parts[:] = pool.map(work, parts) if len(parts) > 1 else map(work, parts)
            show(done + length)
            return done + length

        in_segments(take_segment, num_steps, length, _SEGMENT_SECONDS)
    return _join(parts, shape) if num_parts > 1 else parts[0]


def _wait_for(segment: Callable[..., Run], x64: bool, begin: int, end: int, run: Run) -> Run:
    # A thread does not inherit its caller's setting.
    with jax.enable_x64(x64):
        return jax.block_until_ready(segment(run, np.int32(begin), np.int32(end)))


@functools.partial(compiled, static_argnums=1)
def _split(run: Run, num_parts: int) -> list[Run]:
    steps = run.state.steps
    flat = jax.tree.map(lambda x: pad_seeds(x.reshape(steps.size, *x.shape[steps.ndim :]), num_parts), run)
    return [jax.tree.map(lambda x, i=i: jnp.split(x, num_parts)[i], flat) for i in range(num_parts)]


@functools.partial(compiled, static_argnums=1)
def _join(parts: list[Run], shape: tuple[int, ...]) -> Run:
    return jax.tree.map(
        lambda *xs: jnp.concatenate(xs)[: math.prod(shape)].reshape(shape + xs[0].shape[1:]), *parts
    )
