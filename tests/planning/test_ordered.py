"""Deep models, which are solved in order, and slow chains, which are factorised."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse import csgraph

import jaxmdp
from jaxmdp import SolveError, Status
from jaxmdp.models import graph, listing
from jaxmdp.planning.ordered import deep, gauss_seidel, search, sparse_lu
from tests import reference
from tests.support import assert_within_bound, in_float64, random_policy, random_problem, tolerance

SIZE = 3001
STATES = np.arange(SIZE)


@pytest.fixture
def in_order(monkeypatch):
    """For each solve that may go in order, whether it was certified there."""
    found, work = [], search.with_ordered_work

    def watched(*arguments):
        controls, ends = work(*arguments)
        found.append(controls.solved is not None)
        return controls, ends

    monkeypatch.setattr("jaxmdp.planning.engine.solver.with_ordered_work", watched)
    return found


def walk(steps, chances, rewards, discount=1, size=SIZE, **options):
    """`steps` and `chances` are `[A, K]`, and `rewards` broadcasts to `[S, A]`."""
    successors = np.clip(np.arange(size)[:, None, None] + np.array(steps)[None], 0, size - 1)
    chances = jnp.broadcast_to(jnp.array(chances), successors.shape)
    return jaxmdp.sparse(
        successors, chances, jnp.broadcast_to(rewards, successors.shape[:2]), discount, **options
    )


def assert_in_each_state(solution, exact, share):
    assert (np.abs(solution.values - exact) <= solution.error_bounds + 1e-15 * np.abs(exact)).all()
    assert (solution.error_bounds <= share * np.abs(exact) + 1e-20).all()


def corridor(chance=0.5, **options):
    """Action 0 moves on or stays. Action 1 is sure, and dearer."""
    return walk(
        [[-1, 0], [-1, -1]], [[chance, 1 - chance]] * 2, np.array([-1.0, -3]), terminal=[0], **options
    )


def test_only_a_large_and_deep_model_goes_in_order():
    assert deep.if_deep(corridor(), None, True) is not None
    assert deep.if_deep(corridor(size=SIZE - 1), None, True) is None
    assert deep.if_deep(jaxmdp.shard(corridor()), None, True) is None
    assert deep.if_deep(corridor(discount=0.99), None, False) is not None
    assert deep.if_deep(corridor(discount=0.97), None, False) is None
    for stride, is_deep in (1, True), (SIZE // 20, True), (SIZE // 10, False):
        mdp = walk([[-stride, 0]] * 2, [[0.5, 0.5]] * 2, -1.0, terminal=[0])
        assert (deep.if_deep(mdp, None, True) is not None) == is_deep


def test_a_corridor_and_its_derivative(in_order, precision, no_compiling):
    solution = jaxmdp.solve(corridor())
    assert_in_each_state(solution, -2.0 * STATES, tolerance(1e-5, 1e-13))
    other = corridor(0.25)
    with no_compiling():
        solution = jaxmdp.solve(other)
    assert_in_each_state(solution, -3.0 * STATES, tolerance(1e-5, 1e-13))
    assert solution.policy[1:].all()
    assert_in_each_state(
        jaxmdp.evaluate(other, np.full((SIZE, 2), 0.5)), -3.2 * STATES, tolerance(1e-4, 1e-13)
    )
    if not in_float64():
        assert_allclose(jax.grad(lambda p: jaxmdp.solve(corridor(p)).values[100])(0.5), 400, rtol=1e-4)
    assert all(in_order)


def test_a_traced_model_gets_the_same_answer(in_order):
    assert_in_each_state(jax.jit(jaxmdp.solve)(corridor()), -2.0 * STATES, 1e-5)
    assert not in_order


def test_a_fair_walk_is_finished_by_policy_iteration(in_order, precision):
    """Sweeps would need millions. The second action is the same walk, and is cheaper in the upper half."""
    rewards = np.stack([np.full(SIZE, -2.0), np.where(STATES > SIZE // 2, -1, -3)], 1)
    mdp = walk([[-1, 1]] * 2, [[0.5, 0.5]] * 2, rewards, terminal=[0])
    exact = np.append(0, np.cumsum(2 * np.cumsum(rewards.max(1)[:0:-1])[::-1]))
    solution = jaxmdp.solve(mdp, strict=False)
    assert_within_bound(solution, exact)
    assert_allclose(solution.values, exact, rtol=tolerance(1e-6, 1e-14))
    assert in_order == [True]


def test_waiting_in_free_cycles_of_a_deep_model(in_order, precision):
    """States form rings of three, and only one of each has the best way on. A failure leads to the last state."""
    rings, successors = (STATES - 1) // 3, np.zeros((SIZE, 2, 2), int)
    successors[:, 0] = (3 * rings + 1 + STATES % 3)[:, None]
    successors[:, 1, 0], successors[:, 1, 1] = np.maximum(3 * rings - rings % 3, 0), SIZE - 1
    successors[0] = 0
    chances = np.full(successors.shape, 0.5)
    chances[:, 1] = np.where((STATES % 3 == 1)[:, None], [0.999, 0.001], [0.9, 0.1])
    mdp = jaxmdp.sparse(successors, chances, np.zeros((SIZE, 2)), 1)
    solution = jaxmdp.reach_probability(mdp, [0], avoid=[SIZE - 1])
    exact = np.append(0.999 ** (rings[:-2] + 1), [0.9 * 0.999 ** rings[-1], 0])
    assert_in_each_state(solution, exact, tolerance(1e-3, 1e-11))
    own = jaxmdp.reach_probability(mdp, [0], avoid=[SIZE - 1], policy=solution.policy)
    assert_in_each_state(own, exact, tolerance(1e-3, 1e-11))
    assert in_order == [True, True]


def test_a_deep_model_that_gains_or_runs_out_of_iterations_still_fails():
    with pytest.raises(SolveError, match="UNBOUNDED"):
        jaxmdp.solve(walk([[-1, -1], [1, -1]], [[0.5, 0.5], [1, 0]], np.array([-1.0, 2]), terminal=[0]))
    assert jaxmdp.solve(corridor(), tol=1e-9, strict=False).status == Status.PRECISION_LIMIT


def test_a_discounted_maze_needs_no_iteration_for_each_step(precision):
    cells = np.where(np.random.default_rng(1).random((60, 60)) < 0.25, "#", ".")
    cells[-3:, -3:], cells[-1, -1] = ".", "G"
    mdp = jaxmdp.problems.gridworld(cells, discount=0.99)
    pairs, successors, _ = mdp.storage.outcomes()
    back = sparse.csr_array((np.ones(len(pairs)), (np.int32(successors), np.int32(pairs // 4))), (3600, 3600))
    steps = csgraph.dijkstra(back, indices=3599, unweighted=True)
    solution = jaxmdp.solve(mdp, tol=tolerance(0.1, 1e-8))
    assert_within_bound(solution, np.where(mdp.terminal, 0, 100 * (0.99**steps - 1)))
    assert solution.iterations <= 1


def test_tol_saves_work_at_a_discount_of_one(float64):
    problem = random_problem(shape=(301, 3, 4), discount=1.0, terminal=0.02)
    problem = problem._replace(rewards=problem.rewards - 1)
    mdp, policy = problem.build("sparse"), random_policy(problem, stochastic=False)
    exact = reference.evaluate(problem.table, policy)
    rough, fine = (jaxmdp.evaluate(mdp, policy, evaluation="iterative", tol=tol) for tol in (0.1, 1e-9))
    assert 2 * rough.iterations < fine.iterations
    for solution, tol in (rough, 0.1), (fine, 1e-9):
        assert_within_bound(solution, exact)
        assert solution.error_bound <= tol
    solution = jaxmdp.solve(mdp, tol=0.1)
    assert_within_bound(solution, reference.policy_iterates(problem.table, policy, 10)[-1])
    assert 1e-8 < solution.error_bound <= 0.1


def test_a_tol_is_met_where_episodes_are_longer_than_guessed(float64):
    mdp = walk([[-1, 1]] * 2, [[0.5, 0.5]] * 2, -1.0, size=301, terminal=[0])
    solution = jaxmdp.solve(
        mdp, tol=0.01, initial_values=-np.arange(301) * (601 - np.arange(301)) * (1 + 1e-6)
    )
    assert_within_bound(solution, -np.arange(301) * (601 - np.arange(301)))
    assert solution.error_bound <= 0.01


def test_a_slow_chain_is_factorised_under_every_criterion(float64):
    """A fair walk that is paid in proportion to a cosine, which a step only scales."""
    wave, shrink = np.cos(np.pi * (STATES + 0.5) / SIZE), np.cos(np.pi / SIZE)
    mdp, policy = walk([[-1, 1]], [[0.5, 0.5]], 1 + wave[:, None], 1 - 1e-7), np.zeros(SIZE, int)
    solution = jaxmdp.evaluate(mdp, policy, tol=10)
    assert_within_bound(solution, 1e7 / (1e7 * (1 - (1 - 1e-7))) + wave / (1 - (1 - 1e-7) * shrink))
    assert solution.iterations < 2000
    assert_allclose(jaxmdp.solve_average(mdp).values, (wave - wave[0]) / (1 - shrink), rtol=1e-7, atol=1e-4)
    assert_allclose(jaxmdp.stationary_distribution(mdp, policy), 1 / SIZE, rtol=1e-7)


def test_a_slow_chain_with_a_distant_end_solves_under_jit_and_grad(float64):
    """The walk is fair, and falls from state 0 into the last state."""
    successors = np.stack([STATES - 1, np.minimum(STATES + 1, SIZE - 2)], -1)[:, None] % SIZE

    def values(costs):
        mdp = jaxmdp.sparse(
            successors, np.full(successors.shape, 0.5), -costs[:, None], 1, terminal=[SIZE - 1]
        )
        solution = jaxmdp.evaluate(mdp, np.zeros(SIZE, int))
        return solution.values[0], solution

    visits, solution = jax.jit(jax.grad(values, has_aux=True))(jnp.ones(SIZE))
    assert_in_each_state(solution, np.append(-(STATES[1:] * (2.0 * SIZE - 1 - STATES[1:])), 0), 1e-9)
    assert_allclose(visits[:-1], -2, rtol=1e-8)
    assert solution.iterations < 2000


def test_components_are_sorted_however_scipy_numbers_them(monkeypatch):
    find = csgraph.connected_components

    def shuffled(*arguments, **options):
        count, labels = find(*arguments, **options)
        return count, np.random.default_rng(0).permutation(count).astype(labels.dtype)[labels]

    monkeypatch.setattr(csgraph, "connected_components", shuffled)
    found = deep.if_deep(corridor(), None, True).graph
    assert (np.diff(found.sorted_components()) > 0).all()


def test_a_batch_of_slow_chains_of_middling_size():
    def iterations(discount):
        mdp = walk([[-1, 1]], [[0.5, 0.5]], 1.0, discount, size=501, terminal=[0])
        solution = jaxmdp.evaluate(mdp, np.zeros(501, int))
        return solution.values[-1], solution.iterations

    values, counts = jax.vmap(iterations)(jnp.array([0.5, 1]))
    assert_allclose(values, [2, 500 * 501], rtol=1e-5)
    assert counts.max() < 2000


def test_a_random_graph_is_dearer_to_factorise_than_a_shuffled_band():
    rng, size = np.random.default_rng(0), 20_000
    states, shuffle = np.repeat(np.arange(size), 3), rng.permutation(size)

    def cost(rows, columns):
        return sparse_lu.factorisation_time(
            sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))
        )

    nearby = np.clip(states + np.tile([-1, 1, 2], size), 0, size - 1)
    with_resets = np.where(nearby == states + 2, 0, nearby)
    banded = max(cost(states, nearby), cost(shuffle[states], shuffle[nearby]), cost(states, with_resets))
    assert cost(states, rng.integers(size, size=len(states))) > 1000 * banded


def test_scalar_loops_update_in_place():
    """A copy inside one of them would make its time quadratic."""
    indices, floats, one = jnp.zeros(999, jnp.int32), jnp.zeros(999), np.int32(1)
    tables = gauss_seidel.Tables(*[indices] * 4, floats)
    for function, arguments in (
        (gauss_seidel.sweep_blocks, (tables, indices, floats, floats, floats, one)),
        (listing._drop_pairs, (*[indices] * 5, one)),
    ):
        loops = jax.jit(function).lower(*arguments).compile().as_text().split("ENTRY")[0]
        assert "dynamic-update-slice" in loops
        assert not re.search(r"\[999\]\S* copy\(", loops)


def test_a_search_leaps_along_a_long_chain():
    """The policy moves left below state 400, and right from there on."""
    states = STATES
    mdp = walk([[-1], [1]], [[1.0], [1.0]], 0.0, 0.9)
    policy, targets = (states >= 400).astype(np.int32), jnp.stack([states == 0, states == 600])
    reached = jax.jit(jax.vmap(graph.can_reach, (None, None, 0)))(mdp, policy, targets)
    np.testing.assert_array_equal(reached, [states < 400, (states >= 400) & (states <= 600)])
    assert graph.can_reach(mdp, None, targets[0]).all()
    assert graph.recurrent_state(mdp, jnp.int32(states < 350)) in (349, 350)
