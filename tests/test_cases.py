"""Small inputs on which other MDP libraries have failed their users."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from tests.support import assert_within_bound, case_model, keys, load_case, ring

DISCOUNTED = [
    "float32_stall",
    "iteration_cap",
    "minus_inf_reward",
    "policy_iteration_ties",
    "q_learning_first_index_ties",
    "row_sum_rounding",
    "span_stop_values",
    "table_repeated_successor",
    "terminal_keeps_paying",
    "truncation_is_not_termination",
    "unavailable_actions",
    "zero_span",
]


@pytest.mark.parametrize("name", DISCOUNTED)
def test_known_answers(name, precision):
    case = load_case(name)
    expected = np.array(case["expected"]["V"])
    for solver in (jaxmdp.solve, jaxmdp.value_iteration):
        solution = solver(case_model(case))
        assert_allclose(
            solution.values, expected, rtol=0, atol=float(solution.error_bound) + case["tolerance"]
        )
        assert solution.error_bound < 2e-3 * np.abs(expected).max()
        if solver is jaxmdp.solve:
            assert_allclose(solution.values, expected, atol=2e-5 * np.abs(expected).max())
        for action, optimal in zip(solution.policy, case["expected"].get("optimal_actions", [])):
            assert action in optimal


def test_a_stochastic_policy_beside_minus_infinity():
    case = load_case("minus_inf_reward")
    mdp = case_model(case, rewards=np.where(case["available"], case["R"], -np.inf), allowed=None)
    assert_within_bound(
        jaxmdp.evaluate(mdp, case["stochastic_policy"]), np.array(case["expected"]["V_stochastic_policy"])
    )


def test_ties_stop_policy_iteration_at_once():
    assert jaxmdp.policy_iteration(case_model(load_case("policy_iteration_ties"))).iterations <= 1


def test_nan_is_not_convergence():
    case = load_case("nan_is_not_convergence")
    rewards = np.array(case["R"])
    rewards[tuple(case["nan_at"])] = np.nan
    with pytest.raises(ValueError, match="state 1, action 0 is nan"):
        case_model(case, rewards=rewards)
    assert not jax.jit(lambda r: jaxmdp.solve(case_model(case, rewards=r)))(rewards).converged


def test_a_state_without_an_action():
    with pytest.raises(jaxmdp.SolveError, match="no allowed action, such as state 1"):
        jaxmdp.solve(case_model(load_case("state_without_action")))


def test_a_sparse_ring_stays_sparse():
    expected = load_case("sparse_ring")["expected"]["V_first_4"]
    for solver in (jaxmdp.solve, jaxmdp.policy_iteration):
        assert_allclose(solver(ring(100_000, 0.9)).values[:4], expected, atol=1e-5)


def test_greedy_ties_break_at_random():
    case = load_case("q_learning_first_index_ties")
    learned = jaxmdp.q_learning(keys(4), case_model(case, initial=0), 2000, exploration=0.0)
    assert (learned.policy[:, :4] == 1).all()
    learned = jaxmdp.q_learning(keys(4), case_model(case, initial=0), 20_000)
    assert_allclose(learned.q_values[0], case["expected"]["Q"], atol=1e-3)


def test_a_time_limit_is_not_an_end():
    case = load_case("truncation_is_not_termination")
    learned = jaxmdp.q_learning(
        keys(1), case_model(case), 1000, step_size=0.5, episode_limit=case["episode_length"]
    )
    assert_allclose(learned.values[0], case["expected"]["V"], rtol=1e-5)
