"""The storage form in which an action leads to an afterstate, and chance leads on from there."""

import dataclasses
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp._core.capture import Captured
from jaxmdp._core.indexing import add_at, take
from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.reductions import row_sum
from jaxmdp.models.categorical import categorical, cumulative_table, rehash
from jaxmdp.models.rows import normalise
from jaxmdp.models.storage.base import RowFunction, Sampler, Storage, Terms, last_in_order
from jaxmdp.models.storage.computed import ComputedStorage, borrowing_for_derivatives
from jaxmdp.models.storage.padded import SparseStorage
from jaxmdp.models.storage.pairs import Borrow, Pairs, live_stand_in
from jaxmdp.models.storage.shocks import Shocks

# Up to this many entries, a solve keeps the lotteries, whose search for a grid point is dear.
_MAX_KEPT = 2**25


class Lottery(NamedTuple):
    """Led by an axis of outcomes. A sure afterstate is one outcome with no weight."""

    afterstates: Array
    weights: Array | None

    def mean(self, terms: Array) -> Array:
        return terms[0] if self.weights is None else row_sum(jnp.moveaxis(self.weights * terms, 0, -1))

    @property
    def chances(self) -> Array:
        return jnp.ones(self.afterstates.shape) if self.weights is None else self.weights


@pytree
class Decisions:
    """The user's function and what it reads."""

    params: Any
    choose: Captured  # gives a Lottery as it was written, and the reward
    num_actions: int = static()
    num_afterstates: int = static()
    width: int | None = static()  # of a lottery, or None if the afterstate is sure

    def given(self, state: Array, action: Array) -> tuple[Lottery, Array]:
        return self.choose(self.params, state, action)

    def afterstates(self, state: Array, action: Array) -> Array:
        """Those of outcomes that do not count may be strays, and are brought into range."""
        return jnp.clip(
            self.given(state, action)[0].afterstates.astype(jnp.int32), 0, self.num_afterstates - 1
        )

    def weights(self, state: Array, action: Array) -> Array | None:
        weights = self.given(state, action)[0].weights
        return None if weights is None else normalise(weights)[0]


@pytree
class AfterstateStorage(ComputedStorage):
    form = "afterstates"
    pays_by_outcome = False
    state_axes = MappingProxyType({"states": 0, "actions": 0, "kept.afterstates": 1, "kept.weights": 1})

    decisions: Decisions
    shocks: Shocks
    live: Array  # [S, A]
    states: Array | None = None  # whose rows these are: all, unless `for_sharding` has listed them
    actions: Array | None = None  # set by `restrict`
    kept: Lottery | None = None

    @property
    def num_outcomes(self) -> int:
        return (self.decisions.width or 1) * self.shocks.num_outcomes

    @property
    def roundings(self) -> int:
        return self.shocks.roundings + (self.decisions.width or 0)

    @property
    def shared_products(self) -> int:
        return self.shocks.num_outcomes * self.shocks.num_afterstates // self.shocks.num_states

    @property
    def _pairs(self) -> Pairs:
        return Pairs.of(self.live.shape, self.states, self.actions)

    def _lottery_of(self) -> Callable[[Array, Array], Lottery]:
        borrow, decisions = live_stand_in(self.live), self.decisions
        return lambda *pair: Lottery(decisions.afterstates(*pair), decisions.weights(*borrow(*pair)))

    @property
    def lottery(self) -> Lottery:
        """As `[K, S, A]`."""
        if self.kept:
            return self.kept
        afterstates = jnp.moveaxis(self._pairs.map(self.decisions.afterstates), 2, 0)
        return Lottery(
            afterstates, borrowing_for_derivatives(_weights, self) if self.decisions.width else None
        )

    def _keeping(self) -> "AfterstateStorage":
        return dataclasses.replace(self, kept=self.lottery)

    def expect(self, values: Array) -> Array:
        lottery = self.lottery
        return lottery.mean(take(self.shocks.expect(values), lottery.afterstates))

    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        lottery = self.lottery
        anchors, *beyond = (take(x, lottery.afterstates) for x in self.shocks.expect_terms(terms))
        return tuple(lottery.mean(x + y) for x, y in zip(terms(anchors, states[None, :, None]), beyond))

    def support(self) -> Storage:
        return dataclasses.replace(self, shocks=jax.tree.map(jnp.sign, self.shocks))

    def highest(self, *keys: Array) -> tuple[Array, ...]:
        lottery = self.lottery
        return last_in_order(
            [take(x, lottery.afterstates) for x in self.shocks.highest(*keys)], lottery.chances > 0, 0
        )

    def variance(self, values: Array) -> Array:
        lottery = self.lottery
        means, variances = (take(x, lottery.afterstates) for x in self.shocks.moments(values))
        return lottery.mean(variances + (means - lottery.mean(means)[None]) ** 2)

    def map_rows(self, function: RowFunction) -> Any:
        lottery_of, reward_of = self._lottery_of(), self._reward_of()

        def row(*pair: Array) -> Any:
            lottery, reward = lottery_of(*pair), reward_of(*pair)
            successors, chances = jax.vmap(self.shocks.row, (0, None))(lottery.afterstates, reward.dtype)
            chances = (lottery.chances[:, None] * chances).ravel()
            return function(successors.ravel(), chances, jnp.full_like(chances, reward))

        return self._pairs.map_in_chunks(row, self.num_outcomes)

    def _reward_of(self) -> Callable[[Array, Array], Array]:
        borrow = live_stand_in(self.live)
        return lambda *pair: self.decisions.given(*borrow(*pair))[1]

    def computed_rewards(self) -> Array:
        return self._pairs.map(self._reward_of())

    def rounds(self, moving: "AfterstateStorage") -> bool:
        choose, params = moving.decisions.choose, moving.decisions.params
        return bool(choose.movers(0, params) - (choose.movers(1, params) if self.decisions.width else set()))

    def restrict(self, actions: Array) -> "AfterstateStorage":
        # Worked out afresh, so that a derivative passes over these actions alone.
        return dataclasses.replace(self, actions=actions, kept=None)._keeping()

    def for_planning(self) -> Storage:
        width = self.decisions.width
        return self._keeping() if width and width * self.live.size <= _MAX_KEPT else self

    def for_sharding(self) -> Storage:
        return dataclasses.replace(self, states=self._pairs.states)

    def matrix(self) -> Array:
        return SparseStorage.of(*self.map_rows(lambda *row: row)).matrix()

    def mixture(self, weights: Array) -> Array:
        lottery, states = self.lottery, jnp.arange(len(weights), dtype=jnp.int32)
        table = jnp.zeros((len(weights), self.shocks.num_afterstates), weights.dtype)
        table = add_at(table, (states[None, :, None], lottery.afterstates), lottery.chances * weights[None])
        return jax.vmap(jax.linear_transpose(self.shocks.expect, weights[:, 0]))(table)[0]

    def dense_rewards(self) -> Array:
        return jnp.where(self.live, self.computed_rewards(), -jnp.inf)

    def sampler(self) -> Sampler:
        return AfterstateSampler(self.decisions, jax.tree.map(categorical, self.shocks))


def _weights(borrow: Borrow, storage: AfterstateStorage) -> Array:
    return jnp.moveaxis(storage._pairs.map(lambda *pair: storage.decisions.weights(*borrow(*pair))), 2, 0)


@pytree
class AfterstateSampler:
    decisions: Decisions
    shocks: Any  # with a `Categorical` in place of each matrix

    def draw(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        afterstates, weights = (
            self.decisions.afterstates(state, action),
            self.decisions.weights(state, action),
        )
        afterstate = afterstates[0]
        if weights is not None:
            afterstate, bits = take(afterstates, cumulative_table(weights).draw(bits)), rehash(bits)
        next_state = jnp.int32(0)
        for table, (_, size), field in zip(
            self.shocks.matrices, self.shocks.shapes, self.shocks.fields(afterstate)
        ):
            if table is not None:
                field, bits = table.draw(bits, field), rehash(bits)
            next_state = next_state * size + field
        return next_state, self.decisions.given(state, action)[1]
