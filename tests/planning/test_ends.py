"""Dead ends, closed classes that earn nothing, and the chance of reaching a target."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import SolveError, Status
from jaxmdp.planning.ordered import deep
from tests import reference
from tests.support import Problem

SIZE = 6


@pytest.fixture(params=["swept", "listed"])
def search(request, monkeypatch):
    """A "listed" model takes the path of a large and deep one."""
    if request.param == "listed":
        monkeypatch.setattr(deep, "_SMALL", 0)
        monkeypatch.setattr(deep, "_DEPTH", 0)


def tangle(seed, rewards):
    """Mostly short moves, which make pits, free cycles and closed classes. State 0 is terminal."""
    rng, shape = np.random.default_rng(seed), (SIZE, 2, 2)
    steps = rng.choice([-2, -1, 0, 0, 1, 1], (SIZE, 2, rng.integers(1, 3)))
    successors = np.broadcast_to(np.clip(np.arange(SIZE)[:, None, None] + steps, 0, SIZE - 1), shape)
    paid = np.broadcast_to(rng.choice(rewards, (SIZE, 2, 1)), shape)
    return Problem(successors, np.full(shape, 0.5), paid, 1.0, np.ones(shape[:2], bool), np.arange(SIZE) == 0)


def in_reach(matrix):
    return np.linalg.matrix_power((matrix > 0) + np.eye(len(matrix)), len(matrix)) > 0


def follow(table, policy):
    """The policy's totals, its recurrent states, and whether one of those pays."""
    matrix, weights = reference.chain(table, policy)[0], reference.probabilities(table, policy)
    reach = in_reach(matrix)
    recurrent = (reach <= reach.T).all(1) & ~table.terminal
    ended = reference.table(*table[:4], terminal=table.terminal | recurrent)
    doomed = reach @ (recurrent & (weights * table.rewards < 0).any(1))
    gains = (recurrent & (weights * table.rewards > 0).any(1)).any()
    return np.where(doomed, -np.inf, reference.evaluate(ended, policy)), recurrent, gains


def best_totals(table):
    """By trying every policy. One may wait for ever only in a class that no action leaves without risk."""
    policies = [follow(table, policy) for policy in reference.every_policy(table)]
    if any(gains for *_, gains in policies):
        return None
    dead = np.max([values for values, *_ in policies], 0) == -np.inf
    reach = in_reach((table.transitions * (table.transitions @ dead == 0)[..., None]).sum(1))
    closed = (reach <= reach.T).all(1)
    return np.max([values for values, recurrent, _ in policies if (closed | dead)[recurrent].all()], 0)


def assert_totals(solution, table, exact):
    dead, values = exact == -np.inf, np.asarray(solution.values, float)
    assert_array_equal(values == -np.inf, dead)
    assert (np.abs(values[~dead] - exact[~dead]) <= solution.error_bounds[~dead] + 1e-14).all()
    assert solution.error_bound < 1e-3
    assert not solution.error_bounds[dead].any()
    q = np.where(table.transitions @ dead > 0, -np.inf, reference.bellman(table, np.where(dead, 0, exact)))
    assert_allclose(solution.q_values, q, atol=1e-4)
    assert_allclose(follow(table, np.asarray(solution.policy))[0], exact, atol=1e-4)


@pytest.mark.parametrize(
    ("search", "precision"),
    [("swept", "float32"), ("listed", "float32"), ("listed", "float64")],
    indirect=True,
)
def test_totals_around_pits_and_free_cycles(search, precision):
    seen = set()
    for seed in range(60):
        problem = tangle(seed, [-2.0, -1, 0, 0] + [1] * (seed % 3 == 0))
        table, mdp = problem.table, problem.build("sparse", initial=0)
        exact, solution = best_totals(table), jaxmdp.solve(mdp, strict=False)
        if exact is not None:
            assert_totals(solution, table, exact)
            seen |= {"dead"} if np.isinf(exact).any() else set()
            seen |= (
                {"waits"}
                if follow(table, np.asarray(solution.policy))[1][np.isfinite(exact)].any()
                else set()
            )
        elif not solution.converged:
            assert solution.status in (Status.NEVER_ENDS, Status.UNBOUNDED)
            seen.add("fails")
        policy = np.random.default_rng(seed).choice([0, 0.5, 1], SIZE)
        policy = np.stack([policy, 1 - policy], 1)
        (exact, _, gains), solution = follow(table, policy), jaxmdp.evaluate(mdp, policy, strict=False)
        assert solution.status == (Status.NEVER_ENDS if gains else Status.CONVERGED)
        if not gains:
            assert_totals(solution, table, exact)
    assert seen == {"dead", "waits", "fails"}


def chance(table, policy):
    """Of ending in state 0, where state 1 is to be avoided."""
    table = reference.table(table.transitions, table.transitions[..., 0], 1, terminal=np.arange(SIZE) < 2)
    return follow(table, policy)[0] + (np.arange(SIZE) == 0)


@pytest.mark.parametrize("minimise", [False, True])
def test_the_chance_of_reaching_a_target(minimise, search):
    for seed in range(40):
        problem = tangle(seed, [-1.0, 1])
        table, mdp = problem.table, problem.build("sparse", discount=0.5, terminal=None)
        chances = [chance(table, policy) for policy in reference.every_policy(table)]
        exact = np.min(chances, 0) if minimise else np.max(chances, 0)
        solution = jaxmdp.reach_probability(mdp, [0], avoid=[1], minimise=minimise)
        assert (np.abs(solution.values - exact) <= solution.error_bounds + 1e-14).all()
        assert solution.error_bound < 1e-4
        assert_allclose(chance(table, np.asarray(solution.policy)), exact, atol=1e-5)
        assert_allclose(solution.q_values[2:], (table.transitions @ exact)[2:], atol=1e-5)
        if not minimise:
            given = jaxmdp.reach_probability(mdp, [0], avoid=[1], policy=np.ones(SIZE, int))
            assert_allclose(given.values, chances[-1], atol=1e-5)


def ledge(risk, pit=-1.0, form="sparse", **options):
    """From the start: walk to the goal by a free step, or jump at a risk of the pit. The goal is a free cycle."""
    successors = np.array([[[1, 1], [2, 4]], [[2, 0], [2, 0]], [[3, 3]] * 2, [[2, 2]] * 2, [[4, 4]] * 2])
    chances = jnp.broadcast_to(jnp.array([1 - risk, risk]), (5, 2, 2))
    rewards = jnp.broadcast_to(jnp.array([[-3, 5], [0, -1], [0, 0], [0, 0], [pit, -1]])[..., None], (5, 2, 2))
    problem = Problem(successors, chances, rewards, 1, np.ones((5, 2), bool), None)
    return problem.build(form, state_names=["start", "path", "goal", "beyond", "pit"], **options)


@pytest.mark.parametrize("form", ["sparse", "streamed"], indirect=True)
def test_dead_ends_under_jit_vmap_and_grad(form):
    def value(risk, pit):
        solution = jaxmdp.solve(ledge(risk, pit, form, initial=0))
        return solution.values[0], solution

    risks, pits = jnp.array([0.25, 0.25, 0.25]), jnp.array([-1.0, 0, 1])
    slopes, solutions = jax.jit(jax.vmap(jax.grad(value, has_aux=True)))(risks, pits)
    assert solutions.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.NEVER_ENDS]
    assert_allclose(solutions.values, [[-4, -1, 0, 0, -np.inf], [5, 1.25, 0, 0, 0], [np.nan] * 5], rtol=1e-6)
    assert_allclose(solutions.q_values[:2, 0], [[-4, -np.inf], [-1.75, 5]], rtol=1e-6)
    assert_allclose(slopes, [-3 / 0.75**2, 0, np.nan], atol=1e-5)


def test_a_free_step_towards_a_closed_class_keeps_its_derivative(search):
    mdp = ledge(0.25, initial=0)
    visits = jax.grad(lambda rewards: jaxmdp.solve(mdp.replace(rewards=rewards)).values[0])(mdp.rewards)
    assert_allclose(visits[:2], [[4 / 3, 0], [4 / 3, 0]], rtol=1e-5)


def test_the_advice_for_a_dead_start_works():
    mdp = ledge(0.25)
    with pytest.raises(
        SolveError, match=r"state 4 \('?pit'?\) cannot be sure to end, so it is worth -inf.*initial="
    ):
        jaxmdp.solve(mdp)
    mdp = mdp.replace(initial="start")
    for solution in jaxmdp.solve(mdp), jaxmdp.solve(mdp, progress=lambda _: None):
        assert_allclose(solution.values, [-4, -1, 0, 0, -np.inf], rtol=1e-6)
    assert_allclose(jaxmdp.solve(mdp, initial_values=solution.values).values, solution.values, rtol=1e-6)
    with pytest.raises(SolveError, match="a reward can recur"):
        jaxmdp.solve(ledge(0.25, 1.0, initial=0))
    with pytest.raises(SolveError, match="return_variance"):
        jaxmdp.return_variance(mdp, [0] * 5)


def test_a_reward_on_the_way_to_ruin_does_not_recur_for_ever(search):
    gamble = jaxmdp.sparse(
        [[[0, 0]], [[1, 2]], [[2, 2]]], np.full((3, 1, 2), 0.5), [[0], [9], [-1]], 1, initial=0
    )
    assert jaxmdp.solve(gamble).values.tolist() == [0, -np.inf, -np.inf]


def test_a_discount_of_zero_hides_a_dead_end_and_no_other_does(search):
    mdp = jaxmdp.sparse(np.full((3, 1, 1), 2), np.ones((3, 1, 1)), -np.ones((3, 1)), [0, 0.5, 1], initial=0)
    assert jaxmdp.solve(mdp).values.tolist() == [-1, -np.inf, -np.inf]


def test_the_derivative_of_a_chance_under_jit():
    def ruin(up):
        """The gambler may also wait."""
        successors = np.clip(np.arange(5)[:, None, None] + [[0, 0], [1, -1]], 0, 4)
        chances = jnp.broadcast_to(jnp.array([up, 1 - up]), successors.shape)
        mdp = jaxmdp.sparse(successors, chances, np.zeros((5, 2)), 0.9)
        return jaxmdp.reach_probability(mdp, [4], avoid=[0]).values[2]

    exact = [0.16 / 0.52, 2 * 0.4 * 0.6 / 0.52**2]
    assert_allclose(jax.jit(jax.value_and_grad(ruin))(0.4), exact, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": None}, "targets must be"),
        ({"targets": [7]}, "targets must be a mask"),
        ({"targets": ["goal"], "avoid": ["cliff"]}, "avoid.*cliff|cliff.*avoid"),
        ({"targets": ["goal"], "minimise": True, "policy": [0] * 5}, "nothing to minimise"),
    ],
)
def test_bad_questions(options, message):
    with pytest.raises(ValueError, match=message):
        jaxmdp.reach_probability(ledge(0.25), **options)


def test_visits_and_a_learners_records_pass_over_what_never_ends():
    """From state 0, the actions lead to a pit, to the goal, and to a free cycle."""
    successors = np.array([[1, 2, 3], [1] * 3, [2] * 3, [4] * 3, [3] * 3])[..., None]
    rewards = np.array([[-1, -5, -3], [-1] * 3, *np.zeros((3, 3))])
    mdp = jaxmdp.sparse(successors, np.ones(successors.shape), rewards, 1, initial=0)
    assert jaxmdp.occupancy(mdp, [1] * 5).sum() == 1
    with pytest.raises(SolveError, match="must end"):
        jaxmdp.occupancy(mdp, [0] * 5)
    assert jaxmdp.q_error(mdp)(rewards + 0.5) == 0.5
    loss = jaxmdp.policy_loss(mdp)
    assert [loss(np.eye(3)[[action] * 5]) for action in range(3)] == [np.inf, 2, 0]


def test_a_chance_without_a_bound_is_refused():
    """Haddad and Monmege's chain: from the middle, each step outwards has an even chance to fall back."""
    states, half = np.arange(81), 40
    successors = np.stack([np.clip(states + np.sign(states - half), 0, 80), np.full(81, half)], 1)
    chances = np.full((81, 2), 0.5)
    successors[half], chances[half] = [half - 1, half + 1], [0.7, 0.3]
    mdp = jaxmdp.sparse(successors[:, None], chances[:, None], np.zeros((81, 1)), 1, terminal=[0, 80])
    with pytest.raises(SolveError, match=r"so many steps.*float64"):
        jaxmdp.reach_probability(mdp, [0])
    rough = jaxmdp.reach_probability(mdp, [0], strict=False)
    assert (rough.status, rough.error_bound) == (Status.PRECISION_LIMIT, np.inf)
    assert_allclose(rough.values[half], 0.7, rtol=1e-4)
