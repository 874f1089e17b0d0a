"""Continuing a run from its state, and refusing to if an option has been forgotten.

A checkpoint is restored into the state of a fresh run, so a learner's state must have the same arrays as in the
first release. The note of which options were set therefore shares `episode_steps`: where that is negative, its
complement holds a flag for each option in the low bits, and the count above them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.indexing import MAX_INT32
from jaxmdp.learning.options import Settings
from jaxmdp.learning.process import Carry, Process
from jaxmdp.learning.result import AgentRun, Learned, LearningState, RunState
from jaxmdp.learning.step import Agent
from jaxmdp.learning.stepping import Seeds
from jaxmdp.models.checks import Fault, checked, is_index
from jaxmdp.sampling.draws import as_key_data

# Saved states depend on this order.
_NOTED = ("step_size", "exploration", "episode_limit", "average")
_TABLES = ("q", "visits", "average")


def as_seeds(keys: Any) -> tuple[Array, RunState | None]:
    """The keys' words, and the state to go on from if one was passed in their place."""
    # Restored without a target, a saved state comes back as dictionaries.
    if isinstance(keys, Mapping) and keys.keys() == set(LearningState._fields):
        keys = LearningState(keys["key"], keys["steps"], Agent(**keys["agent"]))
    elif isinstance(keys, Mapping) and keys.keys() == set(RunState._fields):
        keys = RunState(**keys)
    if isinstance(keys, LearningState):
        fields = keys.agent._asdict()
        keys = RunState(keys.key, keys.steps, {name: fields.pop(name) for name in _TABLES}, **fields)
    if isinstance(keys, Learned | AgentRun):
        raise ValueError("To continue a run, pass its result's state in place of the keys.")
    return (keys.key, keys) if isinstance(keys, RunState) else (as_key_data(keys, "keys"), None)


def as_learning_state(state: RunState) -> LearningState | RunState:
    """The first release's form, for a learner that keeps no more than its tables."""
    if state.memory.keys() != set(_TABLES):
        return state
    fields = state._asdict() | state.memory
    return LearningState(state.key, state.steps, Agent._make(fields[name] for name in Agent._fields))


def _flags(holds: Callable[[str], bool]) -> np.int32:
    return np.int32(sum(holds(name) << bit for bit, name in enumerate(_NOTED)))


def changed_options(settings: Settings) -> np.int32:
    """A flag for each option that is not at its default."""
    return _flags(lambda name: getattr(settings, name) is not Settings._field_defaults[name])


def state_of(seeds: Seeds, process: Process, options: Any = 0) -> RunState:
    carry, count = seeds.carry, seeds.carry.episode_steps
    if not isinstance(options, int):
        # An episode that is 2**27 steps old leaves no room, and goes without the note.
        noted = (options != 0) & (count <= MAX_INT32 >> len(_NOTED))
        count = jnp.where(noted, ~(count << len(_NOTED) | options), count)
    memory, place = process.agent.stored(carry.memory), (carry.state, carry.action)
    return RunState(seeds.key, carry.steps, memory, *place, count, carry.collected, carry.collected_remainder)


def resume(
    saved: RunState, fresh: Seeds, process: Process, num_steps: int, settings: Settings
) -> tuple[Seeds, Array]:
    """The seeds to go on from, and whether they are valid."""
    like = state_of(fresh, process)
    # By name, since a restored memory may hold dictionaries and lists in place of the agent's own classes.
    found, wanted = (
        {
            jax.tree_util.keystr(path, simple=True, separator="/"): x
            for path, x in jax.tree.leaves_with_path(tree)
        }
        for tree in (saved, like)
    )
    if jax.tree.map(np.shape, found) != jax.tree.map(np.shape, wanted):
        raise ValueError(
            "This state comes from another kind of run. Continue it with the same learner or agent, the same "
            "options for what it keeps, such as average, and a model of the same size. Restore a checkpoint into "
            "the state of such a run."
        )
    state = jax.tree.unflatten(
        jax.tree.structure(like), [found[name].astype(x.dtype) for name, x in wanted.items()]
    )
    return _go_on(
        (None, None), state, fresh, process, np.int32(num_steps), _flags(settings.passed.__contains__)
    )


@checked
def _go_on(
    state: RunState, fresh: Seeds, process: Process, num_steps: Array, passed: Array
) -> tuple[Seeds, list[Fault]]:
    noted, taken = state.episode_steps < 0, state.steps.max(initial=0)
    count = jnp.where(noted, ~state.episode_steps >> len(_NOTED), state.episode_steps)
    forgotten = jnp.where(noted, ~state.episode_steps & ~passed, 0)
    episodes = fresh.carry.episodes
    if episodes is not None:
        # The reward of an episode that is under way is unknown, so it is finished first and does not count.
        episodes = episodes._replace(finished=-(count > 0).astype(jnp.int32))
    memory, faults = process.agent.restored(state.memory, fresh.carry.memory, taken + num_steps)
    carry = Carry(memory, state.steps, state.state, state.action, count, *state[-2:], episodes)
    return Seeds(state.key, fresh.number, carry), [
        Fault(
            ~is_index(state.state, process.shape[0]).all(), "This state comes from a model with more states."
        ),
        Fault(taken > MAX_INT32 - num_steps, "A run can take at most 2**31 - 1 steps in all."),
        *(
            Fault(
                (forgotten >> bit & 1 == 1).any(),
                f"This run was given {name}, which its state does not hold. Pass the same {name} to go on as "
                f"before, another to change it, or {name}={Settings._field_defaults[name]} for the default.",
            )
            for bit, name in enumerate(_NOTED)
        ),
        *faults,
    ]
