"""A grid of settings in one compiled call."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxmdp._core.capture import Captured, capture
from jaxmdp._core.compiling import compiled
from jaxmdp._core.inputs import as_array
from jaxmdp._core.types import Numbers
from jaxmdp.sampling.draws import is_typed_key

T = TypeVar("T")


def sweep(function: Callable[..., T], /, **axes: Numbers) -> T:
    """Calls `function` with every combination of the keyword arguments' values, in one compiled call.

    Every array in the result is led by one axis for each keyword, in the order given. The values are traced,
    so a bad one gives NaN in its own results. They may be numbers, arrays or random keys.

    Examples:
        >>> keys = jax.random.split(jax.random.key(0), 8)
        >>> def study(price, epsilon):
        ...     return jaxmdp.q_learning(keys, jaxmdp.problems.retail_store(price=price), 100, exploration=epsilon)
        >>> jaxmdp.sweep(study, price=[1.0, 1.5, 2.0], epsilon=[0.1, 0.5]).q_values.shape
        (3, 2, 8, 16, 16)
    """
    values = [_as_axis(axis, name) for name, axis in axes.items()]
    examples = [jax.ShapeDtypeStruct(x.shape[1:], jax.typeof(x).dtype) for x in values]
    return _sweep(
        capture(lambda *xs: function(**dict(zip(axes, xs))), "The swept function", *examples), values
    )


def _as_axis(given: Any, name: str) -> Any:
    listed = given if isinstance(given, list | tuple) else [given]
    axis = jnp.asarray(given) if any(map(is_typed_key, listed)) else as_array(given, name)
    if axis.ndim == 0 or len(axis) == 0:
        raise ValueError(f"{name} must list the values to sweep, not {axis}.")
    return axis


@compiled
def _sweep(function: Captured, values: list[Any]) -> Any:
    mapped: Callable[..., Any] = function.__call__
    for axis in reversed(range(len(values))):
        mapped = jax.vmap(mapped, tuple(0 if i == axis else None for i in range(len(values))))
    return mapped(*values)
