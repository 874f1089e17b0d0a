"""Building a checked model: the part that all storage forms share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.floats import float_type
from jaxmdp._core.reductions import sum_depth
from jaxmdp.models.checks import Fault
from jaxmdp.models.labels import axes
from jaxmdp.models.mdp import MDP, Roundings, with_checked_discount
from jaxmdp.models.options import as_allowed, as_discount, as_names, as_start, as_terminal, is_one
from jaxmdp.models.rows import RowSummary, finite_part
from jaxmdp.models.storage.base import Storage

_ROW_HINT = " Check the layout; if the pair does not exist, say so with allowed or terminal."
_NO_ACTION = "There is no allowed action in {state}, and a simulator cannot tell which actions lead to it."


class Masks(NamedTuple):
    allowed: Array | None
    terminal: Array | None

    def resolve(self, rewards: Array) -> tuple[Array, Array]:
        """The allowed pairs, with -inf rewards taken out, and the terminal states."""
        terminal = jnp.zeros(len(rewards), bool) if self.terminal is None else self.terminal
        allowed = jnp.ones(rewards.shape, bool) if self.allowed is None else self.allowed
        allowed &= rewards != -jnp.inf
        # A terminal state needs no action of its own, but a policy must hold one there.
        return allowed | (terminal & ~allowed.any(1))[:, None], terminal


def assemble(storage: Storage, summary: RowSummary, masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    """The fields of the model that come from its rows, and their faults."""
    allowed, terminal = masks.resolve(summary.rewards)
    live = allowed & ~terminal[:, None]
    faults = [
        *summary.mass.faults(live, "The probabilities of {state}, {action}", _ROW_HINT),
        Fault(
            live & ~jnp.isfinite(summary.rewards),
            f"The reward of {{state}}, {{action}} is {{0}} in {summary.rewards.dtype}.",
            (summary.rewards,),
        ),
    ]
    if storage.form == "simulator":
        faults.append(Fault(~allowed.any(1), _NO_ACTION))
    if summary.strays is not None:
        outcome = "event" if storage.form == "events" else "outcome"
        message = f"The successor of {{state}}, {{action}}, {outcome} {{0}} is {{1}}"
        message += f", but the states are 0 to {len(live) - 1}."
        faults.append(Fault(live & (summary.strays.outcome >= 0), message, tuple(summary.strays)))
    cancellation = jnp.zeros(len(live), summary.rewards.dtype)
    if summary.cancellation is not None:
        cancellation = jnp.where(live, summary.cancellation, 0).max(1)
    fields = {
        "storage": storage,
        "rewards": jnp.where(live, finite_part(summary.rewards), 0),
        "allowed": allowed,
        "terminal": terminal,
        "cancellation": cancellation,
        "declared_allowed": masks.allowed,
    }
    return fields, faults


def build_model(
    read_rows: Callable[..., tuple[dict[str, Any], Array]],
    tables: Any,
    shape: Any,
    discount: Any,
    allowed: Any = None,
    terminal: Any = None,
    initial: Any = None,
    state_names: Iterable[Any] | None = None,
    action_names: Iterable[Any] | None = None,
) -> MDP:
    """`read_rows` is a storage form's `checked` function of its tables and the masks."""
    names = as_names(state_names, shape[0], "state_names"), as_names(action_names, shape[1], "action_names")
    discount, remainder = as_discount(discount, float_type(), axes(shape, *names))
    start, start_valid = as_start(initial, shape[0], names[0])
    masks = Masks(as_allowed(allowed, shape), as_terminal(terminal, shape[0], names[0]))
    fields, rows_valid = read_rows(names, tables, masks)
    # A probability is rounded on input, by its row's sum, and by the division.
    depth = sum_depth(fields["storage"].num_outcomes)
    roundings = Roundings(depth + 6, 2 * depth + 8 if fields["storage"].pays_by_outcome else 1)
    mdp = MDP(
        **fields,
        discount=discount,
        discount_remainder=remainder,
        start=start,
        rows_valid=rows_valid,
        start_valid=start_valid,
        roundings=roundings,
        episodic=terminal is not None or is_one(discount, remainder),
        state_names=names[0],
        action_names=names[1],
    )
    return with_checked_discount(mdp)
