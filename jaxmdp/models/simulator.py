"""Models that can only be sampled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp._core.capture import capture, scalar
from jaxmdp._core.inputs import as_count
from jaxmdp._core.types import Labelled, Labels, Scalar, Start, States
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.events import as_transition
from jaxmdp.models.mdp import MDP, rebuild
from jaxmdp.models.options import read_labels
from jaxmdp.models.rows import RowSummary
from jaxmdp.models.storage.simulator import SimulatorStorage


def from_simulator(
    step: Callable[[Array, Array, Array], tuple[Any, Any]],
    *,
    num_states: int,
    num_actions: int,
    discount: Scalar,
    allowed: Labelled | None = None,
    terminal: States = None,
    initial: Start = None,
    state_names: Labels = None,
    action_names: Labels = None,
) -> MDP:
    """A model whose probabilities are unknown. The learners, `simulate` and `monte_carlo` take it.

    Args:
        step: `step(key, state, action) -> (next_state, reward)`, on scalar indices, in JAX.

    Its expected `rewards` are NaN. The other arguments are those of `dense`.

    Examples:
        >>> def step(key, state, action):
        ...     return jax.random.randint(key, (), 0, 3), 1.0 * (state == action)
        >>> jaxmdp.from_simulator(step, num_states=3, num_actions=3, discount=0.9)
        MDP(simulator, 3 states, 3 actions, discount 0.9, float32)
    """

    def of_word(bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        key = jax.random.wrap_key_data(jnp.stack([~bits, bits]), impl="threefry2x32")
        return as_transition(step(key, state, action))

    traced = capture(of_word, "step", scalar(jnp.uint32), scalar(jnp.int32), scalar(jnp.int32))
    storage = SimulatorStorage(
        traced, as_count(num_states, "num_states"), as_count(num_actions, "num_actions")
    )
    options: Any = {"allowed": allowed, "terminal": terminal, "initial": initial}
    options |= {"state_names": state_names, "action_names": action_names}
    return _build(storage, discount, **read_labels(options, (storage.num_states, storage.num_actions)))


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
