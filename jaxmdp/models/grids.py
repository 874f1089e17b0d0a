"""Points that fall between the points of a grid."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import take
from jaxmdp._core.inputs import as_floats
from jaxmdp._core.tracing import is_traced
from jaxmdp._core.types import Numbers


def between(grid: Numbers, point: ArrayLike) -> tuple[Array, Array]:
    """The two neighbours of a point on a rising grid, and the weights under which they average to it.

    As the afterstate of `from_afterstates`, this lottery moves smoothly with the point. A point past an end gets
    that end. An array of points gives indices and weights with one more axis, of length 2.

    Examples:
        >>> indices, weights = jaxmdp.between([0, 1, 3], 2.5)
        >>> indices.tolist(), weights.tolist()
        ([1, 2], [0.25, 0.75])
    """
    grid, point = as_floats(grid, "grid"), jnp.asarray(as_floats(point, "point"))
    if grid.ndim != 1 or grid.size < 2:
        raise ValueError(f"grid must list at least two points, not shape {grid.shape}.")
    if not is_traced(grid) and not (np.diff(grid) > 0).all():
        raise ValueError(f"grid must rise, and does not after point {np.argmin(np.diff(grid) > 0)}.")
    return _between(grid, point)


@compiled
def _between(grid: Array, point: Array) -> tuple[Array, Array]:
    # The weights carry the derivative. Unrolled, the search fuses with the code around it.
    lower = jnp.searchsorted(*lax.stop_gradient((grid[1:-1], point)), side="right", method="scan_unrolled")
    lower = lower.astype(jnp.int32)
    below, above = take(grid, lower), take(grid, lower + 1)
    point = jnp.where(point < grid[0], grid[0], jnp.where(point > grid[-1], grid[-1], point))
    # A traced grid that does not rise gives weights that no model accepts.
    width = jnp.where((jnp.diff(grid) > 0).all(), above - below, 0)
    # Stacked, the two sides would be stored, and not fuse with the code around them.
    side = lax.broadcasted_iota(jnp.int32, (*point.shape, 2), point.ndim)
    distances = jnp.where(side == 0, (above - point)[..., None], (point - below)[..., None])
    return lower[..., None] + side, distances / width[..., None]
