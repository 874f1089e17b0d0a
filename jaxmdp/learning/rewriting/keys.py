"""`jax.random` on keys that are pairs of scalars. It gives JAX's own numbers, several times as fast on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp.learning.rewriting.entries import Entries, convert, each, entries_of
from jaxmdp.sampling.draws import KEY_TYPE, Words, as_key, threefry

ON_KEYS = {"random_wrap", "random_unwrap", "random_split", "random_fold_in", "random_bits"}
_ZERO = np.uint32(0)


def is_known_key(dtype: Any) -> bool:
    """Other generators, and JAX's older way to count, are left to JAX."""
    return dtype == KEY_TYPE and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]


def on_entries(name: str, operands: list[Entries], result: Any) -> Entries:
    keys = operands[0]
    if name == "random_wrap":
        return entries_of(map(tuple, keys.reshape(-1, 2)), result.shape)
    if name == "random_unwrap":
        return entries_of((word for key in keys.flat for word in key), result.shape)
    if name == "random_fold_in":
        return each(lambda key, data: threefry(key, _ZERO, data), *operands)
    counts = np.arange(result.size // keys.size, dtype=np.uint32)
    pairs = (threefry(key, _ZERO, count) for key in keys.flat for count in counts)
    return entries_of(
        pairs if name == "random_split" else (_bits(x, result.dtype) for x in pairs), result.shape
    )


def many_from_one(name: str, key: Words, result: Any) -> Array:
    """A large `random_split` or `random_bits` of one key."""
    pairs = threefry(key, _ZERO, jnp.arange(result.size, dtype=jnp.uint32).reshape(result.shape))
    return as_key(pairs) if name == "random_split" else _bits(pairs, result.dtype)


def _bits(pair: Words, dtype: Any) -> Array:
    if dtype != np.uint64:
        return convert(lax.bitwise_xor(*pair), dtype)
    high, low = (convert(word, dtype) for word in pair)
    return high << np.uint64(32) | low
