import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp.sampling.draws import threefry
from tests import reference
from tests.support import KEY, element, keys, random_policy, random_problem

PROBLEM = random_problem()
POLICY = random_policy(PROBLEM, stochastic=True)


def test_the_generator_is_threefry():
    key, counters = jnp.array([123, 456], jnp.uint32), jnp.arange(10, dtype=jnp.uint32)
    assert_array_equal(
        jnp.concatenate(threefry(tuple(key), counters[:5], counters[5:])), threefry_2x32(key, counters)
    )


def test_frequencies_and_rewards(form, precision):
    path = jax.tree.map(np.asarray, jaxmdp.simulate(keys(20_000), PROBLEM.build(form), POLICY, 10))
    going = ~PROBLEM.terminal[path.states]
    places = path.states[going], path.actions[going], path.next_states[going]
    counts = np.zeros((29, 3, 29))
    np.add.at(counts, places, 1)
    expected = counts.sum((1, 2), keepdims=True) * POLICY[..., None] * PROBLEM.table.transitions
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2).all()

    # Each outcome pays its own reward, and an episode that has ended stays and earns nothing.
    outcome = (PROBLEM.successors[places[:2]] == places[2][:, None]).argmax(1)
    assert_allclose(path.rewards[going], PROBLEM.rewards[(*places[:2], outcome)], rtol=1e-6)
    assert_array_equal(path.done, PROBLEM.terminal[path.next_states])
    assert_array_equal(path.states[~going], path.next_states[~going])
    assert not path.rewards[~going].any()
    assert_allclose(np.bincount(path.states[:, 0], minlength=29) / 20_000, ~PROBLEM.terminal / 26, atol=0.006)


def test_a_trajectory_depends_on_its_key_alone():
    mdp, grid = PROBLEM.build("sparse"), keys(6).reshape(2, 3)
    together = jaxmdp.simulate(grid, mdp, POLICY, 20, start=1)
    alone = jax.jit(lambda key: jaxmdp.simulate(key, mdp, POLICY, 9, start=1))(
        jax.random.key_data(grid[1, 2])
    )
    jax.tree.map(assert_array_equal, element(together, np.s_[1, 2, :9]), alone)


def test_monte_carlo_agrees_with_the_exact_value(form, precision):
    # Each form and each float type meets both kinds of policy.
    stochastic = (precision == "float32") == (form in ("dense", "events"))
    mdp, policy = PROBLEM.build(form), random_policy(PROBLEM, stochastic=stochastic)
    estimate = jaxmdp.monte_carlo(KEY, mdp, policy, 20_001)
    exact = np.asarray(mdp.initial) @ reference.evaluate(PROBLEM.table, policy)
    assert abs(estimate.mean - exact) < 4 * estimate.standard_error < 0.06
    assert 0 < estimate.truncation_bound < estimate.standard_error


def test_the_standard_error_is_the_spread_of_the_estimates():
    store = jaxmdp.problems.retail_store()
    estimates = jax.jit(jax.vmap(lambda key: jaxmdp.monte_carlo(key, store, [5] * 16, 50)))(keys(400))
    assert_allclose(estimates.mean.std(), estimates.standard_error.mean(), rtol=0.12)


def test_the_truncation_bound_is_what_a_constant_reward_loses():
    estimate = jaxmdp.monte_carlo(KEY, jaxmdp.dense([[[1]]], [[2]], 0.9), [0], 10, horizon=7)
    assert_allclose(estimate.mean + estimate.truncation_bound, 20, rtol=1e-6)
    assert estimate.standard_error == 0


def test_a_derivative_in_a_probability_is_refused():
    def estimate(rate):
        return jaxmdp.monte_carlo(
            KEY, jaxmdp.problems.retail_store(demand_rate=rate), [5] * 16, 10, horizon=5
        ).mean

    with pytest.raises(TypeError, match=r"jaxmdp\.evaluate"):
        jax.grad(estimate)(0.1)
    with pytest.raises(TypeError, match=r"jaxmdp\.evaluate"):
        jax.grad(lambda p: jaxmdp.simulate(KEY, PROBLEM.build("sparse"), p, 3).rewards.sum())(POLICY)


def test_a_derivative_in_a_reward_is_exact():
    def estimate(scale):
        mdp = PROBLEM._replace(rewards=scale * PROBLEM.rewards).build("sparse")
        found = jaxmdp.monte_carlo(KEY, mdp, POLICY, 100)
        return found.mean + found.standard_error

    assert_allclose(*jax.value_and_grad(estimate)(1.0), rtol=1e-5)


def test_a_bad_traced_policy_gives_nan():
    mdp, failed = PROBLEM.build("sparse"), jnp.full(29, -1)
    assert np.isnan(jax.jit(lambda p: jaxmdp.monte_carlo(KEY, mdp, p, 10))(failed).mean)
    assert np.isnan(jax.jit(lambda p: jaxmdp.simulate(KEY, mdp, p, 10))(failed).rewards).all()


def test_bad_requests():
    mdp = PROBLEM.build("sparse")
    with pytest.raises(ValueError, match=r"jax\.random\.key\(0\)"):
        jaxmdp.simulate(0, mdp, POLICY, 10)
    with pytest.raises(MemoryError, match="monte_carlo"):
        jaxmdp.simulate(keys(10_000), mdp, POLICY, 1e9)


def test_a_simulator():
    def build(stride):
        def step(key, state, action):
            return state + stride * jax.random.bernoulli(key, 0.25), 1.0

        return jaxmdp.from_simulator(step, num_states=2, num_actions=1, discount=0.8, terminal=[1])

    estimate = jaxmdp.monte_carlo(KEY, build(1), [0, 0], 10_000)
    assert abs(estimate.mean - 2.5) < 4 * estimate.standard_error < 0.1
    assert estimate.truncation_bound == np.inf
    with pytest.raises(TypeError, match="no known probabilities"):
        jaxmdp.solve(build(1))
    for sample in (jaxmdp.monte_carlo, jaxmdp.simulate):
        with pytest.raises(ValueError, match="out of range"):
            sample(KEY, build(2), [0, 0], 100)


# It pays the action that is taken.
BANDIT = jaxmdp.dense(np.ones((1, 3, 1)), [[0, 1, 2]], 0.5)
THREE = np.arange(3)[:, None]


@pytest.mark.parametrize("policies", [THREE, np.eye(3)[THREE]])
def test_a_policy_for_each_key_or_for_each_stage(policies):
    def rewards(policy, steps):
        return jaxmdp.simulate(keys(3), BANDIT, policy, steps).rewards

    assert_array_equal(rewards(policies, 4), THREE.repeat(4, 1))
    with pytest.raises(ValueError, match=r"policy\[:, None\] for the first, or policy\[None\]"):
        rewards(policies, 3)
    assert_array_equal(rewards(policies[:, None], 3), THREE.repeat(3, 1))
    assert_array_equal(rewards(policies[None], 3), THREE.T.repeat(3, 0))
    both = np.array([[0, 1], [2, 2], [1, 0]])
    assert_array_equal(rewards(policies[both], 2), both)


def test_monte_carlo_with_a_policy_for_each_key():
    assert_allclose(jaxmdp.monte_carlo(keys(3), BANDIT, THREE, 2).mean, [0, 2, 4], rtol=1e-3)
    assert_allclose(jaxmdp.monte_carlo(keys(3), BANDIT, THREE[None], 2).mean, 1, rtol=1e-6)
    with pytest.raises(ValueError, match="At key 2: The policy takes action 3"):
        jaxmdp.monte_carlo(keys(3), BANDIT, THREE + 1, 2)
    traced = jax.jit(lambda policies: jaxmdp.monte_carlo(keys(3), BANDIT, policies, 2).mean)
    assert_allclose(traced(THREE + 1), [2, 4, np.nan], rtol=1e-3)
    with pytest.raises(ValueError, match=r"led by the keys' shape, \(3,\)"):
        jaxmdp.monte_carlo(keys(3), BANDIT, np.zeros((2, 2, 1), int), 2)
