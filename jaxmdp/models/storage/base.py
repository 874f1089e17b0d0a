"""The interface that a storage form gives every algorithm."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxmdp._core.floats import contract
from jaxmdp._core.indexing import lookup, take
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.reductions import accurate_sum
from jaxmdp._core.tracing import stand_in
from jaxmdp.models.categorical import Categorical

# These may run on other devices, so they take the arrays that they read through `jax.tree_util.Partial`.
RowFunction = Callable[[Array, Array, Array], Any]
# From successors and the states that they follow, entry by entry, to a tuple of differences or distances between
# the two. A form may go by way of a third state, which is exact for a difference and overstates a distance.
Terms = Callable[[Array, Array], tuple[Array, ...]]


class Sampler(Protocol):
    def draw(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        """One transition, `(next_state, reward)`, from a uniform 32-bit word."""


class Storage(abc.ABC):
    """The outcomes of each state and action. A pytree.

    Rows of terminal states and forbidden actions hold arbitrary finite numbers; `MDP` masks them.
    """

    form: ClassVar[str]
    # The leaves that hold something for each state, and along which axis.
    state_axes: ClassVar[Mapping[str, int]] = {}

    @property
    @abc.abstractmethod
    def num_outcomes(self) -> int:
        """The length of a row."""

    @property
    @abc.abstractmethod
    def pays_by_outcome(self) -> bool:
        """Whether each outcome has its own reward."""

    @property
    def roundings(self) -> int:
        """The most roundings that one term of `expect` goes through."""
        return self.num_outcomes

    @property
    def shared_products(self) -> int:
        """The terms of matrix products that `expect` takes for each state, however few actions it has."""
        return 0

    @abc.abstractmethod
    def expect(self, values: Array) -> Array:
        """The expected next value, `[S, A]`. Linear in `values`."""

    @abc.abstractmethod
    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        """The expectation `[S, A]` of each of the terms, rounded like `expect`. The rows are those of `states`."""

    def spread(self, weights: Array, values: Array) -> Array:
        """The transpose of `expect`: where weights `[S, A]` land, shaped like `values`."""
        return jax.linear_transpose(self.expect, values)(weights)[0]

    def support(self) -> "Storage":
        """The same moves, weighted so that none is lost in `expect` or `spread` when small chances are multiplied."""
        return self

    @abc.abstractmethod
    def map_rows(self, function: RowFunction) -> Any:
        """`function(successors, probabilities, rewards)` as `[S, A]`. It reduces the last axis of all three."""

    def highest(self, *keys: Array) -> tuple[Array, ...]:
        """`[S, A]`: the keys `[S]` of the possible successor that sorts last by them."""
        return self.map_rows(Partial(_highest_in_row, keys))

    def variance(self, values: Array) -> Array:
        """`[S, A]`: the variance of the reward plus the next value."""
        return self.map_rows(Partial(_variance_in_row, values))

    def outcomes(self) -> tuple[np.ndarray, ...]:
        """On the host, each possible outcome's pair (as `state * A + action`), successor and probability."""
        successors, probabilities = jax.device_get(self.map_rows(lambda *row: row[:2]))
        states, actions, _ = places = np.nonzero(probabilities)
        return states * probabilities.shape[1] + actions, successors[places], probabilities[places]

    @abc.abstractmethod
    def restrict(self, actions: Array) -> "Storage":
        """The transitions with one action left in each state."""

    @abc.abstractmethod
    def matrix(self) -> Array:
        """The transitions as `[S, A, S]`. Its positive entries are the possible successors."""

    def mixture(self, weights: Array) -> Array:
        """The transitions `[S, S]` when actions are taken with weights `[S, A]`."""
        return contract("sa,sat->st", weights, self.matrix())

    @abc.abstractmethod
    def dense_rewards(self) -> Array:
        """The rewards as `[S, A]`, or by successor as `[S, A, S]`."""

    @abc.abstractmethod
    def sampler(self) -> Sampler: ...

    def computed_rewards(self) -> Array | None:
        """The expected rewards `[S, A]`, if this form computes them and does not store them."""
        return None

    def link_rewards(self, rewards: Array) -> Array:
        """The model's expected rewards. If they came from this form's leaves, so do their derivatives."""
        return rewards

    def for_planning(self) -> "Storage":
        """The same transitions in the form that is fastest for many calls of `expect`."""
        return self

    @property
    def can_skip(self) -> bool:
        """Whether `skipping` skips anything."""
        return False

    def skipping(self, mass: Array | float) -> "Storage":
        """A form that may skip outcomes which hold this much probability in all. It has no derivatives."""
        return self

    def shortened(self) -> tuple[Array | int, list["Storage"]]:
        """Forms whose loops over outcomes have fixed lengths, then this one, and the first that leaves out no more."""
        return 0, [self]

    def for_sharding(self) -> "Storage":
        """The same form, ready for the leaves in `state_axes` to be cut into ranges of states."""
        if not self.state_axes:
            raise ValueError("This model cannot be sharded: it is a simulator, or it already is.")
        return self


def last_in_order(keys: Sequence[Array], possible: Array, axis: int) -> tuple[Array, ...]:
    """Along an axis, the keys of the possible entry that sorts last. Each key breaks the ties of those before it."""
    found = []
    for key in keys:
        lowest = -jnp.inf if jnp.issubdtype(key.dtype, jnp.floating) else jnp.iinfo(key.dtype).min
        found.append(jnp.where(possible, key, lowest).max(axis))
        possible = possible & (key == jnp.expand_dims(found[-1], axis))
    return tuple(found)


def _highest_in_row(keys: Sequence[Array], successors: Array, chances: Array, _: Array) -> tuple[Array, ...]:
    return last_in_order([take(key, successors) for key in keys], chances > 0, -1)


def _variance_in_row(values: Array, successors: Array, chances: Array, rewards: Array) -> Array:
    returns = stand_in(rewards, chances > 0, 0) + take(values, successors)
    return accurate_sum(chances * (returns - accurate_sum(chances * returns)[..., None]) ** 2)


@pytree
class TableSampler:
    outcomes: Categorical
    successors: Array | None  # [K, S, A], or None where the outcome is the successor
    rewards: Array  # [S, A] or [S, A, K]

    def draw(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        place = (state, action, self.outcomes.draw(bits, state, action))
        next_state = place[2] if self.successors is None else lookup(self.successors, place[2], state, action)
        return next_state, lookup(self.rewards, *place[: self.rewards.ndim])
