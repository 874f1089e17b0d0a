"""The storage form that holds the same number of successors for each state and action."""

import functools
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.indexing import add_at, choose_rows, take
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.xla import unfused
from jaxmdp.models.categorical import categorical
from jaxmdp.models.rows import average_rewards, by_outcome, finite_part, safe_indices
from jaxmdp.models.storage.base import RowFunction, Storage, TableSampler, Terms
from jaxmdp.models.storage.dense import DenseStorage

_UNROLL = 16
# Up to this many states and outcomes a matrix product beats gathering, and compiles faster.
_TINY = 24


@pytree
class SparseStorage(Storage):
    """The outcome axis comes first, so that a backup reads each table in order."""

    form = "sparse"
    state_axes = MappingProxyType({"successors": 1, "probabilities": 1, "rewards": 0})

    successors: Array  # [K, S, A]
    probabilities: Array  # [K, S, A]
    rewards: Array  # as passed

    @classmethod
    def of(cls, successors: Array, probabilities: Array, rewards: Array) -> "SparseStorage":
        """From tables `[S, A, K]`."""
        in_range = safe_indices(successors, len(successors))
        return cls(jnp.moveaxis(in_range, 2, 0), jnp.moveaxis(probabilities, 2, 0), rewards)

    @property
    def num_outcomes(self) -> int:
        return self.successors.shape[-3]

    @property
    def pays_by_outcome(self) -> bool:
        return self.rewards.ndim == 3

    @property
    def roundings(self) -> int:
        return min(self.num_outcomes, _UNROLL + self.num_outcomes // _UNROLL)

    def expect(self, values: Array) -> Array:
        return self._sum(lambda successors: (take(values, successors),))[0]

    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        return self._sum(lambda successors: terms(successors, states[:, None]))

    def _sum(self, terms: Callable[[Array], tuple[Array, ...]]) -> tuple[Array, ...]:
        # Written out, the few terms fuse into one pass; a reduction would store them all first.
        def totals(rows: Iterable[tuple[Array, Array]]) -> tuple[Array, ...]:
            weighted = ([chances * x for x in terms(successors)] for successors, chances in rows)
            return tuple(sum(xs[1:], xs[0]) for xs in zip(*weighted))

        def add_group(sums: tuple[Array, ...], first: Array) -> tuple[tuple[Array, ...], None]:
            # Cut one by one, the rows are read in place. XLA would copy a whole group.
            row = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
            rows = (
                (row(self.successors, first + k), row(self.probabilities, first + k)) for k in range(_UNROLL)
            )
            return tuple(map(jnp.add, sums, totals(rows))), None

        groups, last = divmod(self.num_outcomes - 1, _UNROLL)
        sums = totals(zip(*(jnp.unstack(x[-1 - last :]) for x in (self.successors, self.probabilities))))
        if groups:
            sums = lax.scan(add_group, sums, _UNROLL * jnp.arange(groups))[0]
        # XLA would otherwise repeat the sum for each of its users, and store every gather to do so.
        return unfused(sums)

    def map_rows(self, function: RowFunction) -> Any:
        successors, probabilities, rewards = self.tables()
        return function(successors, probabilities, by_outcome(rewards, successors))

    def outcomes(self) -> tuple[np.ndarray, ...]:
        # The outcomes come sorted by pair.
        successors, probabilities = (
            np.asarray(x).reshape(len(x), -1) for x in (self.successors, self.probabilities)
        )
        width, count = probabilities.shape
        listed = np.flatnonzero(np.stack(list(probabilities != 0), 1))
        pairs = listed // width
        places = (listed - pairs * width) * count + pairs
        return pairs, successors.take(places), probabilities.take(places)

    def restrict(self, actions: Array) -> "SparseStorage":
        def chosen(table: Array) -> Array:
            return choose_rows(table[..., None], actions)[..., 0]

        # Nothing reads a chain's rewards.
        return SparseStorage(chosen(self.successors), chosen(self.probabilities), self.rewards[:, :1])

    def matrix(self) -> Array:
        return self._by_successor(self.probabilities)

    def mixture(self, weights: Array) -> Array:
        states = jnp.arange(len(weights))[:, None]
        table = jnp.zeros((len(weights), len(weights)), weights.dtype)
        return table.at[states, self.successors].add(
            self.probabilities * weights[None], mode="promise_in_bounds"
        )

    def dense_rewards(self) -> Array:
        if not self.pays_by_outcome:
            return self.rewards
        paid = self._by_successor(self.probabilities * jnp.moveaxis(finite_part(self.rewards), 2, 0))
        chance = self.matrix()
        expected, _ = average_rewards(jnp.moveaxis(self.probabilities, 0, 2), self.rewards)
        marker = jnp.where(jnp.isfinite(expected), 0, lax.stop_gradient(expected))
        return paid / jnp.where(chance > 0, chance, 1) + marker[..., None]

    def _by_successor(self, amounts: Array) -> Array:
        _, num_states, num_actions = amounts.shape
        if self._is_tiny and not on_cpu():
            # A GPU adds a scatter's repeated entries in any order, so results would differ between runs.
            return jnp.where(
                jax.nn.one_hot(self.successors, num_states, dtype=bool), amounts[..., None], 0
            ).sum(0)
        # Tied to the amounts, the indices are batched with them, and such a scatter is five times as fast.
        successors = jnp.where(jnp.isnan(amounts), 0, self.successors)
        places = *jnp.indices(amounts.shape, jnp.int32, sparse=True)[1:], successors
        return add_at(jnp.zeros((num_states, num_actions, num_states), amounts.dtype), places, amounts)

    def for_planning(self) -> Storage:
        return DenseStorage.of(self.matrix(), self.dense_rewards()) if self._is_tiny else self

    @property
    def _is_tiny(self) -> bool:
        return max(self.successors.shape[:2]) <= _TINY

    def sampler(self) -> TableSampler:
        return TableSampler(categorical(self.tables()[1]), self.successors, finite_part(self.rewards))

    def tables(self) -> tuple[Array, Array, Array]:
        """The successors, the probabilities and the rewards, as `sparse` takes them."""
        return jnp.moveaxis(self.successors, 0, 2), jnp.moveaxis(self.probabilities, 0, 2), self.rewards
