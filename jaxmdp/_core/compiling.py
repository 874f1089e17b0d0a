"""`jit` for our own functions, in bounded memory.

JAX keeps the code for every shape that a function has seen. On a CPU a solver holds over a hundred memory
maps, and XLA crashes when the process has none left. So once our functions hold many programs, the one with
the most drops them, and those that are still in use compile again.
"""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxmdp._core.xla import unfolded

T = TypeVar("T")

# The programs that all our functions hold, at some 5 MB each.
_MAX_PROGRAMS = 192
# A function keeps its programs if it has fewer than this, or added one within this many traces.
_FEW = 16
# JAX also keeps a trace of each `jax.numpy` function for each shape, which is some 10 kB.
_MAX_TRACES = 1024

# A part of the key of each of JAX's caches. It is None except inside `retracing`.
_tracing_key = jax.make_user_context(None)


class _FullError(Exception):
    """Stops a trace, so that the function can drop its programs before it gains the new one."""


class _Programs:
    """A jitted function that can drop its programs."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options
        self.last_trace = 0
        self.clear()
        _ledger.functions.add(self)
        _ledger.names.add(f"jit({function.__name__})")

    def clear(self) -> None:
        """JAX's caches hold a function weakly, so its programs go when a new one replaces it."""

        @functools.wraps(self._function)
        def traced(*arguments: Any, **named: Any) -> Any:
            _ledger.admit(self)
            return self._function(*jax.tree.map(unfolded, arguments), **named)

        self.jitted, self.held = jax.jit(traced, **self._options), 0


def compiled(function: Callable[..., T], **options: Any) -> Any:
    """`jax.jit`, in bounded memory, hiding large arguments from constant folding."""
    programs = _Programs(function, options)

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> T:
        if _ledger.retracing and _tracing_key.value is not None:
            # Our functions read nothing that can change, so their traces stay good.
            with _tracing_key(None):
                return call(*arguments, **named)
        try:
            return programs.jitted(*arguments, **named)
        except _FullError:
            pass
        _release([programs])
        return call(*arguments, **named)

    vars(call)["clear_cache"] = programs.clear
    return call


@contextlib.contextmanager
def retracing() -> Iterator[None]:
    """Inside it, JAX traces the user's functions anew. Their cached traces stay as they are."""
    _ledger.count_trace()
    _ledger.retracing.add(key := object())
    try:
        with _tracing_key(key):
            yield
    finally:
        _ledger.retracing.remove(key)


class _Ledger:
    """Counts what our functions hold."""

    def __init__(self) -> None:
        self.functions: weakref.WeakSet[_Programs] = weakref.WeakSet()
        self.names: set[str] = set()
        self.traces = self.programs = 0
        self.retracing: set[object] = set()  # faster to test than the key itself

    def admit(self, new: _Programs) -> None:
        """Makes room for one more trace of this function."""
        functions = list(self.functions)
        if sum(function.held for function in functions) >= _MAX_PROGRAMS:
            idle = [function for function in functions if self.traces - function.last_trace >= _FEW]
            largest = max([new, *idle], key=lambda function: function.held)
            if largest.held >= _FEW:
                if largest is new:
                    raise _FullError
                _release([largest])
        self.count_trace()
        new.held, new.last_trace = new.held + 1, self.traces

    def count_trace(self) -> None:
        self.traces += 1
        if self.traces % _MAX_TRACES == 0:
            _clear_jax_functions()

    def count_program(self, event: str, duration_secs: float, **details: Any) -> None:
        """The last resort: some programs are huge, and under `vmap` one trace gives one for each batch size."""
        if event.endswith("backend_compile_duration") and details.get("fun_name") in self.names:
            self.programs += 1
            if self.programs % _FEW == 0 and _short_of_maps():
                _release(list(self.functions))


def _release(functions: list[_Programs]) -> None:
    for function in functions:
        function.clear()
    gc.collect()


def _short_of_maps() -> bool:
    """Whether the process has used three quarters of its memory maps. Only Linux limits them."""
    try:
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
        return used > 0.75 * int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return False


def _clear_jax_functions() -> None:
    """Those that JAX itself defines. `jax.clear_caches` would clear the user's too."""
    jitted: type = type(jax.jit(abs))
    found: list[Any] = [item for item in gc.get_objects() if type(item) is jitted]
    for function in filter(_is_defined_by_jax, found):
        function.clear_cache()


def _is_defined_by_jax(function: Any) -> bool:
    """The user's `jax.jit(jnp.sort)` has the same name and module, but the module holds another object."""
    module = str(getattr(function, "__module__", ""))
    if not module.startswith("jax."):
        return False
    defined = getattr(sys.modules.get(module), getattr(function, "__name__", ""), None)
    is_inside_ufunc = isinstance(defined, jax.numpy.ufunc) and function.__wrapped__ is not defined
    return defined is function or is_inside_ufunc


_ledger = _Ledger()
jax.monitoring.register_event_duration_secs_listener(_ledger.count_program)
