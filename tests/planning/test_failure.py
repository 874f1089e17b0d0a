import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from jaxmdp import SolveError, Status
from tests.support import case_model, load_case, random_problem

PROBLEM = random_problem(terminal=0, discount=0.99)


def test_the_iteration_limit():
    mdp = case_model(load_case("iteration_cap"))
    with pytest.raises(SolveError, match="Raise max_iterations"):
        jaxmdp.value_iteration(mdp, max_iterations=100)
    last = jaxmdp.value_iteration(mdp, max_iterations=100, strict=False)
    assert (last.status, last.converged, last.iterations) == (Status.ITERATION_LIMIT, False, 100)


def test_a_tolerance_below_the_float_type():
    with pytest.raises(SolveError, match=r"PRECISION_LIMIT.*float64"):
        jaxmdp.solve(case_model(load_case("float32_stall")), tol=1e-6)


def test_overflow():
    with pytest.raises(SolveError, match="NOT_FINITE"):
        jaxmdp.solve(PROBLEM._replace(rewards=PROBLEM.rewards * 1e38).build("sparse"))


def value(scale, discount, stretch):
    problem = PROBLEM._replace(rewards=scale * PROBLEM.rewards, probabilities=stretch * PROBLEM.probabilities)
    return jaxmdp.solve(problem.build("sparse", discount=discount, terminal=None))


GOOD_THEN_BAD = jnp.array([0.9, 1.5, jnp.nan, 0.9, 0.9]), jnp.array([1, 1, 1, 2, jnp.nan])


def test_only_the_failed_elements_of_a_batch_are_spoilt():
    solutions = jax.vmap(value, (None, 0, 0))(1.0, *GOOD_THEN_BAD)
    assert solutions.status.tolist() == [Status.CONVERGED] + [Status.INVALID_MODEL] * 4
    assert np.isfinite(solutions.values[0]).all()
    assert np.isnan(solutions.values[1:]).all()
    assert (solutions.policy[1:] == -1).all()
    assert (solutions.iterations[1:] == 0).all()


def test_failed_elements_have_nan_derivatives_that_a_mask_keeps_out():
    def values(scale):
        return jax.vmap(value, (None, 0, 0))(scale, *GOOD_THEN_BAD).values[:, 0]

    first, forward = jax.jvp(values, (1.0,), (1.0,))
    assert np.isnan(forward[1:]).all()
    assert_allclose(forward[0], first[0], rtol=1e-5)
    backward = jax.vmap(jax.vjp(values, 1.0)[1])(jnp.eye(5))[0]
    assert np.isnan(backward[1:]).all()
    assert_allclose(backward[0], first[0], rtol=1e-5)


def test_plain_grad_raises():
    mdp = PROBLEM.build("sparse")
    with pytest.raises(SolveError, match="ITERATION_LIMIT"):
        jax.grad(lambda g: jaxmdp.value_iteration(mdp.replace(discount=g), max_iterations=2).values[0])(0.9)


def test_a_failed_derivative_is_as_loud_as_a_failed_solve():
    def first(scale):
        return value(scale, 0.99, 1.0).values[0]

    with pytest.raises(SolveError, match="derivative"):
        jax.jvp(first, (1.0,), (jnp.inf,))
    with pytest.raises(SolveError, match="derivative"):
        jax.vjp(first, 1.0)[1](jnp.float32(3e38))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 2], "action 2 in state 1"),
        ([0, -1], "action -1 in state 1"),
        ([0, 0.5], "action 0.5 in state 1"),
        ([1, 0], "action 1 in state 0, where it is forbidden"),
        ([0], "must have shape"),
        ([[0.5, 0.5], [1, 0]], "probability 0.5 to action 1 in state 0"),
        ([[1, 0], [0.5, 0.6]], "in state 1 sum to 1.1"),
    ],
)
def test_bad_policies(policy, message):
    with pytest.raises(ValueError, match=message):
        jaxmdp.evaluate(case_model(load_case("unavailable_actions")), policy)


def test_a_failed_policy_is_not_wrapped_around_under_jit():
    mdp = case_model(load_case("unavailable_actions"))
    solution = jax.jit(jaxmdp.evaluate)(mdp, jnp.array([0, -1]))
    assert solution.status == Status.INVALID_ARGUMENT
    assert np.isnan(solution.values).all()


@pytest.mark.parametrize(
    "options",
    [{"tol": 0}, {"temperature": -1}, {"max_iterations": 0}, {"initial_values": np.full(29, np.nan)}],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}|value given"):
        jaxmdp.solve(PROBLEM.build("sparse"), **options)


def test_one_nan_in_a_large_tangent_is_not_lost():
    """On large arrays, JAX 0.10's `max` passes over NaN."""
    mdp = jaxmdp.problems.garnet(jax.random.key(0), num_states=20_000, num_actions=1, num_successors=2)
    tangent = jnp.zeros_like(mdp.rewards).at[7].set(jnp.nan)

    def values(rewards):
        return jaxmdp.solve(mdp.replace(rewards=rewards)).values

    assert np.isnan(jax.jit(lambda: jax.jvp(values, (mdp.rewards,), (tangent,))[1])()[7])
