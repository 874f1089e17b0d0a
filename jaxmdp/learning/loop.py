"""The compiled loop over seeds and steps, which every learner runs."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxmdp._core import hardware
from jaxmdp._core.capture import Captured
from jaxmdp._core.compiling import compiled
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.indexing import take
from jaxmdp.learning.result import LearningState
from jaxmdp.learning.step import Agent, Learner

T = TypeVar("T")


class Run(NamedTuple):
    """What differs between seeds. Every leaf starts with the keys' axes."""

    state: LearningState
    records: tuple[Any, Array]  # the user's, and the reward collected
    seed: Array  # each one's place among the keys, which picks its behaviour policy


class Plan(NamedTuple):
    """What the seeds share."""

    learner: Learner
    record: Captured | None
    record_steps: Array | np.ndarray

    def observe(self, agent: Agent) -> tuple[Any, Array]:
        return None if self.record is None else self.record(self.learner.estimate(agent)), agent.collected


def over_seeds(function: Callable[[Any, T], Any], shared: Any, seeds: T, rank: int, sharding: Any) -> Any:
    """Applies a function of one flat axis of seeds to `rank` axes of them, each device to its own."""

    def local(shared: Any, seeds: T) -> Any:
        shape = jax.tree.leaves(seeds)[0].shape[:rank]
        flat = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[rank:]), seeds)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), function(shared, flat))

    if sharding is not None:
        specs = {"in_specs": (PartitionSpec(), sharding.spec), "out_specs": sharding.spec}
        return jax.shard_map(local, mesh=sharding.mesh, check_vma=False, **specs)(shared, seeds)
    return local(shared, seeds)


def seed_sharding(key_data: Any) -> NamedSharding | None:
    """How the seeds are split over devices, if they are."""
    traced = isinstance(key_data, jax.core.Tracer)
    sharding = jax.typeof(key_data).sharding if traced else getattr(key_data, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[: key_data.ndim - 1]))


@functools.partial(compiled, static_argnames=("path", "sharding"))
def advance(plan: Plan, run: Run, begin: Any, end: Any, *, path: str, sharding: Any) -> Run:
    """Takes this call's steps from `begin` to `end`, and makes the records that fall due."""

    def in_blocks(shared: Any, run: Run) -> Run:
        count, whole = len(run.state.steps), functools.partial(_advance_block, shared, path)
        num_blocks = round(count / hardware.CPU_SEEDS) if on_cpu() else 1
        if num_blocks <= 1:
            return whole(run)

        # A block takes every n-th seed, so that seeds which XLA shards by itself stay on their devices.
        def split(x: Array) -> Array:
            return (
                pad_seeds(x, num_blocks)
                .reshape(-(-count // num_blocks), num_blocks, *x.shape[1:])
                .swapaxes(0, 1)
            )

        def join(x: Array) -> Array:
            return x.swapaxes(0, 1).reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:count]

        return jax.tree.map(join, lax.map(whole, jax.tree.map(split, run)))

    return over_seeds(in_blocks, (plan, begin, end), run, run.state.steps.ndim, sharding)


def pad_seeds(x: Array, multiple: int) -> Array:
    """Repeats the last seed until their number is a multiple."""
    return jnp.concatenate([x, jnp.repeat(x[-1:], -len(x) % multiple, 0)])


def _advance_block(shared: tuple[Plan, Array, Array], path: str, run: Run) -> Run:
    plan, begin, end = shared
    due = jnp.asarray(plan.record_steps)
    if not len(due):
        return run._replace(state=_take_steps(plan.learner, run.state, run.seed, end - begin, path))
    # A record at step 0 belongs to the first segment.
    first = jnp.where(begin == 0, 0, (due <= begin).sum(dtype=jnp.int32))
    last = (due <= end).sum(dtype=jnp.int32)

    def to_next_record(index: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        (state, records, seed), done = carry
        stop = jnp.where(index < last, take(due, jnp.minimum(index, len(due) - 1)), end)
        state = _take_steps(plan.learner, state, seed, stop - done, path)
        # The last turn may stop before its record is due. The next segment overwrites what it writes.
        seen = jax.vmap(plan.observe)(state.agent)
        records = jax.tree.map(lambda curve, x: curve.at[:, index].set(x, mode="drop"), records, seen)
        return Run(state, records, seed), stop

    return lax.fori_loop(first, last + 1, to_next_record, (run, begin))[0]


def _take_steps(
    learner: Learner, state: LearningState, seed: Array, count: Array, path: str
) -> LearningState:
    """Takes `count` steps, drawing their noise a chunk at a time."""
    chunk = (
        hardware.CPU_STEPS if on_cpu() else hardware.KERNEL_STEPS if path == "kernel" else hardware.GPU_STEPS
    )
    chunk = max(1, min(chunk, hardware.MOST_NOISE // max(len(state.steps), 1)))
    key = state.key[:, 0], state.key[:, 1]

    def take_chunk(index: Array, agents: Agent) -> Agent:
        steps = state.steps[None] + (index * chunk + jnp.arange(chunk, dtype=jnp.int32))[:, None]
        noise = jax.vmap(jax.vmap(learner.noise), (None, 0, None))(key, steps, seed)
        take_steps = _kernel_steps if path == "kernel" else scan_steps
        return take_steps(learner, agents, noise, jnp.minimum(chunk, count - index * chunk))

    with jax.named_scope("jaxmdp.chunk"):
        agents = lax.fori_loop(jnp.int32(0), -(-count // chunk), take_chunk, state.agent)
    return LearningState(state.key, state.steps + count, agents)


def scan_steps(learner: Learner, agents: Agent, noise: Any, count: Array) -> Agent:
    """Takes the first `count` steps of `noise`, which is `[chunk, seeds]`. The kernel must match this."""
    step = jax.vmap(learner.step)

    @jax.named_scope("jaxmdp.last_steps")
    def some_steps(agents: Agent) -> Agent:
        return lax.fori_loop(
            jnp.int32(0), count, lambda i, a: step(a, jax.tree.map(lambda x: take(x, i), noise)), agents
        )

    @jax.named_scope("jaxmdp.steps")
    def all_steps(agents: Agent) -> Agent:
        return lax.scan(lambda a, x: (step(a, x), None), agents, noise)[0]

    # A GPU waits for the host at each turn of a loop of unknown length, so full chunks get a fixed length.
    if on_cpu():
        return some_steps(agents)
    return lax.cond(count == len(jax.tree.leaves(noise)[0]), all_steps, some_steps, agents)


@jax.custom_jvp
def _kernel_steps(learner: Learner, agents: Agent, noise: Any, count: Array) -> Agent:
    # Importing Pallas takes longer than importing all the rest.
    from jaxmdp.learning.kernel import kernel_steps

    # Under `jit` the device is unknown until lowering, and the user may have placed the run on the CPU.
    return lax.platform_dependent(learner, agents, noise, count, cuda=kernel_steps, default=scan_steps)


_kernel_steps.defjvp(lambda primals, tangents: jax.jvp(scan_steps, primals, tangents))
