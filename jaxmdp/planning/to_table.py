"""A result as a table that people can read."""

from typing import Any, Protocol

import numpy as np
from jax import Array

from jaxmdp.models.mdp import MDP, require_model


class Result(Protocol):
    """A `Solution` or a `Learned`."""

    @property
    def values(self) -> Array: ...

    @property
    def q_values(self) -> Array | None: ...

    @property
    def policy(self) -> Array | None: ...


def to_table(mdp: MDP, result: Result) -> dict[str, np.ndarray]:
    """Columns with a row for each state, by name. `pandas.DataFrame` takes them.

    They are the state, the action (the likeliest, or None in a terminal state), the value, each action's
    Q-value and, for a stochastic policy, each action's probability. A finite horizon adds the stage.

    Args:
        result: A `Solution`, or one seed's `Learned`.

    Examples:
        >>> robot = jaxmdp.problems.transport_robot()
        >>> jaxmdp.to_table(robot, jaxmdp.solve(robot))["action"].tolist()
        ['Load', 'Left', 'Left', 'Right', 'Right', 'Unload']
    """
    require_model(mdp)
    values = np.asarray(result.values)
    if (
        np.ndim(result.status if hasattr(result, "status") else getattr(result, "total_reward", 0))
        or values.shape[-1] != mdp.num_states
    ):
        raise ValueError(
            "Pass one result for this model. Take one of a batch with jax.tree.map(lambda x: x[i], ...)."
        )
    states = np.array(mdp.state_names or range(mdp.num_states))
    actions = np.array([*(mdp.action_names or range(mdp.num_actions)), None], object)
    table: dict[str, Any] = {"state": states}
    if values.ndim == 2:
        values = values[:-1]
        table = {"stage": np.arange(len(values))[:, None]} | table
    by_action: dict[str, Any] = {"Q": result.q_values}
    if result.policy is not None:
        policy = np.asarray(result.policy)
        if policy.ndim > values.ndim:
            by_action["P"], policy = policy, policy.argmax(-1)
        table["action"] = actions[np.where(mdp.terminal, -1, policy)]
    table["value"] = values
    for kind, numbers in by_action.items():
        if numbers is not None:
            table |= {f"{kind}({name})": np.asarray(numbers)[..., i] for i, name in enumerate(actions[:-1])}
    return {name: np.broadcast_to(column, values.shape).flatten() for name, column in table.items()}
