"""The loops that a researcher would write without a library."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxmdp

EPSILON, STEP_SIZE, GAIN_STEP_SIZE = 0.3, 0.05, 0.005


class Step(NamedTuple):
    state: Any
    action: Any
    reward: Any
    next_state: Any


class Tables(NamedTuple):
    successors: Any  # [S, A, K]
    probabilities: Any
    rewards: Any
    terminal: Any
    initial: Any
    discount: Any

    @classmethod
    def of(cls, mdp):
        return cls(*mdp.storage.map_rows(lambda *row: row), mdp.terminal, mdp.initial, mdp.discount)

    def step(self, key, state, action):
        outcome = jax.random.categorical(key, jnp.log(self.probabilities[state, action]))
        return self.successors[state, action, outcome], self.rewards[state, action, outcome]


@functools.partial(jax.jit, static_argnums=(2, 3))
def q_learning(keys, m, num_steps, episodic):
    """With the library's default step size and exploration, but ties to the first action."""
    shape = m.rewards.shape[:2]

    def step(carry, _):
        q, visits, state, key = carry
        key, coin, choice, move, restart = jax.random.split(key, 5)
        random_action = jax.random.randint(choice, (), 0, shape[1])
        action = jnp.where(jax.random.uniform(coin) < 0.5, random_action, q[state].argmax())
        next_state, reward = m.step(move, state, action)
        rate = 1 / (1 + (1 - m.discount) * visits[state, action])
        q = q.at[state, action].add(rate * (reward + m.discount * q[next_state].max() - q[state, action]))
        if episodic:
            next_state = jnp.where(
                m.terminal[next_state], jax.random.categorical(restart, jnp.log(m.initial)), next_state
            )
        return (q, visits.at[state, action].add(1), next_state, key), None

    def run(key):
        start = jnp.zeros(shape), jnp.zeros(shape), m.initial.argmax(), key
        return jax.lax.scan(step, start, length=num_steps)[0][0]

    return jax.vmap(run)(keys) if keys.ndim else run(keys)


def differential_q_learning(num_states, num_actions):
    """Wan, Naik and Sutton (2021), written with no thought of speed."""

    def init(key):
        return jnp.zeros((num_states, num_actions)), 0.0

    def act(memory, key, state):
        coin, choice = jax.random.split(key)
        explores = jax.random.uniform(coin) < EPSILON
        return jnp.where(explores, jax.random.randint(choice, (), 0, num_actions), memory[0][state].argmax())

    def update(memory, key, step):
        q, gain = memory
        error = step.reward - gain + q[step.next_state].max() - q[step.state, step.action]
        return q.at[step.state, step.action].add(STEP_SIZE * error), gain + GAIN_STEP_SIZE * error

    return jaxmdp.Agent(init, act, update)


@functools.partial(jax.jit, static_argnums=(2, 3))
def run_agent(keys, m, agent, num_steps):
    """Each run's total reward, on a model that never ends."""

    def step(carry, _):
        memory, state, total, key = carry
        key, choice, move, other = jax.random.split(key, 4)
        action = agent.act(memory, choice, state)
        next_state, reward = m.step(move, state, action)
        memory = agent.update(memory, other, Step(state, action, reward, next_state))
        return (memory, next_state, total + reward, key), None

    def run(key):
        return jax.lax.scan(step, (agent.init(key), m.initial.argmax(), 0.0, key), length=num_steps)[0][2]

    return jax.vmap(run)(keys)


@functools.partial(jax.jit, static_argnums=(3, 4))
def monte_carlo(key, m, policy, num_episodes, horizon):
    def step(carry, t):
        state, total, key = carry
        key, move = jax.random.split(key)
        state, reward = m.step(move, state, policy[state])
        return (state, total + m.discount**t * reward, key), None

    def episode(key):
        return jax.lax.scan(step, (m.initial.argmax(), 0.0, key), jnp.arange(horizon))[0][1]

    return jax.vmap(episode)(jax.random.split(key, num_episodes)).mean()
