"""Taking a block of seeds to its next stop: side by side, one alone, or in the GPU kernel."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core import hardware
from jaxmdp._core.batching import select
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.indexing import take
from jaxmdp._core.xla import counted_while, native_while
from jaxmdp.learning.process import Carry, Clock, Process
from jaxmdp.learning.rewriting.program import Program
from jaxmdp.learning.rewriting.tables import Carried


class Seeds(NamedTuple):
    """Every leaf starts with the seeds' axes."""

    key: Array
    index: Array
    carry: Carry

    def clock(self, step: Array) -> Clock:
        return Clock((self.key[..., 0], self.key[..., 1]), step, self.index)


def shapes_of(tree: Any, skipped_axes: int = 0) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x)[skipped_axes:], jnp.result_type(x)), tree)


def step_until(shared: tuple[Process, Array], carry: Carry, clock: Clock) -> Carry:
    """A seed that has finished its episodes waits for the others."""
    process, stop = shared
    after = process.step(carry, clock)
    return after if carry.episodes is None else select(process.goes_on(carry, stop), after, carry)


def program_of(process: Process, carry: Carry, alone: bool = False) -> Program:
    """`carry` is one seed's shapes. A seed that runs `alone` stops by itself."""
    word, index = np.uint32(0), np.int32(0)
    step = (lambda shared, *rest: shared[0].step(*rest)) if alone else step_until
    return Program.of(
        step, (process, index), carry, Clock((word, word), index, index), hardware.UNROLLED_ENTRIES
    )


def take_steps(program: Program, way: str, process: Process, seeds: Seeds, done: Array, stop: Array) -> Seeds:
    """From `done` to `stop` of this call's steps or episodes, drawing the noise a chunk at a time."""
    constants, structure = program.constants((process, stop)), jax.tree.structure(seeds.carry)
    most = hardware.MOST_NOISE // max(len(seeds.key) * program.noise_size, 1)
    chunk = max(1, min(hardware.chunk_steps(way), most))
    by_episode = seeds.carry.episodes is not None

    def take_chunk(carry: Carry, count: Array) -> Carry:
        noise = draw_noise(program, constants, seeds._replace(carry=carry), chunk)
        arrays = jax.tree.leaves(carry)
        if way == "alone":
            arrays = _steps_alone(program, structure, (process, stop), constants, arrays, noise, count)
        else:
            arrays = (_kernel_steps if way == "kernel" else scan_steps)(
                program, constants, arrays, noise, count
            )
        after = structure.unflatten(arrays)
        return after if by_episode else after._replace(steps=carry.steps + count)

    with jax.named_scope("jaxmdp.chunk"):
        if by_episode:
            goes_on = jax.vmap(lambda carry: process.goes_on(carry, stop))
            carry = lax.while_loop(
                lambda carry: goes_on(carry).any(),
                lambda carry: take_chunk(carry, jnp.int32(chunk)),
                seeds.carry,
            )
        else:
            count = stop - done
            carry = lax.fori_loop(
                jnp.int32(0),
                -(-count // chunk),
                lambda i, carry: take_chunk(carry, jnp.minimum(chunk, count - i * chunk)),
                seeds.carry,
            )
    return seeds._replace(carry=carry)


def draw_noise(program: Program, constants: list[Array], seeds: Seeds, count: int) -> list[Array]:
    """That of each seed's next steps, as `[count, seeds]`."""
    steps = seeds.carry.steps[None] + jnp.arange(count, dtype=jnp.int32)[:, None]
    draw = jax.vmap(functools.partial(program.noise, constants))
    return jax.vmap(lambda step: draw(seeds.clock(step)))(steps)


def _turn(program: Program, constants: list[Array], carried: Carried, noise: list[Array]) -> Carried:
    arrays = carried.settled()
    return Carried.after(arrays, program.step(constants, arrays, noise))


def scan_steps(
    program: Program, constants: list[Array], arrays: list[Array], noise: list[Array], count: Array
) -> list[Array]:
    """Takes the first `count` steps of `noise`, which is `[chunk, seeds]`. The kernel must match this."""
    turn = jax.vmap(functools.partial(_turn, program, constants))

    @jax.named_scope("jaxmdp.last_steps")
    def some_steps(carried: Carried) -> Carried:
        return lax.fori_loop(jnp.int32(0), count, lambda i, x: turn(x, [take(n, i) for n in noise]), carried)

    @jax.named_scope("jaxmdp.steps")
    def all_steps(carried: Carried) -> Carried:
        return lax.scan(lambda x, drawn: (turn(x, drawn), None), carried, noise)[0]

    carried = jax.vmap(lambda arrays: Carried.of(arrays, program.results))(arrays)
    # A GPU waits for the host at each turn of a loop of unknown length, so full chunks get a fixed length.
    if on_cpu() or not noise:
        return jax.vmap(Carried.settled)(some_steps(carried))
    return jax.vmap(Carried.settled)(lax.cond(count == len(noise[0]), all_steps, some_steps, carried))


def _steps_alone(
    program: Program,
    structure: Any,
    shared: tuple[Process, Array],
    constants: list[Array],
    arrays: list[Array],
    noise: list[Array],
    count: Array,
) -> list[Array]:
    """The same for a block of one seed, without `vmap`. Its branches stay branches, and it can be native."""

    def goes_on(given: Any, carried: Carried) -> Any:
        carry = structure.unflatten(carried.arrays)
        return carry.episodes is None or given[0][0].goes_on(carry, given[0][1])

    def turn(given: Any, index: Array, carried: Carried) -> Carried:
        return _turn(program, given[1], carried, [take(x, index) for x in given[2]])

    start = Carried.of([x[0] for x in arrays], program.results)
    # Whether to go on depends on neither the agent nor the model.
    process = Process(None, None, None, shared[0].episode_limit, shared[0].forbidden, shared[0].shape)
    given = (process, shared[1]), constants, [x[:, 0] for x in noise]
    end = (native_while if program.is_scalar else counted_while)(goes_on, turn, given, start, count)
    return [x[None] for x in end.settled()]


def _kernel_steps(program: Program, *arguments: Any) -> list[Array]:
    # Importing Pallas takes longer than importing all the rest.
    from jaxmdp.learning.kernel import kernel_steps

    # Under `jit` the device is unknown until lowering, and the user may have placed the run on the CPU.
    ways = {"cuda": kernel_steps, "default": scan_steps}
    return lax.platform_dependent(
        *arguments, **{name: functools.partial(f, program) for name, f in ways.items()}
    )
