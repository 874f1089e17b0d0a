import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from tests import reference
from tests.support import random_policy, random_problem, ring, tolerance

TILTS = np.random.default_rng(5).normal(size=(3, 29, 3, 4))
# The rewards, the probabilities, the discount, the temperature and the policy.
THETA = np.array([0.1, 0.2, 0.9, 0.5, 0.3])


def moved(problem, theta, xp):
    chances = problem.probabilities * xp.exp(theta[1] * TILTS[1])
    changed = problem._replace(
        rewards=problem.rewards + theta[0] * TILTS[0],
        probabilities=chances / chances.sum(-1, keepdims=True),
        discount=theta[2],
    )
    policy = random_policy(problem, stochastic=True) * xp.exp(theta[4] * TILTS[2, ..., 0])
    return changed, policy / policy.sum(1, keepdims=True)


def ours(problem, form, kind):
    def outputs(theta):
        changed, policy = moved(problem, theta, jnp)
        mdp = changed.build(form, terminal=problem.terminal if problem.terminal.any() else None)
        if kind == "occupancy":
            return jaxmdp.occupancy(mdp, policy)[problem.allowed]
        if kind == "soft":
            solution = jaxmdp.solve(mdp, temperature=theta[3])
            return jnp.concatenate(
                [solution.values, solution.log_policy[problem.allowed], solution.policy.ravel()]
            )
        solution = (
            jaxmdp.evaluate(mdp, policy, temperature=theta[3])
            if kind == "evaluate"
            else getattr(jaxmdp, kind)(mdp)
        )
        return jnp.concatenate([solution.values, solution.q_values[problem.allowed]])

    return outputs


def exact(problem, kind):
    def outputs(theta):
        changed, policy = moved(problem, theta, np)
        table = changed.table
        if kind == "occupancy":
            return reference.occupancy(table, policy, ~table.terminal / (~table.terminal).sum())[
                problem.allowed
            ]
        temperature = theta[3] if kind == "soft" else 0
        if kind == "evaluate":
            values = reference.evaluate(table, policy, theta[3])
        else:
            values = reference.policy_iterates(table, policy, 8, temperature)[-1]
        q = reference.bellman(table, values)
        if kind == "soft":
            policy = reference.softmax(q, temperature)
            return np.concatenate([values, np.log(policy[problem.allowed]), policy.ravel()])
        return np.concatenate([values, q[problem.allowed]])

    return outputs


def assert_close(found, expected, relative):
    for column in np.ndindex(expected.shape[1:]):
        index = (slice(None), *column)
        assert_allclose(found[index], expected[index], atol=relative * (1 + np.abs(expected[index]).max()))


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *(("solve", form) for form in ("dense", "sparse", "streamed")),
        ("soft", "events"),
        *(("evaluate", form) for form in ("dense", "sparse")),
        *(("occupancy", form) for form in ("dense", "streamed")),
    ],
    indirect=["form"],
)
def test_reverse_mode(kind, form):
    problem = random_problem(terminal=0.1 if form in ("dense", "streamed") else 0)
    found = jax.jit(jax.jacrev(ours(problem, form, kind)))(THETA)
    assert_close(found, reference.derivative(exact(problem, kind), THETA), 1e-4)


def test_forward_mode_around_jit_and_vmap(float64):
    kind = "value_iteration"
    problem, thetas = random_problem(), np.stack([THETA, 0.9 * THETA])
    _, found = jax.jvp(jax.vmap(jax.jit(ours(problem, "sparse", kind))), (thetas,), (np.ones((2, 5)),))
    for theta, tangent in zip(thetas, found):
        assert_allclose(tangent, reference.derivative(exact(problem, kind), theta).sum(1), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "form", "outer"),
    [
        ("solve", "sparse", jax.jacfwd),
        ("soft", "dense", jax.jacrev),
        ("evaluate", "events", jax.jacfwd),
        ("occupancy", "sparse", jax.jacfwd),
    ],
    indirect=["form"],
)
def test_second_order(kind, form, outer, float64):
    problem = random_problem(terminal=0.1 if form == "dense" else 0)
    weights = np.random.default_rng(0).normal(size=exact(problem, kind)(THETA).shape)
    found = jax.jit(outer(jax.grad(lambda theta: weights @ ours(problem, form, kind)(theta))))(THETA)
    expected = reference.derivative(lambda t: weights @ reference.derivative(exact(problem, kind), t), THETA)
    assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


def test_the_store(precision):
    parameters = {
        "price": 1.0,
        "holding_cost": 0.3,
        "unit_cost": 0.5,
        "delivery_cost": 0.8,
        "demand_rate": 0.1,
        "discount": 0.98,
    }
    found = jax.grad(lambda p: jaxmdp.solve(jaxmdp.problems.retail_store(**p)).values[15])(parameters)
    expected = [268.0413, -186.4326, -256.5399, -27.1787, -947.857, 2979.752]
    assert_allclose([found[name] for name in parameters], expected, rtol=tolerance(1e-5, 2e-6))


def test_a_gradient_with_respect_to_the_model_itself():
    slopes = jax.grad(lambda mdp: jaxmdp.solve(mdp).values[15], allow_int=True)(
        jaxmdp.problems.retail_store()
    )
    assert_allclose(
        [slopes.storage.dynamics.params["price"], slopes.discount], [268.0413, 2979.752], rtol=1e-5
    )


def test_a_captured_array():
    def value(prizes):
        mdp = jaxmdp.from_events(
            lambda _, s, a, e: (1 - s, prizes[s]), [1], num_states=2, num_actions=1, discount=0.5
        )
        return jaxmdp.solve(mdp).values[0]

    assert_allclose(jax.grad(value)(jnp.ones(2)), [4 / 3, 2 / 3], rtol=1e-6)


def test_rows_count_as_normalised():
    transitions = np.array([[[0.6, 0.4]], [[0.3, 0.7]]])

    def values(stretch):
        return jaxmdp.solve(jaxmdp.dense(stretch * transitions, [[1], [2]], 0.99)).values

    assert_allclose(jax.jacfwd(values)(1.0), 0, atol=1e-4)


def test_minus_infinity_and_a_tiny_temperature_give_no_nan():
    problem = random_problem()
    rewards = np.where(problem.allowed, problem.table.rewards, -np.inf)

    def value(rewards, temperature):
        mdp = jaxmdp.dense(problem.table.transitions, rewards, 0.9, terminal=problem.terminal)
        solution = jaxmdp.solve(mdp, temperature=temperature)
        return solution.values.sum() + (solution.policy**2).sum()

    hard = reference.bellman(problem.table, reference.solve(problem.table)).argmax(1)
    for temperature in (1e-7, 1e-25):
        by_reward, by_temperature = jax.grad(value, (0, 1))(rewards, temperature)
        assert np.isfinite(by_temperature)
        assert_allclose(by_reward, reference.occupancy(problem.table, hard, np.ones(29)), atol=1e-3)


def test_at_a_tie_the_derivative_is_the_returned_policys():
    def solve(rewards):
        solution = jaxmdp.solve(jaxmdp.dense([[[1], [1]]], rewards, 0.5))
        return solution.values[0], solution.policy[0]

    gradient, action = jax.grad(solve, has_aux=True)(jnp.ones((1, 2)))
    assert_allclose(gradient[0], 2 * np.eye(2)[action])


@pytest.mark.parametrize(("size", "evaluation"), [(50, "krylov"), (500, None), (4000, None)])
def test_a_cycle_at_a_high_discount_in_float32(size, evaluation):
    mdp, discount = ring(size, 0.5), float(np.float32(0.999))

    def value(discount):
        return jaxmdp.evaluate(
            mdp.replace(discount=discount), np.zeros(size, int), evaluation=evaluation
        ).values[40]

    expected = reference.derivative(lambda g: g[0] ** 40 / (1 - g[0] ** size), [discount], 1e-7)
    assert_allclose(jax.grad(value)(discount), expected, rtol=2e-4)


def test_long_rows_and_large_models_differentiate_without_a_matrix():
    def value(discount, scale):
        mdp = jaxmdp.problems.garnet(
            jax.random.key(0), num_states=4000, num_successors=20, reward_scale=scale, discount=discount
        )
        return jaxmdp.solve(mdp).values.mean()

    level, (by_discount, by_scale) = jax.value_and_grad(value, (0, 1))(0.9999, 1.0)
    assert_allclose(by_scale, level, rtol=1e-5)
    assert_allclose(by_discount, level / (1 - np.float32(0.9999)), rtol=1e-3)
