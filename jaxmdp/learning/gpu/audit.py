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
from jaxmdp._core.pytrees import shapes_of
from jaxmdp.learning.gpu import kernel
from jaxmdp.learning.learners.exploration import Behaviour
from jaxmdp.learning.learners.tabular import Memory
from jaxmdp.learning.loop import Plan, Run, program_of
from jaxmdp.learning.rewriting.tables import Carried
from jaxmdp.learning.world import Carry
from jaxmdp.models.categorical import AliasTable
from jaxmdp.sampling.draws import KEY_TYPE

# The seeds fill several blocks and leave the last one short. Two settings run side by side, as in a sweep.
_STEPS, _SEEDS, _SETTINGS = 256, 3 * kernel.WARPS + 1, 2
# Two compilers may round one step differently by a few last bits, and no more.
_TOLERANCE = 1e-5


def disagreement(plan: Plan, carry: Carry) -> str | None:
    """How the kernel differs from the scan, if it does. Only the shapes of the arguments count."""
    wrong = np.asarray(compare(*made_up_trials(plan, carry))).any(0)
    if not wrong.any():
        return None
    step, field = np.argwhere(wrong)[0]
    name = jax.tree_util.keystr(jax.tree.leaves_with_path(carry)[field][0], simple=True, separator=".")
    return f"its {name} differs from the scan's at step {step + 1} of a trial run"


@compiled
@jax.vmap
def compare(plan: Plan, run: Run) -> Array:
    """Bool `[steps, arrays]`: where n steps of the kernel differ from n - 1 of them and one of the scan.

    Each comparison covers one step from the same tables, so a tie that breaks the other way spoils no other.
    """
    program, (start, structure) = (
        program_of(shapes_of(plan), shapes_of(run.carry, 1), False),
        jax.tree.flatten(run.carry),
    )
    constants, steps = program.constants(plan), jnp.arange(_STEPS, dtype=jnp.int32)
    draw = jax.vmap(functools.partial(program.noise, constants))
    noise = jax.vmap(lambda n: draw(run.clock(run.carry.steps + n)))(steps)

    @jax.vmap
    def one_step(arrays: list[Array], noise: list[Array]) -> list[Array]:
        return Carried.after(arrays, program.step(constants, arrays, noise)).settled()

    def one_more(before: list[Array], step: Array) -> tuple[list[Array], Array]:
        found = kernel.kernel_steps(program, constants, start, noise, step + 1)
        expected = one_step(before, [x[step] for x in noise])
        return found, jax.vmap(_differences)(
            *(jax.tree.unflatten(structure, x) for x in (found, expected))
        ).any(0)

    return lax.scan(one_more, start, steps)[1]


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


def made_up_trials(plan: Plan, carry: Carry) -> tuple[Plan, Run]:
    """The arguments of `compare`."""
    rng = np.random.default_rng(0)
    trials = [_made_up_trial(rng, plan, carry) for _ in range(_SETTINGS)]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trials)


def _made_up_trial(rng: np.random.Generator, plan: Plan, carry: Carry) -> tuple[Plan, Run]:
    num_states, num_actions = plan.world.shape
    world = _made_up(rng, plan.world, num_states)
    # The agent's integers may be actions. A forbidden one would end the trial.
    world = dataclasses.replace(world, forbidden=jax.tree.map(np.zeros_like, world.forbidden))

    carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_SEEDS, *x.shape), x.dtype), carry)
    zeros, memory = np.zeros(_SEEDS, np.int32), _made_up(rng, carry.memory, num_actions)
    parts = jax.tree.leaves(plan.agent, is_leaf=lambda x: isinstance(x, Behaviour))
    # A table of state values has one column, and no action to forbid.
    has_actions = isinstance(memory, Memory) and memory.q.shape[-1] == num_actions > 1
    if has_actions and not any(isinstance(x, Behaviour) for x in parts):
        memory.q.reshape(_SEEDS, -1, num_states, num_actions)[:, :, ::2, -1] = -np.inf
    carry = _made_up(rng, carry, num_states)._replace(memory=memory, action=zeros)
    if carry.episodes is not None:
        carry = carry._replace(episodes=carry.episodes._replace(wanted=zeros + MAX_INT32, goes_on=zeros == 0))
    run: Any = rng.integers(2**32, size=(_SEEDS, 2), dtype=np.uint32), carry, None, None
    return dataclasses.replace(plan, world=world, agent=_made_up(rng, plan.agent, num_actions)), Run(*run)


def _made_up(rng: np.random.Generator, shapes: Any, num_indices: int) -> Any:
    """Floats that are sound as chances, step sizes and discounts, and integers that are sound as indices."""

    def fill(x: Any) -> Any:
        if isinstance(x, AliasTable):
            return AliasTable.arbitrary(rng, x.entries.shape)
        if x.dtype == KEY_TYPE:
            return jax.random.split(jax.random.key(rng.integers(2**31), impl="threefry2x32"), x.shape)
        if x.dtype == bool:
            return np.asarray(rng.random(x.shape) < 0.2)
        if jnp.issubdtype(x.dtype, jnp.floating):
            return rng.uniform(0.25, 0.75, x.shape).astype(x.dtype)
        return rng.integers(num_indices, size=x.shape).astype(x.dtype)

    return jax.tree.map(fill, shapes, is_leaf=lambda x: isinstance(x, AliasTable))
