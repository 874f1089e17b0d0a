"""Gymnasium's tabular environments."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmdp.models.importers.outcomes import host_indices, with_end_state
from jaxmdp.models.mdp import MDP


def from_gymnasium(env_or_table: Any, discount: Any, **options: Any) -> MDP:
    """A model from an environment such as FrozenLake, Taxi or CliffWalking, or from its table `P`.

    `P[state][action]` lists `(probability, next_state, reward, terminated)`. The states keep their indices.
    Outcomes that are `terminated` lead to one more state after them, which is terminal. An action that a state
    does not list is forbidden. Wrappers are ignored, the time limit too: use `solve_finite_horizon` for that.

    Args:
        options: Those of `dense`, for the environment's own states. `initial` is by default the environment's.

    Examples:
        >>> jaxmdp.from_gymnasium({0: {0: [(0.5, 0, 0.0, False), (0.5, 0, 1.0, True)]}}, 0.9)
        MDP(sparse, 2 states, 1 action, discount 0.9, 1 terminal, float32)
    """
    table = env_or_table
    if not isinstance(table, Mapping | list | tuple):
        env = getattr(env_or_table, "unwrapped", env_or_table)
        if not hasattr(env, "P"):
            raise ValueError(f"{type(env).__name__} has no table P of transitions, so it is not tabular.")
        if getattr(env, "fickle_passenger", False):
            raise ValueError(
                "This Taxi's table P leaves out its fickle passenger, so it is not the environment."
            )
        table = env.P
        options.setdefault("initial", getattr(env, "initial_state_distrib", None))

    listed = [(int(s), int(a), outcomes) for s, row in _items(table) for a, outcomes in _items(row)]
    outcomes = list(itertools.chain.from_iterable(outcomes for *_, outcomes in listed))
    if set(map(len, outcomes)) != {4}:
        raise ValueError("P[state][action] must list (probability, next_state, reward, terminated).")
    columns = np.fromiter(itertools.chain.from_iterable(outcomes), float).reshape(-1, 4).T
    states = host_indices([entry[0] for entry in listed], "P's states", len(table))
    actions = host_indices([entry[1] for entry in listed], "P's actions")
    shape = len(table), int(actions.max()) + 1
    pairs = np.repeat(states * shape[1] + actions, [len(entry[2]) for entry in listed])
    probabilities, successors, rewards, ends = *columns[:3], columns[3] != 0
    # The end state's index must not make a stray successor look sound.
    host_indices(np.where(ends | (probabilities == 0), 0, successors), "P's next states", shape[0])
    options.setdefault("allowed", np.bincount(pairs, minlength=shape[0] * shape[1]).reshape(shape) > 0)
    return with_end_state(pairs, successors, ends, probabilities, rewards, shape, discount, **options)


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)
