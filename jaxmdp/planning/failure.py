"""Making a failure visible in values and in derivatives."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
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


def watch_derivatives(tree: T) -> T:
    """Raises where a derivative that is computed at once, as in plain `grad`, passes here with NaN in it."""

    traced = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    if not traced or is_traced(lax.stop_gradient(traced)):
        return tree
    return jax.tree.map(lambda x: _watch.bind(x) if is_traced(x) else x, tree)


def _pass_on(x: Array) -> Array:
    return x


def _raise_on_nan(x: Array) -> Array:
    if np.isnan(x).any():
        raise SolveError(
            "The derivative of a solve is NaN. Either its linear solve overflowed or did not converge, which "
            'float64 or evaluation="direct" can mend, or it was handed NaN by the function around it.'
        )
    return x


def _identity(name: str, implementation: Callable[[Array], Array]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(implementation)
    primitive.def_abstract_eval(_pass_on)
    mlir.register_lowering(primitive, mlir.lower_fun(_pass_on, multiple_results=False))
    batching.defvectorized(primitive)
    return primitive


# Only a primitive can run Python on a cotangent and still allow forward mode.
_watch, _check = _identity("jaxmdp_watch", _pass_on), _identity("jaxmdp_check", _raise_on_nan)
ad.defjvp(_watch, lambda tangent, _: _check.bind(tangent))
ad.deflinear2(_check, lambda cotangent, _: [_check.bind(cotangent)])
