"""A process stays within its memory maps, its memory and its cores."""

import os
import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

from jaxmdp._core import compiling, memory


@pytest.fixture
def ledger(monkeypatch):
    """Only the test's own functions are released."""
    for name, value in vars(compiling._Ledger()).items():
        monkeypatch.setattr(compiling._ledger, name, value)


def triple(x):
    return 3 * x


def live_programs():
    return sum(program.hlo_modules()[0].name == "jit_triple" for program in get_backend().live_executables())


@pytest.mark.parametrize("cause", ["shapes", "batches"])
def test_old_programs_are_released_but_not_the_users(cause, ledger, monkeypatch, no_compiling):
    monkeypatch.setattr(compiling, "_short_of_maps", lambda: cause == "batches")
    for name, limit in (("_MAX_PROGRAMS", 4), ("_FEW", 3), ("_MAX_TRACES", 6)):
        monkeypatch.setattr(compiling, name, limit)
    ours = compiling.compiled(triple)
    theirs = jax.jit(lambda x: jnp.where(x > 0, ours(x), 0)), jax.jit(jnp.sort), jax.jit(jnp.negative)
    for function in theirs:
        function(np.ones(20))
    for size in range(1, 10):
        assert (jax.vmap(ours) if cause == "batches" else ours)(np.ones(size)).tolist() == [3] * size
    assert live_programs() <= 4
    ours(np.ones(30))
    ours(np.ones(30))
    with no_compiling():
        ours(np.ones(30))
        for function in theirs:
            function(np.ones(20))


def test_a_function_that_fell_idle_gives_way(ledger, monkeypatch, no_compiling):
    monkeypatch.setattr(compiling, "_MAX_PROGRAMS", 7)
    monkeypatch.setattr(compiling, "_FEW", 2)
    idle, busy = compiling.compiled(triple), compiling.compiled(lambda x: x + 1)
    for size in range(1, 9):
        (idle if size < 6 else busy)(np.ones(size))
    assert live_programs() == 0
    with no_compiling():
        busy(np.ones(6))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", {"job/memory.max": "1000", "job/task/memory.max": "max"}),
        ("0::/hidden/by/a/container", {"memory.max": "1000\n"}),
        ("5:cpu:/\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_control_groups_limit(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory._host_capacity.__wrapped__() == 1000


def test_a_limit_on_the_address_space(monkeypatch):
    limits = {resource.RLIMIT_AS: 10**9}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2)
    monkeypatch.setattr(memory, "_device_capacity", lambda: None)
    with pytest.raises(MemoryError, match=r"may use 1\.0 GB"):
        memory.require_memory(2e9, "This", "")


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems set no affinity.")
def test_cores_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert memory.cores.__wrapped__() == 1
    finally:
        os.sched_setaffinity(0, allowed)
