"""Input that an importer could drop or guess at is read the one right way, or refused."""

import io
import tracemalloc

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxmdp

HEADER = "state,action,next_state,probability,reward\n"


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def lake():
    return gymnasium.make("FrozenLake-v1")


class Scaled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 10 * reward - 1


class ShapedByState(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + self.unwrapped.s


class CountsSteps(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward - (self.steps > 10**6)


class WindyLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


class CornerLake(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 14
        return 14, {}


def with_its_step_replaced(env):
    env.unwrapped.step = lambda _: FrozenLakeEnv.step(env.unwrapped, 0)
    return env


def test_wrappers_that_are_functions_are_applied():
    plain = jaxmdp.from_gymnasium(wrappers.RecordEpisodeStatistics(lake()), 0.9)
    for env in (Scaled(lake()), wrappers.TransformReward(lake(), lambda reward: 10 * reward - 1)):
        assert_allclose(jaxmdp.from_gymnasium(env, 0.9).rewards[:16], 10 * plain.rewards[:16] - 1, atol=1e-6)
    mirrored = wrappers.TransformAction(lake(), lambda action: 3 - action, None)
    assert_array_equal(jaxmdp.from_gymnasium(mirrored, 0.9).rewards, plain.rewards[:, ::-1])


@pytest.mark.parametrize(
    "wrap",
    [
        ShapedByState,
        CountsSteps,
        wrappers.NormalizeReward,
        wrappers.FlattenObservation,
        lambda env: wrappers.StickyAction(env, 0.1),
        lambda env: wrappers.TransformReward(env, lambda r, rng=np.random.default_rng(0): r + rng.normal()),  # noqa: B008
        lambda env: wrappers.TimeLimit(wrappers.TransformObservation(env, lambda s: 15 - s, None), 5),
        lambda _: WindyLake(),
        with_its_step_replaced,
    ],
)
def test_other_changes_to_an_environment_are_refused(wrap):
    with pytest.raises(ValueError, match=r"env\.unwrapped"):
        jaxmdp.from_gymnasium(wrap(lake()), 0.9)


@pytest.mark.parametrize(
    "read", [lambda env: env.unwrapped.s, lambda env: env.get_wrapper_attr("_elapsed_steps")]
)
def test_a_reward_that_reads_the_environment_through_a_closure_is_refused(read):
    env = lake()
    env.reset(seed=0)
    with pytest.raises(ValueError, match="no fixed function of the reward"):
        jaxmdp.from_gymnasium(wrappers.TransformReward(env, lambda reward: reward - read(env)), 0.9)
    assert read(env) == 0


def test_an_environment_with_its_own_reset_needs_a_start():
    with pytest.raises(ValueError, match=r"reset of its own.*initial="):
        jaxmdp.from_gymnasium(CornerLake(), 0.9)
    assert jaxmdp.from_gymnasium(CornerLake(), 0.9, initial=14).initial.argmax() == 14


@pytest.mark.parametrize("row", [{}, {0: []}, [], None])
def test_old_gym_with_an_empty_row(row):
    class Old:
        P = ({0: [(1.0, 1, 0.0, False)]}, {0: [(1.0, 2, 1.0, True)]}, row)
        isd = np.array([0, 1.0, 0])

    mdp = jaxmdp.from_gymnasium(Old(), 0.5)
    assert (mdp.initial.tolist(), mdp.terminal.tolist()) == ([0, 1, 0, 0], [False, False, True, True])
    with pytest.raises(jaxmdp.SolveError, match="no allowed action, such as state 1"):
        jaxmdp.solve(jaxmdp.from_gymnasium([{0: [(1.0, 1, 0.0, False)]}, row], 0.5))


def test_a_terminal_state_may_list_no_actions():
    mdp = jaxmdp.sparse([[[1], [0, 1]], []], [[[1], [0.5, 0.5]], []], [[1, 2], []], 0.5, terminal=[1])
    assert mdp.rewards.tolist() == [[1, 2], [0, 0]]


def test_the_last_state_of_a_log():
    log = [0, 0, 0, 1], [0, 0, 1, 0], [-1, -1, -5, 0], [0, 0, 1, 2], 0.99
    with pytest.raises(ValueError, match="reaches state 2 and never acts"):
        jaxmdp.from_transitions(*log)
    assert jaxmdp.from_transitions(*log, unexplored="drop").allowed[0].tolist() == [True, False]
    assert jaxmdp.from_transitions(*log, unexplored="terminal").terminal.tolist() == [False, False, True]
    with pytest.raises(ValueError, match="reward of -1 is earned in state 0"):
        jaxmdp.from_transitions(*log, terminal=[0, 2])


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "numpy_nullable"}])
@pytest.mark.parametrize("flag", ["1", "True"])
def test_a_log_with_names_and_blanks(options, flag):
    log = read(f"s,a,r,n,done\nb,go,1,a,\na,go,2,b,\na,go,4,,{flag}", **options)
    names = {"state_names": pd.Series(["a", "b"]), "action_names": ["go"]}
    mdp = jaxmdp.from_transitions(log.s, log.a, log.r, log.n, 0.9, done=log.done, **names)
    assert mdp.to_dense().transitions[:2, 0].tolist() == [[0, 0.5, 0.5], [1, 0, 0]]
    for done, message in (([0, None, 1], "Entry 1 of done is blank"), ([0, 0.5, 1], "only True and False")):
        with pytest.raises(ValueError, match=message):
            jaxmdp.from_transitions(log.s, log.a, log.r, log.n, 0.9, done=done, **names)


def test_the_reward_of_being_in_a_terminal_state():
    mdp = jaxmdp.from_mdptoolbox(np.eye(3)[None, [1, 2, 2]], [0, 0, 1], 0.9, terminal=[2])
    assert_allclose(jaxmdp.solve(mdp).values, [0.81, 0.9, 1, 0], rtol=1e-5)
    assert mdp.initial.tolist() == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize("build", [jaxmdp.from_mdptoolbox, jaxmdp.from_scipy])
def test_dicts_of_matrices(build):
    stay, swap = np.eye(2), sparse.csr_array(np.eye(2)[::-1])
    numbered = build({1: swap, 0: stay}, {0: 3 * stay, 1: 4 * swap}, 0.9)
    frame = pd.DataFrame([[1, 0], [0, 1]], index=["a", "b"], columns=["b", "a"])
    rewards = pd.DataFrame({"swap": [4, 4], "stay": [3, 3]}, index=["b", "a"])
    named = build({"stay": stay, "swap": frame}, rewards, 0.9, state_names=["a", "b"])
    for mdp in (numbered, named):
        assert_array_equal(mdp.to_dense().transitions, np.stack([stay, swap.toarray()], 1))
        assert mdp.rewards.tolist() == [[3, 4], [3, 4]]
    assert named.action_names == ("stay", "swap")
    with pytest.raises(ValueError, match="no matrix for action 1"):
        build({0: stay, 1: swap}, {0: stay}, 0.9)


def test_actions_that_are_the_next_states_index():
    states = np.arange(30_000).repeat(3)
    actions = (states + np.tile([1, 0, -1], 30_000)) % 30_000
    pairs = (
        actions % 7,
        sparse.csr_array((np.ones(90_000), (np.arange(90_000), actions))),
        0.9,
        states,
        actions,
    )
    tracemalloc.start()
    with pytest.raises(MemoryError, match="renumber_actions=True"):
        jaxmdp.from_quantecon(*pairs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e7
    assert jaxmdp.from_quantecon(*pairs, renumber_actions=True).rewards[3].tolist() == [2, 3, 4]


@pytest.mark.parametrize("rows", ["b,,,,", "b,,,,0", "b,stop,,,\n,,,,"])
def test_empty_rows_of_a_table(rows):
    mdp = jaxmdp.from_table(read(HEADER + "a,go,b,1,2\n" + rows), 0.9, terminal=pd.Series(["b"]))
    assert (mdp.names, mdp.rewards.tolist()) == ((("a", "b"), ("go",)), [[2], [0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,go,b,1,2\nb,,,,5", "row 1 of the table, 'reward' is earned in 'b'"),
        (HEADER + "a,go,b,1,2\nb,go,b,1,5", "reward of 5 is earned in state 1 .'b'."),
        (HEADER + "a,go,b,1,2\nc,,,,", "If 'c' ends an episode"),
        (HEADER + "a,go,b,1,2\n,,,,3", "row 1 of the table, 'state' is empty"),
        (HEADER + "a,go,b,1,2\nA,go,b,1,2", "both 'A' and 'a'"),
        (HEADER + "a,go,b,1,2\na,Go,b,1,2", "both 'Go' and 'go'"),
        (HEADER + 'a,go,b,1,"2,5"', "decimal="),
        (HEADER[:-1] + ",Done\na,go,b,0.5,2,1\na,go,a,0.5,2,1", "row 1 of the table, 'done' is true"),
        ((HEADER + "a,go,b,1,2").replace(",", ";"), "sep=';'"),
        ((HEADER + "a,go,b,1,2").replace(",", "\t"), r"sep='\\t'"),
        ("sep=,\n" + HEADER + "a,go,b,1,2", "sep=',' and skiprows=1"),
        ("My model,,,,\n" + HEADER + "a,go,b,1,2", "skiprows"),
    ],
)
def test_tables_that_hold_more_than_can_be_read(text, message):
    with pytest.raises(ValueError, match=message):
        jaxmdp.from_table(read(text), 0.9, terminal="b")


def test_separate_columns_pair_up_by_their_labels():
    frame = read(HEADER + "a,go,A,1,2\nA,go,a,1,3")
    for columns in (frame.to_dict(), dict(frame) | {"reward": frame.reward[::-1]}):
        assert jaxmdp.from_table(columns, 0.9, state_names=["a", "A"]).rewards.tolist() == [[2], [3]]
