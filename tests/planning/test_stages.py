"""Models that change by stage, and final states that must be avoided."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from tests import reference
from tests.support import KEY, keys, random_policy, random_problem

HORIZON, BASE = 4, random_problem()
STAGES = [
    random_problem(seed, discount=0.7 + seed / 10)._replace(terminal=BASE.terminal) for seed in range(HORIZON)
]
STACKED = BASE._make(map(np.array, zip(*STAGES)))
MIXED = np.array([random_policy(stage, stochastic=True) for stage in STAGES])


def model(stage, scale=1.0):
    problem = BASE._make(jnp.asarray(x)[stage] for x in STACKED)
    return problem._replace(rewards=scale * problem.rewards).build("sparse", initial=3)


def induction(choose, final=0.0):
    rows = [np.where(BASE.terminal, 0, final)]
    for index in reversed(range(HORIZON)):
        table = STAGES[index].table
        q = reference.bellman(table, np.nan_to_num(rows[0], neginf=0))
        rows.insert(0, choose(index, np.where(table.transitions @ np.isinf(rows[0]) > 0, -np.inf, q)))
    return np.array(rows)


def best(_, q):
    return q.max(1)


def mean(index, q):
    return (MIXED[index] * np.where(MIXED[index] > 0, q, 0)).sum(1)


def assert_certified(solution, exact):
    finite = np.isfinite(exact)
    assert_array_equal(solution.values == -np.inf, ~finite)
    assert (
        np.abs(np.asarray(solution.values, float)[finite] - exact[finite])
        <= np.asarray(solution.error_bounds)[finite]
    ).all()
    assert solution.error_bound < 1e-4


def test_solving_and_evaluating(precision):
    assert_certified(jaxmdp.solve_finite_horizon(model, HORIZON), induction(best))
    assert_certified(
        jaxmdp.evaluate_finite_horizon(model, MIXED, np.arange(29) / 29), induction(mean, np.arange(29) / 29)
    )


def test_final_states_to_avoid():
    final = np.where(np.arange(29) % 7 == 1, -np.inf, 1)
    exact, solution = induction(best, final), jaxmdp.solve_finite_horizon(model, HORIZON, final_values=final)
    assert 0 < np.isinf(exact[-2]).sum() < 29
    assert_certified(solution, exact)
    assert_array_equal(solution.q_values.max(2), solution.values[:-1])
    assert_certified(jaxmdp.evaluate_finite_horizon(model, solution.policy, final), exact)


def test_a_soft_policy_gives_no_chance_to_ruin_and_differentiates():
    stay_or_move = jaxmdp.dense([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 5], [0, 0]], 1)

    def first_value(final):
        return jaxmdp.solve_finite_horizon(stay_or_move, 3, final_values=final, temperature=0.5).values[0, 0]

    value, slope = jax.jit(jax.value_and_grad(first_value))(jnp.array([2, -jnp.inf]))
    assert_allclose([value, *slope], [5, 1, 0], atol=1e-6)


def test_distributions_and_samples_agree_with_the_chain():
    rows = [np.eye(29)[3]]
    for stage, policy in zip(STAGES, MIXED):
        rows.append(rows[-1] @ (reference.chain(stage.table, policy)[0] + np.diag(BASE.terminal)))
    assert_allclose(jaxmdp.distributions(model, MIXED), rows, atol=1e-6)
    paths = jaxmdp.simulate(keys(20_000), model, MIXED, HORIZON)
    assert_allclose(np.bincount(paths.next_states[:, -1], minlength=29) / 20_000, rows[-1], atol=0.012)
    estimate = jaxmdp.monte_carlo(KEY, model, MIXED, 20_000)
    assert abs(estimate.mean - induction(mean)[0, 3]) < 4 * estimate.standard_error
    assert estimate.truncation_bound == 0


def test_one_policy_on_one_model_needs_a_horizon():
    mdp, chain = BASE.build("sparse"), reference.chain(BASE.table, MIXED[0])[0] + np.diag(BASE.terminal)
    assert_allclose(
        jaxmdp.distributions(mdp, MIXED[0], 5, 3)[-1], np.linalg.matrix_power(chain, 5)[3], atol=1e-6
    )
    with pytest.raises(ValueError, match="Pass a horizon"):
        jaxmdp.distributions(mdp, MIXED[0])


def test_a_gradient_through_the_stages():
    slope = jax.grad(lambda x: jaxmdp.solve_finite_horizon(lambda t: model(t, x), HORIZON).values[0, 3])(1.0)
    assert_allclose(slope, induction(best)[0, 3], rtol=1e-5)


def test_new_numbers_compile_nothing(no_compiling):
    jaxmdp.solve_finite_horizon(lambda t: model(t, 2.0), HORIZON)
    with no_compiling():
        assert_certified(jaxmdp.solve_finite_horizon(lambda t: model(t, 3.0), HORIZON), 3 * induction(best))


def test_an_error_names_the_stage():
    with pytest.raises(ValueError, match=r"At stage 2: The reward of state \d+, action \d is nan"):
        jaxmdp.solve_finite_horizon(lambda t: model(t, jnp.where(t == 2, jnp.nan, 1)), HORIZON)
    with pytest.raises(ValueError, match=r"At stage 1: The policy gives probability .* forbidden"):
        jaxmdp.distributions(model, MIXED[0], HORIZON)
    with pytest.raises(ValueError, match="At stage 1: The terminal states differ"):
        jaxmdp.solve_finite_horizon(lambda t: jaxmdp.dense([[[1]]], [[1]], 1, terminal=(t > 0)[None]), 2)


def test_a_stage_divides_in_float64(float64):
    plan = jaxmdp.solve_finite_horizon(
        lambda age: jaxmdp.dense([[[1.0]]], jnp.full((1, 1), (age + 1) / 3000), 1), 1
    )
    assert plan.values[0, 0] == pytest.approx(1 / 3000, rel=1e-14, abs=0)


def test_one_discount_above_one_is_told_of_the_array_form():
    with pytest.raises(ValueError, match=r"For a finite horizon, an array \[S\]"):
        jaxmdp.dense([[[1.0]]], [[1.0]], 1.02)
    assert (
        jaxmdp.solve_finite_horizon(jaxmdp.dense([[[1.0]]], [[1.0]], np.full(1, 1.5)), 2).values[0, 0] == 2.5
    )
