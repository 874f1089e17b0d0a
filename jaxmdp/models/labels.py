"""Reading states and actions by name, and pandas objects and dicts by their labels."""

import numbers
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmdp.models.checks import Names

_WHOLE = re.compile(r"-?(0|[1-9]\d*)(\.0*)?")

Label = int | str


class Axis(NamedTuple):
    kind: str  # "state" or "action"
    size: int
    names: Names

    def places(self) -> dict[Label, int]:
        """The index of each name, as it is written and as `as_label` reads it."""
        exact = {name: index for index, name in enumerate(self.names or ())}
        return {as_label(name): index for name, index in exact.items()} | exact

    def find(self, label: Any, places: dict[Label, int]) -> int | None:
        return places.get(str(label), places.get(as_label(label)))

    def holds(self, label: Any) -> bool:
        return _is_number(label) and 0 <= label < self.size and not label % 1


def axes(shape: Sequence[int], state_names: Names, action_names: Names) -> tuple[Axis, Axis]:
    return Axis("state", shape[0], state_names), Axis("action", shape[1], action_names)


def as_label(cell: Any) -> Label:
    """One label for 3, 3.0 and " 3", which is how one number comes back from columns of different types."""
    if isinstance(cell, numbers.Integral) and not isinstance(cell, bool):
        return int(cell)
    text = str(cell).strip()
    return int(text.partition(".")[0]) if _WHOLE.fullmatch(text) else text


def is_blank(cell: Any) -> bool:
    # NaN, None and pandas's NA each print as one of these.
    return not cell.strip() if isinstance(cell, str) else str(cell) in ("nan", "None", "<NA>")


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def is_labelled(value: Any) -> bool:
    return is_pandas(value) or isinstance(value, Mapping)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def resolve_names(value: Any, names: Names, argument: str) -> Any:
    """Replaces a name, or each name in a sequence, with its index. A blank among names becomes -1."""
    if isinstance(value, str):
        return resolve_names([value], names, argument)[0]
    cells = np.asarray(value) if hasattr(value, "to_numpy") else value
    is_text = isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "OUT"
    if not (is_text or isinstance(cells, list | tuple)) or not any(isinstance(x, str) for x in cells):
        return value
    axis = Axis("", 0, names)
    places = axis.places()
    found = {cell: axis.find(cell, places) for cell in dict.fromkeys(cells)}
    for cell, index in found.items():
        if index is None and not is_blank(cell):
            raise ValueError(f"{argument} uses the name {str(cell)!r}, which the model does not have.")
    return [-1 if (index := found.get(cell)) is None else index for cell in cells]


def resolve_numbers(given: Iterable[Any], axis: Axis, argument: str) -> list[Any]:
    """Numbers as indices. Where the names are numbers too, whichever of the two readings is possible."""
    given, places = list(given), axis.places()
    named = [axis.find(number, places) for number in given]
    if None in named:
        return given
    if all(map(axis.holds, given)):
        for number, index in zip(given, named):
            if number != index and axis.names:
                raise ValueError(
                    f"In {argument}, {number} could be the {axis.kind} named {axis.names[index or 0]!r} or "
                    f"the one at that index, {axis.names[int(number)]!r}. Pass the name as text."
                )
    return named


def by_label(value: Any, argument: str, *along: Axis, missing: Any = np.nan) -> Any:
    """A Series, a DataFrame or a dict as an array in the model's order. Anything else is left as it is."""
    if not is_labelled(value):
        return value
    if isinstance(value, Mapping):
        labels, cells = [list(value)], np.array(list(value.values()), object)
    elif value.ndim == 1 and value.index.nlevels == len(along) == 2:
        return by_label(value.unstack(fill_value=missing), argument, *along, missing=missing)
    else:
        labels, cells = [index.tolist() for index in value.axes], np.asarray(value)
    if cells.ndim > len(along):
        return cells
    places = [_positions(listed, axis, argument) for listed, axis in zip(labels, along)]
    shape = *(axis.size for axis in along[: len(places)]), *cells.shape[len(places) :]
    if any(found is None for found in places):
        return cells
    kind = cells.dtype if shape == cells.shape else float if cells.dtype.kind in "iuf" else object
    table = np.empty(shape, kind) if shape == cells.shape else np.full(shape, missing, kind)
    table[np.ix_(*places)] = cells  # type: ignore[arg-type]
    return table


def _positions(labels: list[Any], axis: Axis, argument: str) -> list[int] | None:
    """Where each label belongs. None if they have no meaning here, and are too few or too many to stay in place."""
    in_order = list(range(axis.size))
    places = axis.places()
    found: list[Any] = [axis.find(label, places) for label in labels]
    if labels == in_order and None not in found and found != in_order:
        raise ValueError(
            f"The labels 0 to {axis.size - 1} of {argument} could be names or positions. Pass an array for "
            "positions, or labels that are text for names."
        )
    if None in found:
        indices: list[Any] = list(map(as_label, labels))
        if all(map(axis.holds, indices)):
            found = indices
        elif axis.names is None and not any(map(_is_number, indices)):
            return in_order if len(labels) == axis.size else None
        elif axis.names is None and indices == list(range(1, axis.size + 1)):
            return in_order
        else:
            stray = next(x for x, i in zip(labels, found) if i is None and (axis.names or not axis.holds(x)))
            raise ValueError(
                f"{argument} has the label {stray!r}, which is no {axis.kind} of the model. To read it by "
                "position, pass an array."
            )
    if len(set(found)) < len(found):
        repeated = labels[found.index(int(np.bincount(found).argmax()))]
        raise ValueError(f"{argument} has the label {repeated!r} more than once.")
    return found
