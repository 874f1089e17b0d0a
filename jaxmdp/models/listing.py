"""A concrete model's outcomes as a list on the host, where a search of its graph takes linear time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.scalars import increase, padded, read, write
from jaxmdp.models.storage.base import Storage
from jaxmdp.models.storage.padded import SparseStorage
from jaxmdp.models.storage.ragged import RaggedStorage


def listed_entries(storage: Storage) -> int:
    """The most outcomes that a table holds. It is 0 for the forms that cannot list theirs cheaply."""
    if isinstance(storage, RaggedStorage):
        short = listed_entries(storage.short)
        return short and short + sum(rows.successors.size for rows in storage.long)
    return storage.successors.size if isinstance(storage, SparseStorage) else 0


def as_table(storage: Storage) -> Storage | None:
    """The form that planning uses, if it can list its outcomes."""
    return storage if listed_entries(storage) else _planned_table(storage)


@compiled
def _planned_table(storage: Storage) -> Storage | None:
    planned = storage.for_planning()
    return planned if listed_entries(planned) else None


def starts_of(groups: np.ndarray, count: int) -> np.ndarray:
    """`[count + 1]`: where each group's range begins in a list that is sorted by group."""
    starts = np.zeros(count + 1, np.int32)
    np.cumsum(np.bincount(groups, minlength=count), out=starts[1:])
    return starts


@dataclasses.dataclass(frozen=True)
class Listing:
    """The outcomes that count, sorted by pair. It is a `Graph`. Under a policy, each state has one pair."""

    pairs: np.ndarray  # state * A + action
    successors: np.ndarray
    weights: np.ndarray  # the probability times the discount
    shape: tuple[int, int]
    capacity: int  # the most outcomes that a model of this shape can have

    @classmethod
    def of(cls, storage: Storage, factors: np.ndarray, merged: bool) -> "Listing":
        """`factors` `[S, A]` scale the rows, and are 0 in those that do not count."""
        pairs, successors, weights = storage.outcomes()
        weights = weights * factors.take(pairs)
        kept = np.flatnonzero(weights)
        if isinstance(storage, RaggedStorage):
            kept = kept[np.argsort(pairs[kept], kind="stable")]
        pairs, successors, weights = pairs[kept], successors[kept], weights[kept]
        shape = len(factors), 1 if merged else factors.shape[1]
        return cls(
            pairs // factors.shape[1] if merged else pairs,
            successors,
            weights,
            shape,
            listed_entries(storage),
        )

    @functools.cached_property
    def states(self) -> np.ndarray:
        return self.pairs // self.shape[1]

    def only(self, pairs: np.ndarray) -> "Listing":
        kept = pairs.take(self.pairs)
        if kept.all():
            return self
        return Listing(self.pairs[kept], self.successors[kept], self.weights[kept], self.shape, self.capacity)

    def pairs_with(self, outcomes: np.ndarray) -> np.ndarray:
        """`[S, A]`: the pairs that have one of these outcomes."""
        found = np.zeros(self.shape, bool)
        found.put(self.pairs[outcomes], True)
        return found

    def _transposed(self, rows: np.ndarray, count: int) -> Any:
        from scipy import sparse

        tables = np.ones(len(rows), bool), self.successors, starts_of(rows, count)
        return sparse.csr_array(tables, (count, self.shape[0])).T.tocsr()

    @functools.cached_property
    def _predecessors(self) -> Any:
        graph = self._transposed(self.states, self.shape[0])
        # SciPy's search for components needs each edge once.
        graph.sum_duplicates()
        return graph.astype(float)

    @functools.cached_property
    def components(self) -> np.ndarray:
        """Each state's strongly connected component."""
        from scipy.sparse import csgraph

        return csgraph.connected_components(self._predecessors, connection="strong")[1]

    def sorted_components(self) -> np.ndarray:
        """The same, numbered so that no state leads to a component with a higher number."""
        labels = self.components
        sources, targets = labels.take(self.states), labels.take(self.successors)
        count = labels.max() + 1
        # SciPy finishes a component after those that lead to it, but does not promise to number them so.
        if (sources <= targets).all():
            return count - 1 - labels
        crossing = np.flatnonzero(sources != targets)
        return (
            np.argsort(postorder(sources[crossing], targets[crossing], count))
            .astype(labels.dtype)
            .take(labels)
        )

    @functools.cached_property
    def crossing(self) -> np.ndarray:
        """The outcomes that leave their component."""
        return self.components.take(self.states) != self.components.take(self.successors)

    def outwards(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states that may reach a target, nearest first, and `[S]` a successor of each that is nearer."""
        from scipy import sparse
        from scipy.sparse import csgraph

        graph, root = self._predecessors, self.shape[0]
        edges = np.concatenate([graph.indices, np.flatnonzero(targets)], dtype=np.int32)
        tables = np.ones(len(edges)), edges, np.append(graph.indptr, np.int32(len(edges)))
        order, nearer = csgraph.breadth_first_order(sparse.csr_array(tables, (root + 1, root + 1)), root)
        return order[1:], nearer[:-1]

    def having(self, pairs: np.ndarray) -> np.ndarray:
        found = np.zeros(self.shape[0], bool)
        found[np.flatnonzero(pairs) // self.shape[1]] = True
        return found

    def entering(self, states: np.ndarray) -> np.ndarray:
        return self.pairs_with(states.take(self.successors))

    def reaching(self, pairs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.only(pairs).outwards(targets)[1] >= 0 if targets.any() else targets

    def staying(self, pairs: np.ndarray) -> np.ndarray:
        (num_states, num_actions), graph = self.shape, self.only(pairs)
        counts = np.bincount(np.flatnonzero(pairs) // num_actions, minlength=num_states)
        if (counts > 0).take(graph.successors).all():
            return pairs
        entering, lost = graph._transposed(graph.pairs, pairs.size), np.flatnonzero(counts == 0)
        hits = _drop_pairs(
            padded(entering.indptr, num_states + 1),
            padded(entering.indices, self.capacity),
            padded(~pairs.ravel(), pairs.size),
            padded(counts, num_states),
            padded(lost, num_states + 1),
            np.int32(len(lost)),
        )
        return np.asarray(hits).reshape(self.shape) == 0

    def closed(self, pairs: np.ndarray, exits: np.ndarray) -> np.ndarray:
        graph, is_open = self.only(pairs), np.zeros(self.shape[0], bool)
        is_open[graph.components[graph.states[graph.crossing]]] = is_open[graph.components[exits]] = True
        return ~is_open[graph.components]

    def settle(self, update: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
        while not np.array_equal(start, new := update(start)):
            start = new
        return new

    def end_components(self, pairs: np.ndarray) -> "Listing":
        """Those of the pairs with which a policy can stay in a component for ever, and visit all of it."""
        graph = self
        while True:
            pairs = graph.staying(pairs & ~graph.pairs_with(graph.crossing))
            graph = graph.only(pairs)
            if not len(graph.pairs) or not graph.crossing.any():
                return graph


def postorder(sources: np.ndarray, targets: np.ndarray, size: int) -> np.ndarray:
    """The nodes in the order in which a depth-first search finishes them."""
    from scipy import sparse
    from scipy.sparse import csgraph

    # A chain of further nodes starts a search from each node in turn.
    nodes = np.arange(size, dtype=np.int32)
    edges = np.concatenate(
        [
            targets[np.argsort(sources, kind="stable")],
            np.stack([nodes, size + np.minimum(nodes + 1, size - 1)], 1).ravel(),
        ]
    )
    tables = (
        np.ones(len(edges)),
        edges,
        np.concatenate([starts_of(sources, size), len(sources) + 2 * (nodes + 1)]),
    )
    found, parents = csgraph.depth_first_order(sparse.csr_array(tables, (2 * size,) * 2), size)
    # Searching the tree again, last child first, finds its nodes in the reverse of that order.
    found, numbers = found[::-1], np.zeros(2 * size, np.int32)
    numbers[found] = np.arange(2 * size)
    tables = (
        np.ones(2 * size - 1),
        numbers.take(parents.take(found[:-1])),
        np.append(np.arange(2 * size), 2 * size - 1),
    )
    tree = sparse.csc_array(tables, (2 * size,) * 2).tocsr()
    finished = found.take(csgraph.depth_first_order(tree, 2 * size - 1, return_predecessors=False))[::-1]
    return finished[finished < size]


@compiled
def _drop_pairs(
    starts: Array, entering: Array, hits: Array, counts: Array, lost: Array, found: Array
) -> Array:
    """Counts each pair's outcomes that enter a lost state. A state with no pair that has none is lost too."""
    num_actions = np.int32(len(hits) // len(counts))

    def drop(place: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        hits, counts, lost, found = carry
        pair = read(entering, place)
        hits, count = increase(hits, pair, jnp.int32(1))
        state, dropped = lax.div(pair, num_actions), jnp.int32(count == 1)
        counts, left = increase(counts, state, -dropped)
        return hits, counts, write(lost, found, state), found + jnp.where(left == 0, dropped, 0)

    def visit(carry: Any) -> Any:
        state = read(carry[1][2], carry[0])
        return carry[0] + 1, lax.fori_loop(read(starts, state), read(starts, state + 1), drop, carry[1])

    return lax.while_loop(lambda c: c[0] < c[1][3], visit, (jnp.int32(0), (hits, counts, lost, found)))[1][0]
