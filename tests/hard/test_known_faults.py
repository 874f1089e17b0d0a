"""Everyday models on which one overall size, or a small residual, gives a wrong answer."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from jaxmdp import SolveError


def birth_death(up, rewards, discount=0.9):
    """`up` is `[S, A]`: the chance of a step up, where the rest is a step down."""
    states = np.arange(len(up))[:, None, None]
    successors = np.broadcast_to(np.clip(states + np.array([1, -1]), 0, len(up) - 1), (*up.shape, 2))
    return jaxmdp.sparse(successors, np.stack([up, 1 - up], -1), rewards, discount)


def test_an_unreachable_penalty_state_changes_nothing_alone_or_in_a_batch():
    def solve(penalty):
        rewards = np.array([[0, 0], [1, 0], [0, 2.0]]) + penalty * np.array([[1.0], [0], [0]])
        return jaxmdp.solve(
            jaxmdp.sparse([[[0], [0]], [[1], [2]], [[1], [2]]], np.ones((3, 2, 1)), rewards, 0.9)
        )

    for solution in (solve(-1e10), jax.vmap(solve)(np.array([1, -1e30]))):
        assert_allclose(np.asarray(solution.values)[..., 1:] - [18, 20], 0, atol=1e-4)
        assert solution.error_bounds[..., 1:].max() < 2e-3


def test_savings_with_utility_that_falls_steeply_at_zero(float64):
    assets, states = np.linspace(1e-10, 5, 100), np.arange(200)
    spent = (states % 2 + 1.01 * assets[states // 2])[:, None] - assets
    successors = np.broadcast_to(2 * np.arange(100)[:, None] + np.arange(2), (200, 100, 2))
    chances = np.broadcast_to(np.array([[0.9, 0.1], [0.1, 0.9]])[states % 2, None], successors.shape)
    solution = jaxmdp.solve(
        jaxmdp.sparse(successors, chances, np.where(spent > 0, -0.5 / spent**2, -np.inf), 0.96)
    )
    assert solution.values[-1] == pytest.approx(-262.064, abs=1e-3)
    assert solution.error_bounds[-1] < 1e-9 < 1e6 < solution.error_bound


def test_the_gain_of_a_long_queue():
    length = np.arange(3001.0)
    solution = jaxmdp.solve_average(
        birth_death(np.tile([0.4, 0.3], (3001, 1)), -np.stack([length, length + 5], 1))
    )
    assert solution.gain == pytest.approx(-1.897, abs=1e-3)
    assert solution.error_bound < 1e-3


def test_limits_beside_a_huge_cost():
    bandit = jaxmdp.dense(np.ones((1, 3, 1)), [[0, 1, 0]], 0.5)
    found = jaxmdp.solve_constrained(bandit, [[0, 1, 1e12]], 0.5)
    assert_allclose([found.value, found.costs], 0.5, rtol=1e-4)
    with pytest.raises(SolveError, match="No policy meets"):
        jaxmdp.solve_constrained(bandit, [[1, 2, 1e12]], 0.5)


def test_a_limit_on_a_rare_failure():
    mdp = jaxmdp.dense([[[1, 0], [1 - 1e-10, 1e-10]], [[0, 1], [0, 1]]], [[0, 1], [0, 0]], 0.99, initial=0)
    found = jaxmdp.solve_constrained(mdp, [[0, 0], [1, 1]], 1e-9)
    assert_allclose([found.costs, found.value], [1e-9, 1 / 9.9], rtol=1e-3)


def test_solve_settles_on_random_walks():
    for seed, discount in (52, 0.999), (60, 0.999), (11, 0.9999):
        rng, shape = np.random.default_rng(seed), (150, 3, 3)
        successors = np.clip(np.arange(150)[:, None, None] + rng.integers(-1, 2, shape), 0, 149)
        mdp = jaxmdp.sparse(
            successors, rng.dirichlet(np.ones(3), shape[:2]), rng.normal(size=shape), discount
        )
        assert jaxmdp.solve(mdp, max_iterations=200).iterations < 100


def two_wells(half, drift):
    up = np.r_[np.full(half, 0.5 - drift), 0.75, np.full(half, 0.5 + drift)]
    return birth_death(up[:, None], np.zeros((len(up), 1))), [0] * len(up)


@pytest.mark.parametrize("half", [20, 70])
def test_the_stationary_distribution_of_two_wells(half):
    assert jaxmdp.stationary_distribution(*two_wells(half, 0.2))[:half].sum() == pytest.approx(0.25, abs=1e-4)


def test_two_wells_are_refused_where_nothing_can_certify_them():
    with pytest.raises(SolveError, match="mixes too slowly"):
        jaxmdp.stationary_distribution(*two_wells(20, 0.2), evaluation="iterative")


def three_states(first, rewards, terminal):
    return jaxmdp.dense([first, *([row] * 2 for row in np.eye(3)[[2, 2]])], rewards, 1, terminal=terminal)


def test_rare_exits():
    rewards = np.zeros((3, 2, 3))
    for chance in 1e-6, 1e-8, 1e-20:
        useless = three_states([[1 - chance, 0, chance], [0, 1, 0]], rewards - 1, [2])
        assert_allclose(jaxmdp.solve(useless).values, [-2, -1, 0], atol=1e-5)
        # The second action is better by one part in 1 / chance in each step.
        exits = [[1 - 4 * chance, chance, 3 * chance], [1 - 4 * chance, 3 * chance, chance]]
        solution = jaxmdp.solve(three_states(exits, rewards + np.array([0, 1, 0]), [1, 2]))
        assert abs(solution.values[0] - 0.75) <= solution.error_bound < 1e-4


def test_a_cycle_whose_gains_and_losses_cancel_stops_with_the_policys_values(float64):
    """The best episode takes a billion steps, and the search for an upper bound does not wait for that."""
    successors = [[[1, 1], [1, 2]], [[0, 0], [0, 0]], [[2, 2], [2, 2]]]
    chances = [[[1, 0], [1 - 1e-9, 1e-9]], [[1, 0]] * 2, [[1, 0]] * 2]
    mdp = jaxmdp.sparse(successors, chances, [[1, 1], [-1, -1], [0, 0]], 1, terminal=[2])
    solution = jaxmdp.solve(mdp, max_iterations=20)
    assert_allclose(solution.values, [1, 0, 0], atol=1e-5)
    assert solution.error_bound == np.inf


def test_slippery_lakes(precision):
    """The best policies hug the walls for longer than any float can count."""
    row, column = np.divmod(np.arange(400), 20)
    steps = (0, 1), (1, 0), (0, -1), (-1, 0)
    moves = np.stack([np.clip(row + a, 0, 19) * 20 + np.clip(column + b, 0, 19) for a, b in steps], 1)
    successors = np.stack([moves[:, [a, (a + 1) % 4, (a + 3) % 4]] for a in range(4)], 1)
    chances, goal = np.broadcast_to([0.8, 0.1, 0.1], successors.shape), np.arange(400) == 399
    for seed in range(5):
        ends = goal | np.isin(np.arange(400), np.random.default_rng(seed).choice(399, 26, replace=False))
        swept = goal
        for _ in range(5000):
            swept = np.where(ends, goal, (chances * swept[successors]).sum(2).max(1))
        found = jaxmdp.reach_probability(
            jaxmdp.sparse(successors, chances, np.zeros((400, 4)), 1, terminal=ends), goal
        )
        assert (swept <= found.values + found.error_bounds + 1e-14).all()
        assert_allclose(found.values, swept, atol=1e-3)
        assert found.error_bound < 1e-3


def test_the_gain_of_a_walk_with_random_drifts():
    rng = np.random.default_rng(0)
    rng.dirichlet(np.ones(3), (400, 3))
    rewards, chances = rng.normal(size=(400, 3)), rng.dirichlet(np.full(3, 20), (400, 3))
    successors = np.clip(np.arange(400)[:, None, None] + np.tile([-1, 0, 1], (3, 1)), 0, 399)
    solution = jaxmdp.solve_average(jaxmdp.sparse(successors, chances, rewards, 0.99))
    assert solution.gain == pytest.approx(1.07687, abs=1e-3)


def test_the_gain_of_a_large_model_with_a_long_period(float64):
    """Sweeps alone only turn its residual round. Each week's best action pays that week's sine."""
    weeks = np.arange(52 * 60) // 60
    successors = ((weeks + 1) % 52 * 60)[:, None, None] + np.random.default_rng(0).integers(
        60, size=(len(weeks), 2, 3)
    )
    rewards = np.sin(weeks)[:, None] - np.arange(2)
    solution = jaxmdp.solve_average(
        jaxmdp.sparse(successors, np.full(successors.shape, 1 / 3), rewards, 1), tol=1e-8
    )
    assert abs(solution.gain - np.sin(np.arange(52)).mean()) <= solution.error_bound <= 1e-8
    assert solution.iterations < 100
