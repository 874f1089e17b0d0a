"""Calling NumPy and SciPy from compiled code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def on_host(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """`function` of pytrees of NumPy arrays. Its results get the shapes and types of `like`, and no derivative."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
    given, wanted = (
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), x) for x in (leaves, like)
    )
    words = jax.eval_shape(lambda: jax.tree.map(lambda x: _as_words(jnp.zeros(x.shape, x.dtype)), wanted))

    def call(*received: Array) -> Any:
        arrays = [_viewed(x, form) for x, form in zip(received, given)]
        with np.errstate(all="ignore"):
            results = function(*jax.tree.unflatten(structure, arrays))
            return jax.tree.map(lambda x, y, z: _viewed(np.asarray(x, y.dtype), z), results, wanted, words)

    results = jax.pure_callback(call, words, *map(_as_words, leaves), vmap_method="sequential")
    return jax.tree.map(
        lambda x, y: x if x.dtype == y.dtype else lax.bitcast_convert_type(x, y.dtype), results, wanted
    )


def _as_words(x: Array) -> Array:
    """A callback may run on a thread that has float64 turned off, so wide numbers travel as 32-bit words."""
    return lax.bitcast_convert_type(x, jnp.uint32) if x.dtype.itemsize == 8 else x


def _viewed(x: Any, form: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.asarray(x).reshape(-1).view(form.dtype).reshape(form.shape)
