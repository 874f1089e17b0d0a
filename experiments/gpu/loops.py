"""Reading the loops of a program that XLA has optimised for a GPU."""

import math
import re
from typing import NamedTuple

# These launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)")
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")


class Cost(NamedTuple):
    kernels: int = 0
    waits: int = 0  # the times that the host reads a condition from the device
    copied: int = 0  # the entries of the largest array that is copied

    def plus(self, other, times=1):
        return Cost(
            self.kernels + times * other.kernels, self.waits + times * other.waits, max(self[2], other[2])
        )


class Loop(NamedTuple):
    name: str  # the innermost `jax.named_scope` of the library, or "loop"
    turns: int | None  # if XLA knows them
    cost: Cost  # of one turn, which counts one turn of an inner loop of unknown length
    innermost: bool  # whether it holds no named loop


def read_loops(text):
    computations, entry, lines = {}, None, []
    for line in text.splitlines():
        if start := _COMPUTATION.match(line):
            lines = computations[start[2]] = []
            entry = start[2] if start[1] else entry
        elif instruction := _INSTRUCTION.match(line):
            lines.append(instruction.groups())
    loops = []

    def cost_of(computation):
        total = Cost()
        for shape, operation, rest in computations[computation]:
            if operation == "while":
                total = total.plus(*loop(rest))
            elif operation == "conditional":
                listed = re.search(r"branch_computations=\{(.*?)\}", rest)
                names = re.findall(r"%([^\s,]+)", listed[1]) if listed else _named("_computation", rest)
                total = total.plus(max(map(cost_of, names))).plus(Cost(waits=1))
            elif operation in ("call", "async-start"):
                total = total.plus(cost_of(_named("(?:to_apply|calls)", rest)[0]))
            elif operation not in _FREE and not operation.endswith("-done"):
                total = total.plus(Cost(1, 0, _entries(shape) if copies(operation, rest) else 0))
        return total

    def copies(operation, rest):
        if operation != "fusion":
            return operation in ("copy", "copy-start")
        inside = {operation for _, operation, _ in computations[_named("calls", rest)[0]]}
        return inside - _FREE == {"copy"}

    def loop(rest):
        known, before = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest), len(loops)
        cost = cost_of(_named("body", rest)[0])
        if not known:
            cost = cost.plus(cost_of(_named("condition", rest)[0])).plus(Cost(waits=1))
        scope = re.search(r'op_name="[^"]*\b(?:jaxmdp\.)(\w+)\)*/(?:\w+\()*while\)*"', rest)
        innermost = all(inner.name == "loop" for inner in loops[before:])
        loops.append(Loop(scope[1] if scope else "loop", known and int(known[1]), cost, innermost))
        return cost, int(known[1]) if known else 1

    cost_of(entry)
    return loops


def _named(attribute, text):
    return re.findall(attribute + r"=%([^\s,]+)", text)


def _entries(shape):
    sizes = re.findall(r"\[([\d,]*)\]", shape)
    return max(math.prod(int(n) for n in size.split(",") if n) for size in sizes)
