"""The GPU kernel gives the run that the scan gives. Only the last test needs a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp.learning import kernel, loop
from tests.support import keys, random_policy, random_problem

STORE = jaxmdp.problems.retail_store(discount=0.95)
PROBLEM = random_problem()
EPISODIC = PROBLEM.build("sparse")
RUNS = {
    "store": lambda *a, **k: jaxmdp.q_learning(a[0], STORE, a[1], **k),
    "double": lambda *a, **k: jaxmdp.double_q_learning(
        a[0], EPISODIC, a[1], average=True, episode_limit=7, **k
    ),
    "sarsa": lambda *a, **k: jaxmdp.sarsa(a[0], EPISODIC, a[1], record=jnp.max, record_every=15, **k),
    "expected_sarsa": lambda *a, **k: jaxmdp.expected_sarsa(a[0], EPISODIC, a[1], **k),
    "td": lambda *a, **k: jaxmdp.td_evaluation(
        a[0], EPISODIC, random_policy(PROBLEM, stochastic=True), a[1], **k
    ),
}


@pytest.fixture
def any_device(monkeypatch):
    monkeypatch.setattr(kernel, "device_obstacle", lambda: None)
    yield
    # What was traced with a stand-in for the GPU must not serve another test.
    loop.advance.clear_cache()


def assert_same_run(first, second):
    # A compiler may fuse a multiplication and an addition in one program and not in the other.
    assert_array_equal(first.visits, second.visits)
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-5, atol=1e-5), first.state, second.state)


@pytest.mark.parametrize("name", RUNS)
def test_it_lowers_for_cuda(name, any_device):
    lowered = (
        jax.jit(lambda keys: RUNS[name](keys, 100, path="auto"))
        .trace(keys(6))
        .lower(lowering_platforms=("cuda",))
    )
    assert "mosaic_gpu" in lowered.as_text()


def test_it_lowers_under_vmap(any_device):
    swept = jax.vmap(
        lambda key, epsilon: jaxmdp.q_learning(key, STORE, 100, exploration=epsilon, path="auto")
    )
    assert (
        "mosaic_gpu"
        in jax.jit(swept).trace(keys(3), jnp.ones(3)).lower(lowering_platforms=("cuda",)).as_text()
    )


def launch_on_the_host(run_seed, packed, inputs, count):
    inputs, results = jax.tree.map(jax.new_ref, inputs), [[jax.new_ref(row) for row in x] for x in packed]
    for block, memory in enumerate(zip(*results)):

        def warp(index, _, block=block, memory=memory):
            run_seed(memory, index, block * kernel.WARPS + index, inputs, count)

        jax.lax.fori_loop(0, kernel.WARPS, warp, None)
    return [jnp.stack([row[...] for row in rows]) for rows in results]


@pytest.mark.parametrize("name", RUNS)
def test_the_warps_program_gives_the_scans_run(name, any_device, monkeypatch):
    monkeypatch.setattr(kernel, "launch", launch_on_the_host)
    # The host's references cannot pass through the derivative rule.
    monkeypatch.setattr(loop, "_kernel_steps", kernel.kernel_steps)
    learned = RUNS[name](keys(6), 2000, path="kernel")
    assert learned.path == "kernel"
    assert_same_run(learned, RUNS[name](keys(6), 2000))


@pytest.mark.skipif(
    not hasattr(plgpu, "force_gpu_interpret_mode"), reason="This JAX cannot interpret GPU kernels."
)
def test_the_interpreted_kernel_has_no_race(any_device, capfd):
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        learned = RUNS["double"](keys(5), 6, path="kernel")
    assert_same_run(learned, RUNS["double"](keys(5), 6))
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
            jaxmdp.q_learning(keys(1024), STORE, 5000, step_size=rate, exploration=exploration)
            for rate in rates
        )
        parted = (first.visits != second.visits).any((1, 2))
        assert_array_equal(jnp.abs(first.q_values - second.q_values).max((1, 2)) > 1e-3, parted)
        return parted.mean()

    assert differing(1.0) == 0 < differing(0.3) < 0.1


def test_the_device_decides():
    assert RUNS["store"](keys(2), 5, path="auto").path == ("scan" if kernel.device_obstacle() else "kernel")


@pytest.mark.skipif(kernel.device_obstacle() is not None, reason="There is no GPU that runs the kernel.")
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("seeds", [6, 1024])
def test_on_a_gpu(name, seeds):
    assert_same_run(RUNS[name](keys(seeds), 200, path="kernel"), RUNS[name](keys(seeds), 200))
    # Without a greedy choice, no last bit can send a run another way.
    long_runs = (
        jaxmdp.q_learning(keys(seeds), STORE, 20_000, exploration=1.0, path=p) for p in ("kernel", "scan")
    )
    assert_allclose(*(np.asarray(run.q_values) for run in long_runs), rtol=1e-4)
