"""A solve is one small program, which never calls the host, and does no more than its model needs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from jaxmdp.planning.engine import compensated
from tests import reference
from tests.support import assert_within_bound, equations, random_problem


def scattered(num_states, discount=0.95):
    rng, shape = np.random.default_rng(0), (num_states, 4, 5)
    tables = (
        rng.integers(num_states, size=shape),
        rng.dirichlet(np.ones(5), shape[:2]),
        -rng.random(shape[:2]),
    )
    return jaxmdp.sparse(*tables, discount, terminal=[0])


def test_the_size_of_the_program():
    """Compiling takes time in proportion."""
    mdp = scattered(1500)

    def size(function, argument):
        return len(list(equations(jax.make_jaxpr(function)(argument).jaxpr)))

    def total(**changes):
        return jaxmdp.solve(mdp.replace(**changes)).values.sum()

    assert size(lambda rewards: total(rewards=rewards), mdp.rewards) < 1800
    assert size(jax.grad(lambda rewards: total(rewards=rewards)), mdp.rewards) < 3900
    assert size(lambda discount: total(discount=discount), 0.9) < 3500


@pytest.mark.parametrize("num_states", [501, 3001])
def test_every_criterion_can_be_exported(num_states):
    def answers(mdp):
        policy = jaxmdp.solve(mdp).policy
        return jaxmdp.solve_average(mdp).gain, jaxmdp.stationary_distribution(mdp, policy)

    leaves, structure = jax.tree.flatten(scattered(num_states))
    exported = jax.export.export(jax.jit(lambda leaves: answers(jax.tree.unflatten(structure, leaves))))(
        leaves
    )
    assert "callback" not in exported.mlir_module()


def test_an_easy_model_meets_its_tol_with_the_plain_backup(float64, monkeypatch):
    monkeypatch.setattr(compensated, "advantages", None)
    problem = random_problem(shape=(211, 3, 4), discount=1.0, terminal=0.002)
    endless = jaxmdp.solve_average(problem.build("sparse", terminal=None), tol=1e-6)
    change = jaxmdp.bellman(problem.build("sparse", terminal=None), endless.values).max(1) - endless.values
    assert_allclose(change, endless.gain, atol=1e-6)

    # Episodes are longer here than the first search guesses.
    problem = problem._replace(rewards=problem.rewards - 1, terminal=np.arange(211) == 0)
    policy = problem.allowed.argmax(1)
    exact = reference.evaluate(problem.table, policy)
    assert_within_bound(jaxmdp.evaluate(problem.build("sparse"), policy, tol=1e-5), exact)
    solution = jaxmdp.solve(problem.build("sparse"), tol=1e-5)
    assert_within_bound(
        solution, reference.policy_iterates(problem.table, np.asarray(solution.policy), 5)[-1]
    )


def soft_backup(table, values, temperature):
    q = np.where(table.allowed, table.rewards + table.discount * table.transitions @ values, -np.inf)
    return np.where(table.terminal, 0, temperature * np.logaddexp.reduce(q / temperature[:, None], 1))


def test_a_temperature_for_each_state_or_stage(float64):
    problem, by_state = random_problem(), np.linspace(0.1, 2, 29)
    mdp, table = problem.build("sparse"), problem.table
    values = np.asarray(jaxmdp.solve(mdp, temperature=by_state).values)
    assert_allclose(soft_backup(table, values, by_state), values, atol=1e-10)
    for given in (by_state, np.array([0.5, 1, 2]), np.outer([0.5, 1, 2], by_state)):
        rows = np.broadcast_to(given[:, None] if given.shape == (3,) else given, (3, 29))
        values = np.asarray(jaxmdp.solve_finite_horizon(mdp, 3, temperature=given).values)
        assert_allclose([soft_backup(table, *x) for x in zip(values[1:], rows)], values[:-1], atol=1e-12)

    def total(temperature):
        return jaxmdp.solve(mdp, temperature=temperature).values.sum()

    assert_allclose(
        jax.grad(total)(jnp.asarray(by_state))[3],
        reference.derivative(lambda x: total(by_state + x * (np.arange(29) == 3)), [0.0])[0],
        rtol=1e-5,
    )
    with pytest.raises(ValueError, match="one for each stage, or one for each state"):
        jaxmdp.solve_finite_horizon(mdp, 29, temperature=by_state)
    with pytest.raises(ValueError, match=r"temperature must be positive and finite, or None, not -0\.1"):
        jaxmdp.solve(mdp, temperature=-by_state)


def test_the_soft_gain_and_its_derivative(float64):
    problem = random_problem(discount=1.0, terminal=0)
    mdp = problem.build("sparse", terminal=None)
    solution = jaxmdp.solve_average(mdp, temperature=0.3)
    values, policy = np.asarray(solution.values), np.asarray(solution.policy)
    assert_allclose(soft_backup(problem.table, values, np.full(29, 0.3)) - values, solution.gain, atol=1e-10)
    assert_allclose(jaxmdp.evaluate_average(mdp, policy, temperature=0.3).gain, solution.gain, atol=1e-10)
    entropy = -(policy * np.where(policy > 0, solution.log_policy, 0)).sum(1)
    slope = jax.grad(lambda temperature: jaxmdp.solve_average(mdp, temperature=temperature).gain)(0.3)
    assert_allclose(slope, jaxmdp.stationary_distribution(mdp, policy) @ entropy, rtol=1e-8)
