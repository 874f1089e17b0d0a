"""The model that every algorithm takes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.compiling import compiled
from jaxmdp._core.memory import require_memory
from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.tracing import is_traced
from jaxmdp.models.checks import Names
from jaxmdp.models.options import as_discount, as_names, as_start, is_discount, is_one, read_labels
from jaxmdp.models.storage.base import Storage
from jaxmdp.models.storage.dense import DenseStorage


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
    repriced: bool = static(default=False)  # whether `with_rewards` set the rewards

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
            rebuilt = rebuild(self.storage, **read_labels(self._options() | changes, self.allowed.shape))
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
        require_memory(
            4 * self.rewards.size * max(self.num_states, self.storage.num_outcomes) * self.dtype.itemsize,
            f"A dense model of {self.num_states:,} states and {self.num_actions:,} actions",
            "Keep it as it is: every algorithm takes every storage form.",
        )
        return _densify(self)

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


def require_model(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        raise TypeError(
            f"Expected a model from jaxmdp.dense, sparse or from_events, not {type(mdp).__name__}."
        )
    if mdp.rewards.ndim != 2 or mdp.discount.ndim != 0:
        raise ValueError("This is a batch of models. Map over it with jax.vmap.")


@compiled
def _densify(mdp: MDP) -> MDP:
    return with_storage(mdp, DenseStorage.of(mdp.storage.matrix(), mdp.storage.dense_rewards()))


def with_storage(mdp: MDP, storage: Storage) -> MDP:
    """The same model in another form. Outcomes that merged on the way were rounded as they added up."""
    merged = mdp.storage.num_outcomes if storage.form == "dense" != mdp.storage.form else 0
    roundings = mdp.roundings._replace(probability=mdp.roundings.probability + merged)
    return dataclasses.replace(mdp, storage=storage, roundings=roundings)


@functools.singledispatch
def rebuild(storage: Storage, /, **arguments: Any) -> MDP:
    """A new model from this form's constructor, which registers itself here. Tables that are not passed are kept."""
    raise TypeError(f"A {storage.form} model cannot be built again.")
