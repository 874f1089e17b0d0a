"""The gambler of Sutton and Barto, "Reinforcement Learning: An Introduction", 2nd edition, Example 4.3."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxmdp
from jaxmdp._core.types import Scalar


def gambler(*, goal: int = 100, win_probability: Scalar = 0.4, discount: Scalar = 1.0) -> "jaxmdp.MDP":
    """The state is the capital and the action the stake, from 1 up. Reaching the goal earns 1, and ruin 0.

    Examples:
        >>> round(float(jaxmdp.solve(jaxmdp.problems.gambler()).values[50]), 4)
        0.4
    """
    if goal < 2:
        raise ValueError(f"goal must be at least 2, not {goal}.")

    def bet(_: None, capital: Array, stake: Array, wins: Array) -> tuple[Array, Array]:
        capital += jnp.where(wins, stake, -stake)
        return capital, capital == goal

    capitals, stakes = np.ogrid[: goal + 1, : goal // 2 + 1]
    return jaxmdp.from_events(
        bet,
        [1 - win_probability, win_probability],
        num_states=capitals.size,
        num_actions=stakes.size,
        discount=discount,
        allowed=(stakes >= 1) & (stakes <= np.minimum(capitals, goal - capitals)),
        terminal=[0, goal],
    )
