"""The parts of `make gpu` and `make gpu-compile` that a successful run does not reach."""

import math
import os
import time

from experiments.gpu.__main__ import print_table
from experiments.gpu.loops import Cost, read_loops

PROGRAM = """
%sweep (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  %c = f32[4,2]{1,0} copy(%p)
  ROOT %f = f32[8]{0} custom-call(%c)
}
%test (p: f32[8]) -> pred[] {
  ROOT %r = pred[] reduce(%p)
}
%block (p: f32[8]) -> f32[8] {
  ROOT %w = (f32[8]{0}) while(%p), condition=%test, body=%sweep, backend_config={"known_trip_count":{"n":"6"}}
}
ENTRY %main (p: f32[8]) -> f32[8] {
  ROOT %w = (f32[8]{0}) while(%p), condition=%test, body=%block, metadata={op_name="f/jaxmdp.sweeps/while"}
}
"""


def test_only_a_loop_of_unknown_length_waits_for_the_host():
    inner, outer = read_loops(PROGRAM)
    assert (inner.turns, inner.cost) == (6, Cost(kernels=2, waits=0, copied=8))
    assert (outer.name, outer.cost) == ("sweeps", Cost(kernels=13, waits=1, copied=8))


def test_a_row_that_crashes_or_fails_stops_no_other(capsys):
    rows = [("crash", os._exit), ("error", math.log, 0), ("sound", divmod, 4)]
    assert print_table(rows, 0, time.monotonic() + 300) == 2
    crash, error, sound = capsys.readouterr().out.splitlines()[-3:]
    assert "**Failed**: BrokenProcessPool" in crash
    assert "**Failed**: ValueError" in error
    assert sound == "| sound | 0 | 0 |"
