"""The GPU kernel gives the run that the scan gives. tests/test_device.py runs it on a GPU."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp._core import hardware
from jaxmdp.learning import batch, loop
from jaxmdp.learning.gpu import audit, kernel, path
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
    monkeypatch.setattr(kernel, "launch", launch_on_the_host)
    monkeypatch.setattr(loop, "_with_kernel", only_the_kernel)


@pytest.mark.parametrize("name", RUNS)
def test_it_lowers_for_cuda(name, unchecked):
    lowered = (
        jax.jit(lambda keys: RUNS[name](keys, 100, path="auto"))
        .trace(keys(6))
        .lower(lowering_platforms=("cuda",))
    )
    assert "mosaic_gpu" in lowered.as_text()


def test_a_batch_joins_the_seeds_in_one_launch_with_no_more_noise(unchecked, monkeypatch):
    launches, launch = [], kernel.launch

    def counted(run_seed, packed, inputs, count):
        launches.append((len(packed[0]) * kernel.WARPS, sum(x.size for x in inputs[1])))
        return launch(run_seed, packed, inputs, count)

    def study(keys, epsilon):
        return jaxmdp.q_learning(keys, STORE, 100, exploration=epsilon).total_reward

    monkeypatch.setattr(kernel, "launch", counted)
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
    ("capability", "fits"), [("8.0", None), ("9.0", True), ("10.3", True), ("12.0", False)]
)
def test_hopper_and_every_blackwell_take_it_within_their_shared_memory(capability, fits):
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="a GPU")
    assert (path.device_obstacle(device) is None) == (fits is not None)
    assert fits is None or (path.shared_memory(device) > 99 * 1024) == fits


def launch_on_the_host(run_seed, packed, inputs, count):
    def run_block(arguments):
        block, rows = arguments

        @pl.run_state
        def run_warps(refs):
            @pl.loop(0, kernel.WARPS)
            def _(warp):
                run_seed(refs[0], warp, block * kernel.WARPS + warp, refs[1], count)

        return run_warps((rows, inputs))[0]

    return jax.lax.map(run_block, (jnp.arange(len(packed[0])), packed))


@pytest.mark.parametrize("name", RUNS)
def test_the_warps_program_passes_the_check_and_gives_the_scans_run(name, on_the_host):
    learned = RUNS[name](keys(6), 2000)
    assert learned.path == "kernel"
    assert_same_run(learned, RUNS[name](keys(6), 2000, path="scan"))


def test_it_takes_a_users_agent_with_episodes(any_device, monkeypatch):
    def run(keys, path):
        agent, cliff = differential_q_learning(48, 4), jaxmdp.problems.cliff_walking()
        result = jaxmdp.run_agent(keys, cliff, agent, num_episodes=5, episode_limit=40, path=path)
        return result.state, result.episode_returns, result.episode_lengths

    with monkeypatch.context() as host:
        host.setattr(kernel, "launch", launch_on_the_host)
        host.setattr(loop, "_with_kernel", only_the_kernel)
        found = run(keys(6), "kernel")
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-5, atol=1e-5), found, run(keys(6), "scan"))
    batch._on_devices.clear_cache()
    traced = jax.jit(run, static_argnums=1).trace(keys(6), "kernel")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def load_a_neighbour(monkeypatch):
    load = kernel.Table.load
    monkeypatch.setattr(
        kernel.Table, "load", lambda table, index: load(table, jnp.where(index == 9, 8, index))
    )


def lose_a_store(monkeypatch):
    store = kernel.Table.store

    def lose(table, index, value):
        store(table, index, jnp.where(index == 9, table.load(index), value))

    monkeypatch.setattr(kernel.Table, "store", lose)


def let_two_warps_race(monkeypatch):
    run_seed = kernel.Layout.run_seed
    monkeypatch.setattr(
        kernel.Layout, "run_seed", lambda self, memory, slot, *rest: run_seed(self, memory, slot % 3, *rest)
    )


def fail_to_compile(monkeypatch):
    monkeypatch.setattr(kernel, "launch", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (load_a_neighbour, "differs from the scan's"),
        (lose_a_store, "its memory.q differs from the scan's"),
        (let_two_warps_race, "differs from the scan's at step 1"),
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
    store = kernel.Table.store

    def round_up(table, index, value):
        store(table, index, value * np.float32(1 + 2**-22) if table.dtype.kind == "f" else value)

    monkeypatch.setattr(kernel.Table, "store", round_up)
    bandit = jaxmdp.from_events(lambda *_: (0, 1.0), [0.5, 0.5], num_states=1, num_actions=4, discount=0.5)
    learned, scanned = (
        jaxmdp.q_learning(keys(6), bandit, 256, step_size=0.5, path=p) for p in ("auto", "scan")
    )
    assert learned.path == "kernel"
    assert (learned.visits != scanned.visits).any()


def test_a_run_placed_on_the_cpu_of_a_gpu_machine_works(unchecked):
    learned = jax.jit(lambda keys: RUNS["store"](keys, 50))(jax.device_put(keys(2), jax.devices("cpu")[0]))
    assert_same_run(learned, RUNS["store"](keys(2), 50, path="scan"))


@pytest.mark.skipif(
    not hasattr(plgpu, "force_gpu_interpret_mode"), reason="This JAX cannot interpret GPU kernels."
)
def test_the_interpreted_kernel_has_no_race(unchecked, capfd, monkeypatch):
    monkeypatch.setattr(loop, "_with_kernel", only_the_kernel)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        learned = RUNS["double"](keys(5), 6, path="kernel")
    assert_same_run(learned, RUNS["double"](keys(5), 6, path="scan"))
    assert "RACE" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (
            lambda **k: jaxmdp.q_learning(keys(2), STORE, 5, exploration=jaxmdp.boltzmann(1), **k),
            "operation exp",
        ),
        (
            lambda **k: jaxmdp.q_learning(
                keys(2), jaxmdp.problems.garnet(keys(1)[0], num_states=5000), 5, **k
            ),
            "shared memory",
        ),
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


def test_the_check_takes_a_table_of_state_values(on_the_host):
    log = jaxmdp.simulate(keys(1)[0], STORE, [2] * 16, 5)
    assert jaxmdp.td_evaluation(keys(2), STORE, None, 5, log=log, path="kernel").path == "kernel"
