"""`replace` for the forms that store a table of transitions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.inputs import as_floats, require_shape
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, Names, checked
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import DEFAULT_LAYOUT, arrange
from jaxmdp.models.rows import RowSummary


def rebuild_tables(
    storage: Any, constructor: Callable[..., MDP], tables: dict[str, Callable[[], Array]], arguments: Any
) -> MDP:
    """`tables` gives the constructor's arguments that the storage holds, apart from its `rewards`."""
    layout = arguments.pop("layout", DEFAULT_LAYOUT)
    given = "rewards" in arguments
    rewards = as_floats(arguments.pop("rewards"), "rewards") if given else storage.rewards
    if rewards.ndim == 2 and not tables.keys() & arguments.keys():
        # The transitions are shared with the old model, and not copied.
        shape = storage.rewards.shape[:2]
        require_shape(rewards, "rewards", {"[S, A]": shape})
        return build_model(_keep_rows, dataclasses.replace(storage, rewards=rewards), shape, **arguments)

    # Each layout is its own inverse, so this puts what is kept in the layout of what is passed.
    kept = {name: arrange(table(), name, layout) for name, table in tables.items() if name not in arguments}
    if rewards.ndim == 3 and not given:
        rewards = arrange(rewards, "rewards", layout)
    return constructor(rewards=rewards, layout=layout, **kept, **arguments)


def _keep_rows(names: tuple[Names, Names], storage: Any, masks: Masks) -> tuple[dict[str, Any], Array]:
    (fields, rewards), valid = _check_rows(names, storage, masks)
    return fields | {"storage": dataclasses.replace(storage, rewards=rewards)}, valid


@checked
def _check_rows(storage: Any, masks: Masks) -> tuple[Any, list[Fault]]:
    # A row that was no distribution is stored as zeros, and now it may count.
    totals = lax.stop_gradient(storage).expect(jnp.ones_like(storage.rewards[:, 0]))
    fields, faults = assemble(storage, RowSummary.of_totals(jnp.round(totals), storage.rewards), masks)
    return (fields | {"storage": None}, storage.rewards), faults
