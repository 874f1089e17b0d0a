"""Cleaning and summarising rows of outcomes, the same way for every storage form.

Cleaning never looks at `allowed`, `terminal` or the rewards, so a `vmap` over those leaves the transitions
unbatched.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.reductions import accurate_sum
from jaxmdp._core.tracing import stand_in
from jaxmdp.models.checks import Fault, is_index

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class Mass(NamedTuple):
    """What each row of probabilities held before it was normalised."""

    total: Array
    lowest: Array
    proper: Array

    def faults(self, matters: Array | bool, subject: str, hint: str = "") -> list[Fault]:
        bad = matters & ~self.proper
        return [
            Fault(bad & ~jnp.isfinite(self.total), f"{subject} include {{0}}.", (self.total,)),
            Fault(
                bad & _is_negative(self.lowest), f"{subject} include a negative one, {{0}}.", (self.lowest,)
            ),
            Fault(bad, f"{subject} sum to {{0}}, not 1.{hint}", (self.total,)),
        ]


class Strays(NamedTuple):
    """Each row's last possible outcome whose successor is no state (-1 if there is none)."""

    outcome: Array
    successor: Array


class RowSummary(NamedTuple):
    mass: Mass
    rewards: Array  # expected; not finite where a possible outcome's reward is not
    # How far the expected absolute reward exceeds the absolute expected reward. None where outcomes pay alike.
    cancellation: Array | None
    strays: Strays | None

    @classmethod
    def of_totals(cls, totals: Array, rewards: Array) -> "RowSummary":
        """Of rows that are known only by their sums, and their rewards `[S, A]`."""
        return cls(normalise(totals[..., None])[1], rewards, None, None)


def _is_negative(probability: Array) -> Array:
    # 1 - a - b often lands just below zero.
    return probability < -2 * _FLOAT32_EPSILON


def normalise(probabilities: Array) -> tuple[Array, Mass]:
    """Scales each row to sum to one. A row that is no distribution becomes zeros."""
    clipped = stand_in(probabilities, ~(probabilities < 0), 0)
    total, lowest = accurate_sum(clipped), lax.stop_gradient(probabilities).min(-1)
    # Wide enough for six printed decimals, and for rows that were normalised in float32.
    slack = 1e-5 + 4 * _FLOAT32_EPSILON * probabilities.shape[-1] ** 0.5
    proper = (jnp.abs(total - 1) <= slack) & ~_is_negative(lowest)
    rows = stand_in(clipped, proper[..., None], 0) / stand_in(total, proper, 1)[..., None]
    return rows, Mass(lax.stop_gradient(total), lowest, proper)


def finite_part(rewards: Array) -> Array:
    return stand_in(rewards, jnp.isfinite(rewards), 0)


def by_outcome(rewards: Array, like: Array) -> Array:
    """A finite reward for each outcome of `like`."""
    return jnp.broadcast_to(
        finite_part(rewards if rewards.ndim == like.ndim else rewards[..., None]), like.shape
    )


def summarise(successors: Array, given: Array, rewards: Array, num_states: int) -> tuple[Array, RowSummary]:
    """Normalised probabilities, and the summary of rows that list their successors. A row that strays is emptied."""
    probabilities, mass = normalise(given)
    strays = find_strays(successors, probabilities, num_states)
    summary = RowSummary(mass, *average_rewards(probabilities, rewards), strays)
    return stand_in(probabilities, strays.outcome[..., None] < 0, 0), summary


def average_rewards(probabilities: Array, rewards: Array) -> tuple[Array, Array | None]:
    """Each row's expected reward and its cancellation. Rewards without an outcome axis pass through."""
    if rewards.ndim < probabilities.ndim:
        return rewards, None
    possible, finite = probabilities > 0, jnp.isfinite(rewards)
    terms = probabilities * jnp.where(possible | finite, finite_part(rewards), 0)
    mean = accurate_sum(terms)
    spoilt = jnp.where(possible & ~finite, rewards, 0).sum(-1)
    spoilt = jnp.where((rewards == -jnp.inf).all(-1), -jnp.inf, spoilt)
    cancellation = jnp.maximum(accurate_sum(jnp.abs(terms)) - jnp.abs(mean), 0)
    return mean + lax.stop_gradient(spoilt), lax.stop_gradient(cancellation)


def find_strays(successors: Array, probabilities: Array, num_states: int) -> Strays:
    stray = (probabilities > 0) & ~is_index(successors, num_states)
    outcome = jnp.where(stray, jnp.arange(stray.shape[-1], dtype=jnp.int32), -1).max(-1)
    successor = jnp.take_along_axis(successors, jnp.maximum(outcome, 0)[..., None], -1)[..., 0]
    return Strays(outcome, lax.stop_gradient(successor))


def safe_indices(indices: Array, size: int) -> Array:
    """Indices that may be gathered unchecked: any other becomes 0."""
    return jnp.where(is_index(indices, size), indices, 0).astype(jnp.int32)
