"""A table with one row for each outcome."""

import re
import typing
import unicodedata
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxmdp._core.inputs import as_flags
from jaxmdp._core.types import Labels, Scalar, Start, States
from jaxmdp.models.importers.outcomes import Outcomes, from_rows
from jaxmdp.models.labels import Label, as_label, is_blank, is_labelled, is_pandas
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import is_labelled_mask
from jaxmdp.models.ragged import require_pairs

_COLUMNS = ("state", "action", "next_state", "probability", "reward")
_END_COLUMNS = ("done", "terminated")
_SEPARATORS = ";\t|, "
# Integers with more gaps than this are labels, such as part numbers, and not indices.
_SPARSEST = 10


class Table(Protocol):
    """A DataFrame, or a dict of columns."""

    def keys(self) -> Iterable[object]: ...

    def __getitem__(self, heading: Any, /) -> object: ...


class _Column(NamedTuple):
    name: str
    cells: np.ndarray
    rows: Any  # what the table calls each row

    def fault(self, row: Any, problem: str) -> ValueError:
        return ValueError(f"In row {self.rows[int(row)]} of the table, {self.name!r} {problem}")

    def select(self, kept: np.ndarray) -> "_Column":
        return _Column(self.name, self.cells[kept], np.asarray(self.rows)[kept])

    def blanks(self, among: np.ndarray) -> np.ndarray:
        """Which of the rows marked in `among` are empty."""
        if self.cells.dtype.kind in "iufb":
            return among & np.isnan(self.cells)
        cells, found = self.cells[among].tolist(), np.zeros_like(among)
        if empty := set(filter(is_blank, set(cells))):
            found[among] = [cell in empty for cell in cells]
        return found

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
            if is_blank(cell):
                raise self.fault((codes == code).argmax(), "is empty. (pandas reads NA and None as empty.)")
            try:
                found[code] = read(cell)
            except (ValueError, TypeError, ZeroDivisionError):
                problem = f"is {cell!r}, which is not a number."
                if re.search(r"\d,\d", str(cell)):
                    problem += ' Read the file with decimal="," or thousands=",", whichever its commas mean.'
                raise self.fault((codes == code).argmax(), problem) from None
        return found, codes

    def numbers(self) -> np.ndarray:
        if self.cells.dtype.kind in "iufb" and not np.isnan(self.cells).any():
            return self.cells.astype(float)
        found, codes = self.distinct(_as_number)
        return np.array(found)[codes]


def from_table(
    table: Table,
    discount: Scalar,
    *,
    columns: Mapping[str, Any] | None = None,
    terminal: States = None,
    initial: Start = None,
    state_names: Labels = None,
    action_names: Labels = None,
) -> MDP:
    """A sparse model from a pandas DataFrame, or a dict of columns, whose rows may come in any order.

    A pair without rows is forbidden, and repeated outcomes add up. Names are numbered in sorted order.
    Integers are their own indices, and a number that no row uses is never reached or taken.
    Integers that are negative, or that use under a tenth of their range, count as names.

    Args:
        table: Has the columns state, action, next_state, probability and reward. Case, spaces and punctuation
            in their headings do not matter. A number may be text such as "1/3" or "25%".
        columns: Other headings, such as `{"state": "from", "next_state": "to"}`.
        terminal: A state or a list of states, as the table writes them. They need no rows, and a row
            of theirs may be empty after the state.
        initial: A state as the table writes it, or a distribution: `[S]`, or a Series or a dict by state.
        state_names, action_names: The table's labels in the order to number them in.

    Examples:
        >>> table = {"state": ["in", "in"], "action": ["stay", "go"], "next state": ["in", "out"],
        ...          "probability": [1, 1], "reward": [0, 5]}
        >>> jaxmdp.from_table(table, 0.9, terminal="out").action_names
        ('go', 'stay')
    """
    ends = _listed_states(terminal)
    (state, action, next_state, probability, reward, *flags), idle = _without_empty_rows(
        _read_columns(table, columns or {}), ends
    )
    (origins, origin_codes), (targets, target_codes) = state.distinct(as_label), next_state.distinct(as_label)
    choices, choice_codes = action.distinct(as_label)
    known = set(origins) | ends
    if unknown := ends - {
        *idle,
        *origins,
        *targets,
        *map(as_label, () if state_names is None else state_names),
    }:
        raise ValueError(f"terminal lists {unknown.pop()!r}, which is not a state of the table.")
    probabilities = probability.numbers()
    lost = np.array([label not in known for label in targets])[target_codes] & (probabilities != 0)
    if lost.any():
        target = targets[target_codes[lost.argmax()]]
        raise next_state.fault(
            lost.argmax(), f"is {target!r}, which has no rows. If it ends an episode, list it in terminal."
        )
    for flag in flags:
        goes_on = np.array([label not in ends for label in targets])[target_codes]
        if (lost := as_flags(flag.cells, flag.name) & goes_on).any():
            target = targets[target_codes[lost.argmax()]]
            raise flag.fault(
                lost.argmax(),
                f"is true, but the next state, {target!r}, is not in terminal. List it there, or lead such "
                "rows to a terminal state of their own.",
            )

    states, num_states, state_labels = _number(known, state_names, "state_names")
    actions, num_actions, action_labels = _number(set(choices), action_names, "action_names")
    shape = num_states, num_actions
    require_pairs(
        shape, """Number each state's actions from 0: table.groupby("state")["action"].rank("dense") - 1."""
    )
    origin = np.array([states[label] for label in origins])[origin_codes]
    outcomes = Outcomes(
        origin * num_actions + np.array([actions[label] for label in choices])[choice_codes],
        np.array([states.get(label, 0) for label in targets])[target_codes],
        probabilities,
        reward.numbers(),
    )
    ended = np.isin(np.arange(num_states), [states[label] for label in ends])
    if np.isscalar(initial) and state_labels:
        initial = str(as_label(initial))
    elif is_labelled(initial) and state_labels:
        shares = {as_label(label): share for label, share in typing.cast(Any, initial).items()}
        initial = (
            {str(label): x for label, x in shares.items()} if shares.keys() <= states.keys() else initial
        )
    options = {"initial": initial, "state_names": state_labels, "action_names": action_labels}
    return from_rows(outcomes, np.zeros(len(origin), bool), shape, discount, ended, **options)


def _listed_states(terminal: Any) -> set[Label]:
    if is_labelled_mask(terminal):
        labels, flags = zip(*terminal.items()) if len(terminal) else ((), ())
        terminal = [label for label, flag in zip(labels, as_flags(flags, "terminal")) if flag]
    listed = () if terminal is None else [terminal] if np.isscalar(terminal) else terminal
    return set(map(as_label, listed))


def _without_empty_rows(columns: list[_Column], ends: set[Label]) -> tuple[list[_Column], set[Label]]:
    """The rows that hold an outcome, and the terminal states that the others name."""
    state, action, next_state, probability, reward = columns[:5]
    empty = next_state.blanks(probability.blanks(np.ones(len(state.cells), bool)))
    if not empty.any():
        return columns, set()
    unpaid = reward.blanks(empty)
    unpaid[empty & ~unpaid] = reward.select(empty & ~unpaid).numbers() == 0
    nameless, idle = state.blanks(empty), set()
    for row in np.flatnonzero(empty & ~nameless):
        idle.add(label := as_label(state.cells[row]))
        if label not in ends:
            raise next_state.fault(row, f"is empty. If {label!r} ends an episode, list it in terminal.")
        if not unpaid[row]:
            raise reward.fault(
                row, f"is earned in {label!r}, which is terminal. Add it to the rewards that lead there."
            )
    skipped = (empty & ~nameless) | action.blanks(nameless & unpaid)
    if skipped.all():
        raise ValueError("The table has no outcomes.")
    return [column.select(~skipped) for column in columns], idle


def _read_columns(table: Any, renamed: Mapping[str, Any]) -> list[_Column]:
    def plain(heading: Any) -> str:
        return re.sub(r"[\W_]", "", str(heading)).lower()

    if not hasattr(table, "keys"):
        raise ValueError(
            f"Expected a DataFrame or a dict of columns, not {type(table).__name__}. Read a file with pandas."
        )
    if unknown := renamed.keys() - {*_COLUMNS, *_END_COLUMNS}:
        raise ValueError(f"columns has the key {unknown.pop()!r}. Its keys are {', '.join(_COLUMNS)}.")
    headings, columns = list(table.keys()), []
    rows: list[Any] = []
    for name in _COLUMNS + _END_COLUMNS:
        matches = [
            h for h in headings if (h == renamed[name] if name in renamed else plain(h) == plain(name))
        ]
        if not matches and name in _END_COLUMNS and name not in renamed:
            continue
        if len(matches) != 1:
            raise ValueError(
                f"The table needs one column {renamed.get(name, name)!r}, and has {headings}. "
                + _heading_advice(headings, name)
            )
        given = table[matches[0]]
        if is_labelled(given) and not is_pandas(table):
            # Separate columns with the same row labels pair up by them.
            by_row = dict(given.items())
            rows = rows or list(given.keys())
            paired = len(by_row) == len(given) == len(rows) and by_row.keys() == set(rows)
            given = [by_row[row] for row in rows] if paired else [cell for _, cell in given.items()]
        # As objects, a list's numbers and gaps stay what they are beside its text.
        cells = np.array(given, object) if isinstance(given, list | tuple) else np.asarray(given)
        columns.append(_Column(name, cells, getattr(table, "index", range(len(cells)))))
    lengths = [len(column.cells) for column in columns]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise ValueError(f"The table's columns must have one length above 0, not {lengths}.")
    return columns


def _heading_advice(headings: list[Any], name: str) -> str:
    for separator in _SEPARATORS if len(headings) < len(_COLUMNS) else "":
        if str(headings[:1] and headings[0]).count(separator) >= len(_COLUMNS) - 1:
            return f"Its file has another separator: read it with sep={separator!r}."
    if headings and str(headings[0]).startswith("sep="):
        return f"Its file names its separator: read it with sep={headings[0][4:] or ','!r} and skiprows=1."
    if len(headings) == 1 or sum(str(heading).startswith("Unnamed: ") for heading in headings) > 1:
        return "If its file has rows above the headings, read it with skiprows."
    return f"Name it with columns={{{name!r}: ...}}."


def _as_number(cell: Any) -> float:
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    return float(text[:-1]) / 100 if text.endswith("%") else float(Fraction(text) if "/" in text else text)


def _refuse_misspellings(labels: set[Label], argument: str) -> None:
    seen: dict[str, str] = {}
    for label in sorted(label for label in labels if isinstance(label, str)):
        spelling = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        if (other := seen.setdefault(spelling, label)) != label:
            raise ValueError(
                f"The table has both {other!r} and {label!r}. Spell them alike or, if they do differ, list "
                f"every name in {argument}."
            )


def _number(
    labels: set[Label], order: Labels, argument: str
) -> tuple[dict[Label, int], int, tuple[str, ...] | None]:
    """Each label's index, how many indices there are, and their names if they have any."""
    whole = [label for label in labels if isinstance(label, int)]
    if order is not None:
        listed = list(map(as_label, order))
        if missing := labels - set(listed):
            raise ValueError(f"The table has {missing.pop()!r}, which {argument} does not list.")
    elif len(whole) == len(labels) and min(whole) >= 0 and max(whole) < _SPARSEST * len(whole):
        return {label: label for label in whole}, max(whole) + 1, None
    else:
        _refuse_misspellings(labels, argument)
        listed = [*sorted(whole), *sorted(label for label in labels if isinstance(label, str))]
    return {label: index for index, label in enumerate(listed)}, len(listed), tuple(map(str, listed))
