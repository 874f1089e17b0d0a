"""Making a failure visible in values and in derivatives."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmdp.arrays import is_traced
from jaxmdp.planning.solution import SolveError

T = TypeVar("T")


def nan_unless(usable: Array, tree: T) -> T:
    """NaN values and NaN derivatives where not usable. A user who masks the element out loses nothing."""
    return jax.tree.map(lambda x: _nan_unless(usable, x), tree)


@jax.custom_jvp
def _nan_unless(usable: Array, x: Array) -> Array:
    return jnp.where(usable, x, jnp.nan)


@_nan_unless.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    usable, x = primals
    # An identity solve is the public way to give a linear map its own transpose.
    tangent = lax.custom_linear_solve(
        lambda t: t,
        tangents[1],
        solve=lambda _, t: jnp.where(usable, t, jnp.nan),
        transpose_solve=lambda _, t: jnp.where(usable | (t == 0), t, jnp.nan),
    )
    return _nan_unless(usable, x), tangent


def watch_derivatives(tree: T, side: str) -> T:
    return tree
