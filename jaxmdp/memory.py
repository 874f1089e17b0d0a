"""Refusing a request that cannot fit before it is tried."""

import functools

import jax
import psutil


@functools.cache
def capacity() -> int:
    """Bytes of memory on the default device. A CPU reports none, and uses the host's."""
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["bytes_limit"] if statistics else psutil.virtual_memory().total


def require_memory(num_bytes: float, request: str, alternative: str) -> None:
    if num_bytes > capacity():
        raise MemoryError(
            f"{request} needs about {num_bytes / 1e9:,.1f} GB, and the device has "
            f"{capacity() / 1e9:,.1f} GB. {alternative}"
        )
