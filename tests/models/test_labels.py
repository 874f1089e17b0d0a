import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.bellman import as_values
from tests.support import KEY, random_problem

NAMES = {"state_names": ["a", "b", "c"], "action_names": ["x", "y"]}
SUCCESSORS = np.array([[[1], [2]], [[0], [2]], [[2], [2]]])
REWARDS = pd.DataFrame({"y": [4.0, 2.0], "x": [3.0, 1.0]}, index=["b", "a"])


def model(rewards=REWARDS, **options):
    return jaxmdp.sparse(SUCCESSORS, np.ones((3, 2, 1)), rewards, 0.5, **NAMES | {"terminal": "c"} | options)


def test_tables_are_read_by_label():
    allowed = pd.DataFrame({"y": [True, None], "x": [True, True]}, index=["b", "a"])
    for mdp in (
        model(allowed=allowed),
        model(REWARDS.stack(), allowed=allowed),
        jaxmdp.dense(np.eye(3)[SUCCESSORS[..., 0]], REWARDS, 0.5, allowed=allowed, terminal="c", **NAMES),
        model(np.zeros((3, 2))).replace(rewards=REWARDS, allowed=allowed),
    ):
        assert mdp.rewards.tolist() == [[1, 0], [3, 4], [0, 0]]
        assert mdp.allowed[:2].tolist() == [[True, False], [True, True]]
    with pytest.raises(ValueError, match=r"reward of state 2 .'c'., action 0 .'x'. is nan"):
        model(terminal=None)


@pytest.mark.parametrize(
    "terminal",
    [
        pd.Series(["c"]),
        pd.Index(["c"]),
        pd.Series(["c"], dtype="category"),
        pd.Series([2]),
        pd.Series({"c": True, "a": False}),
        pd.Series({"c": 1, "b": 0, "a": 0}),
        pd.Series([False, False, True]),
        pd.Series([1, 0, 0], index=[2, 0, 1]),
        {"c": True},
        {"c": 0}.keys(),
    ],
)
def test_spellings_of_terminal(terminal):
    assert model(terminal=terminal).terminal.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "initial",
    [
        pd.Series(list("bbba")).value_counts(normalize=True),
        pd.Series([1, 1, 1, 0]).value_counts(normalize=True),
        pd.Series([0.25, 0.75, 0]),
        {"b": 0.75, "a": 0.25},
    ],
)
def test_spellings_of_initial(initial):
    assert model(initial=initial).initial.tolist() == [0.25, 0.75, 0]


def test_policies_and_values():
    mdp = model()
    for policy in (
        pd.Series({"b": "x", "a": "y"}),
        {"b": 0, "a": 1},
        pd.Series(["y", "x", None]),
        ["y", "x", None],
    ):
        assert as_policy(mdp, policy)[0][:2].tolist() == [1, 0]
    assert jaxmdp.simulate(KEY, mdp, pd.Series({"b": "x", "a": "y"}), 1, start="a").actions.tolist() == [1]
    chances = pd.DataFrame({"y": [0.25, 1], "x": [0.75, 0]}, index=["b", "a"])
    assert as_policy(mdp, chances)[0][:2].tolist() == [[0, 1], [0.75, 0.25]]
    assert as_values(mdp, pd.Series({"b": 2, "a": 1}), "values")[0].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: model(initial=pd.Series({"a": 0.5, "d": 0.5})), "label 'd', which is no state"),
        (lambda: model(initial=pd.Series([0.5, 0.5], index=["a", "a"])), "'a' more than once"),
        (lambda: model(REWARDS.T), "label 'y', which is no state"),
        (lambda: model(state_names={"a", "b", "c"}), "no order"),
        (lambda: as_policy(model(), {"a": "x"}), "in state 1 .'b'."),
        (lambda: as_values(model(), pd.Series({"a": 1}), "values"), "state 1 .'b'. is nan"),
    ],
)
def test_bad_labels(read, message):
    with pytest.raises(ValueError, match=message):
        read()


def test_names_that_are_numbers():
    mdp = model(np.zeros((3, 2)), state_names=[-1, 0, 1], terminal=[-1])
    assert mdp.terminal.tolist() == [True, False, False]
    assert mdp.replace(initial="0").replace(terminal="1").initial.tolist() == [0, 1, 0]
    assert mdp.replace(initial=pd.Series({1: 0.75, 0: 0.25})).initial.tolist() == [0, 0.25, 0.75]
    for changes in ({"initial": 0}, {"terminal": [1]}):
        with pytest.raises(ValueError, match="Pass the name as text"):
            mdp.replace(**changes)


@pytest.mark.parametrize("form", ["events", "streamed"], indirect=True)
def test_an_event_model_takes_new_rewards(form, no_compiling):
    problem, policy = random_problem(forbidden=0, terminal=0), np.zeros(29, int)
    rewards, values = np.random.default_rng(1).normal(size=(29, 3)), np.arange(29)
    mdp = problem.build(form).replace(rewards=rewards)
    assert_allclose(mdp.rewards, rewards, rtol=1e-6)
    assert_allclose(
        jaxmdp.bellman(mdp, values), rewards + 0.9 * problem.table.transitions @ values, rtol=1e-5
    )
    path = jaxmdp.simulate(KEY, mdp, policy, 20)
    assert_array_equal(path.rewards, np.float32(rewards)[path.states, path.actions])
    with no_compiling():
        assert_allclose(mdp.replace(rewards=2 * rewards).rewards, 2 * rewards, rtol=1e-6)


def test_the_derivative_in_an_event_models_new_rewards():
    mdp = jaxmdp.from_events(
        lambda _, s, a, e: (e, 7.0), [0.25, 0.75], num_states=2, num_actions=1, discount=0.5
    )
    slope = jax.grad(lambda rewards: jaxmdp.solve(mdp.replace(rewards=rewards)).values[0])(np.ones((2, 1)))
    assert_allclose(slope, [[1.25], [0.75]], rtol=1e-5)
