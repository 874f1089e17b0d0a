"""Tests the library on the default device, and prints its table: `python -m experiments.gpu [--small]`.

Everything runs in a process of its own, so a crash or a hang costs one row.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from experiments.benchmarks.timing import header, in_new_process, row
from experiments.gpu.rows import all_rows, machine

# The whole command, the tests, and one row.
SECONDS, TEST_SECONDS, ROW_SECONDS = 465, 180, 75


def tests_pass():
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_device.py"]
    try:
        # The report goes to stderr, which leaves stdout as Markdown.
        done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=sys.stderr, timeout=TEST_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


def print_table(rows, budget, deadline):
    """Returns how many rows failed."""
    header("Workload", "jaxmdp", "First call", "Peak memory", "Peer", "Speed")
    failures = 0
    for label, function, *arguments in rows:
        seconds = min(ROW_SECONDS, deadline - time.monotonic())
        try:
            cells = in_new_process(function, budget, *arguments, timeout=seconds) if seconds > 0 else None
            cause = "out of time"
        except Exception as error:
            cells, cause = None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        failures += cells is None
        row(label, *(cells or [f"**Failed**: {cause}", *[""] * 4]))
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, which also run on a CPU")
    small, deadline = parser.parse_args().small, time.monotonic() + SECONDS
    # A peer's process shares the device with ours.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    platform, description = in_new_process(machine)
    if platform == "cpu" and not small:
        sys.exit("JAX finds no GPU. Install the cuda12 or cuda13 extra, or pass --small.")
    passed = tests_pass()
    print(f"On {description}. The device's tests {'passed' if passed else '**failed**'}.")
    sys.exit(print_table(all_rows(small), 0 if small else 0.5, deadline) > 0 or not passed)
