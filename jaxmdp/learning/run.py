"""From a built-in learner's arguments to its result."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.inputs import as_floats, require_shape
from jaxmdp._core.tracing import is_traced
from jaxmdp.learning.agents.tabular import Learner, Tables
from jaxmdp.learning.derivatives import without_derivative
from jaxmdp.learning.exploration import as_exploration, ignores_q_values, policy_validity, with_sampler
from jaxmdp.learning.greedy import greedy_policy, may_loop
from jaxmdp.learning.options import Settings
from jaxmdp.learning.process import Process
from jaxmdp.learning.result import Learned, Seeds
from jaxmdp.learning.resuming import as_learning_state
from jaxmdp.learning.runner import Request, completed, nan_unless, run_process
from jaxmdp.learning.schedules import as_schedule
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.labels import axes, by_label
from jaxmdp.models.mdp import MDP


def run_learner(
    keys: Seeds, mdp: MDP, num_steps: int | None, learner: Learner, settings: Settings
) -> Learned:
    """`learner` comes from `Learner.of`, and holds only its own fields."""
    request = Request.of(keys, mdp, num_steps, settings._replace(average=bool(settings.average)))
    mdp, reads_next_action = request.mdp, learner.is_on_policy
    if request.log is not None and settings.exploration is not None and not reads_next_action:
        raise ValueError("A log decides the actions, so this learner would not use exploration.")
    learner = _with_settings(learner, request)
    num_steps = request.length if request.num_episodes is None else 0
    process, valid = _prepare(mdp.names, mdp, request.process(learner, learner.process), np.int32(num_steps))

    fixed_actions = ignores_q_values(learner.exploration) or (
        request.log is not None and not reads_next_action
    )
    if (learner.target_jumps or not fixed_actions) and is_traced((process, request.saved)):
        process, saved = jax.tree.map(without_derivative, (process, request.saved))
        request = request._replace(saved=saved)
    fields = run_process(
        request,
        process,
        [valid, policy_validity(learner.exploration)],
        _describe,
        mdp if may_loop(mdp) else None,
    )
    fields["state"] = as_learning_state(fields["state"])
    return Learned(**fields)


def _with_settings(learner: Learner, request: Request) -> Learner:
    mdp, settings = request.mdp, request.settings
    by_state = learner.learns_state_values
    name, shape = (
        ("initial_values", mdp.allowed.shape[:1]) if by_state else ("initial_q_values", mdp.allowed.shape)
    )
    start = as_floats(by_label(settings.initial_q_values, name, *axes(mdp.allowed.shape, *mdp.names)), name)
    require_shape(start, name, {"[]": (), "[S]" if by_state else "[S, A]": shape})
    step_size, exploration = settings.step_size, settings.exploration
    if step_size is not None:
        step_size = as_schedule(step_size, "step_size", mdp.dtype)
    if exploration is None:
        exploration = learner.default_exploration(mdp)
    return dataclasses.replace(
        learner,
        start=start,
        step_size=step_size,
        exploration=as_exploration(exploration, mdp, request.key_data.shape[:-1]),
        averages=settings.average,
    )


@checked
def _prepare(mdp: MDP, process: Process, num_steps: Array) -> tuple[Process, list[Fault]]:
    """Completes the process and its learner."""
    (process, faults), learner = completed(process, mdp), process.agent
    assert isinstance(learner, Learner)
    allowed, start = mdp.allowed, learner.start
    if learner.learns_state_values:
        allowed, start = jnp.ones((mdp.num_states, 1), bool), start.reshape(-1, 1)
    q = jnp.where(allowed, jnp.where(mdp.terminal[:, None], 0, start.astype(mdp.dtype)), -jnp.inf)
    learner = dataclasses.replace(
        learner,
        start=jnp.tile(q, (learner.num_tables, 1)),
        step_size=learner.default_step_size(mdp) if learner.step_size is None else learner.step_size,
        exploration=with_sampler(learner.exploration),
    )
    first = learner.rate(jnp.int32(1))
    # A schedule may exceed 1, so that users can study what breaks convergence.
    ceiling = jnp.finfo(mdp.dtype).max if callable(learner.step_size) else 1
    return dataclasses.replace(process, agent=learner), [
        *faults,
        Fault(allowed & ~jnp.isfinite(q), "The initial value of {state}, {action} is {0}.", (q,)),
        Fault(
            ~((first >= 0) & (first <= ceiling)),
            "step_size must be from 0 to 1, and on the first visit, numbered 0, it is {0}.",
            (first,),
        ),
        *learner.exploration.faults(jnp.int32(0), mdp.dtype),
        *learner.exploration.faults(num_steps, mdp.dtype),
        *learner.faults(),
    ]


def _describe(learner: Learner, mdp: MDP | None, memory: Tables, sound: Array) -> dict[str, Any]:
    estimate = nan_unless(sound, learner.view(memory))
    fields: dict[str, Any] = {"q_values": None, "values": estimate, "policy": None}
    if estimate.ndim == 2:
        policy = jnp.where(sound, greedy_policy(estimate, mdp), -1)
        fields = {"q_values": estimate, "values": nan_unless(sound, estimate.max(1)), "policy": policy}
    return fields | {"visits": memory.visits.reshape(-1, *estimate.shape).sum(0, jnp.int32)}
