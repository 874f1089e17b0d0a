"""Models that compute their transitions from a step function, and store none."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp.arrays import float_type, lookup, partial_jvp, take
from jaxmdp.capture import capture, scalar
from jaxmdp.inputs import as_array, as_count, as_floats, as_indices
from jaxmdp.memory import require_memory
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.categorical import Categorical, categorical, cumulative_table
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.dynamics import UNROLLED_EVENTS, Dynamics, Groups, Pairs, add_terms, group_size
from jaxmdp.models.mdp import MDP
from jaxmdp.models.padded import SparseStorage
from jaxmdp.models.rows import RowSummary, average_rewards, normalise, safe_indices, summarise
from jaxmdp.models.storage import RowFunction, Sampler, Storage

# Up to this many outcomes, reading a table beats calling `step` again. So it does for rows this short.
_MAX_TABLE, _SHORT_ROW = 2**22, 4
# The most successors that are kept for one policy.
_MAX_KEPT = 2**25


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EventStorage(Storage):
    form = "events"
    state_axes = MappingProxyType({"states": 0, "actions": 0, "groups.successors": 2})

    dynamics: Dynamics
    live: Array  # [S, A]
    states: Array | None = None  # whose rows these are: all, unless `for_sharding` has listed them
    actions: Array | None = None  # set by `restrict`
    groups: Groups | None = None  # set by `coarsened`

    @property
    def num_outcomes(self) -> int:
        return self.dynamics.num_events

    @property
    def pays_by_outcome(self) -> bool:
        return True

    @property
    def roundings(self) -> int:
        # A solve skips events that weigh one rounding in all.
        return self.num_outcomes + 2

    def map_rows(self, function: RowFunction) -> Any:
        # The user's functions may give NaN for a pair that does not count, which no mask afterwards would
        # keep out of a derivative. Such a pair borrows the numbers of one that counts.
        dynamics = self.dynamics
        spare_state = self.live.any(1).argmax().astype(jnp.int32)
        spare_action = take(self.live, spare_state).argmax().astype(jnp.int32)

        def row(state: Array, action: Array) -> Any:
            live = lookup(self.live, state, action)
            pair = jnp.where(live, state, spare_state), jnp.where(live, action, spare_action)
            successors = safe_indices(dynamics.outcomes(state, action)[0], dynamics.num_states)
            return function(successors, normalise(dynamics.chances(*pair))[0], dynamics.outcomes(*pair)[1])

        return dynamics.map_pairs(row, self._pairs)

    @property
    def _pairs(self) -> Pairs:
        return self.dynamics.pairs(self.states, self.actions)

    def _fold(self, add: Callable[..., Array], total: Array) -> Array:
        """Folds `add(total, successors_of, chances, events)` over groups of events that all pairs share."""
        groups = self.groups or self.dynamics.group_events(group_size(self._pairs))
        kept: Any = () if groups.successors is None else groups.successors
        computed = functools.partial(self.dynamics.successors, self._pairs)
        total = groups.fold(
            lambda x, i: add(x, lambda row: row, take(groups.chances, i), take(kept, i)), total, 0, len(kept)
        )
        return groups.fold(
            lambda x, i: add(x, computed, take(groups.chances, i), take(groups.events, i)), total, len(kept)
        )

    def expect(self, values: Array) -> Array:
        if not self.dynamics.shares_probabilities:
            return self.map_rows(lambda successors, chances, _: (chances * take(values, successors)).sum())

        def add(total: Array, successors_of: Callable[[Array], Array], *group: Array) -> Array:
            return add_terms(total, lambda chance, event: chance * take(values, successors_of(event)), *group)

        return self._fold(add, jnp.zeros(self._pairs.shape, values.dtype))

    def spread(self, weights: Array, values: Array) -> Array:
        if not self.dynamics.shares_probabilities:
            return super().spread(weights, values)

        def add(
            total: Array, successors_of: Callable[[Array], Array], chances: Array, events: Array
        ) -> Array:
            places = total.at[jax.vmap(successors_of)(events)]
            return places.add(
                chances[:, None, None] * weights, mode="promise_in_bounds", wrap_negative_indices=False
            )

        return self._fold(add, jnp.zeros_like(values))

    def computed_rewards(self) -> Array:
        return self.map_rows(lambda _, chances, rewards: average_rewards(chances, rewards)[0])

    def tie_rewards(self, rewards: Array) -> Array:
        return _differentiable_rewards(lax.stop_gradient(rewards), self)

    def restrict(self, actions: Array) -> "EventStorage":
        return dataclasses.replace(self, actions=actions)

    def coarsened(self, mass: Array | float) -> Storage:
        dynamics, pairs = self.dynamics, self._pairs
        if not dynamics.shares_probabilities:
            return self
        # A policy is swept many times, so the successors of its likeliest events are worth keeping.
        size = max(group_size(pairs), UNROLLED_EVENTS)
        room = 0 if self.actions is None else _MAX_KEPT // (size * dynamics.num_states)
        if not room:
            return dataclasses.replace(self, groups=dynamics.group_events(group_size(pairs), mass))
        groups = dynamics.group_events(size, mass)
        table = jnp.zeros((*groups.events[:room].shape, *pairs.shape), jnp.int32)

        def keep(table: Array, i: Array) -> Array:
            return table.at[i].set(jax.vmap(dynamics.successors, (None, 0))(pairs, take(groups.events, i)))

        return dataclasses.replace(
            self, groups=groups._replace(successors=groups.fold(keep, table, 0, len(table)))
        )

    def for_sharding(self) -> Storage:
        return dataclasses.replace(self, states=self._pairs.states)

    def tabulate(self) -> SparseStorage:
        return SparseStorage.of(*self.map_rows(lambda *row: row))

    def matrix(self) -> Array:
        return self.tabulate().matrix()

    def mixture(self, weights: Array) -> Array:
        # Action by action, so that no table is larger than one policy's.
        def add(total: Array, action: Array) -> tuple[Array, None]:
            rows = self.restrict(jnp.full(len(weights), action)) if self.actions is None else self
            return total + rows.tabulate().mixture(take(weights.T, action)[:, None]), None

        actions = jnp.arange(weights.shape[1], dtype=jnp.int32)
        return lax.scan(add, jnp.zeros((len(weights), len(weights)), weights.dtype), actions)[0]

    def dense_rewards(self) -> Array:
        return jnp.where(self.live[..., None], self.tabulate().dense_rewards(), -jnp.inf)

    @property
    def _is_small(self) -> bool:
        return self.live.size * self.num_outcomes <= _MAX_TABLE or self.num_outcomes <= _SHORT_ROW

    def for_planning(self) -> Storage:
        return self.tabulate().for_planning() if self._is_small else self

    def sampler(self) -> Sampler:
        if self.dynamics.shares_probabilities:
            return EventSampler(self.dynamics, categorical(normalise(self.dynamics.chances())[0]))
        return self.tabulate().sampler() if self._is_small else EventSampler(self.dynamics, None)

    def rebuild(self, **arguments: Any) -> MDP:
        if "params" in arguments and "step" not in arguments:
            arguments["params"] = _conform(arguments["params"], self.dynamics.params)
        names = "step", "probabilities", "params", "num_states", "num_actions"
        return from_events(**{name: getattr(self.dynamics, name) for name in names} | arguments)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EventSampler:
    dynamics: Dynamics
    events: Categorical | None  # None where each pair has its own probabilities

    def draw(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        dynamics = self.dynamics
        events = self.events or cumulative_table(normalise(dynamics.chances(state, action))[0])
        next_state, reward = dynamics.step(dynamics.params, state, action, events.draw(bits))
        return safe_indices(next_state, dynamics.num_states), reward


def from_events(
    step: Callable[[Any, Array, Array, Array], tuple[Any, Any]],
    probabilities: Any,
    params: Any = None,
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
    """A model from a random event and its effect. It stores nothing larger than `[S, A]`.

    Args:
        step: `step(params, state, action, event) -> (next_state, reward)`, on scalar indices, in JAX.
        probabilities: `[E]`, or a function `(params, state, action) -> [E]`.
        params: Any pytree of numbers.

    Both functions are traced now, and the floats and arrays that they capture become leaves of the model.
    The other arguments are those of `dense`.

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
    params = jax.tree.map(_as_parameter, params)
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
    return build_model(
        _read_rows, dynamics, shape, discount, allowed, terminal, initial, state_names, action_names
    )


def _as_parameter(leaf: Any) -> Any:
    array = as_array(leaf, "params")
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = as_floats(array, "params")
    # A copy, because the user may go on to change a numpy array.
    return np.array(array) if isinstance(array, np.ndarray) else array


def _conform(params: Any, traced_with: Any) -> Any:
    """New parameters for functions that were traced with others, which fixed their shapes and types."""

    def conform(old: Any, new: Any) -> Any:
        new = as_floats(new, "params") if jnp.issubdtype(old.dtype, jnp.floating) else as_array(new, "params")
        if new.shape != old.shape or new.dtype.kind != old.dtype.kind:
            raise ValueError(
                f"params had {old.dtype}{list(old.shape)} where it now has {new.dtype}{list(new.shape)}. "
                "Build a new model with from_events."
            )
        return new

    return jax.tree.map(conform, traced_with, params)


def _as_chances(probabilities: Any) -> Any:
    chances = as_floats(probabilities, "probabilities")
    if chances.ndim != 1 or chances.size == 0:
        raise ValueError(f"probabilities must have shape [E], one for each event, not {chances.shape}.")
    return chances.copy()


def as_transition(result: Any) -> tuple[Array, Array]:
    """Checks what a user's `step` returned."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError("step must return a pair, (next_state, reward).")
    next_state, reward = map(jnp.asarray, result)
    if next_state.shape != () or reward.shape != ():
        raise ValueError(f"step must return two scalars, not shapes {next_state.shape} and {reward.shape}.")
    return as_indices(next_state, "step's next state"), reward.astype(float)


@checked
def _read_rows(dynamics: Dynamics, masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    frozen = lax.stop_gradient(dynamics)

    def row(*pair: Array) -> RowSummary:
        successors, rewards = frozen.outcomes(*pair)
        return summarise(successors, frozen.chances(*pair), rewards, dynamics.num_states)[1]

    summary = frozen.map_pairs(row, frozen.pairs())
    allowed, terminal = masks.resolve(summary.rewards)
    storage = EventStorage(dynamics, allowed & ~terminal[:, None])
    rewards = storage.tie_rewards(summary.rewards)
    return assemble(storage, summary._replace(rewards=rewards), masks)


@jax.custom_jvp
def _differentiable_rewards(rewards: Array, storage: EventStorage) -> Array:
    """Only a derivative pays for a second pass, which leaves out the pairs that the first found forbidden."""
    return rewards


def _rewards_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    rewards, storage = primals
    tangent = partial_jvp(EventStorage.computed_rewards, storage, tangents[1])
    return _differentiable_rewards(rewards, storage), jnp.where(storage.live, tangent, 0)


_differentiable_rewards.defjvp(_rewards_jvp, symbolic_zeros=True)
