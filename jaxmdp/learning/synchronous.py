"""The step of synchronous learning: every pair is sampled once, and all are updated together."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.indexing import take
from jaxmdp._core.pytrees import pytree
from jaxmdp.learning.rules import Transition
from jaxmdp.learning.step import Agent, Learner, averaged
from jaxmdp.sampling.draws import threefry


@pytree
class SynchronousLearner(Learner):
    def noise(self, key: tuple[Array, Array], step: Array, seed: Any = 0) -> Any:
        # A step needs a word for every pair, too many to draw ahead, so it draws them itself.
        return key, step

    def begin(self, key: tuple[Array, Array], q: Array, seed: Array) -> tuple[Array, Array]:
        return jnp.int32(0), jnp.int32(0)

    def step(self, agent: Agent, noise: Any) -> Agent:
        q = agent.q
        states, actions = jnp.indices(q.shape, jnp.int32)
        live = (q != -jnp.inf) & ~self.env.is_terminal(states)
        visits = agent.visits + live.astype(jnp.int32)
        count = jnp.maximum(visits, 1)
        # The rule sees rows of one entry, so that each state's maximum is found only once.
        best = q.max(1, keepdims=True)

        @jnp.vectorize
        def update(bits: Array, state: Array, action: Array, old: Array, count: Array) -> Array:
            next_state, reward = self.env.step(bits, state, action)
            discount = jnp.where(self.env.is_terminal(next_state), 0, self.discount)
            row = take(best, next_state)
            sample = Transition(state, action, reward, next_state, discount, old, row, row, action, row)
            return self.updated(sample, count, bits)

        bits = threefry(*noise, states * q.shape[1] + actions)[0]
        q = jnp.where(live, update(bits, states, actions, jnp.where(live, q, 0), count), q)
        average = agent.average
        if average is not None:
            average = jnp.where(live, averaged(average, q, count, bits), average)
        return agent._replace(q=q, visits=visits, average=average)
