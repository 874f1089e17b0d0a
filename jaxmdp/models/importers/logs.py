"""A model estimated from logged transitions."""

from typing import Any

import numpy as np

from jaxmdp.inputs import as_array, as_count, require_shape
from jaxmdp.models.importers.outcomes import host_indices, with_end_state
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import as_terminal


def from_transitions(
    states: Any,
    actions: Any,
    rewards: Any,
    next_states: Any,
    discount: Any,
    *,
    done: Any = None,
    num_states: int | None = None,
    num_actions: int | None = None,
    **options: Any,
) -> MDP:
    """The maximum-likelihood model of a log: each successor's observed frequency, and its mean reward.

    A pair that was never seen is forbidden, so a solution uses only what the log supports. A state that was
    never acted in is terminal, and so worth 0.

    Args:
        states, actions, rewards, next_states: Arrays of one shape, any shape, with an entry for each transition.
        done: Marks the transitions that ended an episode, not those cut off by a time limit. They lead to one
            more state, which is terminal.
        num_states, num_actions: By default, one more than the highest index in the log.
        options: Those of `dense`, without `allowed`.

    Examples:
        >>> jaxmdp.from_transitions([0, 0, 1], [0, 1, 0], [0, 1, 5], [0, 1, 0], 0.9)
        MDP(sparse, 2 states, 2 actions, discount 0.9, 1 forbidden, float32)
    """
    num_states = None if num_states is None else as_count(num_states, "num_states")
    num_actions = None if num_actions is None else as_count(num_actions, "num_actions")
    states = host_indices(states, "states", num_states)
    columns = {
        "actions": host_indices(actions, "actions", num_actions),
        "next_states": host_indices(next_states, "next_states", num_states),
        "rewards": np.asarray(as_array(rewards, "rewards"), float),
        "done": np.zeros(states.shape, bool) if done is None else np.asarray(as_array(done, "done")) != 0,
    }
    for name, column in columns.items():
        require_shape(column, name, {"that of states": states.shape})
    if not states.size:
        raise ValueError("The log is empty.")
    actions, next_states, rewards, ends = (column.ravel() for column in columns.values())
    shape = num_states or int(max(states.max(), next_states.max())) + 1, num_actions or int(actions.max()) + 1

    codes = (states.ravel() * shape[1] + actions) * (shape[0] + 1) + np.where(ends, shape[0], next_states)
    seen, outcome, counts = np.unique(codes, return_inverse=True, return_counts=True)
    pairs, successors = np.divmod(seen, shape[0] + 1)
    visits = np.bincount(pairs, counts, shape[0] * shape[1])
    allowed = visits.reshape(shape) > 0
    terminal = as_terminal(options.pop("terminal", None), shape[0], options.get("state_names"))
    if not allowed.any(1).all():
        terminal = ~allowed.any(1) | (False if terminal is None else terminal)
    numbers = counts / visits[pairs], np.bincount(outcome, rewards) / counts
    ends = successors == shape[0]
    return with_end_state(
        pairs, successors, ends, *numbers, shape, discount, allowed=allowed, terminal=terminal, **options
    )
