"""What the importers share: indices that are checked on the host, and the states that end an episode."""

from typing import Any, NamedTuple

import numpy as np

from jaxmdp._core.inputs import as_array, as_floats
from jaxmdp.models.checks import Names, label
from jaxmdp.models.labels import by_label, resolve_numbers
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import as_allowed, as_terminal, model_axes, read_labels
from jaxmdp.models.ragged import from_outcomes


class Outcomes(NamedTuple):
    """An entry for each outcome, in any order."""

    pairs: np.ndarray  # state * A + action
    successors: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray


def host_indices(values: Any, name: str, size: int | None = None) -> np.ndarray:
    indices = np.asarray(as_array(values, name))
    good = (indices >= 0) & (indices < (2**31 - 1 if size is None else size)) & (indices == np.floor(indices))
    if not good.all():
        place = int(good.argmin())
        expected = "whole numbers from 0" + ("" if size is None else f" to {size - 1}")
        raise ValueError(f"{name} must hold {expected}, but entry {place} is {indices.flat[place]}.")
    return indices.astype(np.int64)


def listed_pairs(pairs: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Bool `[S, A]`."""
    listed = np.zeros(shape, bool)
    listed.flat[pairs] = True
    return listed


def with_end_state(
    outcomes: Outcomes, ends: np.ndarray, shape: tuple[int, int], discount: Any, **options: Any
) -> MDP:
    """`from_outcomes`, where the outcomes marked in `ends` lead to one more state, which is terminal.

    The options describe the states before that one.
    """
    if not ends.any():
        return from_outcomes(*outcomes, shape, discount, **options)
    options = read_labels(options, shape)
    states, actions = model_axes(shape, options)
    options["state_names"], options["action_names"] = states.names and (*states.names, "(end)"), actions.names
    terminal = as_terminal(options.get("terminal"), states.size, states.names)
    options["terminal"] = np.append(np.zeros(states.size, bool) if terminal is None else terminal, True)
    if options.get("allowed") is not None:
        options["allowed"] = np.vstack([as_allowed(options["allowed"], shape), np.ones(actions.size, bool)])
    initial = by_label(options.get("initial"), "initial", states, missing=0)
    if np.shape(initial) == (states.size,):
        options["initial"] = np.append(as_floats(initial, "initial"), 0)
    elif isinstance(initial, int | np.integer):
        # The end state's index must not make a stray start look sound.
        (start,) = resolve_numbers([initial], states, "initial")
        options["initial"] = host_indices(start, "initial", states.size)
    outcomes = outcomes._replace(successors=np.where(ends, states.size, outcomes.successors))
    return from_outcomes(*outcomes, (states.size + 1, actions.size), discount, **options)


def from_rows(
    outcomes: Outcomes,
    ends: np.ndarray,
    shape: tuple[int, int],
    discount: Any,
    terminal: np.ndarray,
    **options: Any,
) -> MDP:
    """`with_end_state` for data that decides what is allowed. Nothing leads to an unused state.

    A state is unused if it has no outcomes and is not in `terminal`.
    """
    allowed = listed_pairs(outcomes.pairs, shape)
    _refuse_terminal_rewards(outcomes, shape[1], terminal, options.get("state_names"))
    unused = ~allowed.any(1) & ~terminal
    if terminal.any() or ends.any():
        terminal = terminal | unused
    elif unused.any():
        # Terminal, they would give a model that never ends a second long-run reward and distribution.
        pairs = np.flatnonzero(unused.repeat(shape[1]))
        filler = Outcomes(pairs, *(np.full(len(pairs), x) for x in (unused.argmin(), 1.0, 0.0)))
        outcomes = Outcomes(*map(np.concatenate, zip(outcomes, filler)))
        allowed[unused] = True
        if options.get("initial") is None:
            options["initial"] = ~unused / np.sum(~unused)
    options |= {"allowed": allowed, "terminal": terminal if terminal.any() else None}
    return with_end_state(outcomes, ends, shape, discount, **options)


def _refuse_terminal_rewards(
    outcomes: Outcomes, num_actions: int, terminal: np.ndarray, names: Names
) -> None:
    states = outcomes.pairs // num_actions
    lost = terminal[states] & (outcomes.rewards != 0) & (outcomes.probabilities != 0)
    if lost.any():
        raise ValueError(
            f"A reward of {outcomes.rewards[lost.argmax()]:g} is earned in "
            f"{label('state', int(states[lost.argmax()]), names)}, which is terminal and so earns nothing. Add "
            "it to the rewards that lead there, or remove that state's own rows."
        )
