"""Running an agent of the user's own."""

import dataclasses
from typing import Any, Unpack

import jax
import numpy as np
from jax import Array

from jaxmdp._core.tracing import is_traced
from jaxmdp.learning.agent import Agent, CapturedAgent, Memory
from jaxmdp.learning.derivatives import without_derivative
from jaxmdp.learning.options import AgentOptions, Settings, lists_options
from jaxmdp.learning.result import AgentRun, Seeds
from jaxmdp.learning.runner import Request, completed, nan_unless, run_process
from jaxmdp.models.checks import checked
from jaxmdp.models.mdp import MDP


@lists_options
def run_agent(
    keys: Seeds, mdp: MDP, agent: Agent[Memory], num_steps: int | None = None, **options: Unpack[AgentOptions]
) -> AgentRun:
    """Lets an agent act in a model and update its memory, once for each key.

    `record` is a function of the memory. The other options are those of `q_learning`. The numbers that the agent's
    functions close over may be traced, so `sweep` can vary them.

    Raises:
        SolveError: If the agent takes a forbidden action or one that is out of range, if NaN appears in its memory,
            or if an episode does not end. Under `jit` or `vmap`, that seed's results are NaN.

    Examples:
        >>> counter = jaxmdp.Agent(
        ...     init=lambda key: np.zeros(6, int),
        ...     act=lambda memory, key, state: jax.random.randint(key, (), 0, 4),
        ...     update=lambda memory, key, experience: memory.at[experience.state].add(1),
        ... )
        >>> robot = jaxmdp.problems.transport_robot()
        >>> int(jaxmdp.run_agent(jax.random.key(0), robot, counter, 100).memory.sum())
        100
    """
    request = Request.of(keys, mdp, num_steps, Settings.of(run_agent, options))
    mdp, captured = request.mdp, CapturedAgent.of(agent, request.mdp.dtype)
    if request.log is None and is_traced((captured, mdp, request.saved)):
        request, captured = _guard_actions(request, captured)
    forbids = is_traced(mdp.allowed) or not np.all(jax.device_get(mdp.allowed))
    # The agent joins later, so that a new one does not compile this again.
    process, valid = _prepare(mdp.names, request.process(None), request.mdp)
    forbidden: Any = ~mdp.allowed if forbids else np.False_
    process = dataclasses.replace(process, agent=captured, forbidden=forbidden)
    return AgentRun(**run_process(request, process, [valid], _describe))


_prepare = checked(completed)


def _guard_actions(request: Request, agent: CapturedAgent) -> tuple[Request, CapturedAgent]:
    """JAX cannot see an action change, so whatever can change one refuses to be differentiated."""
    agent, steering, reads_model = agent.with_steering(without_derivative)
    if reads_model:
        request = request._replace(mdp=jax.tree.map(without_derivative, request.mdp))
    if request.saved is not None and any(steering):
        leaves, structure = jax.tree.flatten(request.saved.memory)
        # A memory that was restored as dictionaries may list its leaves in another order.
        if structure != agent.traced_init.code.outputs:
            steering = [True] * len(leaves)
        guarded = [without_derivative(x) if flag else x for x, flag in zip(leaves, steering)]
        memory = jax.tree.unflatten(structure, guarded)
        request = request._replace(saved=request.saved._replace(memory=memory))
    return request, agent


def _describe(agent: CapturedAgent, _: None, memory: Any, sound: Array) -> dict[str, Any]:
    return {"memory": agent.view(nan_unless(sound, memory))}
