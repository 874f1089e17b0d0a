"""Time and memory as a model grows tenfold and a hundredfold, in float64. Each size gets a new process."""

import functools

import jax
import numpy as np

import jaxmdp
from experiments.benchmarks import workloads
from experiments.benchmarks.timing import duration, header, in_new_process, once, peak_megabytes, row

jax.config.update("jax_enable_x64", True)
TOL = 1e-4


def sparse(num_states):
    rng, shape = np.random.default_rng(0), (num_states, 4, 5)
    tables = (
        rng.integers(num_states, size=shape, dtype=np.int32),
        rng.dirichlet(np.ones(5), shape[:2]),
        rng.random(shape[:2]),
    )
    return functools.partial(jaxmdp.sparse, *jax.device_put(tables), 0.99)


def dense(num_states):
    mdp = workloads.random_dense(num_states)
    return functools.partial(jaxmdp.dense, mdp.transitions, mdp.rewards, 0.99)


def perishable(*arguments):
    return functools.partial(workloads.perishable, *arguments)


def measure(prepare, *arguments):
    build = prepare(*arguments)

    def both():
        mdp, building = once(build)
        solution, solving = once(lambda: jaxmdp.solve(mdp, tol=TOL))
        memory = peak_megabytes()
        assert np.abs(jaxmdp.bellman(mdp, solution.values).max(1) - solution.values).max() <= 2 * TOL
        return mdp.num_states, building, solving, memory

    (size, _, first, memory), (_, building, solving, _) = both(), both()
    return f"{size:,}", *map(duration, (building, solving, first)), f"{memory:,.0f} MB"


if __name__ == "__main__":
    cases = [
        ("Perishable, " + issue, perishable, issue, life) for issue in ("lifo", "fifo") for life in (3, 4, 5)
    ]
    if jax.default_backend() != "cpu":
        cases.append(("Perishable, lifo", perishable, "lifo", 5, 3))
    cases += [("Sparse, 4 actions x 5", sparse, 2 * 10**power) for power in (4, 5, 6)]
    cases += [("Dense, 10 actions", dense, size) for size in (300, 950, 3000)]
    header("Model", "States", "Build", "Solve", "First solve", "Peak of the process")
    for name, *case in cases:
        row(name, *in_new_process(measure, *case))
