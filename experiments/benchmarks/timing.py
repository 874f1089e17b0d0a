"""Timing, fresh processes and Markdown tables."""

import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

_REPEAT_SECONDS = 1.5


class Timing(NamedTuple):
    result: Any
    first: float
    warm: float


def once(call):
    started = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - started


def timed(call, budget=_REPEAT_SECONDS):
    """The first call, and the fastest of those that fit in the budget. There is always one more."""
    result, first = once(call)
    times = [once(call)[1]]
    while sum(times) < budget:
        times.append(once(call)[1])
    return Timing(result, first, min(times))


def in_new_process(function, *arguments, timeout=None):
    """`function(*arguments)`, or None if it takes longer than the timeout."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        try:
            return pool.submit(function, *arguments).result(timeout)
        except TimeoutError:
            for process in [*worker.children(recursive=True), worker]:
                process.kill()
            return None


def peak_megabytes():
    """Of this process, on Linux. `getrusage` would count the peak of its parent too."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def compiled_megabytes(function, *arguments):
    """The inputs, outputs and scratch space of one compiled call."""
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 1e6


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
