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
from jaxmdp._core.xla import native_loop
from jaxmdp.learning.process import Carry, Clock, Process
from jaxmdp.learning.rewriting.ordering import in_order, needs_order
from jaxmdp.learning.rewriting.program import Program
from jaxmdp.learning.rewriting.tables import Carried


class Seeds(NamedTuple):
    """Every leaf starts with the seeds' axes."""

    key: Array
    number: Array  # its place among the keys
    carry: Carry

    def clock(self, step: Array) -> Clock:
        return Clock((self.key[..., 0], self.key[..., 1]), step, self.number)


def shapes_of(tree: Any, skipped_axes: int = 0) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x)[skipped_axes:], jnp.result_type(x)), tree)


def step_until(shared: tuple[Process, Array], carry: Carry, clock: Clock) -> Carry:
    """A seed that has finished its episodes waits for the others."""
    process, stop = shared
    after = process.step(carry, clock)
    return after if carry.episodes is None else select(process.goes_on(carry, stop), after, carry)


def program_of(process: Process, carry: Carry, alone: bool = False) -> Program:
    """`carry` is one seed's shapes. A seed that runs `alone` stops by itself."""
    word: Any = np.uint32(0)
    index: Any = np.int32(0)
    step = (lambda shared, *rest: shared[0].step(*rest)) if alone else step_until
    return Program.of(
        step, (process, index), carry, Clock((word, word), index, index), hardware.UNROLLED_ENTRIES
    )


def take_steps(program: Program, way: str, process: Process, seeds: Seeds, done: Array, stop: Array) -> Seeds:
    """From `done` to `stop` of this call's steps or episodes, drawing the noise a chunk at a time."""
    constants, structure = program.constants((process, stop)), jax.tree.structure(seeds.carry)
    most = hardware.MOST_NOISE // max(len(seeds.key) * program.noise_size, 1)
    chunk, by_episode = max(1, min(hardware.chunk_steps(way), most)), seeds.carry.episodes is not None
    # Whether to go on depends on neither the agent nor the model.
    rules: Any = None, None, None, process.episode_limit, process.forbidden, process.shape
    goes_on = jax.tree_util.Partial(_goes_on, Process(*rules), stop)
    steps: Any = _kernel_steps if way == "kernel" else scan_steps
    if way == "alone":
        seeds = jax.tree.map(lambda x: x[0], seeds)
        steps = functools.partial(_steps_alone, goes_on, structure)
    else:
        goes_on = jax.vmap(goes_on)

    def take_chunk(carry: Carry, count: Array) -> Carry:
        noise = draw_noise(program, constants, seeds._replace(carry=carry), chunk)
        after = jax.tree.unflatten(structure, steps(program, constants, jax.tree.leaves(carry), noise, count))
        return after if by_episode else after._replace(steps=carry.steps + count)

    def counted_chunk(index: Array, carry: Carry) -> Carry:
        return take_chunk(carry, jnp.minimum(chunk, stop - done - index * chunk))

    with jax.named_scope("jaxmdp.chunk"):
        if by_episode:
            whole_chunk = functools.partial(take_chunk, count=jnp.int32(chunk))
            carry = lax.while_loop(lambda carry: goes_on(carry).any(), whole_chunk, seeds.carry)
        else:
            carry = lax.fori_loop(jnp.int32(0), -((done - stop) // chunk), counted_chunk, seeds.carry)
    seeds = seeds._replace(carry=carry)
    return jax.tree.map(lambda x: x[None], seeds) if way == "alone" else seeds


def _goes_on(process: Process, stop: Array, carry: Carry) -> Any:
    return carry.episodes is None or process.goes_on(carry, stop)


def draw_noise(program: Program, constants: list[Array], seeds: Seeds, count: int) -> list[Array]:
    """That of the next steps, as `[count, seeds]`, or `[count]` for a seed alone."""
    draw: Any = functools.partial(program.noise, constants)
    draw = jax.vmap(draw) if seeds.number.ndim else draw
    return jax.vmap(lambda n: draw(seeds.clock(seeds.carry.steps + n)))(jnp.arange(count, dtype=jnp.int32))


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
    goes_on: Any,
    structure: Any,
    program: Program,
    constants: list[Array],
    arrays: list[Array],
    noise: list[Array],
    count: Array,
) -> list[Array]:
    """The same for one seed, without `vmap`. Its branches stay branches, and its loop can be native."""

    def loop(first: Array, count: Array, given: Any) -> list[Array]:
        goes_on, constants, arrays, noise = given

        def turn(at: tuple[Array, Carried]) -> tuple[Array, Carried]:
            step = functools.partial(_turn, program, constants, at[1], [take(x, at[0]) for x in noise])
            ordered = program.is_scalar and needs_order((constants, arrays))
            return at[0] + 1, in_order(step, at[0] >> 31) if ordered else step()

        def has_more(at: tuple[Array, Carried]) -> Array:
            return (at[0] < count) & goes_on(structure.unflatten(at[1].arrays))

        return lax.while_loop(has_more, turn, (first, Carried.of(arrays, program.results)))[1].settled()

    given = goes_on, constants, arrays, noise
    return native_loop(loop, count, given) if program.is_scalar else loop(jnp.int32(0), count, given)


def _kernel_steps(program: Program, *arguments: Any) -> list[Array]:
    # Importing Pallas takes longer than importing all the rest.
    from jaxmdp.learning.kernel import kernel_steps

    # Under `jit` the device is unknown until lowering, and the user may have placed the run on the CPU.
    ways = {"cuda": kernel_steps, "default": scan_steps}
    return lax.platform_dependent(
        *arguments, **{name: functools.partial(f, program) for name, f in ways.items()}
    )
