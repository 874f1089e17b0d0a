"""Checking a kernel program against the scan on the real device, before any run relies on it.

The check uses made-up numbers. The user's may be traced, or may hide a fault, as a step size of 0 would.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import take
from jaxmdp.learning import kernel
from jaxmdp.learning.exploration import Behaviour
from jaxmdp.learning.step import Agent, Learner
from jaxmdp.models.categorical import AliasTable

# The seeds fill several blocks and leave the last one short. Two learners run side by side, as in a sweep.
_STEPS, _SEEDS, _LEARNERS = 256, 3 * kernel.WARPS + 1, 2
# Two compilers may round one step differently by a few last bits, and no more.
_TOLERANCE = 1e-5


def disagreement(learner: Learner, agent: Agent) -> str | None:
    """How the kernel differs from the scan, if it does. Only the shapes of the arguments count."""
    wrong = np.asarray(compare(*made_up_trials(learner, agent))).any(0)
    if not wrong.any():
        return None
    step, field = np.argwhere(wrong)[0]
    return f"its {Agent._fields[field]} differs from the scan's at step {step + 1} of a trial run"


@compiled
@jax.vmap
def compare(learner: Learner, start: Agent, key: tuple[Array, Array]) -> Array:
    """Bool `[steps, fields]`: where n steps of the kernel differ from n - 1 of them and one of the scan.

    Each comparison covers one step from the same tables, so a tie that breaks the other way spoils no other.
    """
    steps = jnp.arange(_STEPS, dtype=jnp.int32)
    noise = jax.vmap(jax.vmap(learner.noise, (0, None)), (None, 0))(key, steps)

    def one_more(before: Agent, step: Array) -> tuple[Agent, Array]:
        found = kernel.kernel_steps(learner, start, noise, step + 1)
        expected = jax.vmap(learner.step)(before, jax.tree.map(lambda x: take(x, step), noise))
        return found, jax.vmap(_differences, (None, 0, 0))(learner, found, expected).any(0)

    return lax.scan(one_more, start, steps)[1]


def _differences(learner: Learner, found: Agent, expected: Agent) -> Array:
    row = learner.acting_row(expected.q, expected.state)
    tied = _agree(take(row, found.action), take(row, expected.action)) & (found.action < len(row))
    greedy = not isinstance(learner.exploration, Behaviour)
    found = found._replace(action=jnp.where(tied & greedy, expected.action, found.action))
    # A remainder is the last bits of its total, so only their sum can be compared.
    found, expected = (
        x._replace(collected_remainder=x.collected + x.collected_remainder) for x in (found, expected)
    )
    return ~jnp.array([x is None or y is None or _agree(x, y).all() for x, y in zip(found, expected)])


def _agree(x: Array, y: Array) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x == y
    return jnp.isclose(x, y, _TOLERANCE, _TOLERANCE, equal_nan=True)


def made_up_trials(learner: Learner, agent: Agent) -> tuple[Learner, Agent, Any]:
    """The arguments of `compare`."""
    rng = np.random.default_rng(0)
    trials = [_made_up_trial(rng, learner, agent) for _ in range(_LEARNERS)]
    return jax.tree.map(lambda *xs: np.stack(xs), *trials)


def _made_up_trial(rng: np.random.Generator, learner: Learner, agent: Agent) -> tuple[Learner, Agent, Any]:
    num_states = agent.q.shape[0] // learner.rule.num_tables
    follows_policy = isinstance(learner.exploration, Behaviour)
    # A table of state values does not say how many actions there are, and action 0 always exists.
    num_actions = agent.q.shape[1]
    exploration = _made_up(rng, learner.exploration, num_actions)
    learner = dataclasses.replace(_made_up(rng, learner, num_states), exploration=exploration)

    seeds = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_SEEDS, *x.shape), x.dtype), agent)
    agents = _made_up(rng, seeds, num_states)._replace(action=np.zeros(_SEEDS, np.int32))
    if num_actions > 1 and not follows_policy:
        agents.q.reshape(_SEEDS, -1, num_states, num_actions)[:, :, ::2, -1] = -np.inf
    return learner, agents, tuple(rng.integers(2**32, size=(2, _SEEDS), dtype=np.uint32))


def _made_up(rng: np.random.Generator, shapes: Any, num_indices: int) -> Any:
    """Floats that are sound as chances, step sizes and discounts, and integers that are sound as indices."""

    def fill(x: Any) -> Any:
        if isinstance(x, AliasTable):
            return AliasTable.arbitrary(rng, x.entries.shape)
        if x.dtype == bool:
            return np.asarray(rng.random(x.shape) < 0.2)
        if jnp.issubdtype(x.dtype, jnp.floating):
            return rng.uniform(0.25, 0.75, x.shape).astype(x.dtype)
        return rng.integers(num_indices, size=x.shape).astype(x.dtype)

    return jax.tree.map(fill, shapes, is_leaf=lambda x: isinstance(x, AliasTable))
