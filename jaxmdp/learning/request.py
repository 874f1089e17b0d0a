"""A call's arguments: checking those that every agent takes, and giving each key its own model, log or policy."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.batching import over_axes
from jaxmdp._core.capture import capture
from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import MAX_INT32
from jaxmdp._core.inputs import as_array, as_count, require_choice, require_shape
from jaxmdp._core.pytrees import shapes_of
from jaxmdp._core.tracing import is_traced, is_tracing
from jaxmdp.learning.failure import Diagnosis, explain, key_name
from jaxmdp.learning.learners.exploration import Behaviour
from jaxmdp.learning.options import Path, Settings
from jaxmdp.learning.recording import record_steps
from jaxmdp.learning.replay import Replay, check_log, read_log
from jaxmdp.learning.result import AgentRun, Learned
from jaxmdp.learning.state import NOTED_OPTIONS, RunState, as_state, option_flags, split_note
from jaxmdp.learning.world import World
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.graph import with_ends
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.policies import read_policies
from jaxmdp.planning.solution import SolveError
from jaxmdp.sampling.draws import as_key_data
from jaxmdp.sampling.environment import Environment
from jaxmdp.sampling.sharding import is_explicit, on_shards, sharding_of


class Outcome(NamedTuple):
    result: Any
    diagnosis: Diagnosis
    any_failed: Array
    checks: list[Any]  # whether each part of the input is valid


_NO_ACTION = (
    "There is no allowed action in {state}, and a learner needs one in every state. Forbid the actions that may lead "
    "there, and give it any action. A terminal state is worth 0, so that would reward ruin."
)


class Request(NamedTuple):
    """For keys that share one model, one policy and one log."""

    mdp: MDP
    key_data: Array
    saved: RunState | None
    length: int  # in steps, or in episodes
    due: np.ndarray  # the steps or the episodes after which to record
    settings: Settings
    is_stepwise: bool  # whether Python takes the steps, for a debugger
    will_raise: bool  # whether a failure ends the call
    num_seeds: int  # of the whole call, on one device

    @property
    def num_episodes(self) -> int | None:
        return None if self.settings.num_episodes is None else self.length

    @property
    def num_steps(self) -> np.int32:
        """Those that it is sure to take."""
        return np.int32(self.length if self.num_episodes is None else 0)

    def world(self, kind: type[World], forbidden: Any = None) -> tuple[World, Any]:
        """Also whether it is valid."""
        mdp, limit, log = self.mdp, self.settings.episode_limit, self.settings.log
        (env, discount), valid = _prepare(mdp.names, mdp, limit)
        if log is None:
            return kind(env, discount, limit, forbidden, mdp.allowed.shape), valid
        log, is_log_valid = check_log((None, None), log, mdp.allowed, mdp.terminal)
        return Replay(env, discount, None, None, mdp.allowed.shape, log), valid & is_log_valid

    def may_resume(self) -> Any:
        if self.saved is None:
            return np.True_
        passed, size = option_flags(self.settings.passed.__contains__), np.int32(self.mdp.num_states)
        return _check_state((None, None), self.saved._replace(memory=None), size, self.num_steps, passed)[1]

    def changed_options(self) -> np.int32:
        return option_flags(lambda name: getattr(self.settings, name) is not Settings._field_defaults[name])

    def has_same_steps(self) -> bool:
        if self.num_episodes is not None or self.saved is None:
            return self.num_episodes is None
        steps = self.saved.steps
        is_known = not is_traced(steps) and getattr(steps, "is_fully_addressable", True)
        return is_known and len(np.unique(jax.device_get(steps))) <= 1

    def require_episodes(self, subject: str) -> None:
        mdp = self.mdp
        ends = mdp.episodic and (is_traced(mdp.terminal) or np.any(jax.device_get(mdp.terminal)))
        if self.settings.episode_limit is None and not ends:
            raise ValueError(
                f"{subject} needs episodes that end, and this model has no terminal state. Pass episode_limit."
            )


def serve(run: Callable[[Request], Outcome], keys: Any, mdp: MDP, num_steps: Any, settings: Settings) -> Any:
    """Runs, and raises if a run has failed and that can be known."""
    if isinstance(keys, Learned | AgentRun):
        raise ValueError("To continue a run, pass its result's state in place of the keys.")
    is_stepwise = jax.config.jax_disable_jit and not is_tracing()  # type: ignore[attr-defined]
    with jax.disable_jit(False):
        key_data = saved.key if (saved := as_state(keys)) else as_key_data(keys, "keys")
        shape, sharding = key_data.shape[:-1], sharding_of(key_data)
        length, settings = _with_length(settings, num_steps, shape)
        due = record_steps(length, settings.record is not None, settings.record_every, settings.record_at)
        will_raise = bool(settings.strict) and not is_tracing()
        modes = is_stepwise, will_raise, math.prod(sharding.shard_shape(shape) if sharding else shape)

        def run_with(key_data: Array, saved: RunState | None, mdp: MDP, log: Any, policy: Any) -> Outcome:
            exploration = settings.exploration if policy is None else Behaviour(policy)
            own = settings._replace(log=log, exploration=exploration)
            request = Request(with_ends(mdp), key_data, saved, length, due, own, *modes)
            if settings.num_episodes is not None:
                request.require_episodes("num_episodes")
            return run(request)

        parts, ranks = _own_parts(mdp, settings, shape)
        depth = len(shape) if is_stepwise else max(ranks)
        arguments, ranks = (key_data, saved, *parts), (depth, depth, *ranks)

        def run_one(index: tuple[int, ...]) -> Outcome:
            try:
                return run_with(*(_element(x, index[:rank]) for x, rank in zip(arguments, ranks)))
            except ValueError as error:
                raise ValueError(f"At {key_name(index)}: {error}") from error

        if is_stepwise:
            outcome = jax.tree.map(lambda *xs: _stacked(xs, shape), *map(run_one, np.ndindex(shape)))
        else:
            outcome = _for_each_key(run_with, arguments, ranks, sharding)
        if not is_traced(outcome.any_failed) and np.any(outcome.any_failed):
            # Under `vmap` the checks could not raise, so they run again for the first key that fails one.
            for index in np.argwhere(~np.all(outcome.checks, 0))[:1] if depth else ():
                run_one(tuple(index))
            if settings.strict:
                raise SolveError(explain(outcome.diagnosis, mdp))
    return dataclasses.replace(outcome.result, record_steps=due if len(due) else None)


def _with_length(settings: Settings, num_steps: int | None, shape: tuple[int, ...]) -> tuple[int, Settings]:
    require_choice(settings.path, "path", get_args(Path))
    log, limit = settings.log, settings.episode_limit
    if log is not None:
        if settings.num_episodes is not None or limit is not None:
            raise ValueError("A log has its own episodes, so it takes no num_episodes or episode_limit.")
        log = read_log(log, shape)
        num_steps = log.states.shape[-1] if num_steps is None else num_steps
    if (num_steps is None) == (settings.num_episodes is None):
        raise TypeError("Pass either num_steps or num_episodes, to say how long to run.")
    if is_traced(limit):
        require_shape(limit := as_array(limit, "episode_limit"), "episode_limit", {"[]": ()})
    elif limit is not None:
        limit = np.int32(as_count(limit, "episode_limit"))
    count, name = (settings.num_episodes, "num_episodes") if num_steps is None else (num_steps, "num_steps")
    return as_count(count, name, 0), settings._replace(log=log, episode_limit=limit)


def _own_parts(mdp: MDP, settings: Settings, shape: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
    """The model, the log and the policy, and how many of the keys' axes lead each."""
    models = mdp.rewards.shape[:-2] if isinstance(mdp, MDP) else ()
    if models != shape[: len(models)]:
        raise ValueError(
            f"This is a batch of {models} models, and the keys have shape {shape}. To give each key its own model, "
            "their shapes must start alike. To run every key on every model, use jaxmdp.sweep or jax.vmap."
        )
    one = shapes_of(mdp, len(models)) if models else mdp
    require_model(one)
    log, policy, policy_rank = settings.log, None, 0
    if isinstance(settings.exploration, Behaviour):
        policy, _, policy_rank, _ = read_policies(one, settings.exploration.policy, shape, None, staged=False)
    return (mdp, log, policy), (len(models), 0 if log is None else log.states.ndim - 1, policy_rank)


def _for_each_key(
    run: Callable[..., Outcome], arguments: Any, ranks: tuple[int, ...], sharding: Any
) -> Outcome:
    """Maps over as many leading axes of each argument as its rank."""
    axes = list(map(range, ranks))
    mapped = over_axes(run, axes, ranks[0])
    if not ranks[0] or not is_explicit(sharding):
        return mapped(*arguments)
    # `vmap` cannot look up a table by indices whose type is sharded. Captured, this compiles once for all calls.
    local = on_shards(mapped, axes, sharding.update(spec=sharding.spec[: ranks[0]]))
    return _called(capture(lambda: local(*arguments), "The run"))


_called = compiled(lambda function: function())


def _element(tree: Any, index: tuple[int, ...]) -> Any:
    def part(x: Any) -> Array:
        return x[index] if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else jnp.asarray(np.asarray(x)[index])

    return jax.tree.map(part, tree) if index else tree


def _stacked(parts: Any, shape: tuple[int, ...]) -> Array:
    return jnp.stack(parts).reshape(shape + jnp.shape(parts[0]))


@checked
def _prepare(mdp: MDP, episode_limit: Array | None) -> tuple[tuple[Environment, Array], list[Fault]]:
    faults = [
        Fault(~mdp.valid, "The model was built from traced arrays that fail its checks."),
        Fault(~mdp.allowed.any(1), _NO_ACTION),
    ]
    if episode_limit is not None:
        faults.append(Fault(~(episode_limit >= 1), "episode_limit must be at least 1."))
    # A row that does not count may hold any discount.
    return (Environment.of(mdp), mdp.discounts.reshape(mdp.discount.shape)), faults


@checked
def _check_state(saved: RunState, size: Array, num_steps: Array, passed: Array) -> tuple[None, list[Fault]]:
    forgotten, room = split_note(saved.episode_steps)[1] & ~passed, MAX_INT32 - saved.steps.max(initial=0)
    return None, [
        Fault(
            ((saved.state < 0) | (saved.state >= size)).any(),
            "This state comes from a model with more states.",
        ),
        Fault(num_steps > room, "A run can take at most 2**31 - 1 steps in all."),
        *(
            Fault(
                (forgotten >> bit & 1 == 1).any(),
                f"This run was given {name}, which its state does not hold. Pass the same {name} to go on as "
                f"before, another to change it, or {name}={Settings._field_defaults[name]} for the default.",
            )
            for bit, name in enumerate(NOTED_OPTIONS)
        ),
    ]
