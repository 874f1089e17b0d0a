"""Models that store a few successors for each state and action."""

import itertools
import typing
from collections.abc import Sized
from typing import Any

import numpy as np

from jaxmdp._core.inputs import as_floats, require_shape
from jaxmdp._core.types import Discount, Labelled, Labels, Layout, Numbers, Start, States
from jaxmdp.models.labels import is_labelled
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import DEFAULT_LAYOUT, arrange, read_labels
from jaxmdp.models.padded import padded
from jaxmdp.models.ragged import from_outcomes


def sparse(
    successors: Numbers,
    probabilities: Numbers,
    rewards: Labelled,
    discount: Discount,
    *,
    layout: Layout = "state,action,next",
    allowed: Labelled | None = None,
    terminal: States = None,
    initial: Start = None,
    state_names: Labels = None,
    action_names: Labels = None,
) -> MDP:
    """A model from K possible outcomes of each state and action.

    Args:
        successors: Next states, `[S, A, K]` in the default layout. A row may repeat one.
        probabilities: Of the same shape. Pad short rows with probability 0 and any successor, or pass
            nested lists whose rows differ in length, which take memory only for what they list.
        rewards: `[S, A]`, or the shape of `successors` for a reward for each outcome.

    The other arguments are those of `dense`.

    Examples:
        >>> jaxmdp.sparse([[[1]], [[2]], [[0]]], [[[1]], [[1]], [[1]]], [[0], [0], [1]], 0.9, terminal=[0])
        MDP(sparse, 3 states, 1 action, discount 0.9, 1 terminal, float32)
    """
    options: Any = {"allowed": allowed, "terminal": terminal, "initial": initial}
    options |= {"state_names": state_names, "action_names": action_names}
    if "".join(str(layout).split()) == DEFAULT_LAYOUT:
        successors, probabilities, rewards = map(_fill_empty_states, (successors, probabilities, rewards))
    lengths = _row_lengths(successors)
    if is_labelled(rewards) or is_labelled(allowed):
        sizes = np.shape(typing.cast(Any, successors)) if lengths is None else (*lengths.shape, 1)
        options = read_labels(
            options | {"rewards": rewards}, arrange(np.broadcast_to(0, sizes), "successors", layout).shape
        )
        rewards = options.pop("rewards")
    if lengths is None or lengths.min() == lengths.max():
        return padded(successors, probabilities, rewards, discount, layout, **options)

    pairs = arrange(np.arange(lengths.size).reshape(*lengths.shape, 1), "successors", layout)
    if pairs.shape[2] != 1:
        raise ValueError(
            "Rows of different lengths must be the innermost lists, so the layout must end in next."
        )

    def outcomes(table: Any, name: str) -> list[Any]:
        found = _row_lengths(table)
        if found is None or not np.array_equal(found, lengths):
            raise ValueError(f"The rows of {name} must have the lengths that those of successors have.")
        return list(itertools.chain.from_iterable(itertools.chain.from_iterable(table)))

    shape = pairs.shape[:2]
    if _row_lengths(rewards) is None:
        rewards = as_floats(rewards, "rewards")
        require_shape(rewards, "rewards", {"[S, A]": shape})
    else:
        rewards = outcomes(rewards, "rewards")
    columns = outcomes(successors, "successors"), outcomes(probabilities, "probabilities"), rewards
    return from_outcomes(
        np.repeat(pairs.ravel().argsort(), lengths.ravel()), *columns, shape, discount, **options
    )


def _fill_empty_states(table: Any) -> Any:
    """A state that lists no actions, as a terminal one may, gets an empty row or no reward for each."""
    if not isinstance(table, list | tuple) or not all(isinstance(rows, list | tuple) for rows in table):
        return table
    full = next((rows for rows in table if rows), ())
    blank: list[Any] = [[] if np.ndim(row) else np.nan for row in full]
    return [rows or blank for rows in table]


def _row_lengths(table: Any) -> np.ndarray | None:
    """Of the innermost lists, if the table is a rectangle of lists."""
    if not isinstance(table, list | tuple) or not all(isinstance(rows, list | tuple) for rows in table):
        return None
    listed = all(isinstance(row, Sized) and getattr(row, "ndim", 1) for rows in table for row in rows)
    if not listed or len(set(map(len, table))) != 1 or not table[0]:
        return None
    return np.array([list(map(len, rows)) for rows in table])
