"""The random walk of Sutton and Barto, "Reinforcement Learning: An Introduction", 2nd edition, Example 7.1."""

import jax.numpy as jnp
from jax import Array

import jaxmdp
from jaxmdp._core.inputs import as_count
from jaxmdp._core.types import Scalar


def random_walk(*, num_states: int = 19, left_reward: Scalar = -1.0, discount: Scalar = 1.0) -> "jaxmdp.MDP":
    """A row of states between two terminal ones. Its one action moves left or right with the same chance.

    It starts in the middle. Leaving on the right earns 1, and on the left `left_reward`. `num_states` does not
    count the two ends, which are the first and the last state. Example 6.2 has 5 states and a `left_reward` of 0.

    Examples:
        >>> jaxmdp.solve(jaxmdp.problems.random_walk(num_states=3, left_reward=0)).values.round(2).tolist()
        [0.0, 0.25, 0.5, 0.75, 0.0]
    """
    last = as_count(num_states, "num_states") + 1

    def step(_: None, state: Array, action: Array, event: Array) -> tuple[Array, Array]:
        target = jnp.clip(state + 2 * event - 1, 0, last)
        return target, jnp.where(target == 0, left_reward, 1.0 * (target == last))

    return jaxmdp.from_events(
        step,
        [0.5, 0.5],
        num_states=last + 1,
        num_actions=1,
        discount=discount,
        terminal=[0, last],
        initial=last // 2,
    )
