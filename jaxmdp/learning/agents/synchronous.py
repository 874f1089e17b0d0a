"""Synchronous Q-learning: each step samples every pair once, and updates them all together."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp._core.indexing import take
from jaxmdp._core.pytrees import pytree
from jaxmdp.learning.agent import Experience
from jaxmdp.learning.agents.tabular import Learner, Tables, visit_all
from jaxmdp.learning.process import Carry, Clock, Process
from jaxmdp.sampling.draws import as_key, threefry


@pytree
class EveryPair(Process):
    """It follows no trajectory. Each field of its experience is `[S, A]`, and its key is one for each pair."""

    def begin(self, clock: Clock, num_episodes: int | None) -> Carry:
        return Process.begin(self, clock, num_episodes)._replace(state=jnp.int32(0), action=jnp.int32(0))

    def step(self, carry: Carry, clock: Clock) -> Carry:
        @jnp.vectorize
        def sample(bits: Array, state: Array, action: Array) -> tuple[Array, ...]:
            next_state, reward = self.env.step(bits, state, action)
            terminated = self.env.is_terminal(next_state)
            discount = self.discount_after(state, action, terminated)
            # No row of a terminal state counts.
            return state, action, reward, next_state, discount, terminated, self.env.is_terminal(state)

        states, actions = jnp.indices(self.shape, jnp.int32)
        words = threefry(clock.key, clock.step, states * self.shape[1] + actions)
        experience = Experience._make((*sample(words[0], states, actions), clock.step, jnp.int32(-1)))
        return carry._replace(memory=self.agent.update(carry.memory, as_key(words), experience))


@pytree
class Synchronous(Learner):
    process = EveryPair

    def update(self, memory: Tables, key: Array, experience: Experience) -> Tables:
        return self.learn(memory, key, experience)

    def learn(self, memory: Tables, key: Array, experience: Experience) -> Tables:
        targets = experience.reward + experience.discount * take(memory.q.max(1), experience.next_state)
        live = (memory.q != -jnp.inf) & ~experience.truncated
        return visit_all(self, memory, live, targets, jax.random.key_data(key)[..., 0])
