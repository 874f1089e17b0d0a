"""The model that every algorithm takes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp.arrays import is_traced, pick, row_sum, take, unit_roundoff
from jaxmdp.memory import require_memory
from jaxmdp.models.checks import Names
from jaxmdp.models.options import as_discount, as_names, as_start, is_discount, is_one, read_labels
from jaxmdp.models.storage import Storage
from jaxmdp.pytrees import pytree, static

# What gathering one outcome costs a CPU under `vmap`, in entries of a matrix product.
_BATCHED_GATHER = 16


class Roundings(NamedTuple):
    """The most roundings that a stored probability and an expected reward went through, input included."""

    probability: int
    reward: int


@pytree
class MDP:
    """A finite Markov decision process: an immutable pytree, made by `dense`, `sparse` or `from_events`.

    Attributes:
        rewards: The expected reward `[S, A]`, 0 for forbidden actions and terminal states.
        discount: The discount, in the model's float type.
        allowed: Bool `[S, A]`.
        terminal: Bool `[S]`.
        state_names, action_names: Tuples of strings, or None.
    """

    storage: Storage
    rewards: Array
    allowed: Array
    terminal: Array
    discount: Array
    discount_remainder: Array  # what rounding took from a concrete discount
    cancellation: Array  # [S]: the largest `RowSummary.cancellation` of each state
    declared_allowed: Array | None  # `allowed` as it was passed, before -inf rewards narrowed it
    start: Array | None  # `initial` as a state or a distribution
    rows_valid: Array
    start_valid: Array
    roundings: Roundings = static()
    episodic: bool = static()  # whether it may end: `terminal` was passed, or the discount is 1
    state_names: Names = static(default=None)
    action_names: Names = static(default=None)
    repriced: bool = static(default=False)  # whether `paying` set the rewards

    @property
    def num_states(self) -> int:
        return self.rewards.shape[-2]

    @property
    def num_actions(self) -> int:
        return self.rewards.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.rewards.dtype

    @property
    def names(self) -> tuple[Names, Names]:
        return self.state_names, self.action_names

    @property
    def initial(self) -> Array:
        """The distribution `[S]` of the first state."""
        if self.start is None:
            weights = (~self.terminal | self.terminal.all()).astype(self.dtype)
            return weights / weights.sum()
        return (
            self.start if self.start.ndim else jax.nn.one_hot(self.start, self.num_states, dtype=self.dtype)
        )

    @property
    def transitions(self) -> Array:
        """The probabilities `[S, A, S]` of a dense model, 0 for forbidden actions and terminal states."""
        if self.storage.form != "dense":
            raise AttributeError(
                f"Only a dense model stores transitions, and this one is {self.storage.form}. "
                "Use mdp.to_dense().transitions."
            )
        return jnp.where(self.live[..., None], self.storage.matrix(), 0)

    @property
    def live(self) -> Array:
        """The pairs whose rows count."""
        return self.allowed & ~self.terminal[:, None] if self.episodic else self.allowed

    @property
    def valid(self) -> Array:
        """False if traced arguments failed a check, which could not raise."""
        return self.rows_valid & self.start_valid & is_discount(self.discount) & (self.complement >= 0)

    @property
    def complement(self) -> Array:
        """1 - discount, to full relative precision."""
        return (1 - self.discount) - self.discount_remainder

    @property
    def exact_discount(self) -> float:
        """A concrete discount, as it was passed."""
        return float(self.discount) + float(self.discount_remainder)

    def replace(self, **changes: Any) -> "MDP":
        """A model with some of its constructor's arguments changed, checked like a new one."""
        if not changes.keys() <= {"discount", "initial", "state_names", "action_names"}:
            rebuilt = self.storage.rebuild(**read_labels(self._options() | changes, self.allowed.shape))
            return rebuilt if "discount" in changes else self._lend_discount(rebuilt)
        fields: dict[str, Any] = {
            key: as_names(changes[key], size, key)
            for key, size in (("state_names", self.num_states), ("action_names", self.num_actions))
            if key in changes
        }
        if "discount" in changes:
            fields["discount"], fields["discount_remainder"] = as_discount(changes["discount"], self.dtype)
            fields["episodic"] = self.episodic or is_one(fields["discount"], fields["discount_remainder"])
        if "initial" in changes:
            names = fields.get("state_names", self.state_names)
            fields["start"], fields["start_valid"] = as_start(changes["initial"], self.num_states, names)
        return dataclasses.replace(self, **fields)

    def to_dense(self) -> "MDP":
        """The same model, stored dense. Outcomes that share a successor merge, and pay their mean reward."""
        if self.storage.form == "dense":
            return self
        # The dense form builds on this module.
        from jaxmdp.models.dense import densify

        require_memory(
            4 * self.rewards.size * max(self.num_states, self.storage.num_outcomes) * self.dtype.itemsize,
            f"A dense model of {self.num_states:,} states and {self.num_actions:,} actions",
            "Keep it as it is: every algorithm takes every storage form.",
        )
        return densify(self)

    def _options(self) -> dict[str, Any]:
        return {
            "discount": self.discount,
            "allowed": self.declared_allowed,
            "terminal": self.terminal if self.episodic else None,
            "initial": self.start,
            "state_names": self.state_names,
            "action_names": self.action_names,
        }

    def _lend_discount(self, other: "MDP") -> "MDP":
        return dataclasses.replace(other, discount_remainder=self.discount_remainder)

    def for_planning(self) -> "MDP":
        # Tied afresh, a gradient with respect to the model itself reaches an event model's `params`.
        rewards = self.rewards if self.repriced else self.storage.tie_rewards(self.rewards)
        return dataclasses.replace(self.with_storage(self.storage.for_planning()), rewards=rewards)

    def with_storage(self, storage: Storage) -> "MDP":
        """The same model in another form. Outcomes that merged on the way were rounded as they added up."""
        merged = self.storage.num_outcomes if storage.form == "dense" != self.storage.form else 0
        roundings = self.roundings._replace(probability=self.roundings.probability + merged)
        return dataclasses.replace(self, storage=storage, roundings=roundings)

    def with_complement(self, complement: Any) -> "MDP":
        """The model with a discount of exactly `1 - complement`, unchecked."""
        complement = jnp.asarray(complement, self.dtype)
        # The barrier keeps XLA from simplifying the remainder to 0.
        discount = lax.optimization_barrier(1 - complement)
        remainder = lax.stop_gradient((1 - discount) - complement)
        return dataclasses.replace(self, discount=discount, discount_remainder=remainder)

    def paying(self, rewards: Array) -> "MDP":
        """For planning alone: the same transitions with other expected rewards, unchecked."""
        return dataclasses.replace(
            self, rewards=rewards, cancellation=jnp.zeros_like(self.cancellation), repriced=True
        )

    def coarsened(self, mass: Array | float) -> "MDP":
        return dataclasses.replace(self, storage=self.storage.coarsened(mass))

    def expect(self, values: Array) -> Array:
        """The expected next value `[S, A]`, 0 where the row does not count."""
        return jnp.where(self.live, self.storage.expect(values), 0)

    def expect_change(self, values: Array, remainder: Array, resolution: float) -> tuple[Array, Array]:
        """`[S, A]`: the expected change of `values + remainder` in one step, and of its size.

        The size counts a move to another state as at least `resolution` times the value.
        """
        least = resolution * jnp.abs(values)

        def terms(successors: Array, states: Array) -> tuple[Array, Array]:
            step = take(values, successors) - take(values, states)
            size = jnp.where(successors == states, 0, jnp.abs(step) + take(least, states))
            return step + (take(remainder, successors) - take(remainder, states)), size

        change, size = self.storage.expect_terms(terms, jnp.arange(self.num_states, dtype=jnp.int32))
        return jnp.where(self.live, change, 0), jnp.where(self.live, size, 0)

    def follow(self, policy: Array) -> "Chain":
        """The Markov chain of a checked policy."""
        if policy.ndim == 2:
            return Chain(self.storage, jnp.where(self.live, policy, 0))
        weights = pick(self.live, policy)[:, None].astype(self.dtype) if self.episodic else None
        return Chain(self.storage.restrict(policy), weights)

    def backup_error(self, values_size: Array | float, q_size: Array | float) -> Array:
        """Bounds the rounding of `rewards + discount * expect(v) - v`, that of the inputs included.

        It holds for entries with `|v| <= values_size` and `|q| <= q_size`, so a huge penalty on an action
        that is never taken costs nothing. `reward_error` comes on top.
        """
        expectation = self.storage.roundings + self.roundings.probability + 2
        # A reward is no larger than |q| + |v|. The rest covers the additions.
        shared = self.roundings.reward + 6
        relative = (expectation + shared) * values_size + shared * q_size
        underflow = (expectation + shared) * float(jnp.finfo(self.dtype).tiny)
        return unit_roundoff(self.dtype) * relative + underflow

    @property
    def reward_error(self) -> Array:
        """`[S]`: the rounding left in an expected reward whose outcomes cancel."""
        return unit_roundoff(self.dtype) * self.roundings.reward * self.cancellation

    def __repr__(self) -> str:
        if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in (self.rewards, self.discount)):
            return f"MDP({self.storage.form}, rewards={self.rewards!r})"
        sizes = (self.num_states, "state"), (self.num_actions, "action")
        parts = [self.storage.form, *(f"{count:,} {kind}{'s' * (count != 1)}" for count, kind in sizes)]
        if self.rewards.ndim > 2:
            parts.append(f"batch {self.rewards.shape[:-2]}")
        elif not is_traced((self.discount, self.allowed, self.terminal)):
            parts.append(f"discount {self.exact_discount:.10g}")
            counts = {"terminal": np.sum(self.terminal), "forbidden": np.sum(~np.asarray(self.allowed))}
            parts += [f"{count:,} {kind}" for kind, count in counts.items() if count]
        return f"MDP({', '.join(parts)}, {self.dtype})"


@pytree
class Chain:
    """The transitions under one policy. A terminal state's row is zero."""

    storage: Storage
    weights: Array | None  # [S, A] of the storage; None for one action of weight 1

    @property
    def num_actions(self) -> int:
        return 1 if self.weights is None else self.weights.shape[1]

    @property
    def width(self) -> int:
        """The outcomes that `expect` reads for each state."""
        return self.num_actions * self.storage.num_outcomes

    def expect(self, values: Array) -> Array:
        return self._average(self.storage.expect(values))

    def expect_change(self, values: Array) -> Array:
        states = jnp.arange(len(values), dtype=jnp.int32)
        return self._average(
            *self.storage.expect_terms(lambda t, s: (take(values, t) - take(values, s),), states)
        )

    def _average(self, expected: Array) -> Array:
        return expected[:, 0] if self.weights is None else row_sum(self.weights * expected)

    def spread(self, mass: Array) -> Array:
        """The transpose of `expect`: where the mass in each state is one step later."""
        return self.storage.spread(mass[:, None] * (1 if self.weights is None else self.weights), mass)

    def jumps(self) -> tuple[Array, Array]:
        """In a chain of width 1, each state's successor and its weight."""
        successors, chances = self.storage.map_rows(
            lambda successors, chances, _: (successors[..., 0], chances[..., 0])
        )
        return successors[:, 0], (chances if self.weights is None else chances * self.weights)[:, 0]

    def matrix(self) -> Array:
        if self.weights is None:
            return self.storage.matrix()[:, 0]
        return self.storage.mixture(self.weights)


def scratch_entries(storage: Storage, shape: tuple[int, ...], by_policy: bool = True) -> int:
    """For `in_blocks`: what each element adds to the work of a batch that shares these transitions `[S, A]`."""
    num_states, num_actions = shape
    if storage.form == "dense":
        # Backups become one matrix product, but each policy has a matrix of its own.
        return num_states * (num_actions + by_policy * num_states)
    return _BATCHED_GATHER * num_states * num_actions * storage.num_outcomes


def require_model(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        raise TypeError(
            f"Expected a model from jaxmdp.dense, sparse or from_events, not {type(mdp).__name__}."
        )
    if mdp.rewards.ndim != 2 or mdp.discount.ndim != 0:
        raise ValueError("This is a batch of models. Map over it with jax.vmap.")
