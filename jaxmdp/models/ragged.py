"""Sparse models whose rows differ in length. The few long rows are kept apart, so that they pad no others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.arrays import accurate_sum, lookup, sum_depth, take
from jaxmdp.inputs import as_floats, as_indices, require_shape
from jaxmdp.memory import require_memory
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.categorical import CumulativeTable, cumulative_table
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import read_labels
from jaxmdp.models.padded import SparseStorage, padded
from jaxmdp.models.rows import by_outcome, safe_indices, summarise
from jaxmdp.models.storage import RowFunction, Sampler, Storage, Terms
from jaxmdp.pytrees import pytree

# Long rows share a table with others that are up to this many times as long.
_GROWTH = 4
# In padded entries: what keeping any row apart costs.
_OVERHEAD = 2**16
# The peak, for each padded entry.
BYTES_TO_BUILD = 48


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
        num_actions = jax.eval_shape(
            lambda short: short.map_rows(lambda _, p, __: p[..., 0]), self.short
        ).shape[1]
        parts = [self.short.outcomes()]
        for rows in jax.device_get(self.long):
            places = np.nonzero(rows.probabilities)
            pairs = rows.states.astype(int) * num_actions + rows.actions
            parts.append((pairs[places[0]], rows.successors[places], rows.probabilities[places]))
        return tuple(map(np.concatenate, zip(*parts)))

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

    def rebuild(self, **arguments: Any) -> MDP:
        assert isinstance(self.short, SparseStorage)
        (successors, probabilities, rewards), long = self.short.tables(), self.long
        if "rewards" in arguments:
            rewards = as_floats(arguments.pop("rewards"), "rewards")
            require_shape(rewards, "rewards", {"[S, A]": successors.shape[:2]})
            long = tuple(rows._replace(rewards=rewards[rows.states, rows.actions]) for rows in long)
        return build_model(
            _read_rows, ((successors, probabilities, rewards), long), rewards.shape[:2], **arguments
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


def from_outcomes(
    pairs: np.ndarray,
    successors: Any,
    probabilities: Any,
    rewards: Any,
    shape: tuple[int, int],
    discount: Any,
    **options: Any,
) -> MDP:
    """A sparse model from a list of outcomes in any order.

    `pairs` holds each outcome's `state * A + action`, in range. `rewards` is `[S, A]`, or one for each outcome.
    """
    require_pairs(shape)
    lengths = np.bincount(pairs, minlength=shape[0] * shape[1])
    width = _best_width(lengths)
    require_pairs(shape, width=width)
    options = read_labels(options, shape)
    order, starts = np.argsort(pairs, kind="stable"), np.cumsum(lengths) - lengths
    rewards = as_floats(rewards, "rewards")
    columns = as_indices(successors, "successors"), as_floats(probabilities, "probabilities"), rewards

    def tables(rows: np.ndarray, counts: np.ndarray, length: int) -> list[Any]:
        used = np.arange(length) < counts[:, None]
        places = order[np.where(used, starts[rows, None] + np.arange(length), 0)]
        return [
            x.ravel()[rows] if x.ndim == 2 else x.__array_namespace__().where(used, x[places], 0)
            for x in columns
        ]

    short = tables(np.arange(len(lengths)), np.where(lengths > width, 0, lengths), width)
    short = [table.reshape(*shape, *table.shape[1:]) for table in short]
    long = []
    while width < lengths.max():
        rows = np.flatnonzero((lengths > width) & (lengths <= width * _GROWTH))
        if len(rows):
            places = np.divmod(rows, shape[1])
            long.append(LongRows(*map(np.int32, places), *tables(rows, lengths[rows], lengths[rows].max())))  # type: ignore[arg-type]
        width *= _GROWTH
    if not long:
        return padded(short[0], short[1], short[2], discount, **options)
    return build_model(_read_rows, (short, tuple(long)), shape, discount, **options)


def require_pairs(shape: tuple[int, int], advice: str = "Use fewer.", width: int = 1) -> None:
    """Every pair takes memory, whether it is allowed or not."""
    request = f"A model of {shape[0]:,} states and {shape[1]:,} actions"
    require_memory(BYTES_TO_BUILD * shape[0] * shape[1] * width, request, advice)


def _best_width(lengths: np.ndarray) -> int:
    """The length of a short row at which a backup reads the least."""
    rows = np.bincount(lengths)
    widths = np.arange(len(rows))
    beyond = lengths.sum() - np.cumsum(rows * widths)
    cost = len(lengths) * widths + _GROWTH * beyond + _OVERHEAD * (beyond > 0)
    if len(cost) == 1:
        raise ValueError("The model has no transitions.")
    return 1 + int(cost[1:].argmin())


@checked
def _read_rows(tables: tuple[Any, tuple[LongRows, ...]], masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    (successors, given, rewards), long = tables
    probabilities, summary = summarise(successors, given, rewards, len(successors))
    cleaned = []
    for rows in long:
        chances, found = summarise(rows.successors, rows.probabilities, rows.rewards, len(successors))
        summary = jax.tree.map(rows.put, summary, found)
        cleaned.append(
            rows._replace(successors=safe_indices(rows.successors, len(successors)), probabilities=chances)
        )
    return assemble(
        RaggedStorage(SparseStorage.of(successors, probabilities, rewards), tuple(cleaned)), summary, masks
    )
