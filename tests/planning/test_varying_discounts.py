"""A discount for each state or pair."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from tests import reference
from tests.support import KEY, assert_within_bound, random_policy, random_problem, tolerance

PROBLEM = random_problem()
POLICY = random_policy(PROBLEM, stochastic=True)
RNG = np.random.default_rng(0)
BELOW_ONE, AROUND_ONE = RNG.uniform(0.5, 0.99, (29, 3)), RNG.choice([0.5, 0.6, 0.7, 0.8, 1, 1.02], (29, 3))


def table(discount):
    """The reference has one discount, so each row's own goes into its probabilities."""
    plain = PROBLEM.table
    return plain._replace(transitions=plain.transitions * discount.reshape(29, -1, 1), discount=1.0)


def evaluated(discount, policy):
    transitions, rewards = reference.chain(table(discount), policy)
    return np.linalg.solve(np.eye(29) - transitions, rewards)


def best(discount):
    return reference.sweeps(table(discount), np.zeros(29), 3000)[-1]


def test_every_form_takes_a_discount_for_each_pair(form):
    assert_within_bound(jaxmdp.solve(PROBLEM.build(form, discount=BELOW_ONE)), best(BELOW_ONE))


def test_a_discount_for_each_state_is_read_by_label():
    names, discount = [f"s{i}" for i in range(29)], BELOW_ONE[:, 0]
    mdp = PROBLEM.build("sparse", state_names=names).replace(discount=dict(zip(names[::-1], discount[::-1])))
    assert_within_bound(jaxmdp.value_iteration(mdp), best(discount))


def test_entries_may_pass_one(float64):
    mdp = PROBLEM.build("sparse", discount=AROUND_ONE)
    solution = jaxmdp.solve(mdp)
    assert_allclose(solution.values, best(AROUND_ONE), atol=1e-11)
    assert solution.error_bound < 1e-10
    visits = reference.occupancy(table(AROUND_ONE), POLICY, np.asarray(mdp.initial))
    assert_allclose(jaxmdp.occupancy(mdp, POLICY), visits, atol=1e-11)


def test_discounts_that_grow_fail_unless_the_best_policy_avoids_them(float64):
    def model(stay, leave):
        # Action 0 stays at a discount of 2, and action 1 at a discount of a half.
        return jaxmdp.dense([[[1.0], [1.0]]], [[stay, leave]], [[2, 0.5]])

    assert_allclose(jaxmdp.solve(model(-1, -5)).values, -10)
    for rewards in ((1, 1), (1, -5), (-0.5, 5)):
        with pytest.raises(jaxmdp.SolveError, match="UNBOUNDED"):
            jaxmdp.solve(model(*rewards))
    # The two states take turns, and the product of their discounts is 1.08.
    turns = jaxmdp.dense([[[0, 1]], [[1, 0]]], [[-1], [-1]], [1.2, 0.9])
    with pytest.raises(jaxmdp.SolveError, match="shrink"):
        jaxmdp.occupancy(turns, [0, 0])
    with pytest.raises(jaxmdp.SolveError, match="UNBOUNDED"):
        jaxmdp.solve(turns)


def test_derivatives_with_respect_to_the_discounts(float64):
    mdp = PROBLEM.build("sparse")
    slope = jax.jit(
        jax.grad(lambda discount: jaxmdp.evaluate(mdp.replace(discount=discount), POLICY).values.sum())
    )
    for discount in (BELOW_ONE, AROUND_ONE):
        expected = reference.derivative(lambda x: evaluated(x, POLICY).sum(), discount.ravel())
        assert_allclose(slope(jnp.asarray(discount)).ravel(), expected, atol=1e-7)


def test_variance_and_limits_on_costs():
    mdp, values = PROBLEM.build("sparse", discount=BELOW_ONE), evaluated(BELOW_ONE, POLICY)
    chances = POLICY[..., None] * PROBLEM.probabilities * ~PROBLEM.terminal[:, None, None]
    returns = PROBLEM.rewards + BELOW_ONE[..., None] * values[PROBLEM.successors]
    own = (chances * (returns - values[:, None, None]) ** 2).sum((1, 2))
    variance = np.linalg.solve(np.eye(29) - reference.chain(table(BELOW_ONE**2), POLICY)[0], own)
    assert_allclose(jaxmdp.return_variance(mdp, POLICY), variance, atol=tolerance())
    free = jaxmdp.solve_constrained(mdp, np.ones((29, 3)), np.inf)
    assert_allclose(free.value, np.asarray(mdp.initial) @ best(BELOW_ONE), rtol=tolerance())


def test_monte_carlo_weighs_each_episode_by_its_own_discounts():
    estimate = jaxmdp.monte_carlo(KEY, PROBLEM.build("sparse", discount=BELOW_ONE), POLICY, 20_000, start=3)
    assert abs(estimate.mean - evaluated(BELOW_ONE, POLICY)[3]) < 4 * estimate.standard_error


def test_a_bad_entry_is_named_unless_its_row_does_not_count():
    live = PROBLEM.table.live
    assert PROBLEM.build("sparse", discount=np.where(live, BELOW_ONE, np.nan)).valid
    state, action = np.argwhere(live)[5]
    bad = BELOW_ONE.copy()
    bad[state, action] = -0.5
    with pytest.raises(ValueError, match=f"discount of state {state}, action {action} is -0.5"):
        PROBLEM.build("sparse", discount=bad)
