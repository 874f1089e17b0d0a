"""What a small call costs: the import, the first call, and what a plain call adds to a compiled one."""

import subprocess
import sys

import jax
import numpy as np

import jaxmdp
from experiments.benchmarks.timing import duration, header, in_new_process, row, timed

POLICY, BEST = np.int32([10, 9, 8, 7] + [0] * 12), 62.098571
# Each call, and a number from its result with what that should be, within 2%.
CALLS = {
    "solve": (lambda m, k, p: jaxmdp.solve(m), lambda r: r.values[15], BEST),
    "value_iteration": (lambda m, k, p: jaxmdp.value_iteration(m), lambda r: r.values[15], BEST),
    "policy_iteration": (lambda m, k, p: jaxmdp.policy_iteration(m), lambda r: r.values[15], BEST),
    "evaluate": (lambda m, k, p: jaxmdp.evaluate(m, p), lambda r: r.values[15], BEST),
    "bellman": (lambda m, k, p: jaxmdp.bellman(m, 0 * POLICY), lambda r: r[0, 1], -0.4),
    "occupancy": (lambda m, k, p: jaxmdp.occupancy(m, p), lambda r: r.sum(), 50),
    "stationary_distribution": (lambda m, k, p: jaxmdp.stationary_distribution(m, p), lambda r: r.sum(), 1),
    "return_variance": (lambda m, k, p: jaxmdp.return_variance(m, p), lambda r: r[15], 163),
    "solve_finite_horizon": (
        lambda m, k, p: jaxmdp.solve_finite_horizon(m, 300),
        lambda r: r.values[0, 15],
        BEST,
    ),
    "solve_average": (lambda m, k, p: jaxmdp.solve_average(m), lambda r: r.gain, 1.1918),
    "simulate": (lambda m, k, p: jaxmdp.simulate(k, m, p, 100), lambda r: r.states[0], 15),
    "monte_carlo": (lambda m, k, p: jaxmdp.monte_carlo(k, m, p, 100), lambda r: r.standard_error // 1, 1),
    "q_learning": (lambda m, k, p: jaxmdp.q_learning(k, m, 100), lambda r: r.visits.sum(), 100),
}
IMPORT = "import time, jax; t = time.perf_counter(); import jaxmdp; print(time.perf_counter() - t)"


def measure(name):
    call, read, expected = CALLS[name]
    arguments = jax.block_until_ready(
        (jaxmdp.problems.retail_store(), jax.random.key(0), jax.device_put(POLICY))
    )
    compiled = jax.jit(call)
    plain, jitted = timed(lambda: call(*arguments), 0.3), timed(lambda: compiled(*arguments), 0.3)
    np.testing.assert_allclose([read(plain.result), read(jitted.result)], expected, rtol=0.02)
    return plain.first, plain.warm, jitted.warm


if __name__ == "__main__":
    seconds = min(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5))
    print(
        f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}. After JAX, the import takes {duration(seconds)}."
    )
    header("On the store, in float32", "First call", "Warm, plain", "Warm, in `jit`")
    for name in CALLS:
        row(f"`{name}`", *map(duration, in_new_process(measure, name)))
