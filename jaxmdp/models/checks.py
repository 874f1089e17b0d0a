"""Checks that run compiled, and name the state, the action and the cause when they can raise."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.tracing import is_traced

Names = tuple[str, ...] | None


@pytree
class Fault:
    """Where something is wrong, as a mask of shape `[]`, `[S]` or `[S, A]`.

    The message is a template: `{state}` and `{action}` name the first marked place, `{row}` its first
    index, and `{0}`, `{1}`, ...
    are the details there.
    """

    mask: Array
    message: str = static()
    details: tuple[Array, ...] = ()


def is_index(x: Array, size: int) -> Array:
    in_range = (x >= 0) & (x < size)
    return in_range & (x == jnp.floor(x)) if jnp.issubdtype(x.dtype, jnp.floating) else in_range


def checked(prepare: Callable[..., tuple[Any, list[Fault]]]) -> Callable[..., tuple[Any, Array]]:
    """Compiles a function that returns a result and its faults into one that returns `(result, valid)`.

    The new function takes the state and action names first. It raises a ValueError if the faults are
    concrete; traced ones can only be passed on in `valid`.
    """

    @compiled
    @functools.wraps(prepare)
    def run(*arguments: Any) -> tuple[Any, Array]:
        result, faults = prepare(*arguments)
        # Joined before they are reduced: XLA takes seconds to fold the reduction of a batch of constants.
        masks: dict[tuple[int, ...], Any] = {}
        for fault in faults:
            masks[fault.mask.shape] = masks.get(fault.mask.shape, False) | fault.mask
        return result, ~jnp.array([mask.any() for mask in masks.values()], bool).any()

    find_faults = compiled(lambda *arguments: lax.stop_gradient(prepare(*arguments)[1]))

    def call(names: tuple[Names, Names], *arguments: Any) -> tuple[Any, Array]:
        # Concrete arguments are checked at once, even inside the user's jit.
        with contextlib.nullcontext() if is_traced(arguments) else jax.core.eval_context():
            result, valid = run(*arguments)
            if not is_traced(valid) and not valid:
                raise ValueError(_describe(find_faults(*arguments), *names))
        return result, valid

    return call


def label(kind: str, index: int, names: Names) -> str:
    return f"{kind} {index}" + (f" ({names[index]!r})" if names else "")


def _describe(faults: Sequence[Fault], state_names: Names, action_names: Names) -> str:
    fault = next(fault for fault in faults if np.any(fault.mask))
    mask = np.asarray(fault.mask)
    place = np.unravel_index(mask.argmax(), mask.shape)
    labels = {"row": place[0] if place else None} | {
        axis: label(axis, int(index), names) if f"{{{axis}}}" in fault.message else None
        for axis, index, names in zip(("state", "action"), place, (state_names, action_names))
    }
    details = [np.asarray(detail)[place] for detail in fault.details]
    others = f" The same fault is in {mask.sum() - 1:,} more places." if mask.sum() > 1 else ""
    return fault.message.format(*map(str, details), **labels) + others
