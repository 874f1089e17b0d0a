"""The example of Sutton and Barto, "Reinforcement Learning: An Introduction", 2nd edition, Figure 6.5."""

import jax.numpy as jnp
import numpy as np

import jaxmdp
from jaxmdp._core.inputs import as_count
from jaxmdp._core.types import Scalar


def maximisation_bias(*, num_actions: int = 10, mean: Scalar = -0.1, deviation: Scalar = 1.0) -> "jaxmdp.MDP":
    """From state A, action 1 (right) ends the episode, and action 0 (left) leads to B. Neither earns anything.

    Each of the `num_actions` in B ends it with a normal reward. Their mean is below 0, so left is a mistake, but
    the largest of their estimates is likely to be above 0.

    Examples:
        >>> jaxmdp.solve(jaxmdp.problems.maximisation_bias()).policy[0].item()
        1
    """
    count = as_count(num_actions, "num_actions", 2)
    successors, allowed = np.full((3, count, 1), 2), np.ones((3, count), bool)
    successors[0, 0], allowed[0, 2:] = 1, False
    in_b = np.broadcast_to(np.arange(3)[:, None] == 1, allowed.shape)
    model = jaxmdp.sparse(
        successors,
        np.ones(successors.shape),
        jnp.where(in_b, mean, 0.0),
        1,
        allowed=allowed,
        terminal=[2],
        initial=0,
        state_names=("A", "B", "end"),
    )
    return jaxmdp.with_reward_noise(model, [0, deviation, 0])
