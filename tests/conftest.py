import contextlib

import jax
import pytest
from hypothesis import settings

from jaxmdp._core import batching, hardware
from jaxmdp._core.hardware import on_cpu
from jaxmdp.models.storage import events as event_storage

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
OPTIMISED = ("hard", "learning", "sampling", "problems", "test_bound", "test_cases", "test_device")


@pytest.fixture(autouse=True)
def quick_compiling(request):
    """Compiling is most of the suite's time. Tests of rounding and of long runs keep the optimiser that users get."""
    needs_optimiser = not {request.path.parent.name, request.path.stem}.isdisjoint(OPTIMISED)
    jax.config.update("jax_disable_most_optimizations", not needs_optimiser)


@pytest.fixture(autouse=True)
def batches_in_blocks(request, monkeypatch):
    """As users get them, although the tests have four CPU devices."""
    if "sharded_batch" not in request.node.name:
        monkeypatch.setattr(batching, "_has_one_cpu_device", on_cpu)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled kernel holds memory maps, and XLA crashes when a process runs out of them."""
    yield
    jax.clear_caches()


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["dense", "sparse", "events", "streamed"])
def form(request, monkeypatch):
    """A "streamed" model takes the path of an event model that is too large to tabulate."""
    if request.param == "streamed":
        monkeypatch.setattr(event_storage, "_MAX_TABLE", 0)
        monkeypatch.setattr(event_storage, "_MAX_KEPT", 200)
        monkeypatch.setattr(hardware, "CPU_OUTCOMES", 100)
    return request.param


@pytest.fixture
def no_compiling():
    """A context in which anything that compiles fails the test."""

    @contextlib.contextmanager
    def guard():
        compiled = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                compiled.append(details)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        assert not compiled

    return guard
