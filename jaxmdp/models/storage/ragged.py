"""The storage form whose rows differ in length. The few long rows are kept apart, so that they pad no others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.indexing import lookup, take
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.reductions import accurate_sum, sum_depth
from jaxmdp.models.categorical import CumulativeTable, cumulative_table
from jaxmdp.models.rows import by_outcome
from jaxmdp.models.storage.base import RowFunction, Sampler, Storage, Terms
from jaxmdp.models.storage.padded import SparseStorage


class LongRows(NamedTuple):
    states: Array  # [n]
    actions: Array
    successors: Array  # [n, length]
    probabilities: Array
    rewards: Array  # [n] or [n, length]

    def put(self, table: Array, entries: Array) -> Array:
        # `restrict` sends the rows that it drops out of range.
        return table.at[self.states, self.actions].set(entries, mode="drop")


@pytree
class RaggedStorage(Storage):
    form = "sparse"

    short: Storage  # a long row's place here holds no probability
    long: tuple[LongRows, ...]

    @property
    def num_outcomes(self) -> int:
        return self.long[-1].successors.shape[-1]

    @property
    def pays_by_outcome(self) -> bool:
        return self.short.pays_by_outcome

    @property
    def roundings(self) -> int:
        return max(self.short.roundings, *(1 + sum_depth(rows.successors.shape[-1]) for rows in self.long))

    def expect(self, values: Array) -> Array:
        return self._add_long(
            self.short.expect(values), [take(values, rows.successors) for rows in self.long]
        )

    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        long = zip(*(terms(rows.successors, rows.states[:, None]) for rows in self.long))
        return tuple(map(self._add_long, self.short.expect_terms(terms, states), long))

    def _add_long(self, expected: Array, terms: Sequence[Array]) -> Array:
        for rows, term in zip(self.long, terms):
            sums = accurate_sum(rows.probabilities * term)
            expected = expected.at[rows.states, rows.actions].add(sums, mode="drop")
        return expected

    def map_rows(self, function: RowFunction) -> Any:
        results = self.short.map_rows(function)
        for rows in self.long:
            found = function(rows.successors, rows.probabilities, by_outcome(rows.rewards, rows.successors))
            results = jax.tree.map(rows.put, results, found)
        return results

    def outcomes(self) -> tuple[np.ndarray, ...]:
        parts, num_actions = [self.short.outcomes()], self._num_actions
        for rows in jax.device_get(self.long):
            places = np.nonzero((rows.probabilities != 0) & (rows.actions < num_actions)[:, None])
            pairs = rows.states.astype(int) * num_actions + rows.actions
            parts.append((pairs[places[0]], rows.successors[places], rows.probabilities[places]))
        return tuple(map(np.concatenate, zip(*parts)))

    @property
    def _num_actions(self) -> int:
        if isinstance(self.short, SparseStorage):
            return self.short.successors.shape[2]
        return jax.eval_shape(lambda short: short.map_rows(lambda _, p, __: p[..., 0]), self.short).shape[1]

    def restrict(self, actions: Array) -> "RaggedStorage":
        kept = (
            rows._replace(actions=(take(actions, rows.states) != rows.actions).astype(jnp.int32))
            for rows in self.long
        )
        return RaggedStorage(self.short.restrict(actions), tuple(kept))

    def matrix(self) -> Array:
        return self._add_by_successor(self.short.matrix(), [rows.probabilities for rows in self.long])

    def mixture(self, weights: Array) -> Array:
        table = self.short.mixture(weights)
        for rows in self.long:
            shares = weights.at[rows.states, rows.actions].get(mode="fill", fill_value=0)
            table = table.at[rows.states[:, None], rows.successors].add(shares[:, None] * rows.probabilities)
        return table

    def dense_rewards(self) -> Array:
        short = self.short.dense_rewards()
        if not self.pays_by_outcome:
            return short
        paid = [rows.probabilities * by_outcome(rows.rewards, rows.successors) for rows in self.long]
        chance = self.matrix()
        return short + self._add_by_successor(jnp.zeros_like(short), paid) / jnp.where(chance > 0, chance, 1)

    def _add_by_successor(self, table: Array, amounts: list[Array]) -> Array:
        for rows, amount in zip(self.long, amounts):
            table = table.at[rows.states[:, None], rows.actions[:, None], rows.successors].add(
                amount, mode="drop"
            )
        return table

    def sampler(self) -> Sampler:
        return RaggedSampler(
            self.short.sampler(), self.long, [cumulative_table(r.probabilities) for r in self.long]
        )


@pytree
class RaggedSampler:
    short: Sampler
    long: tuple[LongRows, ...]
    tables: list[CumulativeTable]

    def draw(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        next_state, reward = self.short.draw(bits, state, action)
        for rows, table in zip(self.long, self.tables):
            row, count = jnp.int32(0), len(rows.states)
            while count > 1:
                half = count // 2
                other = take(rows.states, row + half), take(rows.actions, row + half)
                passed = (other[0] < state) | ((other[0] == state) & (other[1] <= action))
                row, count = jnp.where(passed, row + half, row), count - half
            here = (take(rows.states, row) == state) & (take(rows.actions, row) == action)
            place = row, table.draw(bits, row)
            next_state = jnp.where(here, lookup(rows.successors, *place), next_state)
            reward = jnp.where(here, lookup(rows.rewards, *place[: rows.rewards.ndim]), reward)
        return next_state, reward
