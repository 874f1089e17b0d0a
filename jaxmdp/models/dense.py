"""Models that store every transition probability."""

from typing import Any

from jax import Array

from jaxmdp._core.floats import float_type
from jaxmdp._core.inputs import as_floats
from jaxmdp._core.types import Discount, Labelled, Labels, Layout, Numbers, Start, States
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.mdp import MDP, rebuild
from jaxmdp.models.options import arrange, as_rewards, as_table, read_labels
from jaxmdp.models.rebuilding import rebuild_tables
from jaxmdp.models.rows import RowSummary, average_rewards, normalise
from jaxmdp.models.storage.dense import DenseStorage


def dense(
    transitions: Numbers,
    rewards: Labelled,
    discount: Discount,
    *,
    layout: Layout = "state,action,next",
    allowed: Labelled | None = None,
    terminal: States = None,
    initial: Start = None,
    state_names: Labels = None,
    action_names: Labels = None,
) -> MDP:
    """A model from a full table of transition probabilities.

    Args:
        transitions: Probabilities, `[S, A, S]` in the default layout.
        rewards: `[S, A]`, or the shape of `transitions` for a reward for each outcome. They are maximised.
            A reward of `-inf` forbids the action.
        discount: From 0 to 1, or an array `[S]` or `[S, A]` that weighs what follows each state or pair. Its entries
            may pass 1.
        layout: The axes of every three-axis argument: "state,action,next", "action,state,next"
            (pymdptoolbox) or "state,next,action" (MATLAB).
        allowed: Bool `[S, A]`. The rows of other pairs are ignored.
        terminal: Bool `[S]`, or a list of states. They are worth 0 and end an episode; their rows are ignored.
        initial: A state or a distribution `[S]`. By default uniform over the states that are not terminal.
        state_names, action_names: Used in errors, and accepted in place of indices.

    Raises:
        ValueError: If concrete arguments describe no model. It names the state, the action and the cause.

    Examples:
        >>> jaxmdp.dense([[[1, 0], [0, 1]], [[0.5, 0.5], [0, 1]]], [[1, 0], [0, 2]], 0.9)
        MDP(dense, 2 states, 2 actions, discount 0.9, float32)
    """
    given = as_floats(as_table(transitions, "transitions", float_type().itemsize), "transitions")
    table = arrange(given, "transitions", layout)
    if table.shape[0] != table.shape[2]:
        raise ValueError(
            f"transitions has shape {given.shape}, which in the layout {layout!r} means {table.shape[0]} "
            f"states but {table.shape[2]} next states. Pass the layout that it has."
        )
    options: Any = {"rewards": rewards, "allowed": allowed, "terminal": terminal, "initial": initial}
    options = read_labels(options | {"state_names": state_names, "action_names": action_names}, table.shape)
    tables = table, as_rewards(options.pop("rewards"), given, "transitions", layout)
    return build_model(_read_rows, tables, table.shape[:2], discount, **options)


@checked
def _read_rows(tables: tuple[Array, Array], masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    transitions, mass = normalise(tables[0])
    summary = RowSummary(mass, *average_rewards(transitions, tables[1]), strays=None)
    return assemble(DenseStorage.of(transitions, tables[1]), summary, masks)


@rebuild.register
def _(storage: DenseStorage, /, **arguments: Any) -> MDP:
    return rebuild_tables(storage, dense, {"transitions": storage.matrix}, arguments)
