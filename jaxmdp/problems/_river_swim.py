"""RiverSwim (Strehl and Littman, 2008), with the numbers of Osband, Russo and Van Roy (2013)."""

import jax.numpy as jnp
from jax import Array

import jaxmdp
from jaxmdp._core.inputs import as_count
from jaxmdp._core.types import Scalar


def river_swim(
    *, num_states: int = 6, small_reward: Scalar = 0.005, large_reward: Scalar = 1.0, discount: Scalar = 0.95
) -> "jaxmdp.MDP":
    """A chain that punishes shallow exploration. It starts at the left end, and never terminates.

    Swimming left always works, and earns `small_reward` at the left end. Swimming right, against the current, goes
    back, stays and goes on with chances 0.05, 0.6 and 0.35. At the left end it goes on with chance 0.6. At the right
    end it earns `large_reward`, and goes back with chance 0.4.

    Examples:
        >>> jaxmdp.solve(jaxmdp.problems.river_swim()).policy.tolist()
        [1, 1, 1, 1, 1, 1]
    """
    last = as_count(num_states, "num_states", 2) - 1

    def step(_: None, state: Array, action: Array, event: Array) -> tuple[Array, Array]:
        left, right = jnp.where(state == 0, small_reward, 0.0), jnp.where(state == last, large_reward, 0.0)
        return jnp.clip(state + event - 1, 0, last), jnp.where(action == 0, left, right)

    def chances(_: None, state: Array, action: Array) -> Array:
        rows = jnp.array([[1, 0, 0], [0.05, 0.6, 0.35], [0, 0.4, 0.6], [0.4, 0.6, 0]])
        return rows[action * (1 + (state == 0) + 2 * (state == last))]

    return jaxmdp.from_events(
        step,
        chances,
        num_states=last + 1,
        num_actions=2,
        discount=discount,
        initial=0,
        action_names=("left", "right"),
    )
