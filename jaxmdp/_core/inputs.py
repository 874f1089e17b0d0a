"""Turning arguments, as people hold them, into arrays and numbers."""

import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._core.floats import float_type
from jaxmdp._core.indexing import MAX_INT32
from jaxmdp._core.tracing import is_traced


@functools.cache
def _is_real(dtype: Any) -> bool:
    return jnp.isdtype(dtype, ("bool", "integral", "real floating"))


def as_array(value: Any, name: str) -> Any:
    """A JAX or numpy array of real numbers. Host data stays on the host, and so concrete under `jit`."""
    if not isinstance(value, jax.Array):
        try:
            if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
                value = np.ma.filled(value.astype(float), np.nan)
            value = np.asarray(value)
            if value.dtype == object:
                value = _without_pandas_blanks(value).astype(float)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not _is_real(value.dtype):
        raise ValueError(f"{name} must hold real numbers, not {value.dtype}.")
    return value


def _without_pandas_blanks(cells: np.ndarray) -> np.ndarray:
    """Its NA converts to no number."""
    pandas = sys.modules.get("pandas")
    return cells if pandas is None else np.where(pandas.isna(cells), np.nan, cells)


def as_flags(value: Any, name: str) -> Any:
    """Booleans. Blanks are false where only the true entries are filled in, and unknown otherwise."""
    flags = as_array(value, name)
    if flags.dtype == bool or is_traced(flags):
        return flags.astype(bool)
    flags = np.asarray(flags)
    blank = np.isnan(flags)
    if not (blank | np.isin(flags, (0, 1))).all():
        raise ValueError(f"{name} must hold only True and False, or 1 and 0.")
    if blank.any() and (flags == 0).any():
        place = ", ".join(map(str, np.argwhere(blank)[0]))
        raise ValueError(f"Entry {place} of {name} is blank, where others are false. Fill it in.")
    return flags == 1


def as_floats(value: Any, name: str) -> Any:
    array = as_array(value, name)
    with np.errstate(over="ignore"):
        return array if array.dtype == float_type() else array.astype(float_type())


def as_indices(value: Any, name: str) -> Any:
    """Indices to be range-checked: no bad one is wrapped or rounded into a good one on the way."""
    array = as_array(value, name)
    if array.dtype == np.int32:
        return array
    if isinstance(array, np.ndarray):
        if array.dtype.kind == "f" and (array != np.floor(array)).any():
            return array
        return np.clip(array.astype(float), -MAX_INT32, MAX_INT32).astype(np.int32)
    return array.astype(jnp.int32) if np.can_cast(array.dtype, np.int32) else array


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """A Python int. A whole float such as 1e6 counts as one."""
    if is_traced(value):
        raise ValueError(f"{name} must be a concrete number: under jit, make it a static argument.")
    number = as_array(value, name)
    if number.shape != () or not minimum <= number.item() <= MAX_INT32 or number.item() % 1:
        raise ValueError(f"{name} must be a whole number from {minimum} to 2**31 - 1, not {value}.")
    return int(number)


def as_number(value: Any, name: str, accept: Callable[[Any], Any], expected: str, advice: str = "") -> Any:
    """A float scalar, checked if it is concrete. The caller applies `accept` to a traced one."""
    if not isinstance(value, numbers.Real):
        value = as_array(value, name)
        if value.shape != ():
            raise ValueError(
                f"{name} must be one number, not shape {value.shape}. To sweep it, use jax.vmap."
            )
        if is_traced(value):
            return value.astype(float)
    if not accept(float(value)):
        raise ValueError(f"{name} must be {expected}, not {value}.{advice}")
    return float(value)


def require_shape(array: Any, name: str, shapes: dict[str, tuple[int, ...]]) -> None:
    """`shapes` maps a description, such as "[S, A]", to each accepted shape."""
    if array.shape not in shapes.values():
        expected = " or ".join(f"{axes} = {shape}" for axes, shape in shapes.items())
        raise ValueError(f"{name} must have shape {expected}, not {array.shape}.")


def require_choice(value: Any, name: str, choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
