"""The forest management example of the MDP toolboxes."""

import jax.numpy as jnp
from jax import Array

import jaxmdp
from jaxmdp._core.types import Scalar


def forest(
    *,
    num_states: int = 3,
    wait_reward: Scalar = 4.0,
    cut_reward: Scalar = 2.0,
    fire_probability: Scalar = 0.1,
    discount: Scalar = 0.9,
) -> "jaxmdp.MDP":
    """The state is the forest's age. Cutting it, or a fire, sets that to 0.

    Args:
        wait_reward, cut_reward: Earned at the greatest age. Before that, cutting earns 1, or 0 at age 0.

    Examples:
        >>> [round(value, 3) for value in jaxmdp.solve(jaxmdp.problems.forest()).values.tolist()]
        [26.244, 29.484, 33.484]
    """

    def year(_: None, age: Array, cuts: Array, burns: Array) -> tuple[Array, Array]:
        oldest = age == num_states - 1
        reward = jnp.where(oldest, jnp.where(cuts, cut_reward, wait_reward), cuts * (age > 0))
        return jnp.where(cuts | burns, 0, age + ~oldest), reward

    return jaxmdp.from_events(
        year,
        [1 - fire_probability, fire_probability],
        num_states=num_states,
        num_actions=2,
        discount=discount,
        initial=0,
        action_names=("wait", "cut"),
    )
