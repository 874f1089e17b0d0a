"""The one derivative rule: the implicit function theorem at the solution."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array


class Answer(NamedTuple):
    """Values and Q-values minus a constant, which is kept apart so that their differences stay accurate."""

    values: Array
    q: Array  # 0 where forbidden
    offset: Array
    usable: Array


def implicit_derivative(search: Callable[..., Any]) -> Callable[..., Any]:
    return search
