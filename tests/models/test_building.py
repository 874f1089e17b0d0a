import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from tests import reference
from tests.support import KEY, load_case, random_problem, tolerance

P = [[[0.6, 0.4], [0.1, 0.9]], [[0.3, 0.7], [0.8, 0.2]]]
R = [[3, 1], [0, 2]]


def test_backup_matches_reference(form, precision):
    problem = random_problem()
    values = np.random.default_rng(1).normal(size=29)
    mdp = problem.build(form)
    assert (mdp.num_states, mdp.num_actions, mdp.dtype) == (29, 3, precision)
    for model in (mdp, mdp.to_dense()):
        assert_allclose(
            jaxmdp.bellman(model, values), reference.bellman(problem.table, values), atol=tolerance(1e-6)
        )


@pytest.mark.parametrize(
    ("layout", "axes"), [("action,state,next", (1, 0, 2)), ("state, next, action", (0, 2, 1))]
)
def test_layouts(layout, axes):
    garnet = jaxmdp.problems.garnet(KEY, num_states=5, num_actions=5).to_dense()
    rewards = np.random.default_rng(0).normal(size=(5, 5, 5))
    for given in (rewards, rewards[..., 0]):
        moved = given.transpose(axes) if given.ndim == 3 else given
        expected = jaxmdp.dense(garnet.transitions, given, 0.9)
        built = jaxmdp.dense(garnet.transitions.transpose(axes), moved, 0.9, layout=layout)
        assert_allclose(
            jaxmdp.bellman(built, np.arange(5)), jaxmdp.bellman(expected, np.arange(5)), rtol=1e-6
        )

    problem = random_problem()
    built = jaxmdp.sparse(*(x.transpose(axes) for x in problem[:3]), 0.9, layout=layout)
    assert_array_equal(built.rewards, jaxmdp.sparse(*problem[:3], 0.9).rewards)


@pytest.mark.parametrize(
    "convert",
    [list, np.array, jnp.array, lambda x: np.array(x, object), lambda x: [jnp.array(row) for row in x]],
)
def test_input_as_people_hold_it(convert):
    mdp = jaxmdp.dense(convert([[[0, 1], [1, 0]], [[1, 0], [0, 1]]]), convert(R), np.float32(0.5))
    assert_array_equal(jaxmdp.bellman(mdp, convert([2, 4])), [[5, 2], [1, 4]])


@pytest.mark.parametrize("terminal", [[False, True], [0, 1], [1], {1}, 1, "b", ["b"]])
def test_spellings_of_terminal(terminal):
    assert jaxmdp.dense(P, R, 0.9, terminal=terminal, state_names="ab").terminal.tolist() == [False, True]


def test_rows_of_different_lengths():
    successors, chances = (
        [[[1], [0, 1]], [[0], []], [[0, 1, 2], [2]]],
        [[[1], [0.5, 0.5]], [[1], []], [[0.5, 0.25, 0.25], [1]]],
    )
    options = {"discount": 0.5, "allowed": [[1, 1], [1, 0], [1, 1]]}
    expected = [[2, 1], [0, -np.inf], [1.5, 4]]
    assert_array_equal(
        jaxmdp.bellman(jaxmdp.sparse(successors, chances, np.zeros((3, 2)), **options), [0, 4, 8]), expected
    )
    swapped = [list(zip(*table)) for table in (successors, chances, successors)]
    mdp = jaxmdp.sparse(*swapped, layout="action,state,next", **options)
    assert_array_equal(4 * mdp.rewards[mdp.allowed], 2 * np.array(expected)[mdp.allowed])


def test_initial(form):
    problem = random_problem()
    assert_allclose(problem.build(form).initial, ~problem.terminal / (~problem.terminal).sum())
    assert problem.build(form, initial=5).initial[5] == 1


def test_rows_that_do_not_count_may_hold_anything(form):
    problem = random_problem()
    dead = ~problem.table.live[..., None]
    spoilt = problem._replace(
        probabilities=np.where(dead, np.nan, problem.probabilities),
        rewards=np.where(dead, np.nan, problem.rewards),
    )
    assert_array_equal(
        jaxmdp.bellman(spoilt.build(form), np.ones(29)), jaxmdp.bellman(problem.build(form), np.ones(29))
    )


def test_minus_infinity_forbids():
    assert jaxmdp.dense(P, [[3, -np.inf], [0, 2]], 0.9).allowed.tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("probabilities", 2.0, "probabilities of state 4 .'e'., action 1 sum to"),
        ("probabilities", -0.5, "state 4 .'e'., action 1 include a negative one, -0.5"),
        ("probabilities", np.nan, "state 4 .'e'., action 1 include nan"),
        ("rewards", np.nan, "reward of state 4 .'e'., action 1 is nan"),
    ],
)
def test_faults_name_the_place(form, field, value, message):
    problem = random_problem(forbidden=0, terminal=0)
    getattr(problem, field)[4, 1, 2] = value
    with pytest.raises(ValueError, match=message):
        problem.build(form, state_names=[chr(97 + s) for s in range(29)])


@pytest.mark.parametrize("successor", [-1, 29, 2**32 + 1])
def test_stray_successor(successor):
    problem = random_problem(forbidden=0, terminal=0)
    problem.successors[4, 1, 2] = successor
    with pytest.raises(ValueError, match="state 4, action 1, outcome 2"):
        problem.build("sparse")


def test_stray_successor_of_an_event_is_reported_not_clamped():
    with pytest.raises(ValueError, match="state 2, action 0, event 1 is 3, but the states are 0 to 2"):
        jaxmdp.from_events(
            lambda _, s, a, e: (s + e, 0.0), [0.5, 0.5], num_states=3, num_actions=1, discount=0.9
        )


def test_row_sums():
    case = load_case("row_sum_rounding")
    for row in case["bad_rows"]:
        with pytest.raises(ValueError, match="state 1, action 0"):
            jaxmdp.dense([case["P"][0], [row], case["P"][2]], case["R"], 0.9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"discount": 95}, "discount must be between 0 and 1, not 95"),
        ({"discount": np.nan}, "discount must be between"),
        ({"discount": [0.5, 0.6, 0.7]}, "use jax.vmap"),
        ({"rewards": [1, 2]}, "rewards must have shape"),
        ({"rewards": [[1], [2, 3]]}, "rectangular"),
        ({"transitions": np.ones((3, 2, 2)) / 2}, "Pass the layout"),
        ({"layout": "sas"}, "layout must be one of"),
        ({"allowed": [[1, 2], [1, 1]]}, "only True and False"),
        ({"terminal": [5]}, "terminal must be"),
        ({"initial": -1}, "initial must be a state from 0 to 1"),
        ({"initial": [0.5, 0.2]}, "sum to 0.7"),
        ({"state_names": ["a"]}, "must have 2 entries"),
        ({"action_names": ["a", "a"]}, "more than once"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        jaxmdp.dense(**{"transitions": P, "rewards": R, "discount": 0.9} | changes)


def test_concrete_arguments_are_checked_inside_jit():
    with pytest.raises(ValueError, match="sum to"):
        jax.jit(lambda discount: jaxmdp.dense(2 * np.array(P), R, discount))(0.9)


def test_replace(form):
    problem = random_problem()
    changed = problem.build(form).replace(discount=0.5).replace(terminal=[0, 1, 2])
    table = problem._replace(discount=0.5, terminal=np.arange(29) < 3).table
    assert_allclose(jaxmdp.bellman(changed, np.ones(29)), reference.bellman(table, np.ones(29)), atol=1e-6)


def test_new_rewards_share_the_transitions():
    mdp = jaxmdp.dense(P, R, 0.9)
    changed = mdp.replace(rewards=[[1, -np.inf], [2, 3]])
    assert changed.storage.blocks is mdp.storage.blocks
    assert changed.rewards.tolist() == [[1, 0], [2, 3]]
    assert changed.allowed.tolist() == [[True, False], [True, True]]


def test_a_layout_describes_only_the_tables_that_are_replaced():
    chances, rewards = np.random.default_rng(0).dirichlet(np.ones(3), (2, 3, 3))
    changed = jaxmdp.dense(chances, np.zeros((3, 3)), 0.9).replace(
        rewards=rewards.swapaxes(0, 1), layout="action,state,next"
    )
    assert_allclose(changed.rewards, (chances * rewards).sum(2), rtol=1e-6)


@pytest.mark.parametrize("rewards", [np.zeros((1, 2)), np.zeros((1, 2, 1))])
def test_a_row_that_was_ignored_is_checked_once_it_counts(rewards):
    mdp = jaxmdp.sparse([[[0], [-1]]], [[[1], [1]]], rewards, 0.9, allowed=[[True, False]])
    with pytest.raises(ValueError, match="state 0, action 1"):
        mdp.replace(allowed=None)


def test_repr():
    mdp = jaxmdp.dense(P, R, 0.9999, allowed=[[1, 0], [1, 1]], terminal=[1])
    assert repr(mdp) == "MDP(dense, 2 states, 2 actions, discount 0.9999, 1 terminal, 1 forbidden, float32)"


def test_a_captured_number_is_read_afresh_and_does_not_recompile(no_compiling):
    prize = {"amount": 1.0}

    def step(_, state, action, event):
        return state, prize["amount"]

    def value():
        return jaxmdp.solve(jaxmdp.from_events(step, [1.0], num_states=1, num_actions=1, discount=0.5)).values

    assert_allclose(value(), 2)
    prize["amount"] = 3.0
    with no_compiling():
        assert_allclose(value(), 6)


def test_python_if_in_step_is_explained():
    with pytest.raises(ValueError, match=r"jnp\.where"):
        jaxmdp.from_events(
            lambda _, s, a, e: (0 if s else 1, 0), [1], num_states=2, num_actions=1, discount=0.9
        )


def test_requests_that_cannot_fit_are_refused():
    chain = jaxmdp.from_events(
        lambda _, s, a, e: (s, 1.0), [1], num_states=10**6, num_actions=1, discount=0.9
    )
    with pytest.raises(MemoryError, match=r"1,000,000 states.*GB"):
        chain.to_dense()
    with pytest.raises(MemoryError, match="from_events"):
        jaxmdp.dense(np.broadcast_to(1e-6, (10**6, 1, 10**6)), np.zeros((10**6, 1)), 0.9)
    with pytest.raises(MemoryError, match="from_events"):
        jaxmdp.problems.garnet(jax.random.key(0), num_states=10**9, num_actions=100)
    with pytest.raises(MemoryError, match="iterative"):
        jaxmdp.evaluate(chain, np.zeros(10**6, int), evaluation="direct")
