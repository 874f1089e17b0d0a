"""A table with one row for each outcome."""

import numbers
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxmdp.models.mdp import MDP
from jaxmdp.models.ragged import from_outcomes

_COLUMNS = ("state", "action", "next_state", "probability", "reward")
_WHOLE = re.compile(r"-?(0|[1-9]\d*)(\.0*)?")
# Integers with more gaps than this are labels, such as part numbers, and not indices.
_SPARSEST = 10

Label = int | str


class _Column(NamedTuple):
    name: str
    cells: np.ndarray
    rows: Any  # what the table calls each row

    def fault(self, row: Any, problem: str) -> ValueError:
        return ValueError(f"In row {self.rows[int(row)]} of the table, {self.name!r} {problem}")

    def distinct(self, read: Any) -> tuple[list[Any], np.ndarray]:
        """Each distinct cell, read once, and which of them each row holds."""
        if self.cells.dtype.kind in "iufb":
            cells, codes = np.unique(self.cells, return_inverse=True)
            found = cells.tolist()
        else:
            seen: dict[Any, int] = {}
            codes = np.array([seen.setdefault(cell, len(seen)) for cell in self.cells.tolist()])
            found = list(seen)
        for code, cell in enumerate(found):
            # NaN, None and pandas's NA each print as one of these.
            if cell.strip() == "" if isinstance(cell, str) else str(cell) in ("nan", "None", "<NA>"):
                raise self.fault((codes == code).argmax(), "is empty. (pandas reads NA and None as empty.)")
            try:
                found[code] = read(cell)
            except (ValueError, TypeError, ZeroDivisionError):
                raise self.fault((codes == code).argmax(), f"is {cell!r}, which is not a number.") from None
        return found, codes

    def numbers(self) -> np.ndarray:
        if self.cells.dtype.kind in "iufb" and not np.isnan(self.cells).any():
            return self.cells.astype(float)
        found, codes = self.distinct(_as_number)
        return np.array(found)[codes]


def from_table(
    table: Any,
    discount: Any,
    *,
    columns: Mapping[str, Any] | None = None,
    terminal: Any = None,
    initial: Any = None,
    state_names: Sequence[Any] | None = None,
    action_names: Sequence[Any] | None = None,
) -> MDP:
    """A sparse model from a pandas DataFrame, or a dict of columns, whose rows may come in any order.

    A pair without rows is forbidden, and repeated outcomes add up. Names are numbered in sorted order.
    Integers are their own indices, and a number that no row uses is a terminal state or a forbidden action.
    Integers that are negative, or that use under a tenth of their range, count as names.

    Args:
        table: Has the columns state, action, next_state, probability and reward. Case, spaces and punctuation
            in their headings do not matter. A number may be text such as "1/3" or "25%".
        columns: Other headings, such as `{"state": "from", "next_state": "to"}`.
        terminal: A state or a list of states, as the table writes them. They need no rows.
        initial: A state as the table writes it, or a distribution `[S]`.
        state_names, action_names: The table's labels in the order to number them in.

    Examples:
        >>> table = {"state": ["in", "in"], "action": ["stay", "go"], "next state": ["in", "out"],
        ...          "probability": [1, 1], "reward": [0, 5]}
        >>> jaxmdp.from_table(table, 0.9, terminal="out").action_names
        ('go', 'stay')
    """
    state, action, next_state, probability, reward = _read_columns(table, columns or {})
    (origins, origin_codes), (targets, target_codes) = (
        state.distinct(_as_label),
        next_state.distinct(_as_label),
    )
    choices, choice_codes = action.distinct(_as_label)
    ends = (
        set() if terminal is None else set(map(_as_label, [terminal] if np.isscalar(terminal) else terminal))
    )
    known = set(origins) | ends
    if unknown := ends - {*origins, *targets, *map(_as_label, () if state_names is None else state_names)}:
        raise ValueError(f"terminal lists {unknown.pop()!r}, which is not a state of the table.")
    probabilities = probability.numbers()
    lost = np.array([label not in known for label in targets])[target_codes] & (probabilities != 0)
    if lost.any():
        target = targets[target_codes[lost.argmax()]]
        raise next_state.fault(
            lost.argmax(), f"is {target!r}, which has no rows. If it ends an episode, list it in terminal."
        )

    states, num_states, state_labels = _number(known, state_names, "state_names")
    actions, num_actions, action_labels = _number(set(choices), action_names, "action_names")
    origin = np.array([states[label] for label in origins])[origin_codes]
    pairs = origin * num_actions + np.array([actions[label] for label in choices])[choice_codes]
    allowed = np.bincount(pairs, minlength=num_states * num_actions).reshape(num_states, -1) > 0
    ended = ~allowed.any(1) | np.isin(np.arange(num_states), [states[label] for label in ends])
    if np.isscalar(initial) and state_labels:
        initial = str(_as_label(initial))
    return from_outcomes(
        pairs,
        np.array([states.get(label, 0) for label in targets])[target_codes],
        probabilities,
        reward.numbers(),
        (num_states, num_actions),
        discount,
        allowed=allowed,
        terminal=ended if ended.any() else None,
        initial=initial,
        state_names=state_labels,
        action_names=action_labels,
    )


def _read_columns(table: Any, renamed: Mapping[str, Any]) -> list[_Column]:
    def plain(heading: Any) -> str:
        return re.sub(r"[\W_]", "", str(heading)).lower()

    if not hasattr(table, "keys"):
        raise ValueError(
            f"Expected a DataFrame or a dict of columns, not {type(table).__name__}. Read a file with pandas."
        )
    headings, columns = list(table.keys()), []
    for name in _COLUMNS:
        matches = [
            h for h in headings if (h == renamed[name] if name in renamed else plain(h) == plain(name))
        ]
        if len(matches) != 1:
            raise ValueError(
                f"The table needs one column {renamed.get(name, name)!r}, and has {headings}. Name it with "
                f"columns={{{name!r}: ...}}."
            )
        given = table[matches[0]]
        # As objects, a list's numbers and gaps stay what they are beside its text.
        cells = np.array(given, object) if isinstance(given, list | tuple) else np.asarray(given)
        columns.append(_Column(name, cells, getattr(table, "index", range(len(cells)))))
    lengths = [len(column.cells) for column in columns]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise ValueError(f"The table's columns must have one length above 0, not {lengths}.")
    return columns


def _as_label(cell: Any) -> Label:
    """One label for 3, 3.0 and " 3", which is how one number comes back from columns of different types."""
    if isinstance(cell, numbers.Integral) and not isinstance(cell, bool):
        return int(cell)
    text = str(cell).strip()
    return int(text.partition(".")[0]) if _WHOLE.fullmatch(text) else text


def _as_number(cell: Any) -> float:
    text = str(cell).strip()
    return float(text[:-1]) / 100 if text.endswith("%") else float(Fraction(text) if "/" in text else text)


def _number(
    labels: set[Label], order: Sequence[Any] | None, argument: str
) -> tuple[dict[Label, int], int, list[str] | None]:
    """Each label's index, how many indices there are, and their names if they have any."""
    whole = [label for label in labels if isinstance(label, int)]
    if order is not None:
        listed = list(map(_as_label, order))
        if missing := labels - set(listed):
            raise ValueError(f"The table has {missing.pop()!r}, which {argument} does not list.")
    elif len(whole) == len(labels) and min(whole) >= 0 and max(whole) < _SPARSEST * len(whole):
        return {label: label for label in whole}, max(whole) + 1, None
    else:
        listed = [*sorted(whole), *sorted(label for label in labels if isinstance(label, str))]
    return {label: index for index, label in enumerate(listed)}, len(listed), list(map(str, listed))
