"""The storage form that computes its transitions from a step function, and stores none."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core import hardware
from jaxmdp._core.capture import Captured
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.indexing import add_at, take
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.tracing import stand_in
from jaxmdp._core.xla import unfused
from jaxmdp.models.categorical import Categorical, categorical, cumulative_table
from jaxmdp.models.rows import average_rewards, finite_part, normalise, safe_indices
from jaxmdp.models.storage.base import RowFunction, Sampler, Storage, Terms
from jaxmdp.models.storage.computed import ComputedStorage, borrowing_for_derivatives
from jaxmdp.models.storage.dynamics import UNROLLED_EVENTS, Dynamics, Groups, add_terms, group_size
from jaxmdp.models.storage.padded import SparseStorage
from jaxmdp.models.storage.pairs import Borrow, Pairs, live_stand_in

T = TypeVar("T")

# Up to this many outcomes, reading a table beats calling `step` again. So it does for rows this short.
_MAX_TABLE, _SHORT_ROW = 2**22, 4
# The most outcomes that a solve keeps, of the whole model or of one policy.
_MAX_KEPT = 2**25
# A GPU gets sweeps of fixed length for up to this many groups of events, which then need no word from the host.
_FIXED_GROUPS = 2


@pytree
class EventStorage(ComputedStorage):
    form = "events"
    state_axes = MappingProxyType({"states": 0, "actions": 0, "groups.successors": 3})

    dynamics: Dynamics
    live: Array  # [S, A]
    states: Array | None = None  # whose rows these are: all, unless `for_sharding` has listed them
    actions: Array | None = None  # set by `restrict`
    groups: Groups | None = None  # set by `skipping`

    @property
    def num_outcomes(self) -> int:
        return self.dynamics.num_events

    @property
    def pays_by_outcome(self) -> bool:
        return True

    @property
    def roundings(self) -> int:
        # A solve skips shared events that weigh one rounding in all. Other rows are summed twice.
        return self.num_outcomes * (1 if self.dynamics.shares_probabilities else 2) + 2

    def map_rows(self, function: RowFunction, borrow: Borrow | None = None) -> Any:
        return self._map_given_rows(
            lambda _, successors, given, rewards: function(successors, normalise(given)[0], rewards), borrow
        )

    def _map_given_rows(
        self, function: Callable[[Array, Array, Array, Array], Any], borrow: Borrow | None
    ) -> Any:
        dynamics, borrow = self.dynamics, borrow or live_stand_in(self.live)

        def row(state: Array, action: Array) -> Any:
            pair = borrow(state, action)
            successors = safe_indices(dynamics.outcomes(state, action)[0], dynamics.num_states)
            return function(state, successors, dynamics.chances(*pair), dynamics.outcomes(*pair)[1])

        return self._pairs.map_in_chunks(row, self.num_outcomes)

    @property
    def _pairs(self) -> Pairs:
        return self.dynamics.pairs(self.states, self.actions)

    def _fold(self, add: Callable[..., T], total: T) -> T:
        """Folds `add(total, successors_of, chances, events)` over groups of events that all pairs share."""
        groups = self.groups or self.dynamics.group_events(group_size(self._pairs))
        kept: Any = () if groups.successors is None else groups.successors
        computed = functools.partial(self.dynamics.successors, self._pairs)
        total = groups.fold(
            lambda x, i: add(x, lambda row: row, take(groups.chances, i), take(kept, i)), total, 0, len(kept)
        )
        return groups.fold(
            lambda x, i: add(x, computed, take(groups.chances, i), take(groups.events, i)), total, len(kept)
        )

    def expect(self, values: Array) -> Array:
        if not self.dynamics.shares_probabilities:
            return borrowing_for_derivatives(_expect_with_own_probabilities, self, values)
        rows, states = self, self._pairs.states
        if not on_cpu() and self.groups is not None:
            # Tied to the values, the successors are worked out in each sweep. XLA would store gigabytes of their parts.
            # The tie cannot be transposed, and only a solver's own loop has groups.
            states, values = unfused((states, values))
            rows = dataclasses.replace(self, states=states)
        return rows.expect_terms(lambda successors, _: (take(values, successors),), states)[0]

    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        if not self.dynamics.shares_probabilities:
            return self._own_expectations(terms, None)

        def add(totals: tuple[Array, ...], successors_of: Callable[[Array], Array], *group: Array) -> Any:
            return add_terms(
                totals,
                lambda chance, event: [chance * x for x in terms(successors_of(event), states[None])],
                *group,
            )

        # Zeros that depend on the states are written afresh, where constant ones would be stored and then copied.
        zero = 0 if on_cpu() else jnp.minimum(states[0], 0)
        zeros = (
            jnp.full(self._pairs.shape[::-1], zero, x.dtype) for x in jax.eval_shape(terms, states, states)
        )
        return tuple(total.T for total in self._fold(add, tuple(zeros)))

    def _own_expectations(self, terms: Terms, borrow: Borrow | None) -> tuple[Array, ...]:
        return self._map_given_rows(
            lambda state, successors, given, _: tuple(
                _weighted_mean(x, given) for x in terms(successors, state)
            ),
            borrow,
        )

    def spread(self, weights: Array, values: Array) -> Array:
        if not self.dynamics.shares_probabilities:
            expect = functools.partial(_expect_with_own_probabilities, live_stand_in(self.live), self)
            return jax.linear_transpose(expect, values)(weights)[0]

        def add(
            total: Array, successors_of: Callable[[Array], Array], chances: Array, events: Array
        ) -> Array:
            return add_at(total, (jax.vmap(successors_of)(events),), chances[:, None, None] * weights.T[None])

        return self._fold(add, jnp.zeros_like(values))

    def computed_rewards(self) -> Array:
        return self.map_rows(lambda _, chances, rewards: average_rewards(chances, rewards)[0])

    def rounds(self, moving: "EventStorage") -> bool:
        step, chances, params = moving.dynamics.step, moving.dynamics.probabilities, moving.dynamics.params
        # The two functions capture their numbers apart, so any that moves a probability may be the same one.
        return bool(step.movers(0, params)) and not (
            chances.movers(0, params) if isinstance(chances, Captured) else chances
        )

    def restrict(self, actions: Array) -> "EventStorage":
        return dataclasses.replace(self, actions=actions)

    @property
    def can_skip(self) -> bool:
        return self.dynamics.shares_probabilities

    def skipping(self, mass: Array | float) -> Storage:
        dynamics, pairs = self.dynamics, self._pairs
        if not self.can_skip:
            # Probabilities of a pair's own are the dear part of a row, and no loop over events shares them.
            return self.tabulate() if math.prod(pairs.shape) * self.num_outcomes <= _MAX_KEPT else self
        if not on_cpu() and math.prod(pairs.shape) * self.num_outcomes <= hardware.GPU_UNSKIPPED:
            return self if self.actions is None else self.tabulate()
        # A policy is swept many times, so the successors of its likeliest events are worth keeping.
        size = max(group_size(pairs), UNROLLED_EVENTS)
        room = 0 if self.actions is None else _MAX_KEPT // (size * dynamics.num_states)
        if not room:
            return dataclasses.replace(self, groups=dynamics.group_events(group_size(pairs), mass))
        groups = dynamics.group_events(size, mass)
        table = jnp.zeros((*groups.events[:room].shape, *pairs.shape[::-1]), jnp.int32)

        def keep(table: Array, i: Array) -> Array:
            return table.at[i].set(jax.vmap(dynamics.successors, (None, 0))(pairs, take(groups.events, i)))

        return dataclasses.replace(
            self, groups=groups._replace(successors=groups.fold(keep, table, 0, len(table)))
        )

    def shortened(self) -> tuple[Array | int, list[Storage]]:
        groups = self.groups
        if on_cpu() or groups is None or groups.needed is None:
            return super().shortened()

        def first(count: int) -> Storage:
            return dataclasses.replace(
                self, groups=jax.tree.map(lambda x: x[:count], groups._replace(needed=None))
            )

        return groups.needed - 1, [*map(first, range(1, 1 + _FIXED_GROUPS)), self]

    def for_sharding(self) -> Storage:
        return dataclasses.replace(self, states=self._pairs.states)

    def tabulate(self) -> SparseStorage:
        return SparseStorage.of(*borrowing_for_derivatives(_tables, self))

    def matrix(self) -> Array:
        return self.tabulate().matrix()

    def mixture(self, weights: Array) -> Array:
        # Action by action, so that no table is larger than one policy's.
        def add(total: Array, action: Array) -> tuple[Array, None]:
            rows = self.restrict(jnp.full(len(weights), action)) if self.actions is None else self
            return total + rows.tabulate().mixture(take(weights.T, action)[:, None]), None

        actions = jnp.arange(weights.shape[1], dtype=jnp.int32)
        return lax.scan(add, jnp.zeros((len(weights), len(weights)), weights.dtype), actions)[0]

    def dense_rewards(self) -> Array:
        return jnp.where(self.live[..., None], self.tabulate().dense_rewards(), -jnp.inf)

    @property
    def _is_small(self) -> bool:
        return self.live.size * self.num_outcomes <= _MAX_TABLE or self.num_outcomes <= _SHORT_ROW

    def for_planning(self) -> Storage:
        return self.tabulate().for_planning() if self._is_small else self

    def sampler(self) -> Sampler:
        if self.dynamics.shares_probabilities:
            return EventSampler(self.dynamics, categorical(normalise(self.dynamics.chances())[0]))
        return self.tabulate().sampler() if self._is_small else EventSampler(self.dynamics, None)


def _expect_with_own_probabilities(borrow: Borrow, storage: EventStorage, values: Array) -> Array:
    return storage._own_expectations(lambda successors, _: (take(values, successors),), borrow)[0]


def _tables(borrow: Borrow, storage: EventStorage) -> tuple[Array, Array, Array]:
    return storage.map_rows(
        lambda successors, chances, rewards: (successors, chances, finite_part(rewards)), borrow
    )


def _weighted_mean(terms: Array, given: Array) -> Array:
    """Twice as fast as normalising first. The stand-ins keep an invalid traced model finite."""
    weights = stand_in(given, (given >= 0) & (given < 2), 0)
    total = weights.sum()
    return (weights * terms).sum() / stand_in(total, total > 0.5, 1)


@pytree
class EventSampler:
    dynamics: Dynamics
    events: Categorical | None  # None where each pair has its own probabilities

    def draw(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        dynamics = self.dynamics
        events = self.events or cumulative_table(normalise(dynamics.chances(state, action))[0])
        next_state, reward = dynamics.step(dynamics.params, state, action, events.draw(bits))
        return safe_indices(next_state, dynamics.num_states), reward
