"""The GPU kernel gives the run that the scan gives. tests/test_device.py runs it on a GPU."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp._core import hardware
from jaxmdp.learning import batch, loop
from jaxmdp.learning.gpu import audit, kernel, path, threads
from tests.learning.runs import RUNS, STORE, assert_same_run, differential_q_learning
from tests.support import keys


def only_the_kernel(program, scan):
    return functools.partial(kernel.kernel_steps, program)


@pytest.fixture
def any_device(monkeypatch):
    monkeypatch.setattr(path, "device_obstacle", lambda device: None)
    yield
    # What was traced with a stand-in for the GPU must not serve another test.
    batch._on_devices.clear_cache()
    audit.compare.clear_cache()
    path.program_obstacle.cache_clear()


@pytest.fixture
def unchecked(any_device, monkeypatch):
    monkeypatch.setattr(audit, "disagreement", lambda *_: None)


@pytest.fixture
def on_the_host(any_device, monkeypatch):
    stand_in_for_the_threads(monkeypatch)


@pytest.mark.parametrize("name", RUNS)
def test_it_lowers_for_cuda(name, unchecked):
    lowered = (
        jax.jit(lambda keys: RUNS[name](keys, 100, path="auto"))
        .trace(keys(6))
        .lower(lowering_platforms=("cuda",))
    )
    assert "mosaic_gpu" in lowered.as_text()


def test_a_batch_joins_the_seeds_in_one_launch_with_no_more_noise(unchecked, monkeypatch):
    launches, launch = [], threads.launch

    def counted(run_block, num_blocks, arrays, inputs):
        launches.append((len(arrays[0]), sum(x.size for x in inputs[2])))
        return launch(run_block, num_blocks, arrays, inputs)

    def study(keys, epsilon):
        return jaxmdp.q_learning(keys, STORE, 100, exploration=epsilon).total_reward

    monkeypatch.setattr(threads, "launch", counted)
    words = jax.ShapeDtypeStruct((2**16, 4, 2), jnp.uint32)
    lowered = jax.jit(jax.vmap(study)).trace(words, jnp.ones(2**16)).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()
    assert launches[-1][0] == 2**18
    assert launches[-1][1] <= hardware.MOST_NOISE


def test_each_seed_of_a_sweep_reads_its_own_settings(on_the_host):
    def study(path, price, epsilon):
        return jaxmdp.q_learning(
            keys(3), jaxmdp.problems.retail_store(price=price), 200, exploration=epsilon, path=path
        )

    assert_same_run(
        *(
            jaxmdp.sweep(functools.partial(study, x), price=[1.0, 3.0], epsilon=[0.1, 0.5, 1.0])
            for x in ("kernel", "scan")
        )
    )


@pytest.mark.parametrize(
    ("capability", "takes"), [("8.0", False), ("9.0", True), ("10.3", True), ("12.0", True)]
)
def test_hopper_and_every_blackwell_take_it(capability, takes):
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="a GPU")
    assert (path.device_obstacle(device) is None) == takes


def stand_in_for_the_threads(monkeypatch):
    """A block is a vector of numbers in plain JAX, and the blocks run in turn."""

    def launch(run_block, num_blocks, arrays, inputs):
        @pl.run_state
        def run_blocks(refs):
            pl.loop(0, num_blocks)(lambda block: run_block(block, *refs))

        return run_blocks((arrays, inputs))[0]

    def store(table, row, column, value, is_active):
        table[...] = table[...].at[jnp.where(is_active, row, len(table[...])), column].set(value, mode="drop")

    stand_ins = {
        "launch": launch,
        "in_each": lambda x: jnp.broadcast_to(x, threads.BLOCK),
        "numbers": lambda: jnp.arange(threads.BLOCK, dtype=jnp.int32),
        "apply": lambda name, *xs: getattr(jax.lax, name)(*xs),
        "load": lambda table, row, column: table[...][row, column],
        "store": store,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(threads, name, function)
    monkeypatch.setattr(loop, "_with_kernel", only_the_kernel)


def test_seeds_that_fill_several_waves_of_blocks(on_the_host, unchecked, monkeypatch):
    monkeypatch.setattr(hardware, "GPU_WARPS", 10)
    monkeypatch.setattr(hardware, "GPU_BLOCKS", 2)
    assert_same_run(*(RUNS["store"](keys(37), 50, path=path) for path in ("kernel", "scan")))


@pytest.mark.parametrize("name", RUNS)
def test_the_threads_program_passes_the_check_and_gives_the_scans_run(name, on_the_host):
    learned = RUNS[name](keys(6), 2000)
    assert learned.path == "kernel"
    assert_same_run(learned, RUNS[name](keys(6), 2000, path="scan"))


def test_it_takes_a_users_agent_with_episodes(any_device, monkeypatch):
    def run(keys, path):
        agent, cliff = differential_q_learning(48, 4), jaxmdp.problems.cliff_walking()
        result = jaxmdp.run_agent(keys, cliff, agent, num_episodes=5, episode_limit=40, path=path)
        return result.state, result.episode_returns, result.episode_lengths

    with monkeypatch.context() as host:
        stand_in_for_the_threads(host)
        found = run(keys(6), "kernel")
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-5, atol=1e-5), found, run(keys(6), "scan"))
    batch._on_devices.clear_cache()
    traced = jax.jit(run, static_argnums=1).trace(keys(6), "kernel")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def load_a_neighbour(monkeypatch):
    load = threads.load
    monkeypatch.setattr(
        threads, "load", lambda table, row, column: load(table, row, jnp.where(column == 9, 8, column))
    )


def lose_a_store(monkeypatch):
    store = threads.store
    monkeypatch.setattr(threads, "store", lambda *xs: store(*xs[:4], xs[4] & (xs[2] != 9)))


def let_two_threads_race(monkeypatch):
    store = threads.store
    monkeypatch.setattr(threads, "store", lambda table, row, *rest: store(table, row // 2, *rest))


def fail_to_compile(monkeypatch):
    monkeypatch.setattr(threads, "launch", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (load_a_neighbour, "differs from the scan's"),
        (lose_a_store, "its memory.q differs from the scan's"),
        (let_two_threads_race, "differs from the scan's at step 1"),
        (fail_to_compile, "failed to compile or run .ZeroDivisionError"),
    ],
)
def test_a_wrong_kernel_is_caught_under_jit_and_warned_of_once(plant, cause, on_the_host, monkeypatch):
    plant(monkeypatch)
    robot = jaxmdp.problems.transport_robot()
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        learned = jax.jit(lambda mdp: jaxmdp.q_learning(keys(2), mdp, 50))(robot)
    assert [warning.filename for warning in caught] == [__file__]
    # A second warning would be an error here.
    assert learned.path == jaxmdp.q_learning(keys(3), robot, 7).path == "scan"
    assert_same_run(learned, jaxmdp.q_learning(keys(2), robot, 50, path="scan"))
    with pytest.raises(ValueError, match=cause):
        jaxmdp.q_learning(keys(2), robot, 50, path="kernel")


def test_last_bits_that_break_ties_do_not_fail_the_check(on_the_host, monkeypatch):
    """Every action pays the same, so the Q-values come to differ in their last bits alone."""
    store = threads.store

    def round_up(table, row, column, value, is_active):
        store(
            table,
            row,
            column,
            value * np.float32(1 + 2**-22) if table.dtype.kind == "f" else value,
            is_active,
        )

    monkeypatch.setattr(threads, "store", round_up)
    bandit = jaxmdp.from_events(lambda *_: (0, 1.0), [0.5, 0.5], num_states=1, num_actions=4, discount=0.5)
    learned, scanned = (
        jaxmdp.q_learning(keys(6), bandit, 256, step_size=0.5, path=p) for p in ("auto", "scan")
    )
    assert learned.path == "kernel"
    assert (learned.visits != scanned.visits).any()


def test_a_run_placed_on_the_cpu_of_a_gpu_machine_works(unchecked):
    learned = jax.jit(lambda keys: RUNS["store"](keys, 50))(jax.device_put(keys(2), jax.devices("cpu")[0]))
    assert_same_run(learned, RUNS["store"](keys(2), 50, path="scan"))


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda **k: jaxmdp.synchronous_q_learning(keys(2), STORE, 5, **k), "one transition a step"),
        (
            lambda **k: jaxmdp.learn(keys(2), STORE, 5, rule=lambda t: t.reward % 2.5, **k),
            "rem on float32",
        ),
    ],
)
def test_what_it_cannot_take_takes_the_scan(run, reason, any_device):
    assert run(path="auto").path == "scan"
    with pytest.raises(ValueError, match=reason):
        run(path="kernel")


def test_a_last_bit_can_send_a_greedy_run_another_way():
    """Why two compilers may disagree on a few seeds: a rounding breaks a tie between two Q-values."""

    def differing(exploration):
        rates = (lambda n: 1 / (1 + 0.05 * n)), (lambda n: 20 / (20 + n))
        first, second = (
            jaxmdp.q_learning(keys(512), STORE, 3000, step_size=rate, exploration=exploration)
            for rate in rates
        )
        parted = (first.visits != second.visits).any((1, 2))
        assert_array_equal(jnp.abs(first.q_values - second.q_values).max((1, 2)) > 1e-3, parted)
        return parted.mean()

    assert differing(1.0) == 0 < differing(0.3) < 0.1
