"""The parameters and the rewards of a model that is built from a user's function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._core.indexing import lookup
from jaxmdp._core.inputs import as_array, as_floats, require_shape


def as_params(params: Any) -> Any:
    return jax.tree.map(_as_parameter, params)


def _as_parameter(leaf: Any) -> Any:
    array = as_array(leaf, "params")
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = as_floats(array, "params")
    return own_copy(array)


def own_copy(array: Any) -> Any:
    """The user may go on to change a numpy array."""
    return np.array(array) if isinstance(array, np.ndarray) else array


def conform_params(params: Any, traced_with: Any) -> Any:
    """New parameters for functions that were traced with others, which fixed their shapes and types."""

    def conform(old: Any, new: Any) -> Any:
        new = as_floats(new, "params") if jnp.issubdtype(old.dtype, jnp.floating) else as_array(new, "params")
        if new.shape != old.shape or new.dtype.kind != old.dtype.kind:
            raise ValueError(
                f"params had {old.dtype}{list(old.shape)} where it now has {new.dtype}{list(new.shape)}. "
                "Build a new model."
            )
        return new

    return jax.tree.map(conform, traced_with, params)


def repriced(function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    """Moves any `rewards` from a constructor's arguments into its function, so that every algorithm sees them."""
    if "rewards" not in arguments:
        return function
    rewards = as_floats(arguments.pop("rewards"), "rewards")
    require_shape(rewards, "rewards", {"[S, A]": (arguments["num_states"], arguments["num_actions"])})
    return lambda params, *place: (function(params, *place)[0], lookup(rewards, *place[:2]))
