"""An agent: three functions over a memory of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmdp._core.capture import Captured, capture, scalar
from jaxmdp._core.indexing import MAX_INT32
from jaxmdp._core.jaxprs import needed
from jaxmdp._core.pytrees import pytree, static
from jaxmdp.models.checks import Fault
from jaxmdp.sampling.draws import KEY_TYPE, is_typed_key

Memory = TypeVar("Memory")
# A number can only rise from bool to integer to float, but it may then raise another.
_PROMOTIONS = 8


class Experience(NamedTuple):
    """One step, as scalars.

    Attributes:
        discount: The discount of the pair just taken, or 0 if `terminated`.
        terminated: Whether `next_state` is terminal. A new episode then starts.
        truncated: Whether the episode stops here without having ended, at `episode_limit` or at a break in a log.
        step: The number of steps that the run took before this one.
        next_action: The action that a log takes in `next_state`, or -1 if there is no log or it does not say.
    """

    state: Array
    action: Array
    reward: Array
    next_state: Array
    discount: Array
    terminated: Array
    truncated: Array
    step: Array
    next_action: Array


@dataclasses.dataclass(frozen=True)
class Agent(Generic[Memory]):
    """An algorithm for `run_agent`, written in ordinary JAX for one seed. Each call gets a new random key.

    Attributes:
        init: `init(key) -> memory`, which is any pytree of arrays.
        act: `act(memory, key, state) -> action`.
        update: `update(memory, key, experience) -> memory`, with the shapes that `init` gave it.
    """

    init: Callable[[Array], Memory]
    act: Callable[[Memory, Array, Array], ArrayLike]
    update: Callable[[Memory, Array, Experience], Memory]


class LoopAgent(Protocol):
    """An agent as the loop takes it: a pytree whose leaves are its hyperparameters."""

    def init(self, key: Array, seed: Any = 0) -> Any:
        """`seed` is the run's place among the keys."""

    def act(self, memory: Any, key: Array, state: Array) -> Array: ...

    def update(self, memory: Any, key: Array, experience: Experience) -> Any: ...

    def view(self, memory: Any) -> Any:
        """What `record` is given."""

    def stored(self, memory: Any) -> Any:
        """What a run's state keeps."""

    def restored(self, stored: Any, first: Any, last_step: Array) -> tuple[Any, list[Fault]]:
        """The memory of all seeds to go on from, and what forbids that. `first` is the one that `init` gives."""

    def is_sound(self, memory: Any, first: Any, steps: Array) -> Array: ...


@pytree
class CapturedAgent:
    """A user's agent. Its memory holds random keys as their words, so that a state is plain arrays."""

    traced_init: Captured
    traced_act: Captured
    traced_update: Captured
    generators: tuple[Any, ...] = static()  # for each leaf of the memory, that of a key, or None

    @classmethod
    def of(cls, agent: Agent[Any], dtype: Any) -> "CapturedAgent":
        if not isinstance(agent, Agent):
            raise TypeError(
                f"Expected a jaxmdp.Agent(init=..., act=..., update=...), not {type(agent).__name__}."
            )
        key, index, number, flag = map(scalar, (KEY_TYPE, jnp.int32, dtype, bool))
        example: Any = index, index, number, index, number, flag, flag, index, index
        experience = Experience(*example)
        found: dict[str, Any] = {}

        def init(key: Array) -> Any:
            memory = _as_arrays(agent.init(key), "init")
            found["generators"] = tuple(
                jax.random.key_impl(x) if is_typed_key(x) else None for x in jax.tree.leaves(memory)
            )
            return _cast(_plain(memory), found.get("types"))

        def update(memory: Any, key: Array, experience: Experience) -> Any:
            new = _plain(
                _as_arrays(agent.update(_typed(memory, found["generators"]), key, experience), "update")
            )
            _require_like(new, memory)
            return jax.tree.map(lambda x, old: x.astype(_wider(old.dtype, x.dtype)), new, memory)

        def act(memory: Any, key: Array, state: Array) -> Array:
            return _as_action(agent.act(_typed(memory, found["generators"]), key, state))

        # A count that starts as 0 and then gains a float must be a float from the start.
        for _ in range(_PROMOTIONS):
            traced_init = capture(init, "init", key)
            traced_update = capture(update, "update", traced_init.shapes, key, experience)
            found["types"] = [x.dtype for x in jax.tree.leaves(traced_update.shapes)]
            if found["types"] == [x.dtype for x in jax.tree.leaves(traced_init.shapes)]:
                traced_act = capture(act, "act", traced_init.shapes, key, index)
                return cls(traced_init, traced_act, traced_update, found["generators"])
        raise ValueError(
            "update keeps changing the types in the memory. Give init's arrays the types that it returns."
        )

    def init(self, key: Array, seed: Any = 0) -> Any:
        return self.traced_init(key)

    def act(self, memory: Any, key: Array, state: Array) -> Array:
        return self.traced_act(memory, key, state)

    def update(self, memory: Any, key: Array, experience: Experience) -> Any:
        return self.traced_update(memory, key, experience)

    def view(self, memory: Any) -> Any:
        return _typed(memory, self.generators)

    def stored(self, memory: Any) -> Any:
        return memory

    def restored(self, stored: Any, first: Any, last_step: Array) -> tuple[Any, list[Fault]]:
        return stored, []

    def is_sound(self, memory: Any, first: Any, steps: Array) -> Array:
        """An array that starts with NaN in it may keep some."""
        pairs = zip(jax.tree.leaves(memory), jax.tree.leaves(first))
        return ~jnp.array([jnp.isnan(x).any() & ~jnp.isnan(start).any() for x, start in pairs], bool).any()

    def with_steering(self, mark: Callable[[Any], Any]) -> tuple["CapturedAgent", list[bool], bool]:
        """Applies `mark` to each of its numbers that can change an action.

        Also says which leaves of the memory can, and whether a reward or a discount can.
        """

        def reads(function: Captured, wanted: list[bool] | None) -> tuple[Captured, list[bool]]:
            jaxpr = function.code.jaxpr
            used = needed(jaxpr, wanted)[1]
            flags = [variable in used for variable in jaxpr.invars]
            constants = tuple(mark(x) if flag else x for x, flag in zip(function.constants, flags))
            return dataclasses.replace(function, constants=constants), flags[len(constants) :]

        count = len(self.generators)
        act, flags = reads(self.traced_act, None)
        steering = None
        while steering != flags[:count]:
            steering = flags[:count]
            update, flags = reads(self.traced_update, steering)
            flags[:count] = [old or new for old, new in zip(steering, flags)]
        assert steering is not None
        seen = dict(zip(Experience._fields, flags[count + 1 :]))
        marked = CapturedAgent(reads(self.traced_init, steering)[0], act, update, self.generators)
        return marked, steering, seen["reward"] or seen["discount"]


def _as_arrays(memory: Any, name: str) -> Any:
    try:
        return jax.tree.map(jnp.asarray, memory)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must return a pytree of arrays and numbers: {error}") from None


def _plain(memory: Any) -> Any:
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_typed_key(x) else x, memory)


def _typed(memory: Any, generators: tuple[Any, ...]) -> Any:
    leaves, structure = jax.tree.flatten(memory)
    typed = (
        x if impl is None else jax.random.wrap_key_data(x, impl=impl) for x, impl in zip(leaves, generators)
    )
    return jax.tree.unflatten(structure, typed)


def _cast(memory: Any, types: list[Any] | None) -> Any:
    leaves, structure = jax.tree.flatten(memory)
    return jax.tree.unflatten(structure, map(jnp.astype, leaves, types)) if types else memory


def _wider(old: Any, new: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(jnp.promote_types(old, new))


def _require_like(new: Any, old: Any) -> None:
    structures: list[Any] = [jax.tree.structure(old), jax.tree.structure(new)]
    if structures[0] != structures[1]:
        raise ValueError("update must return a memory like init's, {}, not {}.".format(*structures))
    for (path, x), like in zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old)):
        if x.shape != like.shape:
            raise ValueError(
                f"update gave memory{jax.tree_util.keystr(path)} the shape {x.shape}, and init gave it {like.shape}."
            )


def _as_action(returned: Any) -> Array:
    if returned is None or isinstance(returned, tuple | list | dict):
        raise ValueError(
            f"act must return the action alone, not {type(returned).__name__}. Only update changes the memory."
        )
    action = jnp.asarray(returned)
    if action.shape != () or not jnp.isdtype(action.dtype, ("bool", "integral")):
        raise ValueError(f"act must return one integer, not {action.dtype} of shape {action.shape}.")
    if action.dtype.itemsize > 4:
        # A huge number must not wrap round to a good action.
        action = jnp.clip(action.astype(jnp.int64), -MAX_INT32, MAX_INT32)
    return action.astype(jnp.int32)
