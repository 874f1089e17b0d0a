"""A few hard models in a few settings. `make soak` draws thousands, in every setting."""

import re

import pytest

from tests.hard import checks
from tests.hard.models import Setting

# Other draws, or test_known_faults.py, run these checks on hard models.
ELSEWHERE = "iteration|constrained|finite_horizon|occupancy|under_jit|with_tol"
# Compiling is the cost, so each setting takes the checks that its own code can fail.
DRAWS = [
    (
        Setting("sparse", 24, False, False),
        25,
        [name for name in checks.CHECKS if not re.search(ELSEWHERE, name)],
    ),
    (
        Setting("sparse", 25, False, True),
        40,
        ["solve", "under_jit", "with_tol", "evaluate", "occupancy", "finite_horizon"],
    ),
    (Setting("dense", 129, True, False), 6, ["solve", "stationary"]),
    (Setting("ragged", 128, True, True), 6, ["policy_iteration"]),
    (Setting("afterstates", 25, False, True, varying=True), 20, ["solve"]),
    (Setting("shared", 25, False, False), 12, ["value_iteration"]),
    (Setting("streamed", 25, True, False), 12, ["modified_policy_iteration"]),
    (Setting("sparse", 25, False, False, copies=121), 4, ["evaluate", "occupancy"]),
]


@pytest.mark.parametrize(("setting", "count", "names"), DRAWS, ids=["-".join(map(str, d[0])) for d in DRAWS])
def test_hard_models(setting, count, names):
    results = list(checks.run(setting, range(count), names))
    assert [details for _, verdict, details in results if verdict == "wrong"] == []
    # In float32 a gain or a chance may hinge on a move too rare to resolve.
    assert [
        details
        for name, verdict, details in results
        if verdict == "refused" and not re.search("average|reach", name)
    ] == []
    assert sum(verdict == "refused" for _, verdict, _ in results) <= 5
