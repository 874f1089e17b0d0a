"""The storage form that can only be sampled."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp._core.capture import Captured
from jaxmdp._core.pytrees import pytree, static
from jaxmdp.models.categorical import refuse_derivative
from jaxmdp.models.checks import is_index
from jaxmdp.models.rows import safe_indices
from jaxmdp.models.storage.base import Storage


@pytree
class SimulatorStorage(Storage):
    form = "simulator"
    num_outcomes = 1
    pays_by_outcome = True

    step: Captured  # of a word, a state and an action
    num_states: int = static()
    num_actions: int = static()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A simulator has no known probabilities, so it can only be sampled: use the learners, simulate "
            "or monte_carlo. To plan, describe the randomness with from_events."
        )

    expect = expect_terms = map_rows = restrict = matrix = dense_rewards = _refuse

    def sampler(self) -> "SimulatorStorage":
        return jax.tree.map(lambda x: refuse_derivative(x, "a simulator's numbers"), self)

    def draw(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        next_state, reward = self.step(bits, state, action)
        # Nothing can be checked beforehand, so a stray successor spoils the reward.
        exists = is_index(next_state, self.num_states)
        return safe_indices(next_state, self.num_states), jnp.where(exists, reward, jnp.nan)
