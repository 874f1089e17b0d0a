"""A model estimated from logged transitions."""

from typing import Any, Literal, Unpack

import numpy as np

from jaxmdp._core.inputs import as_array, as_count, as_flags, require_choice, require_shape
from jaxmdp._core.types import ModelOptions, Numbers, Scalar
from jaxmdp.models.checks import Names, label
from jaxmdp.models.importers.outcomes import Outcomes, from_rows, host_indices
from jaxmdp.models.labels import Axis, resolve_names, resolve_numbers
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import as_names, as_terminal
from jaxmdp.models.ragged import require_pairs


def from_transitions(
    states: Numbers,
    actions: Numbers,
    rewards: Numbers,
    next_states: Numbers,
    discount: Scalar,
    *,
    done: Numbers | None = None,
    num_states: int | None = None,
    num_actions: int | None = None,
    unexplored: Literal["refuse", "drop", "terminal"] = "refuse",
    **options: Unpack[ModelOptions],
) -> MDP:
    """The maximum-likelihood model of a log: each successor's observed frequency, and its mean reward.

    A pair that was never seen is forbidden, so a solution uses only what the log supports.

    Args:
        states, actions, rewards, next_states: Arrays of one shape, any shape, with an entry for each transition.
            States and actions are indices, or names from `state_names` and `action_names`.
        done: Marks the transitions that ended an episode, not those cut off by a time limit. They lead to one
            more state, which is terminal, so their next states may be blank.
        num_states, num_actions: By default, one more than the highest index in the log.
        unexplored: What to do about a state that the log reaches and never acts in, such as its last, unless
            `terminal` lists it: "refuse" the log, "drop" the transitions that lead there, or make the state
            "terminal", and so worth 0.
        options: Those of `dense`, without `allowed`.

    Examples:
        >>> jaxmdp.from_transitions([0, 0, 1], [0, 1, 0], [0, 1, 5], [0, 1, 0], 0.9)
        MDP(sparse, 2 states, 2 actions, discount 0.9, 1 forbidden, float32)
    """
    require_choice(unexplored, "unexplored", ("refuse", "drop", "terminal"))
    if "allowed" in options:
        raise TypeError("from_transitions takes no allowed: the log decides it.")
    num_states, state_names = _size_and_names(num_states, options.pop("state_names", None), "state")
    num_actions, action_names = _size_and_names(num_actions, options.pop("action_names", None), "action")
    states = host_indices(_read(states, "states", state_names), "states", num_states)
    columns = {
        "actions": host_indices(_read(actions, "actions", action_names), "actions", num_actions),
        "rewards": np.asarray(as_array(rewards, "rewards"), float),
        "done": np.zeros(states.shape, bool) if done is None else np.asarray(as_flags(done, "done")),
        "next_states": _read(next_states, "next_states", state_names),
    }
    for name, column in columns.items():
        require_shape(column, name, {"that of states": states.shape})
    if not states.size:
        raise ValueError("The log is empty.")
    states, (actions, rewards, ends, next_states) = states.ravel(), (x.ravel() for x in columns.values())
    next_states = host_indices(
        np.where(ends & ~(next_states >= 0), 0, next_states), "next_states", num_states
    )
    shape = num_states or int(max(states.max(), next_states.max())) + 1, num_actions or int(actions.max()) + 1
    require_pairs(shape, "Number the states and the actions from 0, without gaps.")

    given = as_terminal(options.pop("terminal", None), shape[0], state_names)
    terminal = np.zeros(shape[0], bool) if given is None else np.asarray(given)
    codes = (states * shape[1] + actions) * (shape[0] + 1) + np.where(ends, shape[0], next_states)
    seen, outcome, counts = np.unique(codes, return_inverse=True, return_counts=True)
    pairs, successors = np.divmod(seen, shape[0] + 1)
    kept, terminal = _settle_unexplored(pairs // shape[1], successors, terminal, unexplored, state_names)
    pairs, successors, counts, totals = (
        x[kept] for x in (pairs, successors, counts, np.bincount(outcome, rewards))
    )
    outcomes = Outcomes(pairs, successors, counts / np.bincount(pairs, counts)[pairs], totals / counts)
    named: Any = options | {"state_names": state_names, "action_names": action_names}
    return from_rows(outcomes, successors == shape[0], shape, discount, terminal, **named)


def _size_and_names(size: int | None, names: Any, kind: str) -> tuple[int | None, Names]:
    size = None if size is None else as_count(size, f"num_{kind}s")
    if names is None:
        return size, None
    names = names if hasattr(names, "__len__") else list(names)
    return size or len(names), as_names(names, size or len(names), f"{kind}_names")


def _read(column: Any, argument: str, names: Names) -> np.ndarray:
    """Indices that are yet to be checked."""
    kind = "action" if argument == "actions" else "state"
    if names is None:
        try:
            return np.asarray(as_array(column, argument))
        except ValueError as error:
            raise ValueError(f"{error} If it holds names, list them all in {kind}_names.") from None
    resolved = resolve_names(column, names, argument)
    indices = np.asarray(as_array(resolved, argument), float)
    if resolved is not column:
        return indices
    numbers, codes = np.unique(indices, return_inverse=True)
    known = ~np.isnan(numbers)
    numbers[known] = resolve_numbers(numbers[known].tolist(), Axis(kind, len(names), names), argument)
    return numbers[codes]


def _settle_unexplored(
    states: np.ndarray, successors: np.ndarray, terminal: np.ndarray, choice: str, names: Names
) -> tuple[np.ndarray, np.ndarray]:
    """Which outcomes to keep, and the terminal states, so that no outcome leads to a state of unknown value."""
    kept = np.ones(len(states), bool)
    # To drop a state's last outcome leaves that state unexplored in turn.
    while kept.any():
        known = np.append(terminal, True)
        known[states[kept]] = True
        lost = kept & ~known[successors]
        if not lost.any():
            return kept, terminal
        if choice == "terminal":
            return kept, terminal | np.isin(np.arange(len(terminal)), successors[lost])
        if choice == "refuse":
            raise ValueError(
                f"The log reaches {label('state', int(successors[lost.argmax()]), names)} and never acts in "
                "it, so its value is unknown. If an episode ends there, say so with done or terminal. If the "
                'log was cut off, pass unexplored="drop" to leave out the transitions that lead there.'
            )
        kept &= ~lost
    raise ValueError("Every path of the log ends in a state that it never acts in, so nothing is left of it.")
