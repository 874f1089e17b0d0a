"""Models that can only be sampled."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp.capture import Captured, capture, scalar
from jaxmdp.inputs import as_count
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.categorical import refuse_derivative
from jaxmdp.models.checks import Fault, checked, is_index
from jaxmdp.models.events import as_transition
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import read_labels
from jaxmdp.models.rows import RowSummary, safe_indices
from jaxmdp.models.storage import Storage
from jaxmdp.pytrees import pytree, static


@pytree
class SimulatorStorage(Storage):
    form = "simulator"
    num_outcomes = 1
    pays_by_outcome = True

    step: Captured  # of a word, a state and an action
    num_states: int = static()
    num_actions: int = static()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A simulator has no known probabilities, so it can only be sampled: use the learners, simulate "
            "or monte_carlo. To plan, describe the randomness with from_events."
        )

    expect = expect_terms = map_rows = restrict = matrix = dense_rewards = _refuse

    def rebuild(self, **arguments: Any) -> MDP:
        return _build(self, **arguments)

    def sampler(self) -> "SimulatorStorage":
        return jax.tree.map(lambda x: refuse_derivative(x, "a simulator's numbers"), self)

    def draw(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        next_state, reward = self.step(bits, state, action)
        # Nothing can be checked beforehand, so a stray successor spoils the reward.
        exists = is_index(next_state, self.num_states)
        return safe_indices(next_state, self.num_states), jnp.where(exists, reward, jnp.nan)


def from_simulator(
    step: Callable[[Array, Array, Array], tuple[Any, Any]],
    *,
    num_states: int,
    num_actions: int,
    discount: Any,
    allowed: Any = None,
    terminal: Any = None,
    initial: Any = None,
    state_names: Iterable[Any] | None = None,
    action_names: Iterable[Any] | None = None,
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
    options = {"allowed": allowed, "terminal": terminal, "initial": initial}
    options |= {"state_names": state_names, "action_names": action_names}
    return _build(storage, discount, **read_labels(options, (storage.num_states, storage.num_actions)))


def _build(storage: SimulatorStorage, *options: Any, **named: Any) -> MDP:
    return build_model(_read_rows, storage, (storage.num_states, storage.num_actions), *options, **named)


@checked
def _read_rows(storage: SimulatorStorage, masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    zeros = jnp.zeros((storage.num_states, storage.num_actions))
    fields, faults = assemble(storage, RowSummary.of_totals(zeros + 1, zeros), masks)
    return fields | {"rewards": zeros + jnp.nan}, faults
