"""The error bound holds, and is tight enough to be of use."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmdp
from tests import reference
from tests.support import assert_within_bound, random_policy, random_problem

problems = st.builds(
    random_problem,
    st.integers(0, 10**6),
    discount=st.sampled_from([0, 0.5, 0.9, 0.99, 0.999, 0.9999]),
    scale=st.sampled_from([1e-6, 1, 1e6]),
    terminal=st.sampled_from([0, 0, 0.04, 0.5]),
)


def sharpened(problem, power):
    """Nearly deterministic rows mix slowly."""
    chances = problem.probabilities**power
    return problem._replace(probabilities=chances / chances.sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("solver", "x64"),
    [
        (jaxmdp.solve, False),
        (jaxmdp.solve, True),
        (jaxmdp.value_iteration, False),
        (jaxmdp.policy_iteration, True),
    ],
)
@given(problems, st.sampled_from([1, 30]), st.sampled_from([1, 2, 5, 10_000]))
def test_the_bound_holds_wherever_a_solve_stops(solver, x64, problem, power, limit):
    problem = sharpened(problem, power)
    with jax.enable_x64(x64):
        solution = solver(problem.build("sparse"), max_iterations=limit, strict=False)
        assert np.isfinite(solution.error_bound)
        assert_within_bound(solution, reference.solve(problem.table))
        assert_within_bound(solution, reference.evaluate(problem.table, solution.policy))


@given(problems, st.sampled_from([1, 30]), st.sampled_from([1, 3, 10_000]))
def test_the_bound_holds_for_a_stochastic_policy(problem, power, limit):
    problem = sharpened(problem, power)
    policy = random_policy(problem, stochastic=True)
    solution = jaxmdp.evaluate(
        problem.build("dense"), policy, evaluation="iterative", max_iterations=limit, strict=False
    )
    assert_within_bound(solution, reference.evaluate(problem.table, policy))


@pytest.mark.parametrize(
    ("solver", "form"),
    [(jaxmdp.solve, "sparse"), (jaxmdp.value_iteration, "dense"), (jaxmdp.policy_iteration, "dense")],
)
def test_float32_defaults_certify_four_digits(solver, form):
    for discount in (0.9, 0.999, 0.9999):
        for scale in (1e-6, 1, 1e6):
            problem = random_problem(shape=(200, 4, 10), discount=discount, scale=scale, terminal=0)
            exact = reference.policy_iterates(problem.table, problem.allowed.argmax(1), 8)[-1]
            solution = solver(problem.build(form))
            assert_within_bound(solution, exact)
            assert solution.error_bound < 1e-4 * np.abs(exact).max()


def test_a_tolerance_is_met():
    problem = random_problem(terminal=0, discount=0.99)
    loose, tight = (jaxmdp.value_iteration(problem.build("sparse"), tol=tol) for tol in (1.0, 1e-2))
    assert tight.error_bound <= 1e-2 < loose.error_bound <= 1.0


def test_terminal_states_enter_the_span():
    # The one state that counts has a residual of span 0 from the first sweep on.
    mdp = jaxmdp.dense([[[0.5, 0.5]], [[0, 1]]], [[1], [0]], 0.9, terminal=[1])
    solution = jaxmdp.value_iteration(mdp)
    assert_within_bound(solution, np.array([1 / 0.55, 0]))
    assert solution.error_bound < 1e-4


def test_the_bound_covers_the_rounding_of_the_discount():
    solution = jaxmdp.solve(jaxmdp.dense([[[1]]], [[1]], 0.9999))
    assert_within_bound(solution, np.array([10_000]))
    assert solution.error_bound < 0.1
