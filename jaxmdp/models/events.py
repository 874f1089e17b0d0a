"""Building a model from a random event and its effect."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import in_blocks
from jaxmdp._core.capture import capture, scalar
from jaxmdp._core.floats import float_type
from jaxmdp._core.inputs import as_count, as_floats, as_indices
from jaxmdp._core.memory import require_memory
from jaxmdp._core.types import Discount, Labelled, Labels, Numbers, Start, States
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.mdp import MDP, rebuild
from jaxmdp.models.options import read_labels
from jaxmdp.models.params import as_params, conform_params, own_copy, repriced
from jaxmdp.models.rows import RowSummary, summarise
from jaxmdp.models.storage.dynamics import Dynamics
from jaxmdp.models.storage.events import EventStorage


def from_events(
    step: Callable[[Any, Array, Array, Array], tuple[Any, Any]],
    probabilities: Numbers | Callable[..., Numbers],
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
    """A model from a random event and its effect. It stores nothing larger than `[S, A]`.

    Args:
        step: `step(params, state, action, event) -> (next_state, reward)`, on scalar indices, in JAX.
        probabilities: `[E]`, or a function `(params, state, action) -> [E]`.
        params: Any pytree of numbers.

    Both functions are traced now, and the floats and arrays that they capture become leaves of the model.
    The other arguments are those of `dense`.

    Examples:
        >>> def step(prize, state, action, event):
        ...     return (state + action + event) % 5, prize * (state == 0)
        >>> jaxmdp.from_events(step, [0.5, 0.5], 2.0, num_states=5, num_actions=2, discount=0.9)
        MDP(events, 5 states, 2 actions, discount 0.9, float32)
    """
    shape = as_count(num_states, "num_states"), as_count(num_actions, "num_actions")
    require_memory(
        10 * shape[0] * shape[1] * float_type().itemsize,
        f"A model of {shape[0]:,} states and {shape[1]:,} actions",
        "Use fewer states or actions.",
    )
    params = as_params(params)
    index = scalar(jnp.int32)
    if callable(probabilities):
        given = probabilities
        probabilities = capture(lambda *xs: _as_chances(given(*xs)), "probabilities", params, index, index)
        num_events = jax.eval_shape(probabilities, params, index, index).size
    else:
        probabilities = _as_chances(probabilities)
        num_events = probabilities.size
    traced_step = capture(lambda *xs: as_transition(step(*xs)), "step", params, index, index, index)
    dynamics = Dynamics(params, traced_step, probabilities, *shape, num_events)
    options: Any = {"allowed": allowed, "terminal": terminal, "initial": initial}
    options |= {"state_names": state_names, "action_names": action_names}
    return build_model(_read_rows, dynamics, shape, discount, **read_labels(options, shape))


@rebuild.register
def _(storage: EventStorage, /, **arguments: Any) -> MDP:
    dynamics = storage.dynamics
    if "params" in arguments and "step" not in arguments:
        arguments["params"] = conform_params(arguments["params"], dynamics.params)
    names = "step", "probabilities", "params", "num_states", "num_actions"
    arguments = {name: getattr(dynamics, name) for name in names} | arguments
    arguments["step"] = repriced(arguments["step"], arguments)
    return from_events(**arguments)


def _as_chances(probabilities: Any) -> Any:
    chances = as_floats(probabilities, "probabilities")
    if chances.ndim != 1 or chances.size == 0:
        raise ValueError(f"probabilities must have shape [E], one for each event, not {chances.shape}.")
    return own_copy(chances)


def as_transition(result: Any) -> tuple[Array, Array]:
    """Checks what a user's `step` returned."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError("step must return a pair, (next_state, reward).")
    next_state, reward = map(jnp.asarray, result)
    if next_state.shape != () or reward.shape != ():
        raise ValueError(f"step must return two scalars, not shapes {next_state.shape} and {reward.shape}.")
    return as_indices(next_state, "step's next state"), reward.astype(float)


def _summarise_rows(dynamics: Dynamics) -> RowSummary:
    def row(*pair: Array) -> RowSummary:
        successors, rewards = dynamics.outcomes(*pair)
        return summarise(successors, dynamics.chances(*pair), rewards, dynamics.num_states)[1]

    return dynamics.pairs().map_in_chunks(row, dynamics.num_events)


@checked
def _read_rows(dynamics: Dynamics, masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    num_outcomes = dynamics.num_states * dynamics.num_actions * dynamics.num_events
    summary = in_blocks(_summarise_rows, num_outcomes)(lax.stop_gradient(dynamics))
    allowed, terminal = masks.resolve(summary.rewards)
    storage = EventStorage(dynamics, allowed & ~terminal[:, None])
    rewards = storage.link_rewards(summary.rewards)
    return assemble(storage, summary._replace(rewards=rewards), masks)
