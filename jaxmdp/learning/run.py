"""From a learner's arguments to its result: the checks, the start and the failure, shared by all of them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.arrays import MAX_INT32, is_traced
from jaxmdp.capture import capture
from jaxmdp.inputs import as_count, as_floats, require_choice, require_shape
from jaxmdp.learning import defaults
from jaxmdp.learning.driver import drive
from jaxmdp.learning.exploration import Boltzmann, as_exploration, prepared
from jaxmdp.learning.loop import Plan, Run, over_seeds, seed_sharding
from jaxmdp.learning.path import PATHS, choose_path
from jaxmdp.learning.recording import record_steps
from jaxmdp.learning.result import Learned, LearningState
from jaxmdp.learning.rules import Rule
from jaxmdp.learning.schedules import as_schedule, value_at
from jaxmdp.learning.step import Agent, Learner
from jaxmdp.memory import require_memory
from jaxmdp.models.categorical import refuse_derivative
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.graph import with_ends
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.solution import SolveError
from jaxmdp.sampling.draws import as_key_data, stream
from jaxmdp.sampling.world import World


class Options(NamedTuple):
    """The keyword arguments of every learner. `q_learning` describes them."""

    step_size: Any = None
    exploration: Any = None
    initial_q_values: Any = 0.0
    episode_limit: Any = None
    average: bool = False
    record: Callable[[Array], Any] | None = None
    record_every: int | None = None
    record_at: Any = None
    progress: bool = False
    path: str = "auto"

    @classmethod
    def of(cls, given: dict[str, Any], **fixed: Any) -> "Options":
        """`fixed` holds those that this learner sets itself."""
        known = [name for name in cls._fields if name not in fixed]
        for name in given.keys() - known:
            raise TypeError(f"This learner has no option {name!r}. Its options are {', '.join(known)}.")
        return cls(**given, **fixed)


def run_learner(
    keys: Any, mdp: MDP, num_steps: int, rule: Rule, options: Options, kind: type[Learner] = Learner
) -> Learned:
    mdp, num_steps = with_ends(mdp), as_count(num_steps, "num_steps", 0)
    require_choice(options.path, "path", PATHS)
    seeds = _as_seeds(keys)
    key_data = seeds.key if isinstance(seeds, LearningState) else seeds
    sharding = seed_sharding(key_data)
    learner = _as_learner(mdp, rule, options, kind)

    shape = mdp.allowed.shape[:1] if rule.learns_state_values else mdp.allowed.shape
    table = jax.ShapeDtypeStruct(shape, mdp.dtype)
    record = None if options.record is None else capture(options.record, "record", table)
    marks = record_steps(num_steps, record is not None, options.record_every, options.record_at)
    _require_room(key_data, sharding, table, rule, record, len(marks), options.average)

    name = "initial_values" if rule.learns_state_values else "initial_q_values"
    start = as_floats(options.initial_q_values, name)
    require_shape(start, name, {"[]": (), "[S]" if len(shape) == 1 else "[S, A]": shape})
    (learner, q), valid = _prepare(mdp.names, mdp, learner, start, np.int32(num_steps))
    plan = Plan(learner, record, marks)
    run = _start(plan, q, key_data, bool(options.average), sharding)
    checks = [valid]
    if isinstance(seeds, LearningState):
        state, resumable = _resume(seeds, run.state, q, num_steps)
        run, checks = run._replace(state=state), [valid, resumable]

    path = choose_path(options.path, learner, run.state)
    run = drive(plan, run, num_steps, path=path, sharding=sharding, progress=options.progress)
    fields, sound = _finish(learner, q, run, checks, sharding)
    if not is_traced(sound) and not sound:
        raise SolveError(
            "Learning gave numbers that are not finite. The step size may be too large or the rewards may "
            "overflow; a rule may have used a forbidden action's -inf; or a simulator may have returned NaN "
            "or a next state that is out of range."
        )
    # With its reward spoilt, a failed run cannot be continued as if it had worked.
    state = run.state._replace(agent=run.state.agent._replace(collected=fields["total_reward"]))
    return Learned(**fields, record_steps=marks, state=state, path=path)


def _as_seeds(keys: Any) -> LearningState | Array:
    # Restored without a target, a saved state comes back as dictionaries.
    if isinstance(keys, dict) and keys.keys() == set(LearningState._fields):
        return LearningState(keys["key"], keys["steps"], Agent(**keys["agent"]))
    if isinstance(keys, Learned):
        raise ValueError("To continue a run, pass its result's state in place of the keys.")
    return keys if isinstance(keys, LearningState) else as_key_data(keys, "keys")


def _as_learner(mdp: MDP, rule: Rule, options: Options, kind: type[Learner]) -> Learner:
    """Without its world, which takes a compiled call to build."""
    step_size = None if options.step_size is None else as_schedule(options.step_size, "step_size", mdp.dtype)
    exploration = options.exploration
    if exploration is None:
        exploration = defaults.exploration(mdp, rule)
    limit = options.episode_limit
    if limit is not None and not is_traced(limit):
        limit = np.int32(as_count(limit, "episode_limit"))
    parts: Any = None, mdp.discount, rule, step_size, as_exploration(exploration, mdp), limit
    return kind(*parts)


def _require_room(
    key_data: Any, sharding: Any, table: Any, rule: Rule, record: Any, count: int, average: bool
) -> None:
    shape = key_data.shape[:-1]
    num_seeds = math.prod(shape if sharding is None else sharding.shard_shape(shape))
    recorded = table.dtype.itemsize + (0 if record is None else record.output_bytes)
    tables = rule.num_tables * table.size * (4 + table.dtype.itemsize * (2 if average else 1))
    # The start, a stretch's input and output, and the result can all be alive at once.
    require_memory(
        4 * num_seeds * (tables + count * recorded),
        f"Learning {table.size:,} values and keeping {count:,} records for each of {num_seeds:,} seeds",
        "Run fewer seeds at a time, or record less.",
    )


@checked
def _prepare(mdp: MDP, learner: Learner, start: Array, num_steps: Array) -> tuple[Any, list[Fault]]:
    """The learner, complete, and the table that every seed starts from."""
    step_size = defaults.step_size(mdp) if learner.step_size is None else learner.step_size
    world, exploration = World.of(mdp), prepared(learner.exploration)
    learner = dataclasses.replace(learner, world=world, step_size=step_size, exploration=exploration)

    allowed = mdp.allowed
    if learner.rule.learns_state_values:
        allowed, start = jnp.ones((mdp.num_states, 1), bool), start[..., None]
    q = jnp.where(allowed, jnp.where(mdp.terminal[:, None], 0, start.astype(mdp.dtype)), -jnp.inf)
    first = value_at(step_size, jnp.int32(0), mdp.dtype)
    # A schedule may overshoot: that is one of the ways to study the convergence conditions.
    ceiling = jnp.finfo(mdp.dtype).max if callable(step_size) else 1
    faults = [
        Fault(~mdp.valid, "The model was built from traced arrays that fail its checks."),
        Fault(allowed & ~jnp.isfinite(q), "The initial value of {state}, {action} is {0}.", (q,)),
        Fault(
            ~((first >= 0) & (first <= ceiling)),
            "step_size must be from 0 to 1, and on the first visit, numbered 0, it is {0}.",
            (first,),
        ),
        *exploration.faults(jnp.int32(0), num_steps, mdp.dtype),
    ]
    if learner.episode_limit is not None:
        faults.append(Fault(~(learner.episode_limit >= 1), "episode_limit must be at least 1."))
    if isinstance(exploration, Boltzmann):
        subject = "anything that moves the probabilities of Boltzmann exploration"
        learner, q = jax.tree.map(lambda x: refuse_derivative(x, subject), (learner, q))
    return (learner, jnp.tile(q, (learner.rule.num_tables, 1))), faults


@functools.partial(jax.jit, static_argnums=(3, 4))
def _start(plan: Plan, q: Array, key_data: Array, average: bool, sharding: Any) -> Run:
    def start(shared: tuple[Plan, Array], key_data: Array) -> Run:
        plan, q = shared
        key, zero, none = stream(key_data), jnp.zeros((), q.dtype), jnp.int32(0)
        visits = jnp.zeros(q.shape, jnp.int32)
        agent = Agent(q, visits, q if average else None, *plan.learner.begin(key, q), none, zero, zero)
        seen = jax.eval_shape(plan.observe, agent)
        records = jax.tree.map(lambda x: jnp.zeros((len(plan.record_steps), *x.shape), x.dtype), seen)
        return Run(LearningState(jnp.stack(key), none, agent), records)

    return over_seeds(jax.vmap(start, (None, 0)), (plan, q), key_data, key_data.ndim - 1, sharding)


def _resume(
    saved: LearningState, fresh: LearningState, q: Array, num_steps: int
) -> tuple[LearningState, Array]:
    if jax.tree.map(jnp.shape, saved) != jax.tree.map(jnp.shape, fresh):
        raise ValueError(
            "This state comes from another kind of run. Continue it with the same learner, the same setting "
            "of average, and a model of the same size."
        )
    state = jax.tree.map(lambda x, like: x.astype(like.dtype), saved, fresh)
    return state, _check_saved((None, None), state, q, np.int32(num_steps))[1]


@checked
def _check_saved(state: LearningState, q: Array, num_steps: Array) -> tuple[None, list[Fault]]:
    other_actions = ((state.agent.q == -jnp.inf) != (q == -jnp.inf)).any()
    return None, [
        Fault(other_actions, "This state comes from a model that allows other actions."),
        Fault((state.steps > MAX_INT32 - num_steps).any(), "A run can take at most 2**31 - 1 steps in all."),
    ]


@functools.partial(jax.jit, static_argnums=4)
def _finish(
    learner: Learner, start: Array, run: Run, valid: Any, sharding: Any
) -> tuple[dict[str, Any], Array]:
    def finish(shared: tuple[Learner, Array, Array], run: Run) -> tuple[dict[str, Any], Array]:
        (learner, start, valid), agent = shared, run.state.agent
        sound = valid & jnp.isfinite(agent.collected) & (jnp.isfinite(agent.q) | (start == -jnp.inf)).all()

        def spoil(x: Array, where: Array = sound) -> Array:
            return (
                x * jnp.where(where, 1, jnp.nan).astype(x.dtype)
                if jnp.issubdtype(x.dtype, jnp.floating)
                else x
            )

        estimate = spoil(learner.estimate(agent))
        fields: dict[str, Any] = {"q_values": None, "values": estimate, "policy": None}
        if estimate.ndim == 2:
            policy = jnp.where(sound, jax.lax.argmax(estimate, 1, jnp.int32), -1)
            fields = {"q_values": estimate, "values": spoil(estimate.max(1)), "policy": policy}
        # A run that diverged keeps the records from before it did.
        fields["records"], fields["reward_curve"] = jax.tree.map(lambda x: spoil(x, valid), run.records)
        fields["visits"] = agent.visits.reshape(-1, *estimate.shape).sum(0, jnp.int32)
        fields["total_reward"] = spoil(agent.collected)
        return fields, sound

    shared = learner, start, jnp.array(valid).all()
    fields, sound = over_seeds(jax.vmap(finish, (None, 0)), shared, run, run.state.steps.ndim, sharding)
    return fields, sound.all()
