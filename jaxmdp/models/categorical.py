"""Drawing from rows of probabilities with one 32-bit word, to a resolution of 2**-32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.indexing import lookup
from jaxmdp._core.pytrees import pytree

# Building an alias table compares every two outcomes of a row; past these sizes, a binary search is faster.
_MAX_ALIAS_WORK = 2**24
_MAX_ALIAS_WIDTH = 256
_MAX_SCANNED_WIDTH = 64


def refuse_derivative(
    x: Array, subject: str, advice: str = "Differentiate jaxmdp.evaluate, which is exact."
) -> Array:
    """Marks numbers that decide what is drawn, an effect that JAX's derivative would miss."""
    return _refusing(
        x,
        f"Sampled results cannot be differentiated with respect to {subject}: the answer would miss the "
        f"change in what is drawn. {advice} To hold a number fixed, use jax.lax.stop_gradient.",
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _refusing(x: Array, message: str) -> Array:
    return x


@_refusing.defjvp
def _(message: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(message)


@pytree
class AliasTable:
    """One lookup a draw. A word's top bits pick a column, and the rest choose between it and its alias."""

    entries: Array  # [..., 2**n]: the alias in the top n bits, the column's own share below

    @classmethod
    def arbitrary(cls, rng: np.random.Generator, shape: tuple[int, ...]) -> "AliasTable":
        """A random table that draws only from the first half of its columns, which are never padding."""
        shift, half = 33 - shape[-1].bit_length(), shape[-1] // 2
        shares = np.where(np.arange(shape[-1]) < half, rng.integers(2**shift, size=shape), 0)
        entries: Any = (rng.integers(half, size=shape) << shift | shares).astype(np.uint32)
        return cls(entries)

    def draw(self, bits: Array, *row: Array) -> Array:
        shift = 33 - self.entries.shape[-1].bit_length()
        low = jnp.uint32(2**shift - 1)
        column = (bits >> shift).astype(jnp.int32)
        entry = lookup(self.entries, *row, column)
        return jnp.where((bits & low) < (entry & low), column, (entry >> shift).astype(jnp.int32))


@pytree
class CumulativeTable:
    """A binary search a draw, and one pass to build."""

    totals: Array  # [..., K] running sums of integer weights

    def draw(self, bits: Array, *row: Array) -> Array:
        width = self.totals.shape[-1]
        outcome = jnp.zeros(jnp.shape(bits), jnp.int32)
        target = lax.mulhi(bits, lookup(self.totals, *row, outcome + (width - 1)))
        while width > 1:
            half = width // 2
            passed = lookup(self.totals, *row, outcome + (half - 1)) <= target
            outcome, width = jnp.where(passed, outcome + half, outcome), width - half
        return outcome


Categorical = AliasTable | CumulativeTable


def rehash(bits: Array) -> Array:
    """A word for a further draw, with no pattern in common with this one. It is MurmurHash3's last step."""
    bits += np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)


def categorical(probabilities: Array) -> Categorical:
    """Prepares normalised rows `[..., K]` for drawing. The method depends on their shape alone."""
    width = probabilities.shape[-1]
    if 1 < width <= _MAX_ALIAS_WIDTH and probabilities.size * width <= _MAX_ALIAS_WORK:
        return _alias_table(probabilities)
    return cumulative_table(probabilities)


def cumulative_table(probabilities: Array) -> CumulativeTable:
    # The sum must stay below 2**32. The margin covers a row that sums to 1 + 2**-12, and each weight's rounding.
    weights = _weights(probabilities, 2.0**32 - 2.0**20 - probabilities.shape[-1])
    if weights.ndim == 1 or weights.shape[-1] > _MAX_SCANNED_WIDTH or not on_cpu():
        return CumulativeTable(jnp.cumsum(weights, -1, dtype=jnp.uint32))
    # On many short rows, a CPU adds whole columns several times as fast.
    columns = jnp.moveaxis(weights, -1, 0)
    totals = lax.scan(lambda total, column: (total + column,) * 2, jnp.zeros_like(columns[0]), columns)[1]
    return CumulativeTable(jnp.moveaxis(totals, 0, -1))


def _weights(probabilities: Array, total: float) -> Array:
    scaled = refuse_derivative(probabilities, "a probability") * total
    # The cap is the largest float32 below 2**32.
    return jnp.round(jnp.minimum(scaled, 2.0**32 - 256)).astype(jnp.uint32)


def _alias_table(probabilities: Array) -> AliasTable:
    """Walker's table without a sequential loop, in exact integers.

    Lay the light columns' deficits end to end, and the heavy columns' excesses beside them. A light column
    borrows from the heavy one at which its deficit starts. A heavy column that lent too much that way
    borrows the difference from the next heavy one.
    """
    num_outcomes = probabilities.shape[-1]
    shift = 32 - (num_outcomes - 1).bit_length()
    columns, capacity = jnp.arange(2 ** (32 - shift), dtype=jnp.uint32), jnp.uint32(2**shift)
    padding = [(0, 0)] * (probabilities.ndim - 1) + [(0, len(columns) - num_outcomes)]
    weights = jnp.pad(_weights(probabilities, 2.0**32), padding)

    # The likeliest outcome absorbs the rounding, which brings the sum to 2**32 - 1.
    likeliest = weights.argmax(-1, keepdims=True).astype(jnp.uint32)
    weights += jnp.where(
        jnp.broadcast_to(columns, weights.shape) == likeliest, ~weights.sum(-1, jnp.uint32, keepdims=True), 0
    )

    heavy = weights > capacity
    deficit = jnp.where(heavy, 0, capacity - weights)
    borrowed = jnp.cumsum(deficit, -1, dtype=jnp.uint32)
    lent = jnp.cumsum(jnp.where(heavy, weights - capacity, 0), -1, dtype=jnp.uint32)

    position = jnp.where(heavy, lent, borrowed - deficit)
    passed = (lent[..., None, :] <= position[..., None]).astype(jnp.uint32)
    covering = jnp.where(borrowed[..., None, :] >= lent[..., None], borrowed[..., None, :], ~jnp.uint32(0))
    # As one reduction, XLA does not store the two arrays of every two outcomes.
    alias, cover = lax.reduce(
        (passed, covering),
        (np.uint32(0), ~np.uint32(0)),
        lambda x, y: (x[0] + y[0], lax.min(x[1], y[1])),
        (passed.ndim - 1,),
    )
    alias = jnp.where(alias < num_outcomes, alias, likeliest)
    share = jnp.where(heavy, capacity - (cover - lent), weights)
    own = jnp.broadcast_to(columns << shift, share.shape)
    return AliasTable(jnp.where(share >= capacity, own, (alias << shift) | share))
