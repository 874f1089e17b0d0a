"""The structured models of the experiments, built and solved, beside code written by hand for each. In float64."""

import functools
import importlib
import sys
from pathlib import Path

import jax
import numpy as np

import jaxmdp
from experiments.benchmarks.timing import duration, header, in_new_process, once, peak_megabytes, row, timed

sys.path.insert(0, str(Path(__file__).parents[1]))
quickly = functools.partial(timed, budget=0.7)


def solved(build, independent, arguments):
    return lambda *xs: jaxmdp.solve(build(*xs), tol=1e-5).values, independent, arguments


def one_backup(study):
    values, prices = study.update_by_hand(*study.START)

    def ours(mdp):
        return jaxmdp.bellman(mdp, values.ravel()).max(1).reshape(values.shape)

    return ours, lambda _: study.update_by_hand(values, prices), (study.government(prices),)


def life_cycle(study):
    """A fixed risk aversion of 2 spares both sides a power, which would be most of the time."""

    def ours(assets):
        solution = study.plan(assets, (0.97, 2))[1]
        return solution.values[:-1], solution.policy

    return ours, jax.jit(lambda assets: study.plan_by_hand.__wrapped__(assets, (0.97, 2))), (study.grid(200),)


# The experiment, and from it our function, the peer, and their arguments.
WORKLOADS = {
    "Savings, 150 assets x 100 incomes": ("savings_and_investment", lambda m: solved(*m.MODELS["assets"])),
    "Investment, 100 outputs x 150 demands": (
        "savings_and_investment",
        lambda m: solved(*m.MODELS["output"]),
    ),
    "Store, capacity 2,000": ("large_store", lambda m: solved(m.store, m.store_by_hand, (m.MATRIX,))),
    "Sovereign default, 251 x 51, one backup of a built model": ("sovereign_default", one_backup),
    "The same, with the model rebuilt for that backup": (
        "sovereign_default",
        lambda m: (m.update.__wrapped__, m.update_by_hand, m.update_by_hand(*m.update_by_hand(*m.START))),
    ),
    "Life cycle, 60 ages x 200 x 7": ("life_cycle", life_cycle),
}


def measure(name):
    script, read = WORKLOADS[name]
    ours, peer, arguments = read(importlib.import_module(script))
    plain, jitted, theirs = (quickly(functools.partial(f, *arguments)) for f in (ours, jax.jit(ours), peer))
    for timing in (plain, jitted):
        np.testing.assert_allclose(
            *(jax.tree.leaves(x.result)[0] for x in (timing, theirs)), rtol=0, atol=2e-5
        )
    cells = (f"{duration(x.warm)} ({theirs.warm / x.warm:.2g}x)" for x in (plain, jitted))
    return duration(theirs.warm), *cells, duration(plain.first)


def aiyagari():
    """The peer gives no derivative, so it is run three times, as differences would need."""
    study = importlib.import_module("aiyagari")
    ours, theirs = (
        quickly(lambda: study.excess_and_slopes(0.03, 0.2)),
        quickly(lambda: study.excess_in_numpy(0.03, 0.2)),
    )
    np.testing.assert_allclose(ours.result[0][0], theirs.result, atol=1e-7)
    return (
        duration(3 * theirs.warm),
        "",
        f"{duration(ours.warm)} ({3 * theirs.warm / ours.warm:.2g}x)",
        duration(ours.first),
    )


def large_savings():
    jax.config.update("jax_enable_x64", True)
    solution, seconds = once(lambda: jaxmdp.solve(jaxmdp.problems.savings(num_assets=1000)))
    assert solution.error_bound < 1e-8
    return f"takes {duration(seconds)} with compiling, and the process peaks at {peak_megabytes():,.0f} MB"


if __name__ == "__main__":
    header("Build and solve", "By hand", "Plain", "Under `jit`", "First call")
    for name in WORKLOADS:
        if all(word in name for word in sys.argv[1:]):
            row(name, *in_new_process(measure, name))
    if not sys.argv[1:]:
        row("Aiyagari, excess savings and two derivatives", *in_new_process(aiyagari))
        print(f"\nSavings with 1,000 assets x 100 incomes x 1,000 choices {in_new_process(large_savings)}.")
