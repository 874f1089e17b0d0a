"""From a process to its results: the length, the start, the records and the failure, shared by every agent."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.capture import capture
from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import MAX_INT32
from jaxmdp._core.inputs import as_array, as_count, require_choice, require_shape
from jaxmdp._core.memory import require_memory
from jaxmdp._core.tracing import is_traced
from jaxmdp.learning.agent import LoopAgent
from jaxmdp.learning.driver import drive
from jaxmdp.learning.loop import Plan, Run, over_seeds, seed_sharding
from jaxmdp.learning.options import Path, Settings
from jaxmdp.learning.path import choose_path
from jaxmdp.learning.process import Clock, Process
from jaxmdp.learning.recording import record_steps
from jaxmdp.learning.replay import Replay, as_log
from jaxmdp.learning.result import RunState
from jaxmdp.learning.resuming import as_seeds, changed_options, resume, state_of
from jaxmdp.learning.stepping import Seeds
from jaxmdp.models.checks import Fault, label
from jaxmdp.models.graph import with_ends
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.solution import SolveError
from jaxmdp.sampling.draws import stream
from jaxmdp.sampling.environment import Environment
from jaxmdp.sampling.simulate import Trajectory

# From the agent, something shared, one seed's memory and whether that is sound, to more fields of the result.
Describe = Callable[[Any, Any, Any, Array], dict[str, Any]]


class Request(NamedTuple):
    """A call's arguments, checked as far as they do not depend on the agent."""

    mdp: MDP
    key_data: Array
    saved: RunState | None
    length: int  # in steps, or in episodes
    log: Trajectory | None
    log_valid: Any
    settings: Settings

    @classmethod
    def of(cls, keys: Any, mdp: MDP, num_steps: int | None, settings: Settings) -> "Request":
        require_model(mdp)
        require_choice(settings.path, "path", get_args(Path))
        mdp, (key_data, saved) = with_ends(mdp), as_seeds(keys)
        log, limit = None, settings.episode_limit
        log_valid: Any = np.True_
        if settings.log is not None:
            if settings.num_episodes is not None or limit is not None:
                raise ValueError("A log has its own episodes, so it takes no num_episodes or episode_limit.")
            log, log_valid = as_log(settings.log, mdp, key_data.shape[:-1])
            num_steps = log.states.shape[-1] if num_steps is None else num_steps
        if (num_steps is None) == (settings.num_episodes is None):
            raise TypeError("Pass either num_steps or num_episodes, to say how long to run.")
        if num_steps is not None:
            count = as_count(num_steps, "num_steps", 0)
        else:
            count = as_count(settings.num_episodes, "num_episodes", 0)
            require_episodes(mdp, settings, "num_episodes")
        if limit is not None and is_traced(limit):
            require_shape(limit := as_array(limit, "episode_limit"), "episode_limit", {"[]": ()})
        elif limit is not None:
            limit = np.int32(as_count(limit, "episode_limit"))
        return cls(mdp, key_data, saved, count, log, log_valid, settings._replace(episode_limit=limit))

    @property
    def num_episodes(self) -> int | None:
        return None if self.settings.num_episodes is None else self.length

    def process(self, agent: LoopAgent | None, kind: type[Process] = Process) -> Process:
        """Without its environment, which `completed` adds in a compiled call."""
        parts: Any = agent, None, self.mdp.discount, self.settings.episode_limit, None, self.mdp.allowed.shape
        return kind(*parts) if self.log is None else Replay(*parts, self.log)  # type: ignore[call-arg]


def require_episodes(mdp: MDP, settings: Settings, subject: str) -> None:
    if settings.episode_limit is None and not (
        mdp.episodic and (is_traced(mdp.terminal) or np.any(jax.device_get(mdp.terminal)))
    ):
        raise ValueError(
            f"{subject} needs episodes that end, and this model has no terminal state. Pass episode_limit."
        )


def completed(process: Process, mdp: MDP) -> tuple[Process, list[Fault]]:
    faults = [Fault(~mdp.valid, "The model was built from traced arrays that fail its checks.")]
    if process.episode_limit is not None:
        faults.append(Fault(~(process.episode_limit >= 1), "episode_limit must be at least 1."))
    # A row that does not count may hold any discount.
    discount = mdp.discounts.reshape(mdp.discount.shape)
    return dataclasses.replace(process, env=Environment.of(mdp), discount=discount), faults


def run_process(
    request: Request, process: Process, checks: list[Any], describe: Describe, context: Any = None
) -> dict[str, Any]:
    """The fields of the result. Each check is one flag for all seeds, or a flat array with one for each."""
    key_data, settings = request.key_data, request.settings
    sharding, (memory, view) = seed_sharding(key_data), _memory_shapes(process)
    record = None if settings.record is None else capture(settings.record, "record", view)
    due = record_steps(request.length, record is not None, settings.record_every, settings.record_at)
    _require_room(request, sharding, memory, record, len(due))

    plan, checks = Plan(process, record, due), [*checks, request.log_valid]
    run = _start(plan, key_data, request.num_episodes, sharding)
    path = choose_path(settings.path, process, run.seeds)
    if request.saved is not None:
        num_steps = request.length if request.num_episodes is None else 0
        seeds, resumable = resume(request.saved, run.seeds, process, num_steps, settings)
        run, checks = run._replace(seeds=seeds), [*checks, resumable]

    run = drive(plan, run, request.length, path=path, sharding=sharding, progress=settings.progress)
    shared = process, context, changed_options(settings), checks
    fields, sound = _finish(shared, run, describe, request.num_episodes, sharding)
    if not is_traced(sound) and not sound:
        raise SolveError(_explain(request, process, run.seeds))
    fields |= {"record_steps": due, "path": path}
    # Orbax cannot save an empty array.
    return fields if len(due) else fields | dict.fromkeys(["records", "reward_curve", "record_steps"])


def _memory_shapes(process: Process) -> tuple[Any, Any]:
    """One seed's memory, and what `record` is given."""
    return _first_memory.eval_shape(process)


@jax.jit
def _first_memory(process: Process) -> tuple[Any, Any]:
    memory = process.first_memory(Clock((jnp.uint32(0), jnp.uint32(0)), jnp.int32(0), jnp.int32(0)))
    return memory, process.agent.view(memory)


def _require_room(request: Request, sharding: Any, memory: Any, record: Any, count: int) -> None:
    shape, number = request.key_data.shape[:-1], request.mdp.dtype.itemsize
    num_seeds = math.prod(shape if sharding is None else sharding.shard_shape(shape))
    recorded = count * (number + (0 if record is None else record.output_bytes))
    held, episodes = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(memory)),
        request.num_episodes or 0,
    )
    # Four copies can be alive at once: the start, a segment's input and output, and the result.
    require_memory(
        4 * num_seeds * (held + recorded + episodes * (4 + number)),
        f"Keeping {held:,} bytes, {count:,} records and {episodes:,} episodes for each of {num_seeds:,} seeds",
        "Run fewer seeds at a time, or record less.",
    )


@functools.partial(compiled, static_argnums=(2, 3))
def _start(plan: Plan, key_data: Array, num_episodes: int | None, sharding: Any) -> Run:
    def start(plan: Plan, own: tuple[Array, Array]) -> Run:
        key, index = stream(own[0]), own[1]
        carry = plan.process.begin(Clock(key, jnp.int32(0), index), num_episodes)
        seen = jax.eval_shape(plan.observe, carry)
        records = jax.tree.map(lambda x: jnp.zeros((len(plan.due), *x.shape), x.dtype), seen)
        return Run(Seeds(jnp.stack(key), index, carry), records)

    # Adding to zeros like the keys gives the indices the keys' sharding.
    zeros = jnp.zeros_like(key_data[..., 0], jnp.int32)
    indices = zeros + jnp.arange(zeros.size, dtype=jnp.int32).reshape(zeros.shape)
    return over_seeds(jax.vmap(start, (None, 0)), plan, (key_data, indices), zeros.ndim, sharding)


def nan_unless(condition: Array, tree: Any) -> Any:
    def spoil(x: Array) -> Array:
        # A product, unlike `where`, also makes the derivative NaN.
        inexact = jnp.issubdtype(x.dtype, jnp.floating)
        return x * jnp.where(condition, 1, jnp.nan).astype(x.dtype) if inexact else x

    return jax.tree.map(spoil, tree)


@functools.partial(compiled, static_argnums=(2, 3, 4))
def _finish(
    shared: Any, run: Run, describe: Describe, num_episodes: int | None, sharding: Any
) -> tuple[dict[str, Any], Array]:
    """The result's fields, and whether every seed is sound."""

    def finish(shared: Any, run: Run) -> tuple[dict[str, Any], Array]:
        (process, context, options, checks), seeds, carry = shared, run.seeds, run.seeds.carry
        valid = jnp.array([x[seeds.number] if x.ndim else x for x in checks]).all() & process.acts_well(carry)
        if num_episodes is not None and carry.episodes is not None:
            valid &= carry.episodes.finished >= num_episodes
        first = process.first_memory(seeds.clock(carry.steps))
        sound = (
            valid & jnp.isfinite(carry.collected) & process.agent.is_sound(carry.memory, first, carry.steps)
        )

        fields = describe(process.agent, context, carry.memory, sound)
        # A run that diverged keeps the records from before it did.
        fields["records"], fields["reward_curve"] = nan_unless(valid, run.records)
        fields["total_reward"] = nan_unless(sound, carry.collected)
        fields["episode_returns"] = fields["episode_lengths"] = None
        if carry.episodes is not None:
            fields["episode_returns"] = nan_unless(sound, carry.episodes.returns[:num_episodes])
            fields["episode_lengths"] = jnp.where(sound, carry.episodes.lengths[:num_episodes], -1)
        # A failed run's total reward is NaN, so it cannot be continued as if it had worked.
        fields["state"] = state_of(seeds, process, options)._replace(collected=fields["total_reward"])
        return fields, sound

    fields, sound = over_seeds(jax.vmap(finish, (None, 0)), shared, run, len(run.shape), sharding)
    return fields, sound.all()


def _explain(request: Request, process: Process, seeds: Seeds) -> str:
    """Why a run failed."""
    carry, (states, actions) = seeds.carry._replace(memory=None), request.mdp.names
    # Another process may hold some of the seeds.
    if carry.steps.is_fully_addressable:
        carry = jax.tree.map(
            lambda x: np.reshape(x, (-1, *x.shape[carry.steps.ndim :])), jax.device_get(carry)
        )
        bad = ~np.asarray(jax.vmap(process.acts_well)(carry))
        if bad.any():
            seed, size = int(bad.argmax()), request.mdp.num_actions
            action, place = int(carry.action[seed]), label("state", int(carry.state[seed]), states)
            if 0 <= action < size:
                return f"At key {seed}, act chose {label('action', action, actions)} in {place}, which forbids it."
            return (
                f"At key {seed}, act chose action {action} in {place}, but the actions are 0 to {size - 1}."
            )
        endless = (carry.episode_steps >= process.longest_episode) & np.isfinite(carry.collected)
        if carry.episodes is not None and endless.any():
            seed = int(endless.argmax())
            return (
                f"At key {seed}, an episode had not ended after {process.longest_episode:,} steps, and was in "
                f"{label('state', int(carry.state[seed]), states)}. The agent may be stuck or have diverged, or no "
                "terminal state may be within reach. To cut episodes short or allow longer ones, pass episode_limit."
            )
        if carry.episodes is not None and (carry.steps == MAX_INT32).any():
            return "A run can take at most 2**31 - 1 steps in all, and these episodes need more."
    return (
        "Learning gave numbers that are not finite. The step size may be too large, the rewards may overflow or a "
        "schedule may have left its range; an update may have used a forbidden action's -inf; or a simulator may "
        "have returned NaN or a next state that is out of range."
    )
