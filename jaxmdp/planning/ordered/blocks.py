"""Solving a laid-out model for any rewards: by sweeps, and where a block is slow, by policy iteration."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.scalars import padded
from jaxmdp.models.listing import Listing
from jaxmdp.planning.ordered.gauss_seidel import Tables, sweep_blocks
from jaxmdp.planning.ordered.layout import Layout
from jaxmdp.planning.ordered.sparse_lu import factorisation_time, factorise

# A block gets about the sweeps that a few factorisations would cost: this many, the root of its size, and more if
# it is so small that a call's overhead counts.
_SWEEPS, _OVERHEAD = 48, 50_000
# Between two evaluations, these sweeps carry a change of policy onwards.
_SWEEPS_BETWEEN, _MOST_EVALUATIONS = 2, 100
# A block whose factorisation would take more nanoseconds than this for each outcome is left to other methods.
_SLOWEST = 10_000
# The chance to end that a policy is lent where it has none, so that its cost is huge but finite.
_LENT_EXIT = 1e-9


class Blocks:
    """It remembers which blocks are slow, and the last factorisation of each."""

    def __init__(self, graph: Listing, layout: Layout, dtype: np.dtype) -> None:
        self.layout, self._dtype, self._shape = layout, dtype, graph.shape
        sizes, (num_states, num_actions) = np.diff(layout.block_starts), graph.shape
        allowances = np.where(layout.cyclic, _SWEEPS + np.sqrt(sizes) + _OVERHEAD // sizes, 0)
        self._allowances = np.full(num_states + 1, -1, np.int32)
        self._allowances[: len(sizes)] = allowances
        self._tables = Tables(
            block_starts=padded(layout.block_starts, num_states + 1),
            place_starts=padded(layout.place_starts, num_states + 1),
            row_starts=padded(layout.moves.indptr, num_states * num_actions + 1),
            successors=padded(layout.moves.indices, graph.capacity),
            weights=padded(layout.moves.data, graph.capacity, dtype),
        )
        self._factors: dict[int, tuple[np.ndarray, Callable[..., np.ndarray]]] = {}

    def solve(self, rewards: np.ndarray, floor: np.ndarray, start: np.ndarray) -> np.ndarray | None:
        """The best values of the places for these rewards of the rows, within a residual of `floor`, or None."""
        (num_states, num_actions), dtype = self._shape, self._dtype
        given = padded(rewards, num_states * num_actions, dtype), padded(floor, num_states, dtype)
        values, block, slow, evaluations = np.zeros(num_states, dtype), 0, -1, 0
        values[: len(start)] = start
        while True:
            swept, stopped = sweep_blocks(self._tables, self._allowances, *given, values, np.int32(block))
            values, block = np.array(swept), int(stopped)
            if block == len(self.layout.cyclic):
                return values[: len(start)] if np.isfinite(values).all() else None
            evaluations, slow = evaluations + 1 if block == slow else 1, block
            self._allowances[block] = _SWEEPS_BETWEEN
            changed = self._evaluate(block, rewards, floor, values[: len(start)])
            if changed is None or evaluations > _MOST_EVALUATIONS:
                return None
            block += evaluations > 1 and not changed

    def _evaluate(
        self, block: int, rewards: np.ndarray, floor: np.ndarray, values: np.ndarray
    ) -> bool | None:
        """Writes the values of the block's greedy policy, and says whether that is new. None if it cannot."""
        layout = self.layout
        first, last = layout.block_starts[block : block + 2]
        starts = layout.place_starts[first : last + 1]
        moves, rewards = layout.moves[starts[0] : starts[-1]], rewards[starts[0] : starts[-1]]
        worth = rewards + moves @ values.astype(float)
        if not np.isfinite(worth.max()):
            return None
        rows, changed = best_rows(worth, starts - starts[0]), True
        if block in self._factors:
            old, solve = self._factors[block]
            tie = floor[first:last] + 16 * unit_roundoff(self._dtype) * np.abs(worth[rows])
            rows = np.where(worth[rows] - worth[old] > tie, rows, old)
            changed = (rows != old).any()
        chain = moves[rows]
        if changed:
            outside = np.ones(len(values))
            outside[first:last] = 0
            inner, exits = chain[:, first:last], layout.ending[starts[0] + rows] + chain @ outside
            if block not in self._factors and factorisation_time(inner) > _SLOWEST * max(moves.nnz, 1000):
                return None
            found = factorise(inner, exits) or factorise(inner, exits + _LENT_EXIT * _trapped(inner, exits))
            if found is None:
                return None
            self._factors[block] = rows, solve = rows, found
        values[first:last] = 0
        values[first:last] = solve(rewards[rows] + chain @ values.astype(float))
        return bool(changed)


def best_rows(worth: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The first of the best rows in each range."""
    best = np.flatnonzero(worth == np.repeat(np.maximum.reduceat(worth, starts[:-1]), np.diff(starts)))
    return best if len(best) == len(starts) - 1 else best[np.searchsorted(best, starts[:-1])]


def _trapped(chain: Any, exits: np.ndarray) -> np.ndarray:
    """The states of a chain's closed classes."""
    states = np.repeat(np.arange(len(exits)), np.diff(chain.indptr))
    graph = Listing(states, chain.indices, chain.data, (len(exits), 1), chain.nnz)
    return graph.closed(np.ones(graph.shape, bool), exits > 0)
