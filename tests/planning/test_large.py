"""The paths that only large or slow models take."""

import ast
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp._core import hardware
from jaxmdp.models.storage import events as event_storage
from tests import reference
from tests.support import KEY, assert_within_bound, random_policy, random_problem, ring


def assert_agree(first, second):
    assert_allclose(first.values, second.values, rtol=0, atol=float(first.error_bound + second.error_bound))


@pytest.mark.parametrize(
    ("keeps_policy", "precision"), [(True, "float32"), (False, "float64")], indirect=["precision"]
)
def test_shared_probabilities_are_streamed_and_unlikely_events_skipped(keeps_policy, precision, monkeypatch):
    def build(mean):
        return jaxmdp.problems.perishable_inventory(
            shelf_life=2, lead_time=2, max_order=4, demand_mean=mean, max_demand=40 + keeps_policy
        )

    def exact(mean):
        mdp = build(mean[0]).to_dense()
        table = reference.table(mdp.transitions, mdp.rewards, 0.99)
        return reference.policy_iterates(table, np.zeros(125, int), 10)[-1]

    with jax.enable_x64():
        values, slopes = exact([2.0]), reference.derivative(exact, [2.0])
    monkeypatch.setattr(event_storage, "_MAX_TABLE", 0)
    monkeypatch.setattr(event_storage, "_MAX_KEPT", 4200 * keeps_policy)
    gradient, solution = jax.grad(lambda mean: ((s := jaxmdp.solve(build(mean))).values[3], s), has_aux=True)(
        2.0
    )
    assert_allclose(solution.values, values, rtol=1e-5 if precision == "float32" else 1e-12)
    assert_allclose(gradient, slopes[3, 0], rtol=1e-4)


def test_the_bound_covers_the_events_that_a_tolerance_skips(float64, monkeypatch):
    """State 0 earns nothing, and only a rare event leads to state 1, which earns for ever."""
    monkeypatch.setattr(event_storage, "_MAX_TABLE", 0)
    monkeypatch.setattr(hardware, "CPU_MIN_OUTCOMES", 1)
    for rare in (1e-6, 5e-5, 1e-2):
        mdp = jaxmdp.from_events(
            lambda _, state, action, event: (state | (event == 6), 1.0 * state),
            [(1 - rare) / 6] * 6 + [rare],
            num_states=2,
            num_actions=1,
            discount=0.5,
        )
        solution = jaxmdp.solve(mdp, tol=0.01)
        assert_within_bound(solution, [2 * rare / (1 + rare), 2])
        assert solution.error_bound <= 0.01


def test_the_settings_that_a_gpu_uses(monkeypatch):
    def results(max_demand):
        mdp = jaxmdp.problems.perishable_inventory(max_order=5, max_demand=max_demand)
        solution = jaxmdp.solve(mdp)
        slope = jax.grad(lambda discount: jaxmdp.solve(mdp.replace(discount=discount)).values[0])(0.9)
        store = jaxmdp.problems.retail_store(capacity=2, demand=[0.5, 0.5] + [0] * (max_demand - 60))
        season = jaxmdp.solve_finite_horizon(store, 3)
        return solution, jaxmdp.monte_carlo(KEY, mdp, solution.policy, 1000, horizon=50), season, slope

    # The store has so few events that it is still tabulated.
    monkeypatch.setattr(event_storage, "_MAX_TABLE", 0)
    expected = results(60)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # One more event, of no weight, keeps the compiled code apart.
    found = results(61)
    assert_agree(found[0], expected[0])
    assert abs(found[1].mean - expected[1].mean) < 4 * found[1].standard_error
    assert_agree(found[2], expected[2])
    np.testing.assert_allclose(found[3], expected[3], rtol=1e-4)
    lowered = jax.jit(lambda: results(62)[:3]).trace().lower(lowering_platforms=("cuda",))
    assert "stablehlo.while" in lowered.as_text()


def test_an_event_model_stores_no_outcomes_even_under_grad():
    def value(cost):
        return jaxmdp.solve(
            jaxmdp.problems.perishable_inventory(shelf_life=4, lead_time=2, waste_cost=cost)
        ).values[0]

    memory = jax.jit(jax.value_and_grad(value)).lower(7.0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 11**6 * 101 * 4 / 2


def test_a_long_cycle_takes_a_few_iterations(precision):
    solution = jaxmdp.solve(ring(20_000, 0.9999))
    assert_within_bound(solution, 0.9999 ** np.arange(20_000) / (1 - 0.9999**20_000))
    assert solution.iterations <= 6


def test_closed_classes_at_a_high_discount_take_a_few_iterations(float64):
    rng, size = np.random.default_rng(0), 4000
    # Four classes of period 2.
    groups = np.arange(size) % 8
    successors = rng.integers(size // 8, size=(size, 2, 3)) * 8 + (groups ^ 1)[:, None, None]
    mdp = jaxmdp.sparse(
        successors, np.full(successors.shape, 1 / 3), rng.random((size, 2)) + groups[:, None], 0.9999
    )
    solution = jaxmdp.solve(mdp, tol=1e-4)
    assert_allclose(jaxmdp.bellman(mdp, solution.values).max(1), solution.values, atol=1e-7, rtol=0)
    assert solution.iterations < 30


@pytest.mark.parametrize("sweeps", [None, 0, 5])
def test_modified_policy_iteration(sweeps):
    problem = random_problem()
    assert_within_bound(
        jaxmdp.modified_policy_iteration(problem.build("sparse"), sweeps=sweeps),
        reference.solve(problem.table),
    )


def test_progress_and_going_on_after_an_interruption(capsys):
    mdp, seen = jaxmdp.problems.transport_robot(discount=0.99), []

    def watch(solution):
        seen.append(float(solution.error_bound))
        if len(seen) == 2:
            raise KeyboardInterrupt

    with pytest.raises(jaxmdp.Interrupted) as stop:
        jaxmdp.value_iteration(mdp, progress=watch)
    last = stop.value.solution
    assert last.error_bound == seen[1] < seen[0]
    assert_agree(jaxmdp.value_iteration(mdp, initial_values=last.values, progress=True), jaxmdp.solve(mdp))
    assert "bound=" in capsys.readouterr().err
    with pytest.raises(jaxmdp.SolveError, match="limit of 7 iterations"):
        jaxmdp.value_iteration(mdp, max_iterations=7, progress=True)


@pytest.mark.parametrize("form", ["dense", "sparse", "events"])
def test_states_that_do_not_divide_evenly_over_devices(form):
    problem = random_problem(shape=(131, 3, 4))
    mdp = jaxmdp.shard(problem.build(form), jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu")))
    solution = jaxmdp.solve(mdp)
    assert_within_bound(solution, reference.solve(problem.table))
    assert_array_equal(solution.policy, jaxmdp.solve(problem.build(form)).policy)
    if form == "sparse":
        policy = random_policy(problem, stochastic=True)
        assert_allclose(
            jaxmdp.occupancy(mdp, policy), jaxmdp.occupancy(problem.build(form), policy), atol=1e-5
        )
        assert_array_equal(*(jaxmdp.simulate(KEY, m, policy, 9).states for m in (mdp, problem.build(form))))
        assert jaxmdp.solve(mdp.replace(terminal=[0])).values[0] == 0


def test_each_device_holds_its_rows_and_exchanges_only_vectors():
    garnet = jaxmdp.problems.garnet(KEY, num_states=4000)
    mdp = jaxmdp.shard(garnet, jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")))
    assert mdp.storage.rows.successors.addressable_shards[0].data.shape == (5, 1000, 4)
    compiled = jax.jit(jaxmdp.solve).lower(mdp).compile()
    assert_agree(compiled(mdp), jaxmdp.solve(garnet))
    gathers = [
        line.split("=")[1].split()[0] for line in compiled.as_text().splitlines() if " all-gather(" in line
    ]
    assert gathers
    assert [
        x for x in gathers if math.prod(ast.literal_eval(x[x.index("[") : x.index("]") + 1])) > 4000
    ] == []


def test_a_sharded_event_model_differentiates():
    mdp = jaxmdp.problems.perishable_inventory()

    def value(discount, model):
        return jaxmdp.solve(model.replace(discount=discount)).values.mean()

    assert_allclose(*(jax.grad(value)(jnp.float32(0.9), m) for m in (mdp, jaxmdp.shard(mdp))), rtol=1e-4)
