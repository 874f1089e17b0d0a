"""From a learner's arguments to its result: the checks, the start and the failure, shared by all of them."""

import dataclasses
import functools
import math
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.capture import capture
from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import take
from jaxmdp._core.inputs import as_count, as_floats, require_choice, require_shape
from jaxmdp._core.memory import require_memory
from jaxmdp._core.tracing import is_traced
from jaxmdp.learning import defaults
from jaxmdp.learning.driver import drive
from jaxmdp.learning.exploration import Behaviour, as_exploration, ignores_q_values, with_sampler
from jaxmdp.learning.greedy import greedy_policy, may_loop
from jaxmdp.learning.loop import Plan, Run, over_seeds, seed_sharding
from jaxmdp.learning.options import Path, Settings
from jaxmdp.learning.path import choose_path
from jaxmdp.learning.recording import record_steps
from jaxmdp.learning.result import Learned, LearningState, Seeds
from jaxmdp.learning.resuming import as_seeds, changed_options, resume, with_note
from jaxmdp.learning.rules import Rule
from jaxmdp.learning.schedules import as_schedule, value_at
from jaxmdp.learning.step import Agent, Learner
from jaxmdp.models.categorical import refuse_derivative
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.graph import with_ends
from jaxmdp.models.labels import axes, by_label
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.solution import SolveError
from jaxmdp.sampling.draws import stream
from jaxmdp.sampling.environment import Environment


def run_learner(
    keys: Seeds, mdp: MDP, num_steps: int, rule: Rule, settings: Settings, kind: type[Learner] = Learner
) -> Learned:
    mdp, num_steps = with_ends(mdp), as_count(num_steps, "num_steps", 0)
    require_choice(settings.path, "path", get_args(Path))
    settings = settings._replace(average=bool(settings.average))
    seeds = as_seeds(keys)
    key_data = seeds.key if isinstance(seeds, LearningState) else seeds
    sharding = seed_sharding(key_data)
    learner = _as_learner(mdp, rule, settings, kind, key_data.shape[:-1])
    # A second table is read at the first one's greedy action.
    acts_on_q_values = not ignores_q_values(learner.exploration) or rule.num_tables == 2

    shape = mdp.allowed.shape[:1] if rule.learns_state_values else mdp.allowed.shape
    table = jax.ShapeDtypeStruct(shape, mdp.dtype)
    record = None if settings.record is None else capture(settings.record, "record", table)
    due = record_steps(num_steps, record is not None, settings.record_every, settings.record_at)
    _require_room(key_data, sharding, table, rule, record, len(due), settings.average)

    name = "initial_values" if rule.learns_state_values else "initial_q_values"
    start = as_floats(by_label(settings.initial_q_values, name, *axes(mdp.allowed.shape, *mdp.names)), name)
    require_shape(start, name, {"[]": (), "[S]" if len(shape) == 1 else "[S, A]": shape})
    (learner, q), valid = _prepare(mdp.names, mdp, learner, start, np.int32(num_steps))
    if acts_on_q_values and is_traced((learner, q, seeds)):
        learner, q, seeds = jax.tree.map(_without_derivative, (learner, q, seeds))
    plan = Plan(learner, record, due)
    run = _start(plan, q, key_data, settings.average, sharding)
    path, checks = choose_path(settings.path, learner, run.state), [valid]
    if isinstance(seeds, LearningState):
        state, resumable = resume(seeds, run.state, learner.exploration, num_steps, settings)
        run, checks = run._replace(state=state), [valid, resumable]

    run = drive(plan, run, num_steps, path=path, sharding=sharding, progress=settings.progress)
    shared = learner, q, mdp if may_loop(mdp) else None, changed_options(settings), checks
    fields, episode_steps, sound = _finish(shared, run, sharding)
    if not is_traced(sound) and not sound:
        raise SolveError(
            "Learning gave numbers that are not finite. The step size may be too large or the rewards may "
            "overflow; a rule may have used a forbidden action's -inf; or a simulator may have returned NaN "
            "or a next state that is out of range."
        )
    fields["record_steps"] = due
    if not len(due):
        # Orbax cannot save an empty array.
        fields |= dict.fromkeys(["records", "reward_curve", "record_steps"])
    # A failed run's total reward is NaN, so it cannot be continued as if it had worked.
    agent = run.state.agent._replace(collected=fields["total_reward"], episode_steps=episode_steps)
    return Learned(**fields, state=run.state._replace(agent=agent), path=path)


def _without_derivative(x: Any) -> Any:
    if not isinstance(x, jax.core.Tracer) or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    advice = (
        "Use finite differences over many seeds, or actions that ignore the Q-values: exploration=1.0, "
        "behaviour(policy) or synchronous_q_learning, with one table."
    )
    return refuse_derivative(x, "anything that moves the Q-values on which a learner acts", advice)


def _as_learner(
    mdp: MDP, rule: Rule, settings: Settings, kind: type[Learner], seeds: tuple[int, ...]
) -> Learner:
    """Without its environment, which takes a compiled call to build."""
    step_size, exploration, limit = settings.step_size, settings.exploration, settings.episode_limit
    if step_size is not None:
        step_size = as_schedule(step_size, "step_size", mdp.dtype)
    if exploration is None:
        exploration = defaults.exploration(mdp, rule)
    if limit is not None and not is_traced(limit):
        limit = np.int32(as_count(limit, "episode_limit"))
    parts: Any = None, mdp.discount, rule, step_size, as_exploration(exploration, mdp, seeds), limit
    return kind(*parts)


def _require_room(
    key_data: Any, sharding: Any, table: Any, rule: Rule, record: Any, count: int, average: bool
) -> None:
    shape = key_data.shape[:-1]
    num_seeds = math.prod(shape if sharding is None else sharding.shard_shape(shape))
    recorded = table.dtype.itemsize + (0 if record is None else record.output_bytes)
    tables = rule.num_tables * table.size * (4 + table.dtype.itemsize * (2 if average else 1))
    # Four copies can be alive at once: the start, a segment's input and output, and the result.
    require_memory(
        4 * num_seeds * (tables + count * recorded),
        f"Learning {table.size:,} values and keeping {count:,} records for each of {num_seeds:,} seeds",
        "Run fewer seeds at a time, or record less.",
    )


@checked
def _prepare(mdp: MDP, learner: Learner, start: Array, num_steps: Array) -> tuple[Any, list[Fault]]:
    """The learner, complete, and the table that every seed starts from."""
    step_size = defaults.step_size(mdp) if learner.step_size is None else learner.step_size
    env, exploration = Environment.of(mdp), with_sampler(learner.exploration)
    learner = dataclasses.replace(learner, env=env, step_size=step_size, exploration=exploration)

    allowed = mdp.allowed
    if learner.rule.learns_state_values:
        allowed, start = jnp.ones((mdp.num_states, 1), bool), start.reshape(-1, 1)
    q = jnp.where(allowed, jnp.where(mdp.terminal[:, None], 0, start.astype(mdp.dtype)), -jnp.inf)
    first = value_at(step_size, jnp.int32(0), mdp.dtype)
    # A schedule may exceed 1, so that users can study what breaks convergence.
    ceiling = jnp.finfo(mdp.dtype).max if callable(step_size) else 1
    faults = [
        Fault(~mdp.valid, "The model was built from traced arrays that fail its checks."),
        Fault(allowed & ~jnp.isfinite(q), "The initial value of {state}, {action} is {0}.", (q,)),
        Fault(
            ~((first >= 0) & (first <= ceiling)),
            "step_size must be from 0 to 1, and on the first visit, numbered 0, it is {0}.",
            (first,),
        ),
        *exploration.faults(jnp.int32(0), mdp.dtype),
        *exploration.faults(num_steps, mdp.dtype),
    ]
    if learner.episode_limit is not None:
        faults.append(Fault(~(learner.episode_limit >= 1), "episode_limit must be at least 1."))
    return (learner, jnp.tile(q, (learner.rule.num_tables, 1))), faults


@functools.partial(compiled, static_argnums=(3, 4))
def _start(plan: Plan, q: Array, key_data: Array, average: bool, sharding: Any) -> Run:
    def start(shared: tuple[Plan, Array], own: tuple[Array, Array]) -> Run:
        (plan, q), (key_data, seed) = shared, own
        key, zero, none = stream(key_data), jnp.zeros((), q.dtype), jnp.int32(0)
        visits = jnp.zeros(q.shape, jnp.int32)
        agent = Agent(q, visits, q if average else None, *plan.learner.begin(key, q, seed), none, zero, zero)
        seen = jax.eval_shape(plan.observe, agent)
        records = jax.tree.map(lambda x: jnp.zeros((len(plan.record_steps), *x.shape), x.dtype), seen)
        return Run(LearningState(jnp.stack(key), none, agent), records, seed)

    # Adding to zeros like the keys gives the indices the keys' sharding.
    zeros = jnp.zeros_like(key_data[..., 0], jnp.int32)
    seeds = zeros + jnp.arange(zeros.size, dtype=jnp.int32).reshape(zeros.shape)
    return over_seeds(jax.vmap(start, (None, 0)), (plan, q), (key_data, seeds), zeros.ndim, sharding)


@functools.partial(compiled, static_argnums=2)
def _finish(shared: Any, run: Run, sharding: Any) -> tuple[dict[str, Any], Array, Array]:
    """The result's fields, `episode_steps` as the state keeps it, and whether every seed is sound."""

    def finish(shared: Any, run: Run) -> tuple[dict[str, Any], Array, Array]:
        (learner, start, mdp, options, checks), agent = shared, run.state.agent
        valid = jnp.array(checks).all()
        if isinstance(learner.exploration, Behaviour):
            policy_valid = learner.exploration.valid
            valid &= take(policy_valid, run.seed) if policy_valid.ndim else policy_valid
        sound = valid & jnp.isfinite(agent.collected) & (jnp.isfinite(agent.q) | (start == -jnp.inf)).all()

        def nan_unless(condition: Array, x: Array) -> Array:
            # A product, unlike `where`, also makes the derivative NaN.
            inexact = jnp.issubdtype(x.dtype, jnp.floating)
            return x * jnp.where(condition, 1, jnp.nan).astype(x.dtype) if inexact else x

        estimate = nan_unless(sound, learner.estimate(agent))
        fields: dict[str, Any] = {"q_values": None, "values": estimate, "policy": None}
        if estimate.ndim == 2:
            policy = jnp.where(sound, greedy_policy(estimate, mdp), -1)
            fields = {"q_values": estimate, "values": nan_unless(sound, estimate.max(1)), "policy": policy}
        # A run that diverged keeps the records from before it did.
        fields["records"], fields["reward_curve"] = jax.tree.map(lambda x: nan_unless(valid, x), run.records)
        fields["visits"] = agent.visits.reshape(-1, *estimate.shape).sum(0, jnp.int32)
        fields["total_reward"] = nan_unless(sound, agent.collected)
        return fields, with_note(agent.episode_steps, options), sound

    *results, sound = over_seeds(jax.vmap(finish, (None, 0)), shared, run, run.state.steps.ndim, sharding)
    return *results, sound.all()
