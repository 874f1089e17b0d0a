"""Builds and solves models of differing sizes in one process: `python -m experiments.benchmarks.longevity [count]`."""

import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import jaxmdp
from experiments.benchmarks.timing import header, row

REPORT_EVERY = 20


def ring(num_states):
    """Every step pays 1, so every state is worth 10. The forms take turns."""
    successors = (np.arange(num_states)[:, None, None] + np.arange(4).reshape(2, 2)) % num_states
    if num_states % 2:
        return jaxmdp.sparse(successors, np.full(successors.shape, 0.5), np.ones((num_states, 2)), 0.9)

    def step(reward, state, action, event):
        return (state + 2 * action + event) % num_states, reward

    return jaxmdp.from_events(step, [0.5, 0.5], 1.0, num_states=num_states, num_actions=2, discount=0.9)


def main(count):
    traces = []
    users_function = jax.jit(lambda x: traces.append(x.shape) or x + 1)
    started, maps, resident = time.perf_counter(), 0, 0
    header("Models", "Most memory maps", "Most resident, MB", "Seconds")
    for done in range(1, count + 1):
        np.testing.assert_allclose(jaxmdp.solve(ring(30 + done)).values, 10, rtol=1e-5)
        users_function(1.0)
        maps = max(maps, Path("/proc/self/maps").read_bytes().count(b"\n"))
        resident = max(resident, psutil.Process().memory_info().rss)
        if done % REPORT_EVERY == 0 or done == count:
            row(f"{done:,}", f"{maps:,}", f"{resident / 1e6:,.0f}", f"{time.perf_counter() - started:,.0f}")
            maps = resident = 0
    assert len(traces) == 1, "The user's own function was traced again."


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
