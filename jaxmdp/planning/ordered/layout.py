"""The order of the sweeps, and the model laid out in that order."""

from typing import Any, NamedTuple

import numpy as np

from jaxmdp.models.listing import Listing, postorder, starts_of

# SciPy's depth-first search reads a row again after each child, so it is shown only this much of one.
_SEARCHED = 32


class Layout(NamedTuple):
    """A model in which no row stays in its place, and which has no terminal state.

    A place is a state, or all the states of a free end component, which are worth the same.
    """

    places: np.ndarray  # [S]: -1 for a terminal state
    block_starts: np.ndarray  # a block is a component with a cycle, or a run of those without
    cyclic: np.ndarray  # for each block
    place_starts: np.ndarray  # each place's range of rows
    pairs: np.ndarray  # of each row
    leaving: np.ndarray  # each row's chance to leave its place. Its reward and its weights are divided by it
    ending: np.ndarray  # each row's weight that goes to no place
    moves: Any  # the weights `[rows, places]`, as CSR


def lay_out(
    graph: Listing, live: np.ndarray, exits: np.ndarray, ends: np.ndarray, groups: np.ndarray | None
) -> Layout:
    """`live` flags the pairs, `exits` is 1 - their discount, and states with one label in `groups` share a place."""
    from scipy import sparse

    (num_states, num_actions), labels = graph.shape, graph.sorted_components()
    order, nearer = graph.outwards(ends)
    order = np.concatenate([order, np.flatnonzero(nearer < 0)])
    order = order[graph.having(live)[order]]
    order = _with_fewer_returns(graph, labels, order[np.argsort(labels[order], kind="stable")])
    places = np.full(num_states, -1, np.int32)
    if groups is None:
        places[order] = np.arange(len(order))
    else:
        members, order = order, order[np.sort(np.unique(groups[order], return_index=True)[1])]
        of_group = np.zeros(num_states, np.int32)
        of_group[groups[order]] = np.arange(len(order))
        places[members] = of_group[groups[members]]

    bounds = np.flatnonzero(np.diff(labels[order], prepend=-1, append=-1))
    cyclic = np.diff(bounds) > 1
    begins = cyclic | np.append(True, cyclic[:-1])

    successors = places.take(graph.successors)
    moving, stops = successors != places.take(graph.states), successors < 0
    ending = exits.ravel() + np.bincount(graph.pairs[stops], graph.weights[stops], live.size)
    kept = np.flatnonzero(moving & ~stops)
    tables = (
        graph.weights.take(kept).astype(float),
        successors.take(kept),
        starts_of(graph.pairs.take(kept), live.size),
    )
    moves = sparse.csr_array(tables, (live.size, len(order)))
    leaving = ending + moves @ np.ones(len(order))
    if groups is None:
        pairs = (order[:, None] * num_actions + np.arange(num_actions)).ravel()
        pairs = pairs[(live.ravel() & (leaving > 0)).take(pairs)]
    else:
        pairs = np.flatnonzero(live.ravel() & (leaving > 0))
        pairs = pairs[np.argsort(places[pairs // num_actions], kind="stable")]
    moves, leaving = moves[pairs], leaving.take(pairs)
    moves.data /= np.repeat(leaving, np.diff(moves.indptr))
    return Layout(
        places=places,
        block_starts=np.append(bounds[:-1][begins], len(order)),
        cyclic=cyclic[begins],
        place_starts=starts_of(places.take(pairs // num_actions), len(order)),
        pairs=pairs,
        leaving=leaving,
        ending=ending.take(pairs) / leaving,
        moves=moves,
    )


def _with_fewer_returns(graph: Listing, labels: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Outwards from the ends suits a maze. Where the only cycles are restarts, a depth-first order is far better.

    A move to a state that comes later costs a sweep each time that it is taken. So the second order replaces the
    first if it has under half as many.
    """
    num_states = graph.shape[0]
    # Without chance, a shortest path never returns.
    if (graph.pairs[1:] != graph.pairs[:-1]).all():
        return order
    inside = np.flatnonzero(~graph.crossing & (graph.states != graph.successors))
    if not len(inside):
        return order
    states, successors, weights = (
        graph.states.take(inside),
        graph.successors.take(inside),
        graph.weights.take(inside),
    )

    def returning(order: np.ndarray) -> float:
        places = np.zeros(num_states, np.int32)
        places[order] = np.arange(len(order))
        return weights @ (places.take(successors) > places.take(states))

    starts = starts_of(states, num_states)
    shown = np.arange(len(states)) - starts.take(states) < _SEARCHED
    members = np.flatnonzero(np.diff(starts))
    numbers = np.zeros(num_states, np.int32)
    numbers[members] = np.arange(len(members))
    finished = members[postorder(numbers.take(states[shown]), numbers.take(successors[shown]), len(members))]
    other = order.copy()
    other[np.diff(starts).take(order) > 0] = finished[np.argsort(labels[finished], kind="stable")]
    return other if 2 * returning(other) < returning(order) else order
