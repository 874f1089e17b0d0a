"""Building a model from a choice and the shock that follows it."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.capture import capture, scalar
from jaxmdp._core.floats import float_type
from jaxmdp._core.inputs import as_array, as_count, as_floats, as_indices
from jaxmdp._core.memory import require_memory
from jaxmdp._core.types import Discount, Labelled, Labels, Numbers, Start, States
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.mdp import MDP, rebuild
from jaxmdp.models.options import read_labels
from jaxmdp.models.params import as_params, conform_params, own_copy, repriced
from jaxmdp.models.rows import RowSummary, find_strays, normalise
from jaxmdp.models.storage.afterstates import AfterstateStorage, Decisions, Lottery
from jaxmdp.models.storage.pairs import Pairs
from jaxmdp.models.storage.shocks import Shocks

# The arrays `[S, A]` that a model and its solve hold at once.
_TABLES = 4


def from_afterstates(
    choose: Callable[[Any, Array, Array], tuple[Any, Any]],
    transitions: Numbers | tuple[int | Numbers, ...],
    params: object = None,
    *,
    num_states: int,
    num_actions: int,
    discount: Discount,
    allowed: Labelled | None = None,
    terminal: States = None,
    initial: Start = None,
    state_names: Labels = None,
    action_names: Labels = None,
) -> MDP:
    """A model in which an action leads to an afterstate, and chance then leads to the next state.

    A backup is one small product for each matrix, and one lookup for each pair.

    Args:
        choose: `choose(params, state, action) -> (afterstate, reward)`, on scalar indices, in JAX. The afterstate
            is an index, or a lottery `(indices [K], weights [K])` such as `between` gives.
        transitions: A matrix `[afterstates, S]`. Or a tuple with an entry for each field of the afterstate,
            slowest first: a matrix that moves that field, or an integer, the size of a field that stays.
        params: Any pytree of numbers.

    `choose` is traced as in `from_events`. The other arguments are those of `dense`.

    Examples:
        >>> def choose(_, state, saved):
        ...     assets, employed = divmod(state, 2)
        ...     return 2 * saved + employed, jax.numpy.log(jax.numpy.maximum(assets + 1 + 2 * employed - saved, 0))
        >>> jobs = [[0.5, 0.5], [0.1, 0.9]]
        >>> jaxmdp.from_afterstates(choose, (3, jobs), num_states=6, num_actions=3, discount=0.9)
        MDP(afterstates, 6 states, 3 actions, discount 0.9, 3 forbidden, float32)
    """
    shape = as_count(num_states, "num_states"), as_count(num_actions, "num_actions")
    require_memory(
        _TABLES * shape[0] * shape[1] * float_type().itemsize,
        f"A model of {shape[0]:,} states and {shape[1]:,} actions",
        "Use fewer states or actions.",
    )
    shocks, params, index = _as_shocks(transitions, shape[0]), as_params(params), scalar(jnp.int32)
    widths = []

    def traced(*arguments: Any) -> tuple[Lottery, Array]:
        lottery, reward = _as_decision(choose(*arguments))
        widths.append(None if lottery.weights is None else len(lottery.weights))
        return lottery, reward

    decisions = Decisions(
        params, capture(traced, "choose", params, index, index), shape[1], shocks.num_afterstates, widths[-1]
    )
    options: Any = {"allowed": allowed, "terminal": terminal, "initial": initial}
    options |= {"state_names": state_names, "action_names": action_names}
    return build_model(_read_rows, (decisions, shocks), shape, discount, **read_labels(options, shape))


@rebuild.register
def _(storage: AfterstateStorage, /, **arguments: Any) -> MDP:
    decisions, shocks, (num_states, num_actions) = storage.decisions, storage.shocks, storage.live.shape
    if "params" in arguments and "choose" not in arguments:
        arguments["params"] = conform_params(arguments["params"], decisions.params)

    def choose(*inputs: Any) -> tuple[Any, Array]:
        lottery, reward = decisions.choose(*inputs)
        return lottery if decisions.width else lottery.afterstates[0], reward

    transitions = tuple(rows if x is None else x for x, (rows, _) in zip(shocks.matrices, shocks.shapes))
    kept = {"choose": choose, "transitions": transitions, "params": decisions.params}
    arguments = kept | {"num_states": num_states, "num_actions": num_actions} | arguments
    arguments["choose"] = repriced(arguments["choose"], arguments)
    return from_afterstates(**arguments)


def _as_shocks(transitions: Any, num_states: int) -> Shocks:
    def is_field(entry: Any) -> bool:
        return hasattr(entry, "toarray") or as_array(entry, "transitions").ndim != 1

    by_field = isinstance(transitions, tuple | list) and all(map(is_field, transitions))
    matrices, shapes = [], []
    for place, entry in enumerate(transitions if by_field else [transitions]):
        name = f"transitions[{place}]" if by_field else "transitions"
        array = as_array(entry.toarray() if hasattr(entry, "toarray") else entry, name)
        if array.ndim not in (0, 2) or not array.size:
            raise ValueError(
                f"{name} must be a matrix, or the size of a field that stays, not shape {array.shape}."
            )
        matrices.append(own_copy(as_floats(array, name)) if array.ndim else None)
        shapes.append(array.shape or (as_count(entry, name),) * 2)
    shocks = Shocks(tuple(matrices), tuple(shapes))
    if shocks.num_states != num_states or not shapes:
        sizes = " x ".join(str(columns) for _, columns in shapes)
        raise ValueError(f"transitions leads to {sizes or 0} states, but num_states is {num_states:,}.")
    as_count(shocks.num_afterstates, "The number of afterstates")
    return shocks


def _as_decision(result: Any) -> tuple[Lottery, Array]:
    """Checks what a user's `choose` returned."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError("choose must return a pair, (afterstate, reward).")
    afterstate, reward = result[0], jnp.asarray(result[1], float)
    is_lottery = isinstance(afterstate, tuple | list)
    parts = [jnp.asarray(part) for part in (afterstate if is_lottery else [afterstate])]
    shapes = [part.shape for part in parts]
    fits = shapes == [(max(parts[0].size, 1),)] * 2 if is_lottery and parts else shapes == [()]
    if not fits or reward.shape:
        raise ValueError(
            "choose must return an index or a lottery (indices [K], weights [K]), and then one reward, not "
            f"shapes {', '.join(map(str, shapes))} and {reward.shape}."
        )
    afterstates = as_indices(parts[0], "choose's afterstate").reshape(-1)
    return Lottery(afterstates, parts[1].astype(float) if is_lottery else None), reward


@checked
def _read_rows(tables: tuple[Decisions, Shocks], masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    decisions, given = tables
    matrices, faults = list(given.matrices), []
    for place, matrix in enumerate(given.matrices):
        if matrix is not None:
            matrices[place], mass = normalise(matrix)
            name = f"transitions[{place}]" if len(matrices) > 1 else "transitions"
            faults += mass.faults(True, f"The probabilities in row {{row}} of {name}")

    shape = given.num_states, decisions.num_actions
    lottery, rewards = Pairs.of(shape).map(lax.stop_gradient(decisions).given)
    weights, mass = normalise(lottery.chances)
    strays = find_strays(lottery.afterstates, weights, given.num_afterstates)
    allowed, terminal = masks.resolve(rewards)
    live = allowed & ~terminal[:, None]
    storage = AfterstateStorage(decisions, Shocks(tuple(matrices), given.shapes), live)
    summary = RowSummary(mass, storage.link_rewards(rewards), None, None)
    fields, row_faults = assemble(storage, summary, masks)
    message = "The afterstate of {state}, {action} is {0}, but the afterstates are 0 to "
    message += f"{given.num_afterstates - 1}."
    return fields, [*faults, *row_faults, Fault(live & (strays.outcome >= 0), message, (strays.successor,))]
