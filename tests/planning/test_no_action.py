"""A state without an action is a dead end, in every criterion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import SolveError, Status
from tests import reference
from tests.support import KEY, random_problem

PROBLEM = random_problem(shape=(12, 3, 3), terminal=0, forbidden=0)
SAFE, SIZE = np.s_[1:-1], 14


def with_cliffs(scale=1.0, **options):
    """State 0 leads to the last, which has no action. A fourth action pays well, and risks state 0."""
    table = np.zeros((SIZE, 4, SIZE))
    table[SAFE, :3, SAFE], table[:, 3, :2], table[0, :, :] = (
        PROBLEM.table.transitions,
        [1e-9, 1],
        np.eye(SIZE)[-1],
    )
    rewards = np.full((SIZE, 4), 100.0)
    rewards[SAFE, :3] = PROBLEM.table.rewards
    return jaxmdp.dense(
        table, (scale * jnp.asarray(rewards)).at[-1].set(-jnp.inf), 0.9, **{"initial": 1} | options
    )


def without(scale=1.0):
    return jaxmdp.dense(PROBLEM.table.transitions, scale * PROBLEM.table.rewards, 0.9, initial=0)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}])
@pytest.mark.parametrize("solver", [jaxmdp.solve, jaxmdp.solve_average])
def test_the_other_states_are_solved_as_if_the_risk_were_forbidden(solver, options, float64):
    found, expected = solver(with_cliffs(), **options), solver(without(), **options)
    assert_allclose(found.values[SAFE], expected.values, atol=1e-9)
    assert_allclose(found.q_values[SAFE, :3], expected.q_values, atol=1e-9)
    assert np.isneginf([*found.values[:: SIZE - 1], *found.q_values[:, 3], *found.q_values[0]]).all()
    assert found.error_bound < 1e-9


def test_under_jit_vmap_and_grad_a_dead_start_fails_alone():
    def value(scale, start):
        solution = jaxmdp.solve(with_cliffs(scale, initial=start))
        return solution.values[1], solution.status

    slopes, status = jax.jit(jax.vmap(jax.grad(value, has_aux=True), (None, 0)))(2.0, jnp.array([1, 0]))
    assert_allclose(slopes, [reference.solve(PROBLEM.table)[0], np.nan], rtol=1e-5)
    assert status.tolist() == [Status.CONVERGED, Status.NEVER_ENDS]


def test_without_initial_every_state_is_a_start():
    for solver in (jaxmdp.solve, jaxmdp.solve_average, lambda mdp: jaxmdp.solve_finite_horizon(mdp, 3)):
        with pytest.raises(SolveError, match=r"no allowed action.*initial=.*terminal state is worth 0"):
            solver(with_cliffs(initial=None))


def test_what_a_policy_does(float64):
    mdp, own = with_cliffs(), np.arange(12) % 3
    policy = np.pad(own, 1)
    assert_allclose(
        jaxmdp.evaluate(mdp, policy).values,
        np.pad(reference.evaluate(PROBLEM.table, own), 1, constant_values=-np.inf),
    )
    assert_allclose(jaxmdp.occupancy(mdp, policy)[SAFE, :3], jaxmdp.occupancy(without(), own), atol=1e-12)
    assert_allclose(
        jaxmdp.stationary_distribution(mdp, policy),
        np.pad(jaxmdp.stationary_distribution(without(), own), 1),
        atol=1e-12,
    )
    assert_allclose(
        jaxmdp.return_variance(mdp, policy),
        np.pad(jaxmdp.return_variance(without(), own), 1, constant_values=np.inf),
    )
    assert_array_equal(jaxmdp.reach_probability(mdp, [0], policy=policy).values, np.arange(SIZE) == 0)
    limited = jaxmdp.solve_constrained(mdp, np.zeros((SIZE, 4)), 1.0)
    assert_allclose(limited.value, reference.solve(PROBLEM.table)[0])


def test_sampling_takes_a_policy_only_if_it_stays_clear():
    mdp, safe, risky = with_cliffs(), np.zeros(SIZE, int), np.full(SIZE, 3)
    assert jaxmdp.simulate(KEY, mdp, safe, 20).states.min() >= 1
    # The third step would be the first without an action.
    assert jaxmdp.simulate(KEY, mdp, risky, 2).rewards.tolist() == [100, 100]
    for model in (mdp, lambda _: mdp):
        with pytest.raises(ValueError, match="may reach a state that has no allowed action"):
            jaxmdp.monte_carlo(KEY, model, risky, 10, horizon=3)
    assert np.isnan(jax.jit(lambda policy: jaxmdp.simulate(KEY, mdp, policy, 3).rewards)(risky)).all()
    with pytest.raises(ValueError, match="no allowed action in state 13, and a learner"):
        jaxmdp.q_learning(KEY, mdp, 10)


@pytest.mark.parametrize("by_stage", [False, True])
def test_a_cake_must_last_until_the_horizon(by_stage):
    def cake(*_):
        def choose(_, held, kept):
            return kept, jnp.where(kept < held, jnp.log(jnp.maximum(held - kept, 1.0)), -jnp.inf)

        return jaxmdp.from_afterstates(choose, (7,), num_states=7, num_actions=7, discount=1.0, initial=6)

    model, exact = cake if by_stage else cake(), [-np.inf] * 3 + np.log([1, 2, 4, 8]).tolist()
    plan = jaxmdp.solve_finite_horizon(model, 3)
    assert_allclose(plan.values[0], exact, atol=1e-6)
    assert_allclose(jaxmdp.evaluate_finite_horizon(model, plan.policy).values[0], exact, atol=1e-6)
    assert jaxmdp.simulate(KEY, model, plan.policy, 3).next_states.tolist() == [4, 2, 0]
    assert jaxmdp.distributions(model, [0] * 7, 3).argmax(1).tolist() == [6, 0, 0, 0]


def test_a_grid_may_reach_past_the_debt_limit():
    """As terminal states, those past it would be worth 0, and the answer would be -18.389."""
    assets, (logs, matrix) = jnp.linspace(-20, 10, 61), jaxmdp.problems.tauchen(5, 0.9, 0.1)

    def choose(_, state, saved):
        spent = 1.03 * assets[state // 5] + jnp.exp(logs[state % 5]) - assets[saved]
        return 5 * saved + state % 5, jnp.where(spent > 0, -1 / spent, -jnp.inf)

    mdp = jaxmdp.from_afterstates(
        choose, (61, matrix), num_states=305, num_actions=61, discount=0.95, initial=202
    )
    assert_allclose(jaxmdp.solve(mdp).values[np.array([0, 202])], [-np.inf, -19.996], atol=2e-3)
