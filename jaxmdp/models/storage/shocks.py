"""The step from an afterstate to the next state: a Kronecker product that is never multiplied out."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.floats import contract
from jaxmdp._core.indexing import take
from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.reductions import accurate_sum, split_last_axis, sum_depth
from jaxmdp._core.xla import unfused
from jaxmdp.models.storage.base import Terms, last_in_order
from jaxmdp.models.storage.dense import count_blocks


@pytree
class Shocks:
    """Each field of the afterstate moves by its own matrix, or stays where it has none. The last varies fastest."""

    matrices: tuple[Array | None, ...]
    shapes: tuple[tuple[int, int], ...] = static()

    @property
    def num_afterstates(self) -> int:
        return math.prod(rows for rows, _ in self.shapes)

    @property
    def num_states(self) -> int:
        return math.prod(columns for _, columns in self.shapes)

    @property
    def num_outcomes(self) -> int:
        return math.prod(matrix.shape[-1] for matrix in self.matrices if matrix is not None)

    @property
    def roundings(self) -> int:
        """Those of each matrix's normalising and of its product, and two for going by way of a third state."""
        widths = [(m.shape[-1], count_blocks(m)) for m in self.matrices if m is not None]
        return sum(sum_depth(width) + 6 + -(-width // blocks) + blocks + 2 for width, blocks in widths)

    def _by_field(self, step: Callable[..., tuple[Array, ...]], *vectors: Array) -> tuple[Array, ...]:
        """From vectors over the states to vectors over the afterstates. `step` moves the middle of three axes."""
        before = 1
        for matrix, (rows, columns) in zip(self.matrices, self.shapes):
            if matrix is not None:
                vectors = tuple(
                    x.ravel() for x in step(matrix, *(x.reshape(before, columns, -1) for x in vectors))
                )
            before *= rows
        return vectors

    def expect(self, values: Array) -> Array:
        return self._by_field(lambda matrix, x: (_product(matrix, x),), values)[0]

    def expect_terms(self, terms: Terms) -> tuple[Array, ...]:
        """Each afterstate's likeliest successor, and then the expected terms from that to the others."""

        def step(matrix: Array, anchors: Array, *totals: Array) -> tuple[Array, ...]:
            likeliest = anchors[:, matrix.argmax(1)]
            further = terms(anchors[:, None], likeliest[:, :, None])
            return likeliest, *(_mean(matrix, x + total[:, None]) for x, total in zip(further, totals))

        states = jnp.arange(self.num_states, dtype=jnp.int32)
        return self._by_field(step, states, *map(jnp.zeros_like, terms(states, states)))

    def highest(self, *keys: Array) -> tuple[Array, ...]:
        def step(matrix: Array, *keys: Array) -> tuple[Array, ...]:
            return last_in_order([key[:, None] for key in keys], (matrix > 0)[None, :, :, None], 2)

        return self._by_field(step, *keys)

    def moments(self, values: Array) -> tuple[Array, ...]:
        """The mean and the variance of the next value."""

        def step(matrix: Array, means: Array, variances: Array) -> tuple[Array, Array]:
            mean = _product(matrix, means)
            return mean, _mean(matrix, variances[:, None] + (means[:, None] - mean[:, :, None]) ** 2)

        return self._by_field(step, values, jnp.zeros_like(values))

    def fields(self, afterstate: Array) -> list[Array]:
        found: list[Array] = []
        for rows, _ in self.shapes[:0:-1]:
            quotient = lax.div(afterstate, np.int32(rows))
            afterstate, found = quotient, [afterstate - quotient * rows, *found]
        return [afterstate, *found]

    def row(self, afterstate: Array, dtype: Any) -> tuple[Array, Array]:
        """The successors of one afterstate, and their probabilities."""
        successors, chances = jnp.zeros(1, jnp.int32), jnp.ones(1, dtype)
        for matrix, (_, columns), field in zip(self.matrices, self.shapes, self.fields(afterstate)):
            moved = field[None] if matrix is None else jnp.arange(columns, dtype=jnp.int32)
            successors = (successors[:, None] * columns + moved[None]).ravel()
            chances = chances if matrix is None else jnp.outer(chances, take(matrix, field)).ravel()
        return successors, chances


def _product(matrix: Array, x: Array) -> Array:
    blocks = count_blocks(matrix)
    if blocks == 1:
        return contract("bjc,ij->bic", x, matrix)
    pieces = split_last_axis(matrix, blocks), split_last_axis(x.swapaxes(1, 2), blocks)
    return unfused(contract("inw,bcnw->nbic", *pieces)).sum(0)


def _mean(matrix: Array, x: Array) -> Array:
    """Of `[before, rows, columns, after]` over the columns."""
    return accurate_sum((matrix[None, :, :, None] * x).swapaxes(2, 3))
