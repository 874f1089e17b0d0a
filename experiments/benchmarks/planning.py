"""`solve` beside each peer at its best setting, in float64. Name workloads as arguments to run only those."""

import functools
import sys

import jax
import numpy as np

import jaxmdp
from experiments.benchmarks import peers, workloads
from experiments.benchmarks.timing import duration, header, in_new_process, peak_megabytes, row, timed

jax.config.update("jax_enable_x64", True)
TIMEOUT = 60
QUANTECON_PI = (peers.quantecon, "pi")


def sweeps(peer, *counts):
    return [(peer, "mpi", count) for count in counts]


def perishable(issue):
    settings = sweeps(peers.quantecon, 10, 20, 100) + sweeps(peers.mdpsolver, 20, 100)
    return (
        functools.partial(workloads.perishable, issue),
        1e-4,
        [*settings, *((peers.mdpax, issue, n) for n in (1024, 16_384))],
    )


WORKLOADS = {
    "sparse": (
        workloads.random_sparse,
        1e-6,
        sweeps(peers.quantecon, 5, 10, 20) + sweeps(peers.mdpsolver, 10),
    ),
    "dense": (
        workloads.random_dense,
        1e-6,
        [
            *sweeps(peers.quantecon, 2, 5, 10),
            QUANTECON_PI,
            *sweeps(peers.mdpsolver, 5),
            (peers.pymdptoolbox,),
            (peers.jaxdp,),
        ],
    ),
    "queues": (
        functools.partial(jaxmdp.problems.tandem_queue, size=300),
        1e-4,
        [*sweeps(peers.quantecon, 100, 300, 1000), QUANTECON_PI, *sweeps(peers.mdpsolver, 300)],
    ),
    "lifo": perishable("lifo"),
    "fifo": perishable("fifo"),
    "cycle": (workloads.cycle, 1e-4, [QUANTECON_PI]),
    "maze": (functools.partial(workloads.maze, 300), 1e-4, [(*QUANTECON_PI, 620)]),
    "large_maze": (functools.partial(workloads.maze, 1000), 1e-4, [(*QUANTECON_PI, 2050)]),
}


def ours(name):
    build, tol, _ = WORKLOADS[name]
    mdp = jax.block_until_ready(build())
    timing = timed(lambda: jaxmdp.solve(mdp, tol=tol).values)
    return np.asarray(timing.result), timing.first, timing.warm, peak_megabytes()


def certified_values(mdp, transitions, rewards, tol):
    """A tighter solution, which one backup in SciPy proves to be within a tenth of `tol`."""
    values, discount = np.asarray(jaxmdp.solve(mdp).values), float(mdp.discount)
    residual = (rewards + discount * (transitions @ values).reshape(rewards.shape)).max(1) - values
    assert np.abs(residual).max() / (1 - discount) < tol / 10
    return values


def compare(name):
    build, tol, settings = WORKLOADS[name]
    values, first, warm, memory = in_new_process(ours, name)
    mdp = build()
    tables = workloads.as_tables(mdp)
    exact = certified_values(mdp, *tables, tol)
    assert np.abs(values - exact).max() <= tol
    row(
        name,
        "**jaxmdp**",
        duration(warm),
        f"{np.abs(values - exact).max():.0e}",
        f"first call {duration(first)}, process {memory:,.0f} MB",
    )
    for peer in dict.fromkeys(setting[0] for setting in settings):
        runs = {
            s[1:]: in_new_process(peer, *tables, float(mdp.discount), tol, *s[1:], timeout=TIMEOUT)
            for s in settings
            if s[0] is peer
        }
        finished = {setting: run for setting, run in runs.items() if run is not None}
        if not finished:
            row("", peer.__name__, f"over {TIMEOUT} s", "", f"over {TIMEOUT / warm:,.0f}x")
            continue
        setting, (values, seconds) = min(finished.items(), key=lambda item: item[1][1])
        error = np.abs(values - exact).max()
        # A peer that misses the tolerance keeps its time, and is marked.
        label = " ".join(map(str, (peer.__name__, *setting)))
        row(
            "",
            label,
            duration(seconds),
            f"{error:.0e}" + " (missed)" * bool(error > 1.1 * tol),
            f"{seconds / warm:.3g}x",
        )


def many_stores(count):
    from quantecon.markov import DiscreteDP

    stores = workloads.stores(count)
    tables = np.array(jax.vmap(lambda m: m.transitions)(stores)), np.array(stores.rewards)
    models = [DiscreteDP(rewards, transitions, 0.99) for transitions, rewards in zip(*tables)]
    convert, solve = peers.jaxdp_solver(0.99)
    runs = {
        "**jaxmdp**": functools.partial(
            jax.jit(jax.vmap(lambda m: jaxmdp.solve(m, tol=1e-6).values)), stores
        ),
        "quantecon pi": lambda: np.array([model.solve("pi").v for model in models]),
        "jaxdp": functools.partial(jax.jit(jax.vmap(solve)), jax.vmap(convert)(*tables)),
    }
    mine, *others = timings = [timed(run) for run in runs.values()]
    errors = [np.abs(timing.result - others[0].result).max() for timing in timings]
    assert max(errors) < 1e-6
    row(
        f"{count:,} stores",
        "**jaxmdp**",
        duration(mine.warm),
        f"{errors[0]:.0e}",
        f"first call {duration(mine.first)}",
    )
    for label, timing, error in list(zip(runs, timings, errors))[1:]:
        row("", label, duration(timing.warm), f"{error:.0e}", f"{timing.warm / mine.warm:.3g}x")


if __name__ == "__main__":
    header("Workload", "Solver", "Warm", "Error", "Time over jaxmdp's")
    for name in sys.argv[1:] or ["stores", *WORKLOADS]:
        if name == "stores":
            many_stores(4096)
        else:
            compare(name)
