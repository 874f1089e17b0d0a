"""Random sparse models."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jaxmdp
from jaxmdp._core.compiling import compiled
from jaxmdp._core.types import Scalar


def garnet(
    key: Array,
    *,
    num_states: int = 100,
    num_actions: int = 4,
    num_successors: int = 5,
    reward_scale: Scalar = 1.0,
    discount: Scalar = 0.95,
) -> "jaxmdp.MDP":
    """A random model in which each state and action has `num_successors` distinct successors.

    The successors are a uniform subset of the states, their probabilities are uniform on the simplex, and
    the rewards `[S, A]` are uniform between 0 and `reward_scale`.

    Examples:
        >>> jaxmdp.problems.garnet(jax.random.key(0), num_states=50)
        MDP(sparse, 50 states, 4 actions, discount 0.95, float32)
    """
    if isinstance(key, int):
        raise ValueError(f"key must be a JAX random key, such as jax.random.key({key}).")
    if not (1 <= num_successors <= num_states and num_actions >= 1):
        raise ValueError(
            "A garnet needs num_actions >= 1 and 1 <= num_successors <= num_states, not "
            f"{num_actions} actions, {num_successors} successors and {num_states} states."
        )
    shape = int(num_states), int(num_actions), int(num_successors)
    mdp = _draw(key, shape)
    return mdp.replace(rewards=reward_scale * mdp.rewards, discount=discount)


# With the model built inside, a size that cannot fit is refused before anything is drawn.
@functools.partial(compiled, static_argnums=1)
def _draw(key: Array, shape: tuple[int, int, int]) -> "jaxmdp.MDP":
    num_states, _, count = shape
    successor_key, probability_key, reward_key = jax.random.split(key, 3)

    # Floyd's algorithm: draw from a range that grows by one, and take its new top in place of a repeat.
    def add_successor(k: Array, chosen: Array) -> Array:
        top = jnp.int32(num_states - count + k)
        draw = jax.random.randint(jax.random.fold_in(successor_key, k), shape[:2], 0, top + 1, jnp.int32)
        return chosen.at[k].set(jnp.where((chosen == draw[None]).any(0), top, draw))

    successors = jax.lax.fori_loop(0, count, add_successor, jnp.full((count, *shape[:2]), -1, jnp.int32))
    weights = -jnp.log(jax.random.uniform(probability_key, shape, minval=1e-30))
    probabilities = weights / weights.sum(-1, keepdims=True)
    rewards = jax.random.uniform(reward_key, shape[:2])
    return jaxmdp.sparse(jnp.moveaxis(successors, 0, 2), probabilities, rewards, 0.0)
