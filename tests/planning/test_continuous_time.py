"""Models of rates, against the equations of continuous time. Also the gain of a given policy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from tests import reference
from tests.support import assert_within_bound, random_policy, random_problem, tolerance

PROBLEM = random_problem(terminal=0)
RATES = PROBLEM.probabilities * 10 ** np.random.default_rng(0).uniform(-1, 2, (29, 3, 1))
REWARDS, POLICY = PROBLEM.rewards[..., 0], random_policy(PROBLEM, stochastic=True)


def model(discount_rate=0.05, rates=RATES):
    return jaxmdp.from_rates(PROBLEM.successors, rates, REWARDS, discount_rate, allowed=PROBLEM.allowed)


def generators(rates=RATES):
    jumps = np.einsum("sak,sakt->sat", rates, np.eye(29)[PROBLEM.successors])
    return jumps - jumps.sum(2, keepdims=True) * np.eye(29)[:, None]


def discounted_time(policy, discount_rate=0.05, rates=RATES):
    return np.linalg.inv(discount_rate * np.eye(29) - np.einsum("sa,sat->st", policy, generators(rates)))


def hamiltonian(values):
    return np.where(PROBLEM.allowed, REWARDS + generators() @ np.asarray(values, float), -np.inf)


def test_values_solve_the_equation_of_continuous_time(precision):
    solution = jaxmdp.solve(model())
    greedy = np.eye(3)[solution.policy]
    exact = discounted_time(greedy) @ (greedy * REWARDS).sum(1)
    assert_allclose(hamiltonian(exact).max(1), 0.05 * exact, atol=tolerance())
    assert (
        np.abs(np.asarray(solution.values, float) - exact).max()
        <= solution.error_bound + 1e-12
        < tolerance(2e-3, 1e-9)
    )


def test_gains_and_biases_are_for_each_unit_of_time(float64):
    best, given = jaxmdp.solve_average(model()), jaxmdp.evaluate_average(model(), POLICY)
    assert_allclose(hamiltonian(best.values).max(1), best.gain, atol=1e-10)
    assert_allclose(
        (POLICY * np.nan_to_num(hamiltonian(given.values), neginf=0)).sum(1), given.gain, atol=1e-10
    )


def test_occupancies_temperatures_and_limits_are_too(float64):
    mdp = model()
    time = np.asarray(mdp.initial) @ discounted_time(POLICY)
    assert_allclose(jaxmdp.occupancy(mdp, POLICY), time[:, None] * POLICY, atol=1e-10)
    soft = jaxmdp.solve(mdp, temperature=0.3).values
    assert_allclose(0.3 * np.logaddexp.reduce(hamiltonian(soft) / 0.3, 1), 0.05 * soft, atol=1e-9)
    assert_allclose(jaxmdp.solve_constrained(mdp, np.ones((29, 3)), 100).costs, 1 / 0.05)


def test_derivatives_with_respect_to_rates(float64):
    def exact(x):
        return (discounted_time(POLICY, x[0], x[1] * RATES) @ (POLICY * REWARDS).sum(1))[0]

    slope = jax.grad(lambda x: jaxmdp.evaluate(model(x[0], x[1] * RATES), POLICY).values[0])(
        np.array([0.05, 1])
    )
    assert_allclose(slope, reference.derivative(exact, [0.05, 1]), rtol=1e-7)


def test_without_discounting_it_is_the_total_reward():
    wait = jaxmdp.from_rates(
        [[[1], [1]], [[0], [0]]], [[[2], [8]], [[0], [0]]], [[-1, -6], [0, 0]], 0.1, terminal=[1]
    )
    assert_within_bound(jaxmdp.solve(wait.replace(discount_rate=0)), [-0.5, 0])


def test_what_counts_steps_is_refused():
    with pytest.raises(ValueError, match="random lengths"):
        jaxmdp.solve_finite_horizon(model(), 3)
    with pytest.raises(ValueError, match="Pass discount_rate"):
        model().replace(discount=0.9)
    with pytest.raises(ValueError, match=r"A rate of state 0, action 0 is -2\.0"):
        jaxmdp.from_rates([[[0, 1]], [[0, 1]]], [[[-2, 2]], [[1, 0]]], [[0], [0]], 0.1)


def test_the_gain_of_a_given_policy():
    mdp, actions = PROBLEM.build("sparse", terminal=None), random_policy(PROBLEM, stochastic=False)
    solution = jaxmdp.evaluate_average(mdp, actions)
    assert (
        abs(float(solution.gain) - reference.gains(PROBLEM.table, actions)[0]) <= solution.error_bound < 1e-4
    )
    with pytest.raises(jaxmdp.SolveError, match="GAINS_DIFFER"):
        jaxmdp.evaluate_average(jaxmdp.dense([[[1, 0], [0, 1]]] * 2, [[1, 0], [0, 2]], 0.9), [0, 1])
