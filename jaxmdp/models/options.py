"""Reading the arguments that all storage forms share."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.arrays import is_traced
from jaxmdp.inputs import as_array, as_floats, as_indices, as_number, require_choice, require_shape
from jaxmdp.memory import require_memory
from jaxmdp.models.checks import Fault, Names, checked, is_index
from jaxmdp.models.rows import normalise, safe_indices

DEFAULT_LAYOUT = "state,action,next"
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


def as_discount(discount: Any, dtype: np.dtype) -> tuple[Array, Array]:
    """The discount in the float type, and what that rounding took from it."""
    exact = as_number(discount, "discount", is_discount, "between 0 and 1")
    if is_traced(exact):
        return exact.astype(dtype), jnp.zeros((), dtype)
    rounded = np.asarray(exact, dtype)
    with jax.core.eval_context():
        return _on_device(np.array([rounded, exact - float(rounded)], dtype))


@jax.jit
def _on_device(pair: Array) -> tuple[Array, Array]:
    """One compiled call takes a fraction of the time of two transfers."""
    return pair[0], pair[1]


def is_one(discount: Array, remainder: Array) -> bool:
    """Whether a discount is concrete and exactly 1."""
    return not is_traced((discount, remainder)) and float(discount) == 1 and float(remainder) == 0


def as_names(names: Iterable[Any] | None, size: int, argument: str) -> Names:
    if names is None:
        return None
    labels = tuple(map(str, names))
    if len(labels) != size:
        raise ValueError(f"{argument} must have {size} entries, not {len(labels)}.")
    if len(set(labels)) != size:
        raise ValueError(f"{argument} has {next(x for x in labels if labels.count(x) > 1)!r} more than once.")
    return labels


def resolve_names(value: Any, names: Names, argument: str) -> Any:
    """Replaces a name, or each name in a sequence, with its index."""
    if isinstance(value, str):
        return resolve_names([value], names, argument)[0]
    is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if not (is_sequence and len(value) and isinstance(value[0], str)):
        return value
    indices = {name: index for index, name in enumerate(names or ())}
    unknown = [str(name) for name in value if name not in indices]
    if unknown:
        raise ValueError(f"{argument} uses the name {unknown[0]!r}, which the model does not have.")
    return [indices[name] for name in value]


def _is_binary(array: Any) -> bool:
    return array.dtype == bool or is_traced(array) or bool(np.isin(array, (0, 1)).all())


def as_allowed(allowed: Any, shape: tuple[int, int]) -> Any:
    if allowed is None:
        return None
    mask = as_array(allowed, "allowed")
    require_shape(mask, "allowed", {"[S, A]": shape})
    if not _is_binary(mask):
        raise ValueError("allowed must hold only True and False, or 1 and 0.")
    return mask.astype(bool)


def as_terminal(terminal: Any, num_states: int, names: Names) -> Any:
    """A mask `[S]`, from a mask or from a collection of states."""
    if terminal is None:
        return None
    listed = list(terminal) if isinstance(terminal, set | frozenset) else terminal
    resolved = resolve_names(listed, names, "terminal")
    array = as_array(resolved, "terminal")
    is_mask = resolved is terminal and array.shape == (num_states,) and _is_binary(array)
    if is_mask or array.dtype == bool or is_traced(array):
        require_shape(array, "terminal", {"[S]": (num_states,)})
        return array.astype(bool)
    states = np.atleast_1d(array)
    unknown = states[~np.isin(states, np.arange(num_states))]
    if states.ndim > 1 or unknown.size or len(np.unique(states)) < len(states):
        raise ValueError(
            f"terminal must be a mask of shape [S] = ({num_states},), or list distinct states from 0 to "
            f"{num_states - 1}, not {states}."
        )
    return np.isin(np.arange(num_states), states)


def as_start(start: Any, num_states: int, names: Names, argument: str = "initial") -> tuple[Any, Any]:
    """A state or a distribution (or None), and whether it is valid."""
    if start is None:
        return None, np.True_
    start = as_array(resolve_names(start, names, argument), argument)
    require_shape(start, argument, {"[] for a state": (), "[S] for a distribution": (num_states,)})
    if start.ndim:
        return _check_distribution((names, None), as_floats(start, argument))
    state = as_indices(start, argument)
    if is_traced(state):
        return safe_indices(state, num_states), is_index(state, num_states)
    if not 0 <= float(state) < num_states or float(state) % 1:
        raise ValueError(f"{argument} must be a state from 0 to {num_states - 1}, not {start}.")
    return np.asarray(state, np.int32), np.True_


@checked
def _check_distribution(weights: Array) -> tuple[Array, list[Fault]]:
    distribution, mass = normalise(weights)
    negative = Fault(
        ~mass.proper & ~(weights >= 0), "The starting probability of {state} is {0}.", (weights,)
    )
    return distribution, [negative, *mass.faults(True, "The starting probabilities")]
