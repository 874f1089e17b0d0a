"""Times the jobs: `python -m experiments.benchmarks.jobs [group or job ...]`.

Each side of each job runs in a new process, so that its first call and its peak memory are its own.
"""

import inspect
import sys

import jax
import numpy as np
from scipy.stats import gmean

from experiments.benchmarks.jobs import criteria, learning, planning, untuned
from experiments.benchmarks.jobs.measure import measure
from experiments.benchmarks.timing import duration, header, in_new_process, row

GROUPS = {"planning": planning, "criteria": criteria, "learning": learning, "untuned": untuned}


def jobs_in(module):
    return [
        job
        for name, job in vars(module).items()
        if inspect.isfunction(job) and job.__module__ == module.__name__ and name[0] != "_"
    ]


def agree(first, second, is_sampled):
    """The two sides of a learning job draw other random numbers, so only their means over the seeds compare."""
    if is_sampled:
        return (
            abs(first.mean() - second.mean())
            <= 4.5 * np.hypot(first.std(), second.std()) / first.size**0.5 + 1e-6
        )
    return np.allclose(first.ravel(), second.ravel(), rtol=1e-5, atol=3e-4)


def race(group, jobs):
    header(f"Job, {group}", "By hand", "Warm", "First call, by hand and ours", "Peak MB, by hand and ours")
    warm, first, plans = [], [], group in ("planning", "criteria")
    for job in jobs:
        (hand, hand_peak), (ours, peak) = (in_new_process(measure, job, side, plans) for side in (0, 1))
        assert agree(hand.result, ours.result, not plans), f"The two sides of {job.__name__} differ."
        warm.append(hand.warm / ours.warm)
        first.append(hand.first / ours.first)
        row(
            job.__name__,
            duration(hand.warm),
            f"{warm[-1]:.2g}x",
            f"{hand.first:.1f} s, {ours.first:.1f} s",
            f"{hand_peak:.0f}, {peak:.0f}",
        )
    row(
        "Geometric mean",
        "",
        f"{gmean(warm):.2g}x",
        f"{gmean(first):.2g}x, and {min(first):.2g}x at worst",
        "",
    )


if __name__ == "__main__":
    words = set(sys.argv[1:]) or GROUPS.keys()
    if unknown := words - {*GROUPS, *(job.__name__ for module in GROUPS.values() for job in jobs_in(module))}:
        sys.exit(f"There is no job or group {unknown.pop()!r}.")
    print(f"JAX {jax.__version__}")
    for group, module in GROUPS.items():
        if jobs := [job for job in jobs_in(module) if {group, job.__name__} & words]:
            race(group, jobs)
