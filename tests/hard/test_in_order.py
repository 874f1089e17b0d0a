"""The hard models, made to take the path of large and deep ones. `python -m tests.hard.test_in_order` draws more."""

import collections
import sys
from unittest import mock

from jaxmdp.planning.ordered import deep
from tests.hard import checks
from tests.hard.models import Setting

SETTING = Setting("sparse", 25, False, True)


def run(setting, seeds, names=("solve", "evaluate")):
    """As `checks.run`."""
    with mock.patch.multiple(deep, _SMALL=0, _DEPTH=0):
        return list(checks.run(setting, seeds, names))


def test_hard_models_in_order():
    assert [details for _, verdict, details in run(SETTING, range(40)) if verdict != "right"] == []


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 1000)
    names = "solve", "evaluate", "reach"
    results = [x for wide in (False, True) for x in run(SETTING._replace(float64=wide), seeds, names)]
    print(*(f"{name} {verdict}: {details}" for name, verdict, details in results if details), sep="\n")
    print(dict(collections.Counter(verdict for _, verdict, _ in results)))
    sys.exit(any(verdict == "wrong" for _, verdict, _ in results))
