"""The float type, and arithmetic that keeps its precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.xla import full_precision


def float_type() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)


def in_float64() -> bool:
    return float_type() == np.float64


def unit_roundoff(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) / 2


def contract(subscripts: str, *operands: Array) -> Array:
    return jnp.einsum(subscripts, *operands, precision=full_precision(operands[0].dtype))


def kahan_add(total: Array, remainder: Array, term: Array) -> tuple[Array, Array]:
    """Adds to a running total and keeps what rounding took: in float32, small late terms would vanish."""
    term += remainder
    new_total = total + term
    return new_total, term - (new_total - total)


def two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding took (Knuth)."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)
