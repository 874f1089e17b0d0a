"""Saved states: those of the first release, and the options that a continued run must be given again."""

import functools
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from tests.support import KEY, keys

ROBOT = jaxmdp.problems.transport_robot()
OPTIONS = {"step_size": 0.1, "episode_limit": 7, "average": True}


def run(seeds, steps, **options):
    return jaxmdp.q_learning(seeds, ROBOT, steps, **options)


CHECKPOINTS = Path(__file__).parent / "checkpoints"


def as_stored(name):
    """With no target, Orbax looks for the device that saved each array, unless it is asked for NumPy's."""
    reader, as_numpy = orbax.PyTreeCheckpointer(), orbax.RestoreArgs(restore_type=np.ndarray)
    stored = reader.metadata(CHECKPOINTS / name).item_metadata.tree
    return reader.restore(CHECKPOINTS / name, restore_args=jax.tree.map(lambda _: as_numpy, stored))


@pytest.fixture(scope="module")
def checkpointer():
    with orbax.StandardCheckpointer() as opened:
        yield opened


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize(
    ("name", "options", "rewards"), [("defaults", {}, [1590, 1800]), ("options", OPTIONS, [1780, 1790])]
)
def test_a_checkpoint_of_the_first_release_continues(name, options, rewards, checkpointer):
    """Version 0.1.0 saved each after 1,000 steps, and had collected these rewards after 1,000 more."""
    unbroken = run(keys(2), 2000, **options)
    for saved in (
        checkpointer.restore(CHECKPOINTS / name, run(keys(2), 0, **options).state),
        as_stored(name),
    ):
        learned = run(saved, 1000, **options)
        assert_array_equal(learned.total_reward, rewards)
        assert_array_equal(learned.visits, unbroken.visits)
        assert_allclose(learned.q_values, unbroken.q_values, rtol=1e-5)


@pytest.mark.parametrize("name", [*OPTIONS, "exploration"])
def test_a_forgotten_option_is_refused_and_a_changed_one_is_not(name):
    options = OPTIONS | {"exploration": 0.1}
    state = run(keys(2), 1000, **options).state
    jax.tree.map(assert_array_equal, run(state, 1000, **options).state, run(keys(2), 2000, **options).state)
    del options[name]
    with pytest.raises(ValueError, match=name):
        run(state, 1000, **options)
    if name != "average":
        assert (run(state, 5, **options, **{name: 1}).state.steps == 1005).all()


def test_an_option_can_go_back_to_its_default():
    state = run(run(keys(2), 10, exploration=0.1).state, 10, exploration=None).state
    assert (run(state, 10).state.steps == 30).all()


@pytest.mark.parametrize("options", [{"step_size": 0.1}, {"average": True}])
def test_a_checkpoint_remembers_that_options_were_set(options, checkpointer, tmp_path):
    checkpointer.save(tmp_path / "run", run(keys(2), 10, **options).state)
    checkpointer.wait_until_finished()
    saved = checkpointer.restore(tmp_path / "run", run(keys(2), 0).state)
    with pytest.raises(ValueError, match=f"was given {next(iter(options))}"):
        run(saved, 10)


def test_a_schedule_is_checked_at_the_steps_that_a_continued_run_reaches():
    def falling(step):
        return 1 - step / 15

    with pytest.raises(ValueError, match="exploration is a chance"):
        run(run(keys(2), 10, exploration=falling).state, 10, exploration=falling)


def test_orbax_saves_whole_results(checkpointer, tmp_path):
    policy = [2, 0, 0, 1, 1, 3]
    results = [
        run(keys(2), 5),
        jaxmdp.simulate(keys(2), ROBOT, policy, 5),
        jaxmdp.monte_carlo(keys(2), ROBOT, policy, 5),
    ]
    checkpointer.save(tmp_path / "all", results)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(tmp_path / "all", jax.tree.map(np.zeros_like, results))
    jax.tree.map(assert_array_equal, restored, results)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_stored_run_state_continues():
    """It was saved after 300 steps, in the first format of a state with a memory of its own."""

    def dyna(seeds, steps):
        return jaxmdp.dyna_q(seeds, ROBOT, steps, planning_steps=2, episode_limit=7)

    learned = dyna(as_stored("dyna"), 300)
    assert_array_equal(learned.visits, dyna(keys(2), 600).visits)
    assert_allclose(learned.q_values, dyna(keys(2), 600).q_values, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_the_second_format_and_pickled_results_continue(checkpointer):
    """They were saved after 1,000 steps of Q-learning and 300 of Dyna."""
    learned, dyna = pickle.loads((CHECKPOINTS / "results.pickle").read_bytes())
    assert not learned.failed.any()
    restored = (
        checkpointer.restore(CHECKPOINTS / "noted", run(keys(2), 0, **OPTIONS).state),
        as_stored("noted"),
    )
    for saved in (learned.state, *restored):
        state = run(saved, 1000, **OPTIONS).state
        assert type(state) is jaxmdp.RunState
        jax.tree.map(
            functools.partial(assert_allclose, rtol=1e-5), state, run(keys(2), 2000, **OPTIONS).state
        )
        with pytest.raises(ValueError, match="was given step_size"):
            run(saved, 1000, episode_limit=7, average=True)
    assert (jaxmdp.dyna_q(dyna.state, ROBOT, 300, planning_steps=2, episode_limit=7).state.steps == 600).all()


def line(**options):
    return jaxmdp.sparse(
        [[[1]], [[2]], [[0]]], np.ones((3, 1, 1)), np.ones((3, 1)), 0.9, initial=0, **options
    )


def test_a_run_that_moves_into_a_terminal_state_ends_its_episode_there():
    counter = jaxmdp.Agent(
        lambda key: jnp.zeros(4, int),
        lambda *_: 0,
        lambda memory, key, x: memory.at[x.state].add(1),
        lambda memory, key: memory.at[3].add(1),
    )
    state = jaxmdp.run_agent(KEY, line(terminal=[2]), counter, 1).state
    assert jaxmdp.run_agent(state, line(terminal=[1]), counter, 1).memory.tolist() == [2, 0, 0, 2]


def test_a_learner_that_moves_forgets_its_traces_and_the_values_of_new_terminal_states():
    def learn(seeds, mdp, steps):
        return jaxmdp.td_lambda(seeds, mdp, [0, 0, 0], steps, trace_decay=1.0)

    before = learn(KEY, line(), 4)
    after = learn(before.state, line(terminal=[1]), 0)
    assert before.values[1] > 0 == after.values[1]
    assert before.state.memory["accumulating"].any()
    assert not after.state.memory["accumulating"].any()
    assert after.state.state == 0


def test_an_agent_chooses_again_if_the_new_model_forbids_its_action():
    def always(action):
        return jaxmdp.Agent(lambda key: 0, lambda *_: action, lambda memory, key, x: memory + x.action)

    narrower = ROBOT.replace(allowed=np.broadcast_to(np.arange(4) > 0, (6, 4)))
    state = jaxmdp.run_agent(KEY, ROBOT, always(0), 3).state
    assert jaxmdp.run_agent(state, narrower, always(1), 3).memory == 3
    with pytest.raises(ValueError, match="allows other actions"):
        jaxmdp.q_learning(run(keys(2), 10).state, narrower, 10)
