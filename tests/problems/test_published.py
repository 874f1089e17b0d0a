"""The built-in problems against the figures that their sources print."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import problems
from tests import reference
from tests.support import KEY, tolerance


def test_the_retail_store(precision):
    store = problems.retail_store()
    solution = jaxmdp.solve(store)
    assert solution.policy.tolist() == [10, 9, 8, 7] + [0] * 12
    assert_allclose(solution.values[::15], [58.653099, 62.098571], atol=tolerance(1e-4, 1e-6))
    assert store.initial[15] == 1


def test_the_store_takes_any_demand_and_pays_only_for_what_fits():
    store = problems.retail_store(capacity=3, demand=[0, 0, 0, 0, 0, 1])
    assert_allclose(store.rewards[2], [2 - 0.6] + [3 - 0.6 - 0.8 - 0.5] * 3, rtol=1e-6)


def test_the_transport_robot(float64):
    """Melo's Q_5, Q_20 and Q*, in the rows of 1U and 3L."""
    robot = problems.transport_robot()
    solution = jaxmdp.value_iteration(robot, history=19)
    tables = [jaxmdp.bellman(robot, solution.history[sweeps - 1]) for sweeps in (4, 19)] + [solution.q_values]
    printed = [
        [[0, 0, 8.57, 0], [9.03, 9.5, 9.5, 10]],
        [[18.53, 17.61, 19.51, 18.54], [20.54, 21.62, 21.62, 26.73]],
        [[30.75, 29.21, 32.37, 30.75], [34.07, 35.86, 35.86, 37.75]],
    ]
    assert_allclose(np.array(tables)[:, ::5], printed, atol=0.007)


def test_a_garnet_has_distinct_uniform_successors():
    transitions = problems.garnet(KEY, num_states=6, num_actions=500, num_successors=4).to_dense().transitions
    assert ((transitions > 0).sum(-1) == 4).all()
    assert_allclose((transitions > 0).mean((0, 1)), 4 / 6, atol=0.03)


# De Moor, Gijsbrechts and Boute (2022), Figure 3, as quoted in mdpax. Rows are fresh stock, columns old stock.
ORDERS = {
    "lifo": [str(order) * 9 for order in (3, 3, 3, 2, 1, 0, 0, 0, 0)],
    "fifo": [
        "444444444",
        "443333333",
        "433322222",
        "332211111",
        "322111100",
        "221100000",
        "211000000",
        "110000000",
        "100000000",
    ],
}


@pytest.mark.parametrize(("issue", "first_value"), [("lifo", -1603.597427), ("fifo", -1510.470057)])
def test_perishable_inventory(issue, first_value, precision):
    solution = jaxmdp.solve(problems.perishable_inventory(issue=issue))
    assert_array_equal(
        solution.policy.reshape(11, 11)[:9, :9], [list(map(int, row)) for row in ORDERS[issue]]
    )
    assert_allclose(solution.values[0], first_value, atol=tolerance(1e-2, 1e-6))


def test_orders_move_through_the_lead_time():
    mdp = problems.perishable_inventory(shelf_life=2, lead_time=3, max_order=3, demand_mean=1e-3)
    path = jaxmdp.simulate(KEY, mdp, np.where(np.arange(256) == 0, 2, 0), 5)
    assert_array_equal(np.transpose(np.unravel_index(path.next_states, (4,) * 4)), 2 * np.eye(5, 4))
    assert_allclose(path.rewards, [-6, 0, 0, -2, -14])


def test_russell_and_norvigs_grid():
    """Artificial Intelligence: A Modern Approach, 3rd edition, Figure 17.3."""
    grid = problems.gridworld(
        "...+\n.#.-\nS...", slip=0.2, step_reward=-0.04, goals={"+": 1, "-": -1}, discount=1
    )
    printed = [0.812, 0.868, 0.918, 0, 0.762, 0, 0.660, 0, 0.705, 0.655, 0.611, 0.388]
    assert_allclose(jaxmdp.solve(grid).values, printed, atol=5e-4)


def test_sutton_and_bartos_grid():
    """Reinforcement Learning: An Introduction, 2nd edition, Figure 4.1."""
    grid = problems.gridworld(["G...", "....", "....", "...G"], discount=1)
    assert_allclose(
        jaxmdp.evaluate(grid, np.full((16, 4), 0.25)).values[:8],
        [0, -14, -20, -22, -14, -18, -20, -20],
        atol=1e-3,
    )


@pytest.mark.parametrize(("text", "message"), [("S.\n.", "Row 1"), ("S.X", "'X'"), ("#G", "no floor")])
def test_bad_maps(text, message):
    with pytest.raises(ValueError, match=message):
        problems.gridworld(text)


def test_the_gamblers_tied_stakes(float64):
    solution = jaxmdp.solve(problems.gambler())
    best = solution.q_values >= solution.values[:, None] - 1e-9
    assert (np.flatnonzero(best[51]).tolist(), np.flatnonzero(best[64]).tolist()) == ([1, 49], [11, 14, 36])
    assert solution.error_bound < 1e-10


def test_the_forests_gain():
    assert_allclose(jaxmdp.solve_average(problems.forest()).gain, 3.24, rtol=1e-6)


def test_the_tandem_queues_rules():
    queues = problems.tandem_queue(size=3).to_dense()
    assert_allclose(
        queues.transitions[4, 2].reshape(3, 3), [[0, 0, 0.3], [0.1, 0.35, 0], [0, 0.25, 0]], atol=1e-7
    )
    assert_allclose(queues.transitions[8, 3].reshape(3, 3), [[0, 0, 0], [0, 0, 0], [0, 0.3, 0.7]], atol=1e-7)
    assert_allclose(queues.rewards[4], [-3, -6, -6, -9], rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "parameters"),
    [
        (
            lambda **k: problems.tandem_queue(size=4, **k),
            {"arrival_rate": 0.25, "slow_rate": 0.1, "fast_rate": 0.3, "fast_cost": 3.0},
        ),
        (
            lambda **k: problems.perishable_inventory(max_order=3, **k),
            {"demand_mean": 2.0, "demand_variation": 0.5, "waste_cost": 7.0},
        ),
        (
            lambda goal, **k: problems.gridworld("S.C\n#.G", goals={"G": goal}, **k),
            {"slip": 0.2, "goal": 3.0, "cliff_reward": -5.0},
        ),
        (lambda **k: problems.gambler(goal=7, **k), {"win_probability": 0.4}),
        (problems.forest, {"wait_reward": 4.0, "cut_reward": 9.0, "fire_probability": 0.1}),
        (problems.bus_engine, {"replacement_cost": 10.0, "maintenance_cost": 2.0, "discount": 0.9}),
    ],
)
def test_problems_differentiate_in_their_parameters(build, parameters, float64):
    def backed_up(numbers):
        mdp = build(**dict(zip(parameters, numbers)))
        return jnp.where(mdp.allowed, jaxmdp.bellman(mdp, np.sin(np.arange(mdp.num_states))), 0).var()

    numbers = np.array(list(parameters.values()))
    expected = reference.derivative(jax.jit(backed_up), numbers)
    assert (np.abs(expected) > 1e-6).all()
    assert_allclose(jax.jit(jax.grad(backed_up))(numbers), expected, rtol=1e-6)
