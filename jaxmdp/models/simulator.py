"""Models that can only be sampled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmdp._core.capture import capture, scalar
from jaxmdp._core.inputs import as_array, as_count, require_shape
from jaxmdp._core.tracing import is_traced
from jaxmdp._core.types import Discount, Labelled, Labels, Start, States
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, checked, is_index
from jaxmdp.models.events import as_transition
from jaxmdp.models.labels import by_label
from jaxmdp.models.mdp import MDP, rebuild
from jaxmdp.models.options import as_allowed, as_start, as_terminal, model_axes, read_labels
from jaxmdp.models.rows import RowSummary, safe_indices
from jaxmdp.models.storage.simulator import SimulatorStorage


def from_simulator(
    step: Callable[
        [Array, Array, Array], tuple[ArrayLike, ArrayLike] | tuple[ArrayLike, ArrayLike, ArrayLike]
    ],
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
    """A model whose probabilities are unknown. The learners, `simulate` and `monte_carlo` take it.

    Args:
        step: `step(key, state, action) -> (next_state, reward)`, on scalar indices, in JAX. It may also return
            `done`. A step that is done then leads to one more state, which is terminal, whatever its `next_state`.
            The other arguments describe the states before that one.

    Its expected `rewards` are NaN. The other arguments are those of `dense`.

    Examples:
        >>> def step(key, state, action):
        ...     return jax.random.randint(key, (), 0, 3), 1.0 * (state == action)
        >>> jaxmdp.from_simulator(step, num_states=3, num_actions=3, discount=0.9)
        MDP(simulator, 3 states, 3 actions, discount 0.9, float32)
    """

    shape, returns_done = (as_count(num_states, "num_states"), as_count(num_actions, "num_actions")), []

    def of_word(bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        key = jax.random.wrap_key_data(jnp.stack([~bits, bits]), impl="threefry2x32")
        result = step(key, state, action)
        if not isinstance(result, tuple | list) or len(result) != 3:
            return as_transition(result)
        returns_done.append(True)
        (next_state, reward), done = as_transition(result[:2]), jnp.asarray(result[2])
        if done.shape != () or not jnp.isdtype(done.dtype, ("bool", "integral")):
            raise ValueError(f"step must return done as one boolean, not {done.dtype} of shape {done.shape}.")
        # The end state's index must not make a stray successor look sound.
        next_state = jnp.where(is_index(next_state, shape[0]), safe_indices(next_state, shape[0]), -1)
        return jnp.where(done, shape[0], next_state), reward

    traced = capture(of_word, "step", scalar(jnp.uint32), scalar(jnp.int32), scalar(jnp.int32))
    options: Any = {"discount": discount, "allowed": allowed, "terminal": terminal, "initial": initial}
    options = read_labels(options | {"state_names": state_names, "action_names": action_names}, shape)
    if returns_done:
        options, shape = _with_end_state(options, shape), (shape[0] + 1, shape[1])
    return _build(SimulatorStorage(traced, *shape), **options)


def _with_end_state(options: dict[str, Any], shape: tuple[int, int]) -> dict[str, Any]:
    """The options, checked against the user's states, with an entry for the end."""
    states, actions = model_axes(shape, options)

    def extended(table: Any, value: Any) -> Any:
        pad = jnp.pad if is_traced(table) else np.pad
        return (
            pad(table, [(0, 1)] + [(0, 0)] * (table.ndim - 1), constant_values=value)
            if np.ndim(table)
            else table
        )

    terminal = as_terminal(options["terminal"], states.size, states.names)
    start, start_valid = as_start(options["initial"], states.size, states.names)
    if is_traced(start_valid) and start is not None:
        start = jnp.where(start_valid, start, -1)  # so that the model is invalid too
    discount = as_array(by_label(options["discount"], "discount", states, actions), "discount")
    require_shape(discount, "discount", {"[]": (), "[S]": shape[:1], "[S, A]": shape})
    return {
        "discount": extended(discount, 0),
        "allowed": extended(as_allowed(options["allowed"], shape), True),
        "terminal": extended(np.zeros(states.size, bool) if terminal is None else terminal, True),
        "initial": extended(start, 0),
        "state_names": states.names and (*states.names, "(end)"),
        "action_names": actions.names,
    }


def _build(storage: SimulatorStorage, *options: Any, **named: Any) -> MDP:
    return build_model(_read_rows, storage, (storage.num_states, storage.num_actions), *options, **named)


@checked
def _read_rows(storage: SimulatorStorage, masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    zeros = jnp.zeros((storage.num_states, storage.num_actions))
    fields, faults = assemble(storage, RowSummary.of_totals(zeros + 1, zeros), masks)
    return fields | {"rewards": zeros + jnp.nan}, faults


@rebuild.register
def _(storage: SimulatorStorage, /, **arguments: Any) -> MDP:
    return _build(storage, **arguments)
