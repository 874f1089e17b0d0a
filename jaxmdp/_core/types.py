"""The types of public arguments."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

import numpy as np
from jax import Array
from jax.typing import ArrayLike


class SupportsArray(Protocol):
    """Such as a pandas Series or DataFrame."""

    def __array__(self) -> np.ndarray: ...


class SparseMatrix(Protocol):
    """Any of SciPy's."""

    def tocoo(self) -> Any: ...


Scalar: TypeAlias = float | Array
Numbers: TypeAlias = ArrayLike | SupportsArray | Sequence["Numbers"]
Matrices: TypeAlias = Numbers | SparseMatrix | Sequence[SparseMatrix] | Mapping[int, Numbers | SparseMatrix]
# pandas objects and dicts are read by their labels.
Labelled: TypeAlias = Numbers | Mapping[Any, Any]
# One number, or one for each state or pair.
Discount: TypeAlias = Labelled
Keys: TypeAlias = Array | np.ndarray | Sequence[Array]
Policy: TypeAlias = Labelled | Sequence[str | None]
Start: TypeAlias = Labelled | str | None
States: TypeAlias = Labelled | Collection[int | str] | None
Labels: TypeAlias = Iterable[object] | None
Layout: TypeAlias = Literal["state,action,next", "action,state,next", "state,next,action"]


class ModelOptions(TypedDict, total=False):
    """The options of every form, which `dense` describes."""

    allowed: Labelled | None
    terminal: States
    initial: Start
    state_names: Labels
    action_names: Labels
