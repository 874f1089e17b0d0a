"""SciPy's sparse LU factorisation on the host, for chains that are banded or have narrow cuts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmdp._core.memory import capacity

# In nanoseconds on one core: a factorisation, each of its states, each entry of a state's band, and each operation on
# the widest cut.
_FACTORISATION, _STATE, _BAND_ENTRY, _CUT_OPERATION = 5e5, 500.0, 50.0, 10.0
# A good order keeps the fill of a grid's row near this, however wide its band.
_FILLED_BAND = 100
# A band this narrow is not worth reordering.
_NARROW_BAND = _FILLED_BAND // 4
_BYTES_OF_ENTRY = 32
# A state with this many times the mean number of neighbours is eliminated last, and widens each cut by one.
_HUB = 20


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
