"""Checks many hard models, and prints the counts: `python -m tests.hard.soak [models]`."""

import collections
import itertools
import multiprocessing
import sys

from jaxmdp._core.memory import cores
from tests.hard import checks
from tests.hard.models import Setting

# The form, the states, their copies, and the share of the models. The sizes straddle the solvers' thresholds.
FAMILIES = [
    ("sparse", 24, 1, 0.27),
    ("dense", 25, 1, 0.17),
    ("afterstates", 25, 1, 0.08),
    ("varying", 25, 1, 0.08),
    ("shared", 25, 1, 0.15),
    ("streamed", 7, 1, 0.2),
    ("ragged", 128, 1, 0.018),
    ("dense", 129, 1, 0.012),
    ("tabulated", 150, 1, 0.016),
    ("sparse", 25, 120, 0.001),
    ("sparse", 25, 121, 0.003),
]
# The program on the host takes as long as all other checks together, so it gets one model in this many.
CONSTRAINED_SHARE = 8


def jobs(total):
    """Each family is drawn in float32 and float64, one with terminal states and one without, in turn."""
    first = 0
    for number, (form, states, copies, share) in enumerate(FAMILIES):
        for float64 in (False, True):
            count = round(total * share / 2)
            yield (
                Setting(
                    "sparse" if form == "varying" else form,
                    states,
                    float64,
                    (number % 2 == 0) == float64,
                    copies,
                    form == "varying",
                ),
                range(first, first + count),
            )
            first += count


def check(job):
    setting, seeds = job
    names = [name for name in checks.CHECKS if name != "constrained"]
    return [
        *checks.run(setting, seeds, names),
        *checks.run(setting, seeds[::CONSTRAINED_SHARE], ["constrained"]),
    ]


if __name__ == "__main__":
    work, counts = list(jobs(int(sys.argv[1]) if sys.argv[1:] else 20_000)), collections.Counter()
    with multiprocessing.get_context("spawn").Pool(cores(), maxtasksperchild=1) as pool:
        for name, verdict, details in itertools.chain.from_iterable(pool.imap_unordered(check, work[::-1])):
            counts[name, verdict] += 1
            if details:
                print(f"{name} {verdict}: {details}", file=sys.stderr, flush=True)
    print(
        f"{sum(len(seeds) for _, seeds in work):,} models\n\n| Check | Right | Refused | Wrong |\n|---|---|---|---|"
    )
    for name in checks.CHECKS:
        print(f"| {name} |", " | ".join(f"{counts[name, x]:,}" for x in ("right", "refused", "wrong")), "|")
    sys.exit(any(verdict == "wrong" for _, verdict in counts))
