"""A run of each learner that the kernel takes."""

import jax
import jax.numpy as jnp
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from tests.support import random_policy, random_problem

STORE = jaxmdp.problems.retail_store(discount=0.95)
PROBLEM = random_problem()
EPISODIC = PROBLEM.build("sparse")
RUNS = {
    "store": lambda *a, **k: jaxmdp.q_learning(a[0], STORE, a[1], **k),
    "double": lambda *a, **k: jaxmdp.double_q_learning(
        a[0], EPISODIC, a[1], average=True, episode_limit=7, **k
    ),
    "sarsa": lambda *a, **k: jaxmdp.sarsa(a[0], EPISODIC, a[1], record=jnp.max, record_every=15, **k),
    "expected_sarsa": lambda *a, **k: jaxmdp.expected_sarsa(a[0], EPISODIC, a[1], **k),
    "learn": lambda *a, **k: jaxmdp.learn(
        a[0], PROBLEM.build("dense"), a[1], rule=lambda t: t.reward + 0.5 * t.next_q_values.max(), **k
    ),
    "td": lambda *a, **k: jaxmdp.td_evaluation(
        a[0], EPISODIC, random_policy(PROBLEM, stochastic=True), a[1], **k
    ),
}


def differential_q_learning(num_states, num_actions, step_size=0.1):
    """As a user would write it."""

    def act(memory, key, state):
        coin, choice = jax.random.split(key)
        explored = jax.random.randint(choice, (), 0, num_actions)
        return jnp.where(jax.random.uniform(coin) < 0.3, explored, memory[0][state].argmax())

    def update(memory, key, x):
        q, mean = memory
        error = x.reward - mean + q[x.next_state].max() - q[x.state, x.action]
        return q.at[x.state, x.action].add(step_size * error), mean + step_size / 8 * error

    return jaxmdp.Agent(lambda key: (jnp.zeros((num_states, num_actions)), 0.0), act, update)


def assert_same_run(first, second):
    # A compiler may fuse a multiplication and an addition in one program and not in the other.
    assert_array_equal(first.visits, second.visits)
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-5, atol=1e-5), first.state, second.state)
