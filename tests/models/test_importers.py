import io
import types

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxmdp
from jaxmdp.models import ragged
from tests import reference
from tests.support import KEY, assert_within_bound, keys, load_case, random_problem

PROBLEM = random_problem(forbidden=0, terminal=0)
P, R = PROBLEM.table[:2]
PAID = (PROBLEM.rewards[..., None] * np.eye(29)[PROBLEM.successors]).sum(2)
VALUES = np.random.default_rng(0).normal(size=29)


def by_action(table, kind=sparse.csr_matrix):
    return [kind(table[:, action]) for action in range(3)]


def as_objects(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def assert_is(mdp, table):
    assert_allclose(jaxmdp.bellman(mdp, VALUES), reference.bellman(table, VALUES), atol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda: jaxmdp.from_scipy(by_action(P), R, 0.9),
        lambda: jaxmdp.from_scipy(by_action(P, sparse.coo_array), by_action(PAID, sparse.lil_matrix), 0.9),
        lambda: jaxmdp.from_scipy(sparse.csc_array(P.reshape(-1, 29)), R.ravel(), 0.9),
        lambda: jaxmdp.from_scipy(
            sparse.csr_array(P.reshape(-1, 29)), sparse.csr_array(PAID.reshape(-1, 29)), 0.9
        ),
        lambda: jaxmdp.from_mdptoolbox(P.swapaxes(0, 1), R, 0.9),
        lambda: jaxmdp.from_mdptoolbox(tuple(by_action(P, np.array)), PAID.swapaxes(0, 1), 0.9),
        lambda: jaxmdp.from_mdptoolbox(as_objects(by_action(P)), as_objects(by_action(PAID)), 0.9),
        lambda: jaxmdp.from_mdptoolbox(as_objects(by_action(P, np.array)), sparse.csr_matrix(R), 0.9),
        lambda: jaxmdp.from_quantecon(R, P, 0.9),
    ],
)
def test_matrices(build):
    assert_is(build(), PROBLEM.table)


def test_pymdptoolbox_rewards_by_state():
    assert_is(
        jaxmdp.from_mdptoolbox(by_action(P), list(R[:, 0]), 0.9), reference.table(P, R[:, [0, 0, 0]], 0.9)
    )


def test_quantecons_pairs_in_any_order():
    table = random_problem(terminal=0).table
    pairs = tuple(np.random.default_rng(0).permutation(np.argwhere(table.allowed)).T)
    for kind in (np.array, sparse.lil_matrix):
        assert_is(
            jaxmdp.from_quantecon(table.rewards[pairs], kind(table.transitions[pairs]), 0.9, *pairs), table
        )


def test_bad_pairs():
    bad = load_case("bad_indices")["bad_inputs"]
    for name, message in (
        ("duplicate_pairs", "state 0, action 1 is listed more"),
        ("state_out_of_range_pairs", "is 5"),
    ):
        count = len(bad[name])
        with pytest.raises(ValueError, match=message):
            jaxmdp.from_quantecon(np.ones(count), np.full((count, 2), 0.5), 0.9, *np.transpose(bad[name]))


def test_one_long_row_pads_no_other():
    size = 100_000
    matrix = sparse.vstack([np.full((1, size), 1 / size), sparse.eye_array(size - 1, size)])
    mdp = jaxmdp.from_scipy([matrix], np.ones((size, 1)), 0.9)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 50 * size
    assert_allclose(jaxmdp.solve(mdp).values, 10, rtol=1e-6)


def test_long_rows_work_everywhere(monkeypatch, float64):
    monkeypatch.setattr(ragged, "_OVERHEAD", 0)
    rng = np.random.default_rng(0)
    transitions, paid = np.eye(29)[rng.integers(29, size=(29, 3))], rng.normal(size=(29, 3, 29))
    for pair, length in (((2, 1), 29), ((2, 2), 20), ((7, 0), 3), ((20, 1), 25)):
        transitions[pair] = np.pad(rng.dirichlet(np.ones(length)), (0, 29 - length))
        paid[pair] += 2
    table = reference.table(transitions, (transitions * paid).sum(-1), 0.9)
    mdp, policy = jaxmdp.from_scipy(by_action(transitions), by_action(paid), 0.9), np.full((29, 3), 1 / 3)
    assert len(mdp.storage.long) == 2

    for model in (mdp, mdp.to_dense(), mdp.replace(rewards=table.rewards), jaxmdp.shard(mdp)):
        assert_is(model, table)
    solution, initial = jaxmdp.policy_iteration(mdp, evaluation="iterative"), np.full(29, 1 / 29)
    assert_within_bound(solution, reference.solve(table))
    assert_allclose(jaxmdp.solve_constrained(mdp, policy, np.inf).value, solution.values.mean())
    assert_allclose(
        jaxmdp.occupancy(mdp, solution.policy),
        reference.occupancy(table, solution.policy, initial),
        atol=1e-9,
    )
    assert_allclose(jaxmdp.return_variance(mdp, policy), reference.return_variance(table, policy, paid))
    for action in (1, 2):
        path = jaxmdp.simulate(keys(20_000), mdp, [action] * 29, 1, start=2)
        assert_allclose(
            np.bincount(path.next_states[:, 0], minlength=29) / 20_000, transitions[2, action], atol=0.01
        )
        assert_allclose(path.rewards, paid[2, action][path.next_states])
    transitions[20, 1] *= 2
    with pytest.raises(ValueError, match="state 20, action 1 sum to"):
        jaxmdp.from_scipy(by_action(transitions), table.rewards, 0.9)


def test_repeated_outcomes_add_up_and_an_ending_belongs_to_the_transition():
    case = load_case("table_repeated_successor")
    assert_allclose(
        jaxmdp.solve(jaxmdp.from_gymnasium(case["gym_table"], 0.9)).values[:2],
        case["expected"]["V"][:2],
        rtol=1e-5,
    )
    mdp = jaxmdp.from_gymnasium([[[(0.5, 0, 1, True), (0.5, 0, 1, False)]]], 1, state_names=["a"])
    assert_allclose(jaxmdp.solve(mdp).values, [2, 0])
    with pytest.raises(ValueError, match="next states"):
        jaxmdp.from_gymnasium([[[(0.5, 0, 1, True), (0.5, 1, 1, False)]]], 1)


@pytest.mark.parametrize(
    ("name", "start_value"), [("FrozenLake-v1", 14 / 17), ("CliffWalking-v1", -13), ("Taxi-v4", 7.93)]
)
def test_playing_the_solved_policy(name, start_value):
    env = gymnasium.make(name).unwrapped
    mdp = jaxmdp.from_gymnasium(env, 1)
    solution = jaxmdp.solve(mdp)
    assert mdp.num_states == env.observation_space.n + 1
    assert_allclose(mdp.initial @ solution.values, start_value, rtol=1e-4)
    assert solution.error_bound < 0.01
    policy, returns = solution.policy.tolist(), np.zeros(500)
    for episode in range(500):
        state, _ = env.reset(seed=episode)
        for _ in range(10_000):
            state, reward, ended, *_ = env.step(policy[state])
            returns[episode] += reward
            if ended:
                break
        assert ended
    assert abs(returns.mean() - start_value) <= 4 * returns.std() / 500**0.5


def test_frozen_lakes_time_limit():
    mdp = jaxmdp.from_gymnasium(gymnasium.make("FrozenLake-v1"), 1)
    assert_allclose(jaxmdp.solve_finite_horizon(mdp, 100).values[0, 0], 0.744190, atol=1e-5)


def test_a_table_in_any_row_order():
    problem = random_problem()
    places = np.nonzero(np.broadcast_to(problem.table.live[..., None], (29, 3, 4)))
    columns = *places[:2], *(x[places] for x in problem[:3])
    frame = pd.DataFrame(
        dict(zip(["state", "action", "next_state", "probability", "reward"], columns))
    ).sample(frac=1, random_state=0)
    table = problem.table._replace(allowed=problem.allowed | problem.terminal[:, None])
    for form in (frame, frame.to_dict("list"), pd.read_csv(io.StringIO(frame.astype(float).to_csv()))):
        assert_is(jaxmdp.from_table(form, 0.9, terminal=np.flatnonzero(problem.terminal)), table)


HEADER = "state,action,next_state,probability,reward\n"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (HEADER + "1,go,end,0.25,8\n1,go,1,0.75,0\n1,rest,1,1,0.1", {}),
        (
            "\ufeffState, Action, Next State, Probability, Reward\n"
            "1, rest, 1, 1, 0.1\n1, go, end, 1/4, 8\n1, go, 1, 75%, 0",
            {},
        ),
        (
            HEADER.replace(",", ";") + "1;go;end;0,25;8\n1;go;1;0,5;0\n1;go;1;0,25;0\n1;rest;1;1;0,1",
            {"sep": ";", "decimal": ","},
        ),
        (
            HEADER + "1,go,end,0.25,8\n1,go,1,0.75,0\n1,rest,1,1,0.1\n1,rest,nowhere,0,0",
            {"dtype": "category"},
        ),
    ],
)
def test_tables_as_people_save_them(text, options):
    mdp = jaxmdp.from_table(pd.read_csv(io.StringIO(text), **options), 0.5, terminal="end", initial=1)
    table = pd.DataFrame(jaxmdp.to_table(mdp, jaxmdp.solve(mdp))).set_index("state")
    assert table.loc["1", "action"] == "go"
    assert_allclose(table.loc["1", ["value", "Q(rest)"]].tolist(), [3.2, 1.7], rtol=1e-6)
    assert mdp.initial.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,go,a,1,0\nb,go,,1,0", "row 1 of the table, 'next_state' is empty"),
        ("0,0,0,1,0\n1,0,0,1,", "row 1 of the table, 'reward' is empty"),
        ("a,go,a,1,0\nb,go,c,1,0", "row 1 of the table, 'next_state' is 'c', which has no rows"),
        ("a,go,a,half,0", "row 0 of the table, 'probability' is 'half'"),
        ("a,go,a,0.5,0", "state 0 .'a'., action 0 .'go'. sum to 0.5"),
    ],
)
def test_bad_tables(rows, message):
    for options in ({}, {"dtype_backend": "numpy_nullable"}):
        with pytest.raises(ValueError, match=message):
            jaxmdp.from_table(pd.read_csv(io.StringIO(HEADER + rows), **options), 0.9)


def test_integers_in_a_table_are_their_own_indices():
    table = {"from": [1, 2], "action": [1, 1], "to": [2, 2], "probability": [1, 1], "reward": [0, 1]}
    mdp = jaxmdp.from_table(table, 0.5, columns={"state": "from", "next_state": "to"})
    assert_allclose(jaxmdp.solve(mdp).values[1:], [1, 2], atol=1e-6)
    assert mdp.initial.tolist() == [0, 0.5, 0.5]
    assert jaxmdp.solve_average(mdp).gain == pytest.approx(1)


def test_a_model_from_a_log():
    log = [0, 0, 0, 0, 1], [0, 0, 0, 0, 1], [1, 3, 5, 7, 9], [1, 1, 2, 0, 0]
    mdp = jaxmdp.from_transitions(*log, 0.5, done=[0, 0, 0, 1, 0], terminal=[2])
    assert_array_equal(mdp.to_dense().transitions[0, 0], [0, 0.5, 0.25, 0.25])
    assert (mdp.rewards[0, 0], mdp.terminal.tolist()) == (4, [False, False, True, True])
    assert mdp.allowed[:2].tolist() == [[True, False], [False, True]]

    path = jaxmdp.simulate(KEY, PROBLEM.build("sparse"), np.full((29, 3), 1 / 3), 400_000)
    estimated = jaxmdp.from_transitions(path.states, path.actions, path.rewards, path.next_states, 0.9)
    assert_allclose(jaxmdp.solve(estimated).values, reference.solve(PROBLEM.table), atol=0.05)


def test_quantecons_values_become_names():
    tables = {
        "R": [[0, 1], [2, 3]],
        "Q": np.full((2, 2, 2), 0.5),
        "beta": 0.9,
        "s_indices": None,
        "a_indices": None,
    }
    model = types.SimpleNamespace(
        **tables, state_values=np.array([[0, 1], [0, 2]]), action_values=np.array([0.5, 1])
    )
    assert jaxmdp.from_quantecon(model).names == (("(0, 1)", "(0, 2)"), ("0.5", "1.0"))
    assert jaxmdp.from_quantecon(model, state_names=["a", "b"]).state_names == ("a", "b")
