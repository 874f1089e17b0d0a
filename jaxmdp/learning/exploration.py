"""How a learner chooses its actions.

Each kind has a `schedule` for its strength. `draw` turns that and a random word into all that needs no Q-values.
`act` and `probabilities` then read a row of Q-values, which is `-inf` where forbidden.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.indexing import take
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.types import Policy
from jaxmdp.learning.schedules import as_schedule, value_at
from jaxmdp.models.categorical import refuse_derivative
from jaxmdp.models.checks import Fault
from jaxmdp.models.mdp import MDP
from jaxmdp.models.policies import as_policies
from jaxmdp.sampling.draws import scramble, uniform
from jaxmdp.sampling.environment import PolicySampler

if TYPE_CHECKING:
    import optax

# A schedule that ends at 0 may round to just below it.
_SLACK = 1e-6


def _draw_in_proportion(weights: Array, draw: Array) -> Array:
    """An index with chance in proportion to its weight. A weight of 0 is never drawn."""
    running = lax.cumsum(weights)
    # The draw is at most 1 - 2**-24, so the product never rounds up to the total.
    point = (draw * running[-1].astype(draw.dtype)).astype(weights.dtype)
    return jnp.minimum((running <= point).sum(dtype=jnp.int32), len(weights) - 1)


@pytree
class EpsilonGreedy:
    epsilon: Any

    @property
    def schedule(self) -> Any:
        return self.epsilon

    def faults(self, step: Array, dtype: Any) -> list[Fault]:
        value, slack = value_at(self.epsilon, step, dtype), _SLACK * callable(self.epsilon)
        message = "exploration is a chance, from 0 to 1, but it is {0}."
        return [Fault(~((value >= -slack) & (value <= 1 + slack)), message, (value,))]

    def draw(self, bits: Array, strength: Array, seed: Array | None) -> Any:
        epsilon = refuse_derivative(strength, "exploration")
        return uniform(bits, epsilon.dtype) < epsilon, uniform(scramble(bits), jnp.float32), epsilon

    def act(self, drawn: Any, state: Array, row: Array) -> Array:
        explore, choice, _ = drawn
        candidates = row >= jnp.where(explore, jnp.finfo(row.dtype).min, row.max())
        return _draw_in_proportion(candidates.astype(jnp.int32), choice)

    def probabilities(self, drawn: Any, state: Array, row: Array) -> Array:
        epsilon = drawn[2]
        allowed, best = (row > -jnp.inf).astype(row.dtype), (row == row.max()).astype(row.dtype)
        return allowed * (epsilon / allowed.sum()) + best * ((1 - epsilon) / best.sum())


@pytree
class Boltzmann:
    temperature: Any

    @property
    def schedule(self) -> Any:
        return self.temperature

    def faults(self, step: Array, dtype: Any) -> list[Fault]:
        value, slack = value_at(self.temperature, step, dtype), _SLACK * callable(self.temperature)
        message = "The temperature must be finite and at least 0, but it is {0}."
        return [Fault(~((value >= -slack) & (value < jnp.inf)), message, (value,))]

    def draw(self, bits: Array, strength: Array, seed: Array | None) -> Any:
        temperature = refuse_derivative(strength, "exploration")
        # The floor makes a temperature of 0 greedy, where an infinite factor would give NaN.
        return uniform(bits, temperature.dtype), 1 / jnp.maximum(temperature, 1e-30)

    def act(self, drawn: Any, state: Array, row: Array) -> Array:
        return _draw_in_proportion(self._weights(drawn, row), drawn[0])

    def probabilities(self, drawn: Any, state: Array, row: Array) -> Array:
        weights = self._weights(drawn, row)
        return weights / weights.sum()

    def _weights(self, drawn: Any, row: Array) -> Array:
        return jnp.exp((row - row.max()) * drawn[1])


@pytree
class Behaviour:
    """Where each seed has a policy of its own, a flat axis of seeds leads every field."""

    policy: Any
    valid: Any = np.True_
    sampler: PolicySampler | None = None

    @property
    def schedule(self) -> Any:
        return 0.0

    def faults(self, step: Array, dtype: Any) -> list[Fault]:
        return []

    def draw(self, bits: Array, strength: Array, seed: Array | None) -> Any:
        return (bits,) if seed is None else (bits, seed)

    def act(self, drawn: Any, state: Array, row: Array) -> Array:
        assert self.sampler is not None
        return self.sampler.act(*drawn, state)

    def probabilities(self, drawn: Any, state: Array, row: Array) -> Array:
        chosen = take(self.policy, (*drawn[1:], state))
        return chosen if chosen.ndim else (jnp.arange(len(row), dtype=jnp.int32) == chosen).astype(row.dtype)


Exploration = EpsilonGreedy | Boltzmann | Behaviour


def boltzmann(temperature: "optax.ScalarOrSchedule") -> Boltzmann:
    """Exploration that takes each action with chance `softmax(Q / temperature)`.

    The temperature is a number, or a schedule of the step count.
    """
    return Boltzmann(temperature)


def behaviour(policy: Policy) -> Behaviour:
    """Exploration that follows a fixed policy, whatever is learnt.

    The policy is actions `[S]` or probabilities `[S, A]`, or either for each key, led by the keys' shape.
    """
    return Behaviour(policy)


def as_exploration(exploration: Any, mdp: MDP, seeds: tuple[int, ...]) -> Exploration:
    if isinstance(exploration, Behaviour):
        policy, valid, seed_axes, _ = as_policies(mdp, exploration.policy, seeds, staged=False)
        if seed_axes:
            policy, valid = lax.collapse(policy, 0, seed_axes), valid.ravel()
        return Behaviour(policy, valid)
    if isinstance(exploration, Boltzmann):
        return Boltzmann(as_schedule(exploration.temperature, "temperature", mdp.dtype))
    return EpsilonGreedy(as_schedule(exploration, "exploration", mdp.dtype))


def with_sampler(exploration: Exploration) -> Exploration:
    """Adds the tables that a fixed policy is drawn from."""
    if not isinstance(exploration, Behaviour):
        return exploration
    build = jax.vmap(PolicySampler.of) if exploration.valid.ndim else PolicySampler.of
    return dataclasses.replace(exploration, sampler=build(exploration.policy))


def ignores_q_values(exploration: Exploration) -> bool:
    """Whether the actions are known to be the same whatever is learnt."""
    if isinstance(exploration, EpsilonGreedy):
        return isinstance(exploration.epsilon, float) and exploration.epsilon == 1
    return isinstance(exploration, Behaviour)


def policy_validity(exploration: Exploration) -> Any:
    """One flag, or one for each seed's own policy."""
    return exploration.valid if isinstance(exploration, Behaviour) else np.True_
