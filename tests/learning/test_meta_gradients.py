"""Reverse mode through a run whose actions are fixed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from tests import reference
from tests.learning.runs import differential_q_learning
from tests.support import KEY, keys, random_policy, random_problem

ROBOT, PROBLEM = jaxmdp.problems.transport_robot(), random_problem()


def test_the_gradient_of_records_on_a_log_is_numpys(float64):
    mdp = PROBLEM.build("sparse", terminal=None)
    log, due = (
        jax.device_get(jaxmdp.simulate(KEY, mdp, random_policy(PROBLEM, stochastic=True), 150)),
        [0, 37, 149],
    )
    start = np.random.default_rng(0).normal(size=(29, 3))

    def loss(x):
        options = {"record": lambda q: q.max(1).sum(), "record_at": due, "initial_q_values": x[2] * start}
        learned = jaxmdp.q_learning(KEY, mdp, log=log, step_size=lambda n: x[0] / (1 + x[1] * n), **options)
        return learned.records @ jnp.array([1.0, 2, 3]) + learned.values[3]

    def expected(x):
        q, visits, total = np.where(PROBLEM.allowed, x[2] * start, -np.inf), np.zeros((29, 3)), 0
        for t, (s, a, reward, _, following) in enumerate(zip(*log)):
            total += (1 + due.index(t)) * q.max(1).sum() if t in due else 0
            q[s, a] += x[0] / (1 + x[1] * visits[s, a]) * (reward + 0.9 * q[following].max() - q[s, a])
            visits[s, a] += 1
        return total + q[3].max()

    point = np.array([0.6, 0.3, 1.0])
    assert_allclose(jax.grad(loss)(point), reference.derivative(expected, point, 1e-6), rtol=1e-6)


@pytest.mark.parametrize(
    ("mode", "run"),
    [
        (jax.grad, lambda mdp, x: jaxmdp.synchronous_q_learning(keys(2), mdp, 30, step_size=x, average=True)),
        (
            jax.jacfwd,
            lambda mdp, x: jaxmdp.td_lambda(
                keys(2), mdp, random_policy(PROBLEM, stochastic=True), trace_decay=x, num_episodes=9
            ),
        ),
    ],
)
def test_it_agrees_with_finite_differences(mode, run, float64):
    mdp = PROBLEM.build("sparse")

    def loss(x):
        return (run(mdp, x[0]).values ** 2).sum()

    assert_allclose(mode(loss)(np.array([0.4])), reference.derivative(loss, [0.4], 1e-6), rtol=1e-6)


def test_memory_grows_as_the_square_root_of_the_steps():
    def memory(steps):
        def loss(rate):
            return jaxmdp.q_learning(KEY, ROBOT, steps, step_size=rate, exploration=1.0).values.sum()

        return jax.jit(jax.grad(loss)).lower(0.1).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**8) < 11 * memory(10**6) < 5e6


def test_a_users_agent_is_differentiable_in_what_cannot_change_an_action():
    def slope(act):
        def total(rate):
            # The action that `update` leaves is an integer, which carries no derivative of its own.
            agent = jaxmdp.Agent(
                lambda key: (0.0, 0), act, lambda m, key, x: (m[0] + rate * x.reward, 1 * (m[0] > 30))
            )
            result = jaxmdp.run_agent(KEY, ROBOT, agent, 300)
            return result.memory[0], result.total_reward

        return jax.grad(total, has_aux=True)(0.5)

    found, collected = slope(lambda m, key, s: jax.random.randint(key, (), 0, 4))
    assert found == collected > 0
    with pytest.raises(TypeError, match="finite differences"):
        slope(lambda m, key, s: m[1])


def test_a_reward_that_steers_a_users_agent_is_refused():
    def total(scale):
        model = ROBOT.replace(rewards=scale * ROBOT.rewards)
        return jaxmdp.run_agent(KEY, model, differential_q_learning(6, 4), 10).total_reward

    with pytest.raises(TypeError, match="finite differences"):
        jax.grad(total)(1.0)
