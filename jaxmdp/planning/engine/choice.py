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
    temperature: Any = None

    @property
    def is_greedy(self) -> bool:
        return self.policy is None and self.temperature is None

    def following(self, policy: Array | None) -> "Choice":
        """The choice that keeps to its own policy, or else to this one."""
        return self if self.policy is not None else Choice(policy, self.temperature)

    def values(self, mdp: MDP, q: Array) -> Array:
        if self.policy is not None:
            values = average(mdp, self.policy, q) + self._entropy_bonus(self.policy)
        elif self.temperature is None:
            values = row_max(q)
        else:
            peak, gaps = _gaps(mdp, q)
            values = peak + self.temperature * self._log_normaliser(mdp, gaps)
        return jnp.where(mdp.terminal, 0, values) if mdp.episodic else values

    def act(self, mdp: MDP, q: Array) -> Array:
        """The policy that earns `values`."""
        if self.policy is not None:
            return self.policy
        if self.temperature is None:
            return row_argmax(q)
        _, gaps = _gaps(mdp, q)
        weights = self._weights(mdp, gaps)
        return weights / accurate_sum(weights)[:, None]

    def log_policy(self, mdp: MDP, q: Array) -> Array | None:
        if self.temperature is None:
            return None
        if self.policy is not None:
            chances = as_probabilities(mdp, self.policy)
            return jnp.where(chances > 0, jnp.log(jnp.where(chances > 0, chances, 1)), -jnp.inf)
        _, gaps = _gaps(mdp, q)
        logarithms = _divide(gaps, self.temperature) - self._log_normaliser(mdp, gaps)[:, None]
        return jnp.where(mdp.allowed, logarithms, -jnp.inf)

    def rounding(self, mdp: MDP, q: Array, values: Array) -> tuple[Array, float]:
        """The size of the Q-values that each of `values` depends on, and this step's rounding relative to it."""
        mixed = self.temperature is not None if self.policy is None else self.policy.ndim == 2
        if not mixed:
            return jnp.abs(values), 0.0
        sizes = jnp.abs(values) if self.policy is None else average(mdp, self.policy, jnp.abs(q))
        if self.temperature is not None:
            sizes += self.temperature * (1 + 2 * math.log(mdp.num_actions))
        return sizes, unit_roundoff(q.dtype) * (2 * sum_depth(mdp.num_actions) + 12)

    def _weights(self, mdp: MDP, gaps: Array) -> Array:
        # Masking before the division keeps a tiny temperature's derivative free of 0 * inf.
        counts = mdp.allowed & ~(gaps < _LOWEST_LOGIT * self.temperature)
        return jnp.where(counts, jnp.exp(_divide(jnp.where(counts, gaps, 0), self.temperature)), 0)

    def _log_normaliser(self, mdp: MDP, gaps: Array) -> Array:
        return jnp.log(accurate_sum(self._weights(mdp, gaps)))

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


def _gaps(mdp: MDP, q: Array) -> tuple[Array, Array]:
    peak = row_max(lax.stop_gradient(q))
    return peak, jnp.where(mdp.allowed, q - peak[:, None], 0)


def as_probabilities(mdp: MDP, policy: Array) -> Array:
    return policy if policy.ndim == 2 else jax.nn.one_hot(policy, mdp.num_actions, dtype=mdp.dtype)
