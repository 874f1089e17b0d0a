"""Continuing a run from its state, and refusing to if an option has been forgotten.

A checkpoint is restored into the state of a fresh run, so every state must have the same arrays as those of
the first release. The note of which options were set therefore shares `Agent.episode_steps`: where that is
negative, its complement holds a flag for each option in the low bits, and the count above them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.indexing import MAX_INT32
from jaxmdp.learning.exploration import Exploration
from jaxmdp.learning.options import Settings
from jaxmdp.learning.result import Learned, LearningState
from jaxmdp.learning.step import Agent
from jaxmdp.models.checks import Fault, checked
from jaxmdp.sampling.draws import as_key_data

# Saved states depend on this order.
_NOTED = ("step_size", "exploration", "episode_limit", "average")


def as_seeds(keys: Any) -> LearningState | Array:
    # Restored without a target, a saved state comes back as dictionaries.
    if isinstance(keys, Mapping) and keys.keys() == set(LearningState._fields):
        return LearningState(keys["key"], keys["steps"], Agent(**keys["agent"]))
    if isinstance(keys, Learned):
        raise ValueError("To continue a run, pass its result's state in place of the keys.")
    return keys if isinstance(keys, LearningState) else as_key_data(keys, "keys")


def _flags(holds: Callable[[str], bool]) -> np.int32:
    return np.int32(sum(holds(name) << bit for bit, name in enumerate(_NOTED)))


def changed_options(settings: Settings) -> np.int32:
    """A flag for each option that is not at its default."""
    return _flags(lambda name: getattr(settings, name) is not Settings._field_defaults[name])


def with_note(episode_steps: Array, options: Array) -> Array:
    # An episode that is 2**27 steps old leaves no room, and goes without the note.
    noted = (options != 0) & (episode_steps <= MAX_INT32 >> len(_NOTED))
    return jnp.where(noted, ~(episode_steps << len(_NOTED) | options), episode_steps)


def resume(
    saved: LearningState, fresh: LearningState, exploration: Exploration, num_steps: int, settings: Settings
) -> tuple[LearningState, Array]:
    """The state to go on from, and whether it is valid."""
    if jax.tree.map(jnp.shape, saved) != jax.tree.map(jnp.shape, fresh):
        raise ValueError(
            "This state comes from another kind of run. Continue it with the same learner, the same setting "
            "of average, and a model of the same size. Restore a checkpoint into the state of such a run."
        )
    state = jax.tree.map(lambda x, like: x.astype(like.dtype), saved, fresh)
    passed = _flags(settings.passed.__contains__)
    count, valid = _check((None, None), state, fresh.agent.q, exploration, np.int32(num_steps), passed)
    return state._replace(agent=state.agent._replace(episode_steps=count)), valid


@checked
def _check(
    state: LearningState, fresh_q: Array, exploration: Exploration, num_steps: Array, passed: Array
) -> tuple[Array, list[Fault]]:
    """Also gives the episode's count without the note."""
    stored, taken = state.agent.episode_steps, state.steps.max(initial=0)
    forgotten = jnp.where(stored < 0, ~stored & ~passed, 0)
    other_actions = ((state.agent.q == -jnp.inf) != (fresh_q == -jnp.inf)).any()
    return jnp.where(stored < 0, ~stored >> len(_NOTED), stored), [
        Fault(other_actions, "This state comes from a model that allows other actions."),
        Fault(taken > MAX_INT32 - num_steps, "A run can take at most 2**31 - 1 steps in all."),
        *(
            Fault(
                (forgotten >> bit & 1 == 1).any(),
                f"This run was given {name}, which its state does not hold. Pass the same {name} to go on as "
                f"before, another to change it, or {name}={Settings._field_defaults[name]} for the default.",
            )
            for bit, name in enumerate(_NOTED)
        ),
        *exploration.faults(taken + num_steps, fresh_q.dtype),
    ]
