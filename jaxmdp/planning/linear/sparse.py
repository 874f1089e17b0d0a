"""SciPy's sparse LU factorisation on the host, for chains that are banded or have narrow cuts."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxmdp._core.host import on_host
from jaxmdp._core.memory import capacity
from jaxmdp.models.listing import listed_entries, starts_of
from jaxmdp.planning.linear.system import Attempt, System

# In nanoseconds on one core. Only their ratios matter: a sweep and each of its entries, and a factorisation, each
# of its states, each entry of a state's band, and each operation on the widest cut.
_SWEEP, _SWEPT_ENTRY = 5e3, 1.0
_FACTORISATION, _STATE, _BAND_ENTRY, _CUT_OPERATION = 5e5, 500.0, 50.0, 10.0
# A good order keeps the fill of a grid's row near this, however wide its band.
_FILLED_BAND = 100
# A band this narrow is not worth reordering.
_NARROW_BAND = _FILLED_BAND // 4
_BYTES_OF_ENTRY = 32
# A state with this many times the mean number of neighbours is eliminated last, and widens each cut by one.
_HUB = 20
# A chain that never ends gets this chance to, which makes it regular, and refinement then takes that back.
_LEAST_EXIT, _REFINEMENTS = 1e-12, 3
_NEVER = 2**30


def factorisation_time(moves: Any) -> float:
    """The nanoseconds that `factorise` may take, or infinity if the factors may not fit in memory.

    It goes by the bandwidth in the order of Cuthill and McKee, which is the size of a cut through the graph.
    """
    from scipy.sparse import csgraph

    size = moves.shape[0]
    rows, columns = np.repeat(np.arange(size, dtype=np.int32), np.diff(moves.indptr)), moves.indices
    width = int(np.abs(rows - columns).max(initial=0))
    if width > _NARROW_BAND:
        graph = (moves + moves.T).tocsr()
        ordinary = np.diff(graph.indptr) <= _HUB * (1 + graph.nnz / size)
        graph = graph if ordinary.all() else graph[ordinary][:, ordinary]
        places = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
        gaps = np.repeat(places, np.diff(graph.indptr)) - places[graph.indices]
        width = min(width, int(gaps.max(initial=0) + (~ordinary).sum()))
    band = size * min(width, _FILLED_BAND)
    if _BYTES_OF_ENTRY * (band + 4 * width**2) > capacity() / 2:
        return math.inf
    return _FACTORISATION + _STATE * size + _BAND_ENTRY * band + _CUT_OPERATION * width**3


def factorise(moves: Any, exits: np.ndarray) -> Callable[..., np.ndarray] | None:
    """A solver for `diag(moves.sum(1) + exits) - moves` in float64, or None if rounding would spoil it.

    `moves` has no diagonal. As a sum of the ways out, a pivot is accurate even if staying is nearly certain.
    """
    from scipy import sparse
    from scipy.sparse import linalg

    matrix = sparse.diags_array(moves @ np.ones(len(exits)) + exits) - moves
    try:
        # The diagonal dominates, so no row is swapped, and each state keeps its own accuracy.
        factors = linalg.splu(matrix.tocsc(), diag_pivot_thresh=0, relax=1, panel_size=4)
    except RuntimeError:
        return None
    # Every state exits for certain, which shows how many digits were lost.
    return factors.solve if (np.abs(factors.solve(exits) - 1) < 1e-2).all() else None


def is_banded(system: System, num_states: int) -> Array:
    """Whether the moves are short, as the states are numbered. Asking the host would cost a hundred sweeps."""
    storage, like = system.chain.storage, system.discount
    states = jnp.arange(num_states, dtype=jnp.int32)
    distance = Partial(lambda like, to, state: (jnp.abs(to - state).astype(like.dtype),), like)
    return storage.expect_terms(distance, states)[0].max() <= _NARROW_BAND


def try_factorising(system: System, attempt: Attempt, budget: Array) -> tuple[Attempt, Array]:
    """Finishes the attempt if that costs no more than `budget` sweeps. It also gives the cost."""

    def solve(system: System, b: np.ndarray, budget: np.ndarray) -> tuple[np.ndarray, int]:
        z, cost = _solve(system, b, int(budget)) if budget else (None, _NEVER)
        return np.zeros_like(b) if z is None else z, cost

    correction, cost = on_host(solve, (attempt.residual, budget), system, attempt.residual, budget)
    finished = attempt.finished(correction)
    return jax.tree.map(lambda x, y: jnp.where(cost <= budget, x, y), finished, attempt), cost


def _solve(system: Any, b: np.ndarray, budget: int) -> tuple[np.ndarray | None, int]:
    """The system's leaves are NumPy arrays."""
    from scipy import sparse

    chain, size, discount = system.chain, len(b), float(system.discount)
    pairs, successors, chances = chain.storage.outcomes()
    weights = chances.astype(float) * (1 if chain.weights is None else chain.weights.take(pairs))
    states = pairs // chain.num_actions
    is_terminal = np.bincount(states, weights, size) == 0
    kept = np.flatnonzero((weights != 0) & (successors != states))
    kept = kept[np.argsort(states[kept], kind="stable")]
    moves = sparse.csr_array(
        (discount * weights[kept], successors[kept], starts_of(states[kept], size)), (size, size)
    )
    cost = factorisation_time(moves) / (_SWEEP + _SWEPT_ENTRY * listed_entries(chain.storage))
    if cost > budget:
        return None, math.ceil(min(cost, _NEVER))

    exits, shrink = np.where(is_terminal, 1, system.exits).astype(float), discount * bool(system.deflated)
    solve = factorise(moves, np.maximum(exits, _LEAST_EXIT) if system.deflated else exits)
    if solve is None:
        return None, _NEVER
    anchor, diagonal = system.anchor_state, moves @ np.ones(size) + exits
    z, left, from_anchor = np.zeros(size), b.astype(float), None
    if system.deflated and system.transposed:
        from_anchor = solve(np.eye(1, size, anchor % size)[0], "T")
    # Deflation adds one column to the matrix, which shifts the solution or the right side by a known amount.
    for _ in range(_REFINEMENTS if system.deflated else 1):
        if system.transposed:
            total = left.sum()
            left[anchor] -= shrink * total
            step = solve(left, "T")
            # Near a discount of 1 the factors lose the step's total, which is known.
            z += (
                step if from_anchor is None else step + (total - step.sum()) / from_anchor.sum() * from_anchor
            )
            left = b - (diagonal * z - moves.T @ z)
            left[anchor] -= shrink * z.sum()
        else:
            step = solve(left)
            z += step - shrink * step[anchor]
            left = b - (diagonal * z - moves @ z) - shrink * z[anchor]
    if not np.isfinite(z).all() or (system.deflated and np.abs(left).max() > np.abs(b).max() / 100):
        return None, _NEVER
    return z * (2 if system.lazy else 1), 0
