"""Checking a kernel program against the scan on the real device, before any run relies on it.

The check uses made-up numbers. The user's may be traced, or may hide a fault, as a step size of 0 would.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import MAX_INT32
from jaxmdp.learning import kernel
from jaxmdp.learning.agents.tabular import Learner
from jaxmdp.learning.exploration import Behaviour
from jaxmdp.learning.process import Carry, Process
from jaxmdp.learning.stepping import Seeds, draw_noise, program_of, scan_steps, shapes_of
from jaxmdp.models.categorical import AliasTable

# The seeds fill several blocks and leave the last one short. Two processes run side by side, as in a sweep.
_STEPS, _SEEDS, _PROCESSES = 256, 3 * kernel.WARPS + 1, 2
# Two compilers may round one step differently by a few last bits, and no more.
_TOLERANCE = 1e-5


def disagreement(process: Process, carry: Carry) -> str | None:
    """How the kernel differs from the scan, if it does. Only the shapes of the arguments count."""
    wrong = np.asarray(compare(*made_up_trials(process, carry))).any(0)
    if not wrong.any():
        return None
    step, field = np.argwhere(wrong)[0]
    name = jax.tree_util.keystr(jax.tree.leaves_with_path(carry)[field][0], simple=True, separator=".")
    return f"its {name} differs from the scan's at step {step + 1} of a trial run"


@compiled
@jax.vmap
def compare(process: Process, seeds: Seeds) -> Array:
    """Bool `[steps, arrays]`: where n steps of the kernel differ from n - 1 of them and one of the scan.

    Each comparison covers one step from the same tables, so a tie that breaks the other way spoils no other.
    """
    program = program_of(process, shapes_of(seeds.carry, 1))
    constants, (start, structure) = (
        program.constants((process, jnp.int32(MAX_INT32))),
        jax.tree.flatten(seeds.carry),
    )
    noise = draw_noise(program, constants, seeds, _STEPS)

    def one_more(before: list[Array], step: Array) -> tuple[list[Array], Array]:
        found = kernel.kernel_steps(program, constants, start, noise, step + 1)
        drawn = [lax.dynamic_slice_in_dim(x, step, 1) for x in noise]
        expected = scan_steps(program, constants, before, drawn, jnp.int32(1))
        return found, jax.vmap(_differences)(
            *(jax.tree.unflatten(structure, x) for x in (found, expected))
        ).any(0)

    return lax.scan(one_more, start, jnp.arange(_STEPS, dtype=jnp.int32))[1]


def _differences(found: Carry, expected: Carry) -> Array:
    found, expected = map(_with_whole_totals, (found, expected))
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected)))
    floats = [(x, y) for x, y in pairs if jnp.issubdtype(x.dtype, jnp.floating)]
    rounded = functools.reduce(jnp.logical_or, (~jnp.array_equal(x, y, equal_nan=True) for x, y in floats))

    def agree(x: Array, y: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.isclose(x, y, _TOLERANCE, _TOLERANCE, equal_nan=True).all()
        # A last bit can break a tie, and so change the next action. It is compared in the steps that round alike.
        return (x == y).all() | (rounded & (x is found.action))

    return ~jnp.array([agree(x, y) for x, y in pairs])


def _with_whole_totals(carry: Carry) -> Carry:
    """A remainder is the last bits of its total, so only their sum can be compared."""
    episodes = carry.episodes
    if episodes is not None:
        episodes = episodes._replace(reward_remainder=episodes.reward + episodes.reward_remainder)
    return carry._replace(collected_remainder=carry.collected + carry.collected_remainder, episodes=episodes)


def made_up_trials(process: Process, carry: Carry) -> tuple[Process, Seeds]:
    """The arguments of `compare`."""
    rng = np.random.default_rng(0)
    trials = [_made_up_trial(rng, process, carry) for _ in range(_PROCESSES)]
    return jax.tree.map(lambda *xs: np.stack(xs), *trials)


def _made_up_trial(rng: np.random.Generator, process: Process, carry: Carry) -> tuple[Process, Seeds]:
    num_states, num_actions = process.shape
    made_up = _made_up(rng, process, num_states)
    # The agent's integers may be actions. A forbidden one would end the trial.
    forbidden = jax.tree.map(np.zeros_like, made_up.forbidden)
    made_up = dataclasses.replace(
        made_up, agent=_made_up(rng, process.agent, num_actions), forbidden=forbidden
    )

    carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_SEEDS, *x.shape), x.dtype), carry)
    zeros, memory = np.zeros(_SEEDS, np.int32), _made_up(rng, carry.memory, num_actions)
    agent = process.agent
    if isinstance(agent, Learner) and num_actions > 1 and not isinstance(agent.exploration, Behaviour):
        memory.q.reshape(_SEEDS, -1, num_states, num_actions)[:, :, ::2, -1] = -np.inf
    carry = _made_up(rng, carry, num_states)._replace(memory=memory, action=zeros)
    keys: Any = rng.integers(2**32, size=(_SEEDS, 2), dtype=np.uint32)
    return made_up, Seeds(keys, zeros, carry)  # type: ignore[arg-type]


def _made_up(rng: np.random.Generator, shapes: Any, num_indices: int) -> Any:
    """Floats that are sound as chances, step sizes and discounts, and integers that are sound as indices."""

    def fill(x: Any) -> Any:
        if isinstance(x, AliasTable):
            return AliasTable.arbitrary(rng, x.entries.shape)
        if x.dtype == bool:
            return np.asarray(rng.random(x.shape) < 0.2)
        if jnp.issubdtype(x.dtype, jnp.floating):
            return rng.uniform(0.25, 0.75, x.shape).astype(x.dtype)
        return rng.integers(num_indices, size=x.shape).astype(x.dtype)

    return jax.tree.map(fill, shapes, is_leaf=lambda x: isinstance(x, AliasTable))
