"""The compiled loop over seeds and records, which every agent runs."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxmdp._core.capture import Captured
from jaxmdp._core.compiling import compiled
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.indexing import take
from jaxmdp.learning.grouping import Grouping, grouping, padded_size
from jaxmdp.learning.process import Carry, Process
from jaxmdp.learning.stepping import Seeds, program_of, shapes_of, take_steps

T = TypeVar("T")
# From a process, its seeds, and how much of this call is done and is to be done, to the seeds then.
Stepper = Callable[[Process, Seeds, Array, Array], Seeds]


class Run(NamedTuple):
    """What differs between seeds. Every leaf starts with the keys' axes."""

    seeds: Seeds
    records: tuple[Any, Array]  # the user's, and the reward collected

    @property
    def shape(self) -> tuple[int, ...]:
        return self.seeds.number.shape


class Plan(NamedTuple):
    """What the seeds share."""

    process: Process
    record: Captured | None
    due: Array | np.ndarray  # the steps or the episodes after which to record

    def observe(self, carry: Carry) -> tuple[Any, Array]:
        seen = None if self.record is None else self.record(self.process.agent.view(carry.memory))
        return seen, carry.collected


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
    """Takes this call's steps or episodes from `begin` to `end`, and makes the records that fall due."""
    carry = shapes_of(run.seeds.carry, len(run.shape))
    program = functools.cache(functools.partial(program_of, plan.process, carry))
    by_episode = carry.episodes is not None

    def in_groups(group: Grouping, shared: Any, run: Run) -> Run:
        if group.size == 1:
            stepper = functools.partial(take_steps, program(by_episode), "alone")
        else:
            stepper = functools.partial(take_steps, program(False), path)
        return _in_groups(stepper, group, shared, run)

    def choose(batch: int, shared: Any, run: Run) -> Run:
        """A `vmap` outside, of `batch` elements, counts as more seeds. It must never reach a seed that runs alone."""
        count = run.shape[0]
        if path == "kernel" or not on_cpu() or not batch * count:
            return advance_block(functools.partial(take_steps, program(False), path), shared, run)
        group = grouping(program, carry, batch * count)
        if batch > 1 and group.size > 1:
            return in_groups(group._replace(is_native=False), shared, run)
        mapped = jax.custom_batching.custom_vmap(functools.partial(in_groups, group))
        mapped.def_vmap(functools.partial(choose_for_batch, batch))
        return mapped(shared, run)

    def choose_for_batch(batch: int, count: int, flags: Any, *arguments: Any) -> tuple[Run, Any]:
        flags, each = tuple(flags), functools.partial(choose, batch * count)

        def element(index: Array) -> Run:
            return each(*jax.tree.map(lambda x, flag: take(x, index) if flag else x, arguments, flags))

        num_seeds = batch * count * arguments[1].shape[-1]
        if count == 1 or (count and grouping(program, carry, num_seeds).size == 1):
            results = lax.map(element, jnp.arange(count))
        else:
            results = jax.vmap(each, jax.tree.map(lambda flag: 0 if flag else None, flags))(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return over_seeds(functools.partial(choose, 1), (plan, begin, end), run, len(run.shape), sharding)


def pad_seeds(x: Array, multiple: int) -> Array:
    """Repeats the last seed until their number is a multiple."""
    return jnp.concatenate([x, jnp.repeat(x[-1:], -len(x) % multiple, 0)])


def _in_groups(stepper: Stepper, group: Grouping, shared: Any, run: Run) -> Run:
    count, whole = run.shape[0], functools.partial(advance_block, stepper, shared)
    num_groups = -(-count // group.size)
    size = -(-count // num_groups)
    size = padded_size(size) if group.is_native else size
    if (num_groups, size) == (1, count):
        return whole(run)

    # A group takes every n-th seed, so that seeds which XLA shards by itself stay on their devices.
    def split(x: Array) -> Array:
        return pad_seeds(x, size * num_groups).reshape(size, num_groups, *x.shape[1:]).swapaxes(0, 1)

    def join(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(size * num_groups, *x.shape[2:])[:count]

    return jax.tree.map(join, lax.map(whole, jax.tree.map(split, run)))


def advance_block(stepper: Stepper, shared: tuple[Plan, Array, Array], run: Run) -> Run:
    plan, begin, end = shared
    due = jnp.asarray(plan.due)
    if not len(due):
        return run._replace(seeds=stepper(plan.process, run.seeds, begin, end))
    # A record at step 0 belongs to the first segment.
    first = jnp.where(begin == 0, 0, (due <= begin).sum(dtype=jnp.int32))
    last = (due <= end).sum(dtype=jnp.int32)

    def to_next_record(index: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        (seeds, records), done = carry
        stop = jnp.where(index < last, take(due, jnp.minimum(index, len(due) - 1)), end)
        seeds = stepper(plan.process, seeds, done, stop)
        # The last turn may stop before its record is due. The next segment overwrites what it writes.
        seen = jax.vmap(plan.observe)(seeds.carry)
        records = jax.tree.map(lambda curve, x: curve.at[:, index].set(x, mode="drop"), records, seen)
        return Run(seeds, records), stop

    return lax.fori_loop(first, last + 1, to_next_record, (run, begin))[0]
