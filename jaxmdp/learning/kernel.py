"""The learning step inside one Mosaic GPU kernel: a warp for each seed, with its tables in shared memory.

The kernel holds no logic of its own. It runs the jaxpr of `Learner.step`, entry by entry.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmdp._core import hardware
from jaxmdp._core.floats import in_float64
from jaxmdp.learning import unroll
from jaxmdp.learning.step import Agent, Learner
from jaxmdp.learning.unroll import Table

WARPS = 4
# The 128 threads of a block copy this many words at a time.
_COPY_WIDTH = 512
_WORDS = np.dtype(np.float32), np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class Program:
    """The step of one seed. Its inputs are what the seeds share, then the agent, then the noise."""

    jaxpr: Any
    shared: list[Any]
    agent: list[Any]  # shapes

    @classmethod
    def of(cls, learner: Learner, agent: Agent) -> "Program":
        noise = jax.eval_shape(Learner.noise, learner, (np.uint32(0),) * 2, np.int32(0))
        closed = jax.make_jaxpr(type(learner).step)(learner, agent, noise)
        return cls(closed.jaxpr, [*closed.consts, *jax.tree.leaves(learner)], jax.tree.leaves(agent))

    @property
    def variables(self) -> list[Any]:
        return [*self.jaxpr.constvars, *self.jaxpr.invars]

    def fields(self, word: np.dtype) -> list[int]:
        """The agent's leaves that are packed side by side in words of this type."""
        return [i for i, leaf in enumerate(self.agent) if leaf.dtype == word]

    def width(self, word: np.dtype) -> int:
        """The words of each seed, rounded up so that a block's are whole copies."""
        needed, unit = sum(self.agent[i].size for i in self.fields(word)), _COPY_WIDTH // WARPS
        return -(-needed // unit) * unit

    def run_seed(self, memory: Any, slot: Any, inputs: dict[int, Any], first: Any, count: Any) -> None:
        """Takes `count` steps on the tables at `slot` of `memory`, with the noise from `first` on.

        `inputs` holds a flat reference for each variable that is read and is not the agent's.
        """
        variables, places = self.variables, {}
        for ref, word in zip(memory, _WORDS):
            offsets = itertools.accumulate((self.agent[i].size for i in self.fields(word)), initial=0)
            for i, offset in zip(self.fields(word), offsets):
                places[i] = Table(ref, slot * self.width(word) + offset, word)
        registers = [i for i, leaf in enumerate(self.agent) if not leaf.shape]

        def read(position: int, start: Any) -> Any:
            if position not in inputs:
                return None
            table = Table(inputs[position], start, variables[position].aval.dtype)
            return table if variables[position].aval.shape else [table.load(0)]

        shared = [read(position, np.int32(0)) for position in range(len(self.shared))]

        def step(index: Any, carried: dict[int, Any]) -> dict[int, Any]:
            agent = [[carried[i]] if i in carried else places[i] for i in range(len(self.agent))]
            noise = [read(p, first + index) for p in range(len(shared) + len(agent), len(variables))]
            results = unroll.run(self.jaxpr, [*shared, *agent, *noise])
            return {i: jnp.asarray(results[i][0]) for i in registers}

        carried = lax.fori_loop(np.int32(0), count, step, {i: places[i].load(0) for i in registers})
        for i, value in carried.items():
            places[i].store(0, value)


def obstacle(learner: Learner, agent: Agent) -> str | None:
    """What keeps the kernel from running this learner, if anything does. `agent` is one seed's shapes."""
    if type(learner) is not Learner:
        return "it takes one transition a step"
    if in_float64():
        return "it works in float32, and float64 is enabled"
    program = Program.of(learner, agent)
    needed = WARPS * sum(program.width(word) * word.itemsize for word in _WORDS)
    if needed > hardware.SHARED_MEMORY_BYTES:
        return f"the tables of {WARPS} seeds take {needed:,} bytes, which is too much for shared memory"
    tables = [v for v, leaf in zip(program.variables[len(program.shared) :], program.agent) if leaf.shape]
    return unroll.obstacle(program.jaxpr, unroll.ARITHMETIC, tables)


def kernel_steps(learner: Learner, agents: Agent, noise: Any, count: Array) -> Agent:
    """The same as `scan_steps`."""
    leaves, structure = jax.tree.flatten(agents)
    num_seeds, chunk = len(leaves[0]), len(noise.transition)
    if not num_seeds:
        return agents
    program = Program.of(learner, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), agents))

    def pack(word: np.dtype) -> Array:
        rows = jnp.concatenate([leaves[i].reshape(num_seeds, -1) for i in program.fields(word)], 1)
        rows = jnp.pad(rows, ((0, -num_seeds % WARPS), (0, program.width(word) - rows.shape[1])))
        return rows.reshape(-1, WARPS * program.width(word))

    def as_words(x: Any) -> Array:
        x = jnp.ravel(jnp.asarray(x))
        return x if x.dtype.itemsize == 4 else x.astype(jnp.int32)

    given = [*program.shared, *[None] * len(leaves), *(x.T for x in jax.tree.leaves(noise))]
    read = unroll.variables_read(program.jaxpr)
    inputs = {p: as_words(x) for p, x in enumerate(given) if x is not None and program.variables[p] in read}

    def run_seed(memory: Any, slot: Any, seed: Any, inputs: dict[int, Any], count: Any) -> None:
        program.run_seed(
            memory, slot, inputs, seed * chunk, lax.select(seed < num_seeds, count[0], np.int32(0))
        )

    for word, packed in zip(_WORDS, launch(run_seed, tuple(map(pack, _WORDS)), inputs, count.reshape(1))):
        rows, offset = packed.reshape(-1, program.width(word))[:num_seeds], 0
        for i in program.fields(word):
            size = program.agent[i].size
            leaves[i], offset = rows[:, offset : offset + size].reshape(leaves[i].shape), offset + size
    return jax.tree.unflatten(structure, leaves)


def launch(
    run_seed: Callable[..., None], packed: tuple[Array, ...], inputs: dict[int, Array], count: Array
) -> Any:
    """Copies each row of `packed` to a block's shared memory, lets each warp run its seed, and copies back."""

    def kernel(sources: Any, inputs: Any, count: Any, *refs: Any) -> None:
        results, memory, block = refs[: len(packed)], refs[len(packed) :], lax.axis_index("block")
        for source, tables in zip(sources, memory):
            _copy(source.at[block], tables)

        # Scalar stores have no barrier between warps, so no two warps touch the same word.
        @plgpu.warp_map
        def _(warp: Any) -> None:
            run_seed(memory, warp, block * WARPS + warp, inputs, count)

        for tables, result in zip(memory, results):
            _copy(tables, result.at[block])

    return plgpu.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in packed),
        grid=(len(packed[0]),),
        grid_names=("block",),
        scratch_types=[plgpu.SMEM(x.shape[1:], x.dtype) for x in packed],
        # The default lowering has no scalar loads at warp level.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(packed, inputs, count)


def _copy(source: Any, target: Any) -> None:
    @pl.loop(0, source.shape[0] // _COPY_WIDTH)
    def _(piece: Any) -> None:
        words = pl.ds(piece * _COPY_WIDTH, _COPY_WIDTH)
        target[words] = source[words]
