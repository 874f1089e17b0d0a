"""What the importers share: indices that are checked on the host, and transitions that end an episode."""

from typing import Any

import numpy as np

from jaxmdp.inputs import as_array, as_floats, require_shape
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import as_names, as_terminal
from jaxmdp.models.ragged import from_outcomes


def host_indices(values: Any, name: str, size: int | None = None) -> np.ndarray:
    indices = np.asarray(as_array(values, name))
    good = (indices >= 0) & (indices < (2**31 - 1 if size is None else size)) & (indices == np.floor(indices))
    if not good.all():
        place = int(good.argmin())
        expected = "whole numbers from 0" + ("" if size is None else f" to {size - 1}")
        raise ValueError(f"{name} must hold {expected}, but entry {place} is {indices.flat[place]}.")
    return indices.astype(np.int64)


def with_end_state(
    pairs: np.ndarray,
    successors: np.ndarray,
    ends: np.ndarray,
    probabilities: Any,
    rewards: Any,
    shape: tuple[int, int],
    discount: Any,
    **options: Any,
) -> MDP:
    """`from_outcomes`, where the outcomes marked in `ends` lead to one more state, which is terminal.

    The options describe the states before that one.
    """
    if not ends.any():
        return from_outcomes(pairs, successors, probabilities, rewards, shape, discount, **options)
    num_states, num_actions = shape
    names = as_names(options.get("state_names"), num_states, "state_names")
    if names is not None:
        options["state_names"] = (*names, "(end)")
    terminal = as_terminal(options.get("terminal"), num_states, names)
    options["terminal"] = np.append(np.zeros(num_states, bool) if terminal is None else terminal, True)
    if options.get("allowed") is not None:
        allowed = as_array(options["allowed"], "allowed")
        require_shape(allowed, "allowed", {"[S, A]": shape})
        options["allowed"] = np.vstack([allowed, np.ones(num_actions, bool)])
    if np.shape(options.get("initial", 0)) == (num_states,):
        options["initial"] = np.append(as_floats(options["initial"], "initial"), 0)
    successors = np.where(ends, num_states, successors)
    return from_outcomes(
        pairs, successors, probabilities, rewards, (num_states + 1, num_actions), discount, **options
    )
