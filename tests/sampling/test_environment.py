"""Stepping a model by hand, a simulator that says when it is done, and noisy rewards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from tests.support import KEY, keys, random_problem

PROBLEM, MANY = random_problem(), keys(20_000)
STATE, ACTION = np.argwhere(PROBLEM.table.live & PROBLEM.terminal[PROBLEM.successors].any(2))[0]


def test_steps_and_starts_follow_the_model(precision):
    mdp = PROBLEM.build("sparse")
    env = jaxmdp.environment(mdp)
    next_states, rewards, terminated = env.step(MANY, STATE, ACTION)
    assert_allclose(
        np.bincount(next_states, minlength=29) / 20_000, PROBLEM.table.transitions[STATE, ACTION], atol=0.012
    )
    outcomes = (np.asarray(next_states)[:, None] == PROBLEM.successors[STATE, ACTION]).argmax(1)
    assert_array_equal(rewards, PROBLEM.rewards[STATE, ACTION, outcomes].astype(precision))
    assert_array_equal(terminated, PROBLEM.terminal[next_states])
    assert_allclose(np.bincount(env.reset(MANY), minlength=29) / 20_000, mdp.initial, atol=0.005)
    end = int(PROBLEM.terminal.argmax())
    assert [x.item() for x in env.step(KEY, end, 0)] == [end, 0, True]


def test_a_bad_step_raises_or_is_nan():
    env, pair = (
        jaxmdp.environment(PROBLEM.build("sparse")),
        np.argwhere(~PROBLEM.allowed & ~PROBLEM.terminal[:, None])[0],
    )
    for place, message in (
        (pair, "forbids action"),
        ((29, 0), "from 0 to 28, not 29"),
        ((0, -1), "0 to 2, not -1"),
    ):
        with pytest.raises(ValueError, match=message):
            env.step(KEY, *place)
        assert_array_equal([x.item() for x in jax.jit(jaxmdp.Env.step)(env, KEY, *place)], [-1, np.nan, True])
    with pytest.raises(ValueError, match="must broadcast"):
        env.step(keys(2), [0, 0, 0], 0)


def corridor(stride=1, **options):
    def step(key, state, action):
        return state + stride, 1.0, (state == 2) | (action == 1)

    return jaxmdp.from_simulator(
        step, num_states=3, num_actions=2, **{"discount": 0.5, "initial": 0} | options
    )


def test_a_step_that_is_done_leads_to_an_end_state():
    mdp = corridor(discount=[0.5, 0.25, 1], initial=[1, 0, 0], allowed=np.ones((3, 2)), state_names="abc")
    assert (mdp.state_names, mdp.terminal.tolist()) == (("a", "b", "c", "(end)"), [False, False, False, True])
    learned = jaxmdp.q_learning(KEY, mdp, num_episodes=100, step_size=1.0)
    assert learned.q_values.tolist() == [[1.625, 1], [1.25, 1], [1, 1], [0, 0]]
    assert set(learned.episode_lengths.tolist()) == {1, 2, 3}
    assert jaxmdp.simulate(KEY, mdp, [0] * 4, 4).done.tolist() == [False, False, True, True]


def test_the_end_states_index_is_no_state_of_the_simulator():
    with pytest.raises(ValueError, match="out of range"):
        jaxmdp.environment(corridor(stride=3)).step(KEY, 0, 0)
    with pytest.raises(ValueError, match="from 0 to 2, not 3"):
        corridor(initial=3)
    with pytest.raises(ValueError, match="done as one boolean"):
        jaxmdp.from_simulator(lambda *_: (0, 0, 0.5), num_states=1, num_actions=1, discount=0.5)


def test_normal_noise_has_its_deviation_whatever_the_outcome(precision):
    mdp, deviations = PROBLEM.build("sparse"), np.arange(87).reshape(29, 3) / 10 + 1
    noisy = jaxmdp.with_reward_noise(mdp, deviations).replace(initial=0)
    (states, plain, _), (same, rewards, _) = (
        jaxmdp.environment(m).step(MANY, STATE, ACTION) for m in (mdp, noisy)
    )
    assert_array_equal(states, same)
    noise = np.asarray(rewards - plain) / deviations[STATE, ACTION]
    for state in np.unique(states):
        part = noise[np.asarray(states) == state]
        assert_allclose([part.mean(), part.std()], [0, 1], atol=4 / np.sqrt(len(part)))
    assert_array_equal(noisy.rewards, mdp.rewards)
    assert jaxmdp.with_reward_noise(noisy, None).reward_noise is None


def test_a_learner_sees_the_noise_and_finds_the_solvers_values():
    bandit = jaxmdp.dense([[[1], [1]]], [[0.3, 0.6]], 0)
    coins = jaxmdp.with_reward_noise(bandit, lambda key, s, a, mean: jax.random.bernoulli(key, mean))
    learned = jaxmdp.q_learning(KEY, coins, 20_000)
    assert learned.total_reward % 1 == 0
    assert_allclose(learned.q_values, jaxmdp.solve(coins).q_values, atol=0.02)


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        ([[1, -1]], "noise of state 0, action 1 is -1"),
        ([1, 1], "noise must have shape"),
        (lambda *_: jnp.zeros(2), "one reward, not shape"),
        (lambda *_: jnp.nan, "noise gave a reward that is not finite"),
    ],
)
def test_bad_noise_is_refused(noise, message):
    with pytest.raises(ValueError, match=message):
        jaxmdp.simulate(KEY, jaxmdp.with_reward_noise(jaxmdp.dense([[[1], [1]]], [[0, 0]], 0), noise), [0], 2)
