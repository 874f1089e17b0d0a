"""Sparse models that store the same number of successors for each state and action."""

from typing import Any

from jax import Array

from jaxmdp._core.floats import float_type
from jaxmdp._core.inputs import as_floats, as_indices, require_shape
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.mdp import MDP, rebuild
from jaxmdp.models.options import arrange, as_rewards, as_table
from jaxmdp.models.rebuilding import rebuild_tables
from jaxmdp.models.rows import summarise
from jaxmdp.models.storage.padded import SparseStorage


def padded(
    successors: Any,
    probabilities: Any,
    rewards: Any,
    discount: Any,
    layout: str = "state,action,next",
    **options: Any,
) -> MDP:
    """`sparse` for tables whose rows have one length."""
    given = as_indices(as_table(successors, "successors", 4 + float_type().itemsize), "successors")
    table = arrange(given, "successors", layout)
    probabilities = as_floats(probabilities, "probabilities")
    require_shape(probabilities, "probabilities", {"that of successors": given.shape})
    tables = (
        table,
        arrange(probabilities, "probabilities", layout),
        as_rewards(rewards, given, "successors", layout),
    )
    return build_model(_read_rows, tables, table.shape[:2], discount, **options)


@checked
def _read_rows(tables: tuple[Array, Array, Array], masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    successors, given, rewards = tables
    probabilities, summary = summarise(successors, given, rewards, len(successors))
    return assemble(SparseStorage.of(successors, probabilities, rewards), summary, masks)


@rebuild.register
def _(storage: SparseStorage, /, **arguments: Any) -> MDP:
    tables = {"successors": lambda: storage.tables()[0], "probabilities": lambda: storage.tables()[1]}
    return rebuild_tables(storage, padded, tables, arguments)
