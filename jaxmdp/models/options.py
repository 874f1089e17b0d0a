"""Reading the arguments that all storage forms share."""

import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.compiling import compiled
from jaxmdp._core.inputs import (
    as_array,
    as_flags,
    as_floats,
    as_indices,
    as_number,
    require_choice,
    require_shape,
)
from jaxmdp._core.memory import require_memory
from jaxmdp._core.tracing import is_traced
from jaxmdp.models.checks import Fault, Names, checked, is_index
from jaxmdp.models.labels import Axis, axes, by_label, is_labelled, is_pandas, resolve_names, resolve_numbers
from jaxmdp.models.rows import normalise, safe_indices

DEFAULT_LAYOUT = "state,action,next"
NAME_OPTIONS = "state_names", "action_names"
# Each layout's axes, in the order that brings them to state, action, next.
_LAYOUTS = {DEFAULT_LAYOUT: (0, 1, 2), "action,state,next": (1, 0, 2), "state,next,action": (0, 2, 1)}


def as_table(table: Any, name: str, bytes_each: int) -> Any:
    """A table of outcomes, unconverted. `bytes_each` is what the model will store for each."""
    array = as_array(table, name)
    # The device holds the table as it was passed, and the model's copy.
    require_memory(
        2 * bytes_each * array.size,
        f"A model with {name} of shape {array.shape}",
        "from_events stores no table.",
    )
    return array


def arrange(table: Any, name: str, layout: str) -> Any:
    """A three-axis argument as `[state, action, next]`."""
    layout = "".join(str(layout).split())
    require_choice(layout, "layout", _LAYOUTS)
    if table.ndim != 3 or 0 in table.shape:
        raise ValueError(f"{name} must have three non-empty axes, [{layout}], not shape {table.shape}.")
    return table if layout == DEFAULT_LAYOUT else table.transpose(_LAYOUTS[layout])


def as_rewards(rewards: Any, like: Any, like_name: str, layout: str) -> Any:
    """Rewards `[S, A]`, or one for each outcome of `like`, which is still in the user's layout."""
    rewards = as_floats(rewards, "rewards")
    pairs = arrange(np.broadcast_to(0, like.shape), like_name, layout).shape[:2]
    require_shape(rewards, "rewards", {"[S, A]": pairs, f"that of {like_name}": like.shape})
    return rewards if rewards.ndim == 2 else arrange(rewards, "rewards", layout)


def is_discount(discount: Any) -> Any:
    return (discount >= 0) & (discount <= 1)


def is_factor(discount: Any) -> Any:
    """A discount that varies may pass 1."""
    return (discount >= 0) & (discount < np.inf)


def as_discount(discount: Any, dtype: np.dtype, along: tuple[Axis, Axis]) -> tuple[Array, Array]:
    """The discount in the float type, and what that rounding took from it."""
    exact: Any = (
        discount
        if isinstance(discount, numbers.Real)
        else as_array(by_label(discount, "discount", *along), "discount")
    )
    shape = along[0].size, along[1].size
    if np.shape(exact) not in ((), shape[:1], shape):
        raise ValueError(
            f"discount must be one number, [S] = {shape[:1]} or [S, A] = {shape}, not shape {np.shape(exact)}. "
            "To sweep it, use jax.vmap."
        )
    if not np.shape(exact):
        advice = " For a finite horizon, an array [S] such as np.full(S, 1.02) may pass 1."
        exact = as_number(exact, "discount", is_discount, "between 0 and 1", advice)
    if is_traced(exact):
        return jnp.asarray(exact, dtype), jnp.zeros(np.shape(exact), dtype)
    exact = np.asarray(exact, float)
    with np.errstate(over="ignore", invalid="ignore"), jax.core.eval_context():
        rounded = exact.astype(dtype)
        return _on_device(np.array([rounded, exact - rounded], dtype))


@compiled
def _on_device(pair: Array) -> tuple[Array, Array]:
    """One compiled call takes a fraction of the time of two transfers."""
    return pair[0], pair[1]


def is_one(discount: Array, remainder: Array) -> bool:
    """Whether a discount is one concrete number, and exactly 1."""
    return (
        not is_traced((discount, remainder))
        and not discount.ndim
        and float(discount) == 1
        and float(remainder) == 0
    )


def as_names(names: Iterable[Any] | None, size: int, argument: str) -> Names:
    if names is None:
        return None
    if isinstance(names, set | frozenset):
        raise ValueError(f"{argument} is a set, which has no order. Pass a list.")
    labels = tuple(map(str, names))
    if len(labels) != size:
        raise ValueError(f"{argument} must have {size} entries, not {len(labels)}.")
    if len(set(labels)) != size:
        raise ValueError(f"{argument} has {next(x for x in labels if labels.count(x) > 1)!r} more than once.")
    return labels


def model_axes(shape: tuple[int, ...], options: Mapping[str, Any]) -> tuple[Axis, Axis]:
    """The states and the actions that a constructor's options describe."""
    names = (as_names(options.get(key), size, key) for key, size in zip(NAME_OPTIONS, shape))
    return axes(shape, *names)


def read_labels(arguments: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """A constructor's arguments, with the tables `[S, A]` among them in the model's order."""
    labelled = [name for name in ("rewards", "allowed") if is_labelled(arguments.get(name))]
    if not labelled:
        return dict(arguments)
    along = model_axes(shape, arguments)
    read = {name: by_label(arguments[name], name, *along) for name in labelled}
    # The names may have come from an iterator, which is now used up.
    return {**arguments, **read, **{key: axis.names for key, axis in zip(NAME_OPTIONS, along)}}


def as_allowed(allowed: Any, shape: tuple[int, int]) -> Any:
    if allowed is None:
        return None
    mask = as_flags(allowed, "allowed")
    require_shape(mask, "allowed", {"[S, A]": shape})
    return mask


def as_terminal(terminal: Any, num_states: int, names: Names, argument: str = "terminal") -> Any:
    """A mask `[S]`, from a mask or from a collection of states."""
    if terminal is None:
        return None
    axis = Axis("state", num_states, names)
    if is_labelled_mask(terminal, num_states):
        terminal = as_flags(by_label(terminal, argument, axis, missing=False), argument)
    listed = list(terminal) if isinstance(terminal, Set) else terminal
    resolved = resolve_names(listed, names, argument)
    array = as_array(resolved, argument)
    if array.dtype == bool or is_traced(array) or (resolved is terminal and _is_mask(array, num_states)):
        require_shape(array, argument, {"[S]": (num_states,)})
        return as_flags(array, argument)
    states = np.atleast_1d(array)
    if names and resolved is listed and states.ndim == 1 and not isinstance(array, jax.Array):
        states = np.array(resolve_numbers(states.tolist(), axis, argument))
    known = (states >= 0) & (states < num_states) & (states == np.floor(states))
    mask = np.zeros(num_states, bool)
    mask[states[known].astype(int)] = True
    if states.ndim > 1 or mask.sum() < len(states):
        raise ValueError(
            f"{argument} must be a mask of shape [S] = ({num_states},), or list distinct states from 0 to "
            f"{num_states - 1}, not {states}."
        )
    return mask


def _is_mask(array: Any, num_states: int) -> bool:
    array = np.asarray(array)
    return array.shape == (num_states,) and bool((np.isin(array, (0, 1)) | np.isnan(array)).all())


def is_labelled_mask(terminal: Any, num_states: int | None = None) -> bool:
    """Whether it holds a flag for each of its labels. Any other Series lists states."""
    if not is_pandas(terminal):
        return isinstance(terminal, Mapping)
    if terminal.ndim != 1 or any(isinstance(cell, str) for cell in terminal):
        return False
    known = terminal.dropna().infer_objects()
    by_name = terminal.index.dtype.kind not in "iuf"
    has_flags = known.isin([0, 1]).all() and (by_name or len(terminal) == num_states or not known.is_unique)
    return known.dtype.kind == "b" or bool(has_flags)


def as_start(start: Any, num_states: int, names: Names, argument: str = "initial") -> tuple[Any, Any]:
    """A state or a distribution (or None), and whether it is valid."""
    if start is None:
        return None, np.array(True)
    axis = Axis("state", num_states, names)
    if names and isinstance(start, numbers.Real):
        (start,) = resolve_numbers([start], axis, argument)
    start = by_label(start, argument, axis, missing=0)
    start = as_array(resolve_names(start, names, argument) if isinstance(start, str) else start, argument)
    require_shape(start, argument, {"[] for a state": (), "[S] for a distribution": (num_states,)})
    if start.ndim:
        return _check_distribution((names, None), as_floats(start, argument))
    state = as_indices(start, argument)
    if is_traced(state):
        return safe_indices(state, num_states), is_index(state, num_states)
    if not 0 <= float(state) < num_states or float(state) % 1:
        raise ValueError(f"{argument} must be a state from 0 to {num_states - 1}, not {start}.")
    return np.asarray(state, np.int32), np.array(True)


@checked
def _check_distribution(weights: Array) -> tuple[Array, list[Fault]]:
    distribution, mass = normalise(weights)
    negative = Fault(
        ~mass.proper & ~(weights >= 0), "The starting probability of {state} is {0}.", (weights,)
    )
    return distribution, [negative, *mass.faults(True, "The starting probabilities")]
