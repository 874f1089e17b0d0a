"""The storage form whose rows are spread over devices, a range of states on each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxmdp._core.pytrees import pytree, static
from jaxmdp.models.storage.base import RowFunction, Sampler, Storage, Terms

AXIS = "states"
SPLIT, COPIED = PartitionSpec(AXIS), PartitionSpec()


@pytree
class ShardedStorage(Storage):
    """Each device runs its form's own code on its rows, with a full copy of the values."""

    rows: Storage  # the last state repeats until they divide evenly
    num_states: int = static()
    mesh: Mesh = static()

    @property
    def form(self) -> str:  # type: ignore[override]
        return self.rows.form

    @property
    def num_outcomes(self) -> int:
        return self.rows.num_outcomes

    @property
    def pays_by_outcome(self) -> bool:
        return self.rows.pays_by_outcome

    @property
    def roundings(self) -> int:
        return self.rows.roundings

    @property
    def shared_products(self) -> int:
        return self.rows.shared_products

    def _on_each_device(
        self, function: Callable[..., Any], result: Any, *arguments: tuple[Any, PartitionSpec]
    ) -> Any:
        values = [pad_states(x, spec, self.mesh) for x, spec in arguments]
        specs = state_specs(self.rows), *(spec for _, spec in arguments)
        return jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=result, check_vma=False)(
            self.rows, *values
        )

    def _changed(
        self, change: Callable[..., Storage], argument: Any, spec: PartitionSpec
    ) -> "ShardedStorage":
        specs = state_specs(jax.eval_shape(change, self.rows, pad_states(argument, spec, self.mesh)))
        return dataclasses.replace(self, rows=self._on_each_device(change, specs, (argument, spec)))

    def expect(self, values: Array) -> Array:
        return self._by_state(self._on_each_device(type(self.rows).expect, SPLIT, (values, COPIED)))

    def _by_state(self, table: Array) -> Array:
        return lax.with_sharding_constraint(table[: self.num_states], NamedSharding(self.mesh, SPLIT))

    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        arguments = (_as_pytree(terms), COPIED), (states, SPLIT)
        found = self._on_each_device(type(self.rows).expect_terms, SPLIT, *arguments)
        return tuple(map(self._by_state, found))

    def support(self) -> Storage:
        return dataclasses.replace(self, rows=self.rows.support())

    def highest(self, *keys: Array) -> tuple[Array, ...]:
        found = self._on_each_device(lambda rows, keys: rows.highest(*keys), SPLIT, (keys, COPIED))
        return tuple(map(self._by_state, found))

    def variance(self, values: Array) -> Array:
        return self._by_state(self._on_each_device(type(self.rows).variance, SPLIT, (values, COPIED)))

    def spread(self, weights: Array, values: Array) -> Array:
        weights = jnp.pad(weights, ((0, -len(weights) % self.mesh.size), (0, 0)))
        arguments = (weights, SPLIT), (values, COPIED)
        return self._on_each_device(lambda rows, *xs: lax.psum(rows.spread(*xs), AXIS), COPIED, *arguments)

    def restrict(self, actions: Array) -> "ShardedStorage":
        return self._changed(type(self.rows).restrict, actions, SPLIT)

    @property
    def can_skip(self) -> bool:
        return self.rows.can_skip

    def skipping(self, mass: Array | float) -> Storage:
        return self._changed(type(self.rows).skipping, mass, COPIED) if self.can_skip else self

    def map_rows(self, function: RowFunction) -> Any:
        results = self._on_each_device(type(self.rows).map_rows, SPLIT, (_as_pytree(function), COPIED))
        return jax.tree.map(lambda x: x[: self.num_states], results)

    @property
    def whole(self) -> Storage:
        def trim(x: Array, spec: PartitionSpec) -> Array:
            return lax.slice_in_dim(x, 0, self.num_states, axis=len(spec) - 1) if len(spec) else x

        return jax.tree.map(trim, self.rows, state_specs(self.rows))

    def matrix(self) -> Array:
        return self.whole.matrix()

    def mixture(self, weights: Array) -> Array:
        return self.whole.mixture(weights)

    def dense_rewards(self) -> Array:
        return self.whole.dense_rewards()

    def sampler(self) -> Sampler:
        return self.whole.sampler()


def state_specs(rows: Storage) -> Any:
    def spec(path: Any, _: Any) -> PartitionSpec:
        axis = rows.state_axes.get(jax.tree_util.keystr(path, simple=True, separator="."))
        return COPIED if axis is None else PartitionSpec(*[None] * axis, AXIS)

    return jax.tree.map_with_path(spec, rows)


def pad_states(x: Any, spec: PartitionSpec, mesh: Mesh) -> Any:
    extra = -x.shape[len(spec) - 1] % mesh.size if len(spec) else 0
    return (
        jnp.pad(x, [(0, extra * (axis == len(spec) - 1)) for axis in range(x.ndim)], "edge") if extra else x
    )


def _as_pytree(function: Callable[..., Any]) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)
