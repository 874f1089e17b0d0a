"""Rust's (1987) estimate of what it costs to keep and to replace a bus engine.

    python experiments/rust_bus.py [counts.json]

The file's "counts_keep_replace" lists, for each mileage bin, the months in which an engine was kept and those
in which it was replaced. Its "increment_counts", if it has any, count the months in which the mileage rose by
0, 1, 2, ... bins. Without a file, the counts are simulated.
"""

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from figures import panels, save
from scipy import optimize

import jaxmdp


def simulated_counts():
    buses = jaxmdp.problems.bus_engine()
    policy = jaxmdp.solve(buses, temperature=1).policy
    paths = jaxmdp.simulate(jax.random.split(jax.random.key(0), 200), buses, policy, 240)
    return np.asarray(jnp.zeros(policy.shape).at[paths.states, paths.actions].add(1))


def estimate(counts, **options):
    """The costs of greatest likelihood, the negative log-likelihood there, and the chances of each choice."""

    @jax.jit
    def surprise(costs):
        def of_costs(costs):
            buses = jaxmdp.problems.bus_engine(
                replacement_cost=costs[0], maintenance_cost=costs[1], num_states=len(counts), **options
            )
            solution = jaxmdp.solve(buses, temperature=1)
            return -(counts * solution.log_policy).sum(), solution.policy

        return jax.value_and_grad(of_costs, has_aux=True)(costs)

    def value_and_slope(costs):
        (value, _), slope = surprise(costs)
        return float(value), np.asarray(slope)

    found = optimize.minimize(value_and_slope, np.array([5.0, 1.0]), jac=True, method="BFGS")
    if not found.success:
        raise RuntimeError(f"The likelihood was not maximised: {found.message}")
    return found.x, found.fun, surprise(found.x)[0][1]


def main(path=None):
    options = {}
    if path is None:
        counts = simulated_counts()
    else:
        data = json.loads(Path(path).read_text())
        counts = np.array(data["counts_keep_replace"])
        if "increment_counts" in data:
            options["increments"] = np.array(data["increment_counts"]) / sum(data["increment_counts"])
    started = time.perf_counter()
    costs, surprise, chances = estimate(counts, **options)
    print(f"RC {costs[0]:.3f}, theta {costs[1]:.3f}, negative log-likelihood {surprise:.3f}")
    print(f"in {time.perf_counter() - started:.2f} s, compiling included")

    figure, ax = panels(1)
    starts = np.arange(0, len(counts), 10)
    pooled = np.add.reduceat(counts, starts)
    ax.plot(5 * np.arange(len(counts)), chances[:, 1], label="fitted")
    ax.plot(
        5 * (starts + 4.5),
        pooled[:, 1] / np.ma.masked_less(pooled.sum(1), 30),
        "o",
        label="simulated" if path is None else "observed",
    )
    ax.set(xlabel="thousands of miles", ylabel="monthly chance of replacement")
    ax.legend()
    save(figure, "rust_bus")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:])
