"""The model that every algorithm takes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.memory import require_memory
from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.tracing import is_abstract, is_traced
from jaxmdp.models.checks import Fault, Names, checked
from jaxmdp.models.labels import axes
from jaxmdp.models.options import as_discount, as_names, as_start, is_discount, is_factor, is_one, read_labels
from jaxmdp.models.storage.base import Storage
from jaxmdp.models.storage.dense import DenseStorage


class Roundings(NamedTuple):
    """The most roundings that a stored probability and an expected reward went through, input included."""

    probability: int
    reward: int


class Clock(NamedTuple):
    """What turns the steps of a uniformised model back into time."""

    rate: Array  # of the steps
    discount_rate: Array
    tables: dict[str, Array]  # as they were passed, for `replace`

    @property
    def step_time(self) -> Array:
        """The expected discounted length of a step."""
        return 1 / (self.rate + self.discount_rate)


@pytree
class MDP:
    """A finite Markov decision process: an immutable pytree, made by `dense`, `sparse`, `from_events` and others.

    Attributes:
        rewards: The expected reward `[S, A]`, 0 for forbidden actions and terminal states.
        discount: One number, `[S]` or `[S, A]`, in the model's float type.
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
    clock: Clock | None = None  # of a model in continuous time
    reward_noise: Any = None  # what sampling adds to each reward. Its mean is 0

    prizes = None  # see `Pruned`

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
    def is_unpinned(self) -> Array | bool:
        """Whether adding a constant to the values adds a constant to their backup. A terminal state pins them,
        and so does a discount that varies."""
        if self.discount_varies:
            return False
        return ~self.without_dead(self.terminal, False).any() if self.episodic else True

    def without_dead(self, x: Array, neutral: Any) -> Array:
        """`x` `[S]`, with `neutral` in the states that have been pruned."""
        return x

    @property
    def anchor(self) -> Array | None:
        """A state that other values can be measured from, if the last will not do."""
        return None

    @property
    def valid(self) -> Array:
        """False if traced arguments failed a check, which could not raise."""
        return self.rows_valid & self.start_valid & self.has_sound_discount

    @property
    def has_sound_discount(self) -> Array:
        sound = is_factor(self.discounts).all() if self.discount_varies else is_discount(self.discount)
        return sound & (self.complement >= 0)

    @property
    def discount_varies(self) -> bool:
        """Whether each state or pair has its own."""
        return self.discount.ndim > self.rewards.ndim - 2

    @property
    def discounts(self) -> Array:
        """The discount, shaped to multiply a table `[S, A]`. One that varies is 0 where the row does not count."""
        return self._by_pair(self.discount)

    @property
    def complements(self) -> Array:
        """1 - `discounts`, to full relative precision."""
        return (1 - self.discounts) - self._by_pair(self.discount_remainder)

    @property
    def complement(self) -> Array:
        """1 - the largest discount, to full relative precision. It is 0 if a discount that varies passes 1."""
        return jnp.maximum(self.complements.min(), 0) if self.discount_varies else self.complements

    @property
    def largest_discount(self) -> Array:
        return self.discounts.max() if self.discount_varies else self.discount

    @property
    def exact_discount(self) -> Any:
        """Concrete `discounts` on the host, as they were passed."""
        return np.asarray(self.discounts, float) + np.asarray(self._by_pair(self.discount_remainder), float)

    def _by_pair(self, numbers: Array) -> Array:
        if not self.discount_varies:
            return numbers
        return (
            jnp.where(self.live, numbers, 0)
            if numbers.ndim == 2
            else jnp.where(self.terminal, 0, numbers)[:, None]
        )

    def replace(self, **changes: Any) -> "MDP":
        """A model with some of its constructor's arguments changed, checked like a new one."""
        if self.clock is not None and "discount" in changes:
            raise ValueError("A model in continuous time has no discount of its own. Pass discount_rate.")
        if not changes.keys() <= {"discount", "initial", "state_names", "action_names"}:
            source = self.storage if self.clock is None else self.clock
            rebuilt = rebuild(source, **read_labels(self._options() | changes, self.allowed.shape))
            rebuilt = dataclasses.replace(rebuilt, reward_noise=self.reward_noise)
            return (
                rebuilt if "discount" in changes or self.clock is not None else self._lend_discount(rebuilt)
            )
        fields: dict[str, Any] = {
            key: as_names(changes[key], size, key)
            for key, size in (("state_names", self.num_states), ("action_names", self.num_actions))
            if key in changes
        }
        if "discount" in changes:
            along = axes(self.allowed.shape, *self.names)
            fields["discount"], fields["discount_remainder"] = as_discount(
                changes["discount"], self.dtype, along
            )
            fields["episodic"] = self.episodic or is_one(fields["discount"], fields["discount_remainder"])
        if "initial" in changes:
            names = fields.get("state_names", self.state_names)
            fields["start"], fields["start_valid"] = as_start(changes["initial"], self.num_states, names)
        return with_checked_discount(dataclasses.replace(self, **fields))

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
        elif not is_traced((self.discount, self.allowed, self.terminal, self.clock)):
            if self.clock is not None:
                parts.append(f"discount rate {float(self.clock.discount_rate):.6g}")
            elif self.discount_varies:
                parts.append(f"discount by {'state' if self.discount.ndim == 1 else 'pair'}")
            else:
                parts.append(f"discount {self.exact_discount:.10g}")
            counts = {"terminal": np.sum(self.terminal), "forbidden": np.sum(~np.asarray(self.allowed))}
            parts += [f"{count:,} {kind}" for kind, count in counts.items() if count]
        return f"MDP({', '.join(parts)}, {self.dtype})"


@pytree
class Pruned(MDP):
    """A model in which more states have become terminal, for the length of one solve."""

    dead: Any = None  # [S]: those that no allowed action leads to, which so pin nothing
    prizes: Any = None  # [S]: what entering each of them pays, if nothing else pays

    def without_dead(self, x: Array, neutral: Any) -> Array:
        return jnp.where(self.dead, neutral, x)

    @property
    def anchor(self) -> Array:
        return jnp.where(self.dead, 0, jnp.arange(self.num_states, dtype=jnp.int32)).max()


def require_model(mdp: Any, *, batched: bool = False) -> None:
    if not isinstance(mdp, MDP):
        raise TypeError(
            f"Expected a model from jaxmdp.dense, sparse or from_events, not {type(mdp).__name__}."
        )
    shape = mdp.rewards.shape
    if not batched and (len(shape) != 2 or mdp.discount.shape not in ((), shape[:1], shape)):
        raise ValueError("This is a batch of models. Map over it with jax.vmap.")


def require_steps(mdp: MDP, function: str) -> None:
    if mdp.clock is not None:
        raise ValueError(
            f"{function} counts steps, and those of a model in continuous time have random lengths."
        )


def with_checked_discount(mdp: MDP) -> MDP:
    """Raises if a concrete discount that varies is unsound in a row that counts."""
    if mdp.discount_varies and not is_abstract((mdp.discount, mdp.allowed, mdp.terminal)):
        _check_discount(mdp.names, lax.stop_gradient(mdp.discount), mdp.allowed, mdp.terminal)
    return mdp


@checked
def _check_discount(discount: Array, allowed: Array, terminal: Array) -> tuple[None, list[Fault]]:
    counts, place = (
        (allowed & ~terminal[:, None], "{state}, {action}") if discount.ndim == 2 else (~terminal, "{state}")
    )
    message = f"The discount of {place} is {{0}}, but it must be finite and at least 0."
    return None, [Fault(counts & ~is_factor(discount), message, (discount,))]


@compiled
def _densify(mdp: MDP) -> MDP:
    return with_storage(mdp, DenseStorage.of(mdp.storage.matrix(), mdp.storage.dense_rewards()))


def with_storage(mdp: MDP, storage: Storage) -> MDP:
    """The same model in another form. Outcomes that merged on the way were rounded as they added up."""
    merged = mdp.storage.num_outcomes if storage.form == "dense" != mdp.storage.form else 0
    roundings = mdp.roundings._replace(probability=mdp.roundings.probability + merged)
    return dataclasses.replace(mdp, storage=storage, roundings=roundings)


@functools.singledispatch
def rebuild(storage: Storage | Clock, /, **arguments: Any) -> MDP:
    """A new model from this form's constructor, which registers itself here. Tables that are not passed are kept."""
    raise TypeError(f"A model with a {type(storage).__name__} cannot be built again.")
