import functools

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from tests import reference
from tests.support import (
    assert_within_bound,
    element,
    equations,
    random_policy,
    random_problem,
    stack,
    tolerance,
)

EVALUATIONS = ["direct", "iterative", "krylov"]
SOLVERS = {
    "solve": jaxmdp.solve,
    "value_iteration": jaxmdp.value_iteration,
    **{name: functools.partial(jaxmdp.policy_iteration, evaluation=name) for name in EVALUATIONS},
}
FORMS, PRECISIONS = ["dense", "sparse", "events", "streamed"], ["float32", "float64"]
PROBLEMS = [random_problem(0), random_problem(1, terminal=0, discount=0.99)]


def in_every_form(name, options):
    """Each option meets each form. The precisions take turns, so that each meets both."""
    cases = [
        (x, form, PRECISIONS[(i + j) % 2]) for i, x in enumerate(options) for j, form in enumerate(FORMS)
    ]
    return pytest.mark.parametrize((name, "form", "precision"), cases, indirect=["form", "precision"])


def check_optimal(solution, problem, temperature=0.0):
    table = problem.table
    exact = reference.solve(table, temperature)
    assert solution.converged
    assert solution.error_bound < tolerance(3e-4) * np.abs(exact).max()
    assert_within_bound(solution, exact)
    assert_within_bound(solution, reference.evaluate(table, solution.policy, temperature))
    assert_allclose(solution.q_values, reference.bellman(table, exact), atol=2 * float(solution.error_bound))


@in_every_form("solver", SOLVERS)
def test_optimal(solver, form, precision):
    for problem in PROBLEMS:
        check_optimal(SOLVERS[solver](problem.build(form)), problem)


@pytest.mark.parametrize(
    ("solver", "form"), list(zip(SOLVERS, [*FORMS[::-1], "streamed"])), indirect=["form"]
)
def test_under_jit_and_vmap(solver, form):
    episodic = solver == "solve"
    problems = PROBLEMS if episodic else [PROBLEMS[1], random_problem(2, terminal=0)]
    models = [problem.build(form, terminal=problem.terminal if episodic else None) for problem in problems]
    solutions = jax.jit(jax.vmap(SOLVERS[solver]))(stack(*models))
    for index, problem in enumerate(problems):
        check_optimal(element(solutions, index), problem)


@in_every_form("evaluation", EVALUATIONS)
def test_evaluate(evaluation, form, precision):
    stochastic = (evaluation == "iterative") == (precision == "float32")
    for problem in PROBLEMS:
        policy = random_policy(problem, stochastic=stochastic)
        solution = jaxmdp.evaluate(problem.build(form), policy, evaluation=evaluation)
        assert_within_bound(solution, reference.evaluate(problem.table, policy))
        assert solution.error_bound < tolerance(1e-2)


@pytest.mark.parametrize("form", ["dense", "streamed"], indirect=True)
def test_evaluate_many_policies(form):
    policies = np.stack([random_policy(PROBLEMS[0], seed, stochastic=True) for seed in range(3)])
    solutions = jax.jit(jax.vmap(jaxmdp.evaluate, (None, 0)))(PROBLEMS[0].build(form), policies)
    for index, policy in enumerate(policies):
        assert_within_bound(element(solutions, index), reference.evaluate(PROBLEMS[0].table, policy))


@in_every_form("stochastic", [False, True])
def test_occupancy(form, precision, stochastic):
    for problem in PROBLEMS:
        mdp, policy = problem.build(form), random_policy(problem, stochastic=stochastic)
        exact = reference.occupancy(problem.table, policy, np.asarray(mdp.initial, float))
        assert_allclose(jaxmdp.occupancy(mdp, policy), exact, atol=tolerance(5e-5))


@in_every_form("temperatures", [(1.0, 1e-2)])
def test_temperature(temperatures, form, precision):
    for problem in PROBLEMS:
        for temperature in temperatures:
            solution = jaxmdp.solve(problem.build(form), temperature=temperature)
            check_optimal(solution, problem, temperature)
            assert_allclose(np.exp(solution.log_policy), solution.policy, atol=tolerance(1e-6))
            assert (np.isfinite(solution.log_policy) == problem.allowed).all()


def test_temperature_takes_few_iterations_at_a_high_discount(float64):
    assert jaxmdp.solve(jaxmdp.problems.retail_store(discount=0.9999), temperature=0.1).iterations <= 8


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 70, 2), (150, 2, 40)])
def test_odd_shapes(shape):
    problem = random_problem(shape=shape, terminal=0)
    for form in ("dense", "sparse"):
        check_optimal(jaxmdp.solve(problem.build(form)), problem)


def test_histories(float64):
    problem = PROBLEMS[1]
    mdp, start = problem.build("sparse"), np.linspace(0, 1, 29)
    swept = jaxmdp.value_iteration(mdp, initial_values=start, history=5)
    assert_allclose(swept.history, reference.sweeps(problem.table, start, 5), atol=1e-12)

    first = random_policy(problem, stochastic=False)
    improved = jaxmdp.policy_iteration(mdp, initial_policy=first, history=12)
    count = int(improved.iterations) + 1
    assert_allclose(
        improved.history[:count], reference.policy_iterates(problem.table, first, count), atol=1e-9
    )
    assert count < 12
    assert np.isnan(improved.history[count:]).all()


def test_a_warm_start_saves_iterations():
    mdp = PROBLEMS[1].build("sparse")
    cold = jaxmdp.value_iteration(mdp, tol=1e-2)
    assert jaxmdp.value_iteration(mdp, tol=1e-2, initial_values=cold.values).iterations < cold.iterations // 2


def test_new_numbers_do_not_compile(form, no_compiling):
    jaxmdp.solve(PROBLEMS[0].build(form), tol=1e-2, max_iterations=50)
    with no_compiling():
        jaxmdp.solve(PROBLEMS[1].build(form), tol=2e-2, max_iterations=60)


def test_a_model_is_an_argument_like_any_other():
    counted = jax.jit(chex.assert_max_traces(lambda mdp: jaxmdp.solve(mdp).values, n=1))
    cheap, dear = (counted(jaxmdp.problems.retail_store(price=price)) for price in (1, 2.0))
    assert (dear > cheap).all()


def test_a_dense_model_of_one_state(precision):
    """XLA turns such products into plain arithmetic, which not every algorithm allows."""
    mdp = jaxmdp.dense([[[1.0], [1.0]]], [[1, 2]], 0.5)
    assert_allclose(jaxmdp.solve(mdp).values, 4)
    assert_allclose(jaxmdp.occupancy(mdp, [1]), [[0, 2]])


def test_every_contraction_is_at_full_precision():
    mdp, policy = PROBLEMS[0].build("dense"), random_policy(PROBLEMS[0], stochastic=True)

    def everything(discount):
        model = mdp.replace(discount=discount)
        values = (
            sum(solver(model).values for solver in SOLVERS.values()) + jaxmdp.evaluate(model, policy).values
        )
        return values.sum() + jaxmdp.occupancy(model, policy).sum()

    found = equations(jax.make_jaxpr(jax.grad(everything))(0.9).jaxpr)
    precisions = {e.params["precision"] for e in found if e.primitive.name == "dot_general"}
    assert precisions - {(jax.lax.Precision.HIGHEST,) * 2} == {jax.lax.DotAlgorithmPreset.F32_F32_F32}


def test_a_policy_by_name():
    robot = jaxmdp.problems.transport_robot()
    named = jaxmdp.evaluate(robot, ["Load", "Left", "Left", "Right", "Right", "Unload"])
    assert_array_equal(named.policy, [2, 0, 0, 1, 1, 3])


def test_the_first_of_many_tied_actions_is_taken():
    rewards = np.zeros((2, 50))
    rewards[0, [7, 30]] = rewards[1, 49] = 1
    assert jaxmdp.solve(jaxmdp.dense(np.full((2, 50, 2), 0.5), rewards, 0.5)).policy.tolist() == [7, 49]
