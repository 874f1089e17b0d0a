"""How a backup turns Q-values into values: the best action, a soft maximum, or a given policy."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.reductions import accurate_sum, row_argmax, row_max, sum_depth
from jaxmdp.models.chain import average
from jaxmdp.models.mdp import MDP

# exp underflows to 0 well before this, in float64 too.
_LOWEST_LOGIT = -1000.0


@pytree
class Choice:
    """Every `q` here is `-inf` where the action is forbidden."""

    policy: Array | None = None
    temperature: Any = None  # one number, or `[S]`

    @property
    def is_greedy(self) -> bool:
        return self.policy is None and self.temperature is None

    @property
    def is_mixed(self) -> bool:
        """Whether its policy is a table of probabilities."""
        return self.temperature is not None if self.policy is None else self.policy.ndim == 2

    def policy_or(self, found: Array) -> Array:
        return found if self.policy is None else self.policy

    def values(self, mdp: MDP, q: Array) -> Array:
        if self.policy is not None:
            values = average(mdp, self.policy, q) + self._entropy_bonus(self.policy)
        else:
            values = row_max(q) if self.temperature is None else self._soft(mdp, q)[0]
        return jnp.where(mdp.terminal, 0, values) if mdp.episodic else values

    def decide(self, mdp: MDP, q: Array) -> tuple[Array, Array, Array | None]:
        """The values, the policy that earns them, and with a temperature its logarithm."""
        if self.policy is None and self.temperature is not None:
            values, policy, logarithms = self._soft(mdp, q)
            return jnp.where(mdp.terminal, 0, values) if mdp.episodic else values, policy, logarithms
        if self.policy is None or self.temperature is None:
            return self.values(mdp, q), self.act(mdp, q), None
        chances = as_probabilities(mdp, self.policy)
        logarithms = jnp.where(chances > 0, jnp.log(jnp.where(chances > 0, chances, 1)), -jnp.inf)
        return self.values(mdp, q), self.policy, logarithms

    def act(self, mdp: MDP, q: Array) -> Array:
        if self.policy is not None:
            return self.policy
        return row_argmax(q) if self.temperature is None else self._soft(mdp, q)[1]

    def rounding(self, mdp: MDP, q: Array, values: Array) -> tuple[Array, float]:
        """The size of the Q-values that each of `values` depends on, and this step's rounding relative to it."""
        if not self.is_mixed:
            return jnp.abs(values), 0.0
        sizes = jnp.abs(values) if self.policy is None else average(mdp, self.policy, jnp.abs(q))
        if self.temperature is not None:
            sizes += self.temperature * (1 + 2 * math.log(mdp.num_actions))
        return sizes, unit_roundoff(q.dtype) * (2 * sum_depth(mdp.num_actions) + 12)

    def _soft(self, mdp: MDP, q: Array) -> tuple[Array, Array, Array]:
        peak = row_max(lax.stop_gradient(q))
        temperature = self.temperature[:, None] if jnp.ndim(self.temperature) else self.temperature
        gaps = jnp.where(mdp.allowed, q - peak[:, None], 0)
        # Masking before the division keeps a tiny temperature's derivative free of 0 * inf.
        counts = mdp.allowed & ~(gaps < _LOWEST_LOGIT * temperature)
        weights = jnp.where(counts, jnp.exp(_divide(jnp.where(counts, gaps, 0), temperature)), 0)
        total = accurate_sum(weights)
        logarithms = jnp.where(mdp.allowed, _divide(gaps, temperature) - jnp.log(total)[:, None], -jnp.inf)
        return peak + self.temperature * jnp.log(total), weights / total[:, None], logarithms

    def _entropy_bonus(self, policy: Array) -> Array | float:
        if self.temperature is None or policy.ndim == 1:
            return 0.0
        return -self.temperature * accurate_sum(policy * jnp.log(jnp.where(policy > 0, policy, 1)))


@jax.custom_jvp
def _divide(gaps: Array, temperature: Array) -> Array:
    """JAX's own rule squares the divisor, which underflows for a small temperature."""
    return gaps / temperature


_divide.defjvps(
    lambda tangent, result, gaps, temperature: tangent / temperature,
    lambda tangent, result, gaps, temperature: -result * (tangent / temperature),
)


def as_probabilities(mdp: MDP, policy: Array) -> Array:
    return policy if policy.ndim == 2 else jax.nn.one_hot(policy, mdp.num_actions, dtype=mdp.dtype)
