"""What a learner returns, and what it needs to go on."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax import Array

from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.types import Keys
from jaxmdp.learning.step import Agent


class LearningState(NamedTuple):
    """A run, ready to continue: a pytree of plain arrays, each led by the shape of the keys.

    Users save it, so the names and the meaning of its fields, and of `Agent`'s, must not change.
    Nor may it gain an array: a checkpoint is restored into the state of a fresh run.
    """

    key: Array
    steps: Array
    agent: Agent


class RunState(NamedTuple):
    """The same for an agent with a memory of its own. Users save it too, so the same rules hold."""

    key: Array
    steps: Array
    memory: Any  # a random key in it is held as its words
    state: Array
    action: Array
    episode_steps: Array  # it also notes the options: see resuming.py
    collected: Array
    collected_remainder: Array


# Orbax restores a state without a target as a mapping.
Seeds: TypeAlias = Keys | LearningState | RunState | Mapping[str, object]


@pytree
class Learned:
    """A pytree, led by the shape of the keys. Where a traced run fails, it holds NaN and actions of -1.

    Attributes:
        q_values: `[S, A]`, `-inf` where the action is forbidden. None from `td_evaluation`.
        values: `[S]`, the best Q-value in each state.
        policy: The greedy actions `[S]`, which at a discount of 1 avoid loops that earn nothing. None
            from `td_evaluation`.
        visits: The updates of each pair `[S, A]`, or from `td_evaluation` of each state `[S]`.
        total_reward: The undiscounted reward collected since the run began.
        records: What `record` returned, stacked as `[records, ...]`.
        reward_curve: `total_reward` at each record.
        record_steps: The steps, or with `num_episodes` the episodes, that this call had taken at each record.
            The same for all keys. It, `records` and `reward_curve` are None if no record fell due.
        episode_returns: The undiscounted reward of each of this call's episodes. None without `num_episodes`.
        episode_lengths: The steps of each.
        state: Pass it in place of the keys to continue.
        path: "scan" or "kernel": which one ran.
    """

    q_values: Array
    values: Array
    policy: Array
    visits: Array
    total_reward: Array
    records: Any
    reward_curve: Array
    record_steps: np.ndarray
    episode_returns: Array
    episode_lengths: Array
    state: LearningState | RunState
    path: str = static()


@pytree
class AgentRun:
    """What `run_agent` returns: a pytree, led by the shape of the keys.

    `memory` is the agent's, after its last update. The other fields are those of `Learned`. Where a traced run
    fails, its floats are NaN and its episodes' lengths -1.
    """

    memory: Any
    total_reward: Array
    records: Any
    reward_curve: Array
    record_steps: np.ndarray
    episode_returns: Array
    episode_lengths: Array
    state: RunState
    path: str = static()
