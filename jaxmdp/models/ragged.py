"""Building a sparse model from a list of outcomes."""

from typing import Any

import jax
import numpy as np

from jaxmdp._core.inputs import as_floats, as_indices, require_shape
from jaxmdp._core.memory import require_memory
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.mdp import MDP, rebuild
from jaxmdp.models.options import read_labels
from jaxmdp.models.padded import padded
from jaxmdp.models.rows import safe_indices, summarise
from jaxmdp.models.storage.padded import SparseStorage
from jaxmdp.models.storage.ragged import LongRows, RaggedStorage

# Long rows share a table with others that are up to this many times as long.
_GROWTH = 4
# In padded entries: what keeping any row apart costs.
_OVERHEAD = 2**16
# The peak, for each padded entry.
BYTES_TO_BUILD = 48


def from_outcomes(
    pairs: np.ndarray,
    successors: Any,
    probabilities: Any,
    rewards: Any,
    shape: tuple[int, int],
    discount: Any,
    **options: Any,
) -> MDP:
    """A sparse model from a list of outcomes in any order.

    `pairs` holds each outcome's `state * A + action`, in range. `rewards` is `[S, A]`, or one for each outcome.
    """
    require_pairs(shape)
    lengths = np.bincount(pairs, minlength=shape[0] * shape[1])
    width = _best_width(lengths)
    require_pairs(shape, width=width)
    options = read_labels(options, shape)
    order, starts = np.argsort(pairs, kind="stable"), np.cumsum(lengths) - lengths
    rewards = as_floats(rewards, "rewards")
    columns = as_indices(successors, "successors"), as_floats(probabilities, "probabilities"), rewards

    def tables(rows: np.ndarray, counts: np.ndarray, length: int) -> list[Any]:
        used = np.arange(length) < counts[:, None]
        places = order[np.where(used, starts[rows, None] + np.arange(length), 0)]
        return [
            x.ravel()[rows] if x.ndim == 2 else x.__array_namespace__().where(used, x[places], 0)
            for x in columns
        ]

    short = tables(np.arange(len(lengths)), np.where(lengths > width, 0, lengths), width)
    short = [table.reshape(*shape, *table.shape[1:]) for table in short]
    long = []
    while width < lengths.max():
        rows = np.flatnonzero((lengths > width) & (lengths <= width * _GROWTH))
        if len(rows):
            places = np.divmod(rows, shape[1])
            long.append(LongRows(*map(np.int32, places), *tables(rows, lengths[rows], lengths[rows].max())))  # type: ignore[arg-type]
        width *= _GROWTH
    if not long:
        return padded(short[0], short[1], short[2], discount, **options)
    return build_model(_read_rows, (short, tuple(long)), shape, discount, **options)


def require_pairs(shape: tuple[int, int], advice: str = "Use fewer.", width: int = 1) -> None:
    """Every pair takes memory, whether it is allowed or not."""
    request = f"A model of {shape[0]:,} states and {shape[1]:,} actions"
    require_memory(BYTES_TO_BUILD * shape[0] * shape[1] * width, request, advice)


def _best_width(lengths: np.ndarray) -> int:
    """The length of a short row at which a backup reads the least."""
    rows = np.bincount(lengths)
    widths = np.arange(len(rows))
    beyond = lengths.sum() - np.cumsum(rows * widths)
    cost = len(lengths) * widths + _GROWTH * beyond + _OVERHEAD * (beyond > 0)
    if len(cost) == 1:
        raise ValueError("The model has no transitions.")
    return 1 + int(cost[1:].argmin())


@checked
def _read_rows(tables: tuple[Any, tuple[LongRows, ...]], masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    (successors, given, rewards), long = tables
    probabilities, summary = summarise(successors, given, rewards, len(successors))
    cleaned = []
    for rows in long:
        chances, found = summarise(rows.successors, rows.probabilities, rows.rewards, len(successors))
        summary = jax.tree.map(rows.put, summary, found)
        cleaned.append(
            rows._replace(successors=safe_indices(rows.successors, len(successors)), probabilities=chances)
        )
    return assemble(
        RaggedStorage(SparseStorage.of(successors, probabilities, rewards), tuple(cleaned)), summary, masks
    )


@rebuild.register
def _(storage: RaggedStorage, /, **arguments: Any) -> MDP:
    assert isinstance(storage.short, SparseStorage)
    (successors, probabilities, rewards), long = storage.short.tables(), storage.long
    if "rewards" in arguments:
        rewards = as_floats(arguments.pop("rewards"), "rewards")
        require_shape(rewards, "rewards", {"[S, A]": successors.shape[:2]})
        long = tuple(rows._replace(rewards=rewards[rows.states, rows.actions]) for rows in long)
    return build_model(
        _read_rows, ((successors, probabilities, rewards), long), rewards.shape[:2], **arguments
    )
