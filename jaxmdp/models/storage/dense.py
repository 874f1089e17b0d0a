"""The storage form that holds every transition probability."""

import dataclasses
import functools
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core import hardware
from jaxmdp._core.floats import contract
from jaxmdp._core.indexing import choose_rows
from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.reductions import split_last_axis
from jaxmdp._core.xla import full_precision, unfused
from jaxmdp.models.categorical import categorical
from jaxmdp.models.rows import by_outcome, finite_part
from jaxmdp.models.storage.base import RowFunction, Storage, TableSampler, Terms

_FLOAT32_BLOCK = 128


def count_blocks(rows: Array) -> int:
    """Long float32 rows are cut into blocks and summed in two levels, which keeps the error bound tight."""
    return -(-rows.shape[-1] // _FLOAT32_BLOCK) if rows.dtype == jnp.float32 else 1


@pytree
class DenseStorage(Storage):
    form = "dense"
    state_axes = MappingProxyType({"blocks": 1, "rewards": 0})

    blocks: Array  # [blocks, S, A, width]
    rewards: Array  # as passed
    num_states: int = static()

    @classmethod
    def of(cls, transitions: Array, rewards: Array) -> "DenseStorage":
        num_blocks = count_blocks(transitions)
        blocks = split_last_axis(transitions, num_blocks, hardware.REGISTER if num_blocks > 1 else 1)
        return cls(jnp.moveaxis(blocks, 2, 0), rewards, len(transitions))

    @property
    def num_outcomes(self) -> int:
        return self.num_states

    @property
    def pays_by_outcome(self) -> bool:
        return self.rewards.ndim == 3

    @property
    def roundings(self) -> int:
        return self.blocks.shape[-1] + len(self.blocks) - 1

    def expect(self, values: Array) -> Array:
        num_blocks, *pairs, width = self.blocks.shape
        # With the matrix first, as einsum does not promise, a CPU is up to four times as fast.
        product = functools.partial(lax.dot_general, precision=full_precision(values.dtype))
        if num_blocks == 1:
            return product(self.blocks.reshape(-1, width), values, (((1,), (0,)), ((), ()))).reshape(pairs)
        pieces = (
            self.blocks.reshape(num_blocks, -1, width),
            split_last_axis(values, num_blocks, hardware.REGISTER),
        )
        partial_sums = product(*pieces, (((2,), (1,)), ((0,), (0,)))).reshape(num_blocks, *pairs)
        return unfused(partial_sums).sum(0)

    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        num_blocks, _, _, width = self.blocks.shape
        successors = jnp.minimum(jnp.arange(num_blocks * width, dtype=jnp.int32), self.num_states - 1)
        found = terms(successors.reshape(num_blocks, 1, width), states[None, :, None])
        return tuple(unfused(contract("bsaw,bsw->bsa", self.blocks, x)).sum(0) for x in found)

    def map_rows(self, function: RowFunction) -> Any:
        matrix = self.matrix()
        return function(
            lax.broadcasted_iota(jnp.int32, matrix.shape, 2), matrix, by_outcome(self.rewards, matrix)
        )

    def restrict(self, actions: Array) -> "DenseStorage":
        return dataclasses.replace(
            self, blocks=choose_rows(self.blocks, actions), rewards=self.rewards[:, :1]
        )

    def matrix(self) -> Array:
        return jnp.moveaxis(self.blocks, 0, 2).reshape(*self.blocks.shape[1:3], -1)[..., : self.num_outcomes]

    def dense_rewards(self) -> Array:
        return self.rewards

    def sampler(self) -> TableSampler:
        return TableSampler(categorical(self.matrix()), None, finite_part(self.rewards))
