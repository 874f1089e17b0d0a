"""Models whose rows are spread over devices, a range of states on each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.ragged import RaggedStorage
from jaxmdp.models.storage import RowFunction, Sampler, Storage, Terms
from jaxmdp.pytrees import pytree, static

_AXIS = "states"
_SPLIT, _COPIED = PartitionSpec(_AXIS), PartitionSpec()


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

    def _on_each_device(
        self, function: Callable[..., Any], result: Any, *arguments: tuple[Any, PartitionSpec]
    ) -> Any:
        values = [_pad(x, spec, self.mesh) for x, spec in arguments]
        specs = _specs(self.rows), *(spec for _, spec in arguments)
        return jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=result, check_vma=False)(
            self.rows, *values
        )

    def _changed(
        self, change: Callable[..., Storage], argument: Any, spec: PartitionSpec
    ) -> "ShardedStorage":
        specs = _specs(jax.eval_shape(change, self.rows, _pad(argument, spec, self.mesh)))
        return dataclasses.replace(self, rows=self._on_each_device(change, specs, (argument, spec)))

    def expect(self, values: Array) -> Array:
        expected = self._on_each_device(type(self.rows).expect, _SPLIT, (values, _COPIED))
        return lax.with_sharding_constraint(expected[: self.num_states], NamedSharding(self.mesh, _SPLIT))

    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        found = self._on_each_device(
            lambda rows, own: rows.expect_terms(terms, own), _SPLIT, (states, _SPLIT)
        )
        return tuple(x[: self.num_states] for x in found)

    def spread(self, weights: Array, values: Array) -> Array:
        weights = jnp.pad(weights, ((0, -len(weights) % self.mesh.size), (0, 0)))
        arguments = (weights, _SPLIT), (values, _COPIED)
        return self._on_each_device(lambda rows, *xs: lax.psum(rows.spread(*xs), _AXIS), _COPIED, *arguments)

    def restrict(self, actions: Array) -> "ShardedStorage":
        return self._changed(type(self.rows).restrict, actions, _SPLIT)

    @property
    def can_skip(self) -> bool:
        return self.rows.can_skip

    def coarsened(self, mass: Array | float) -> Storage:
        return self._changed(type(self.rows).coarsened, mass, _COPIED) if self.can_skip else self

    def map_rows(self, function: RowFunction) -> Any:
        results = self._on_each_device(lambda rows: rows.map_rows(function), _SPLIT)
        return jax.tree.map(lambda x: x[: self.num_states], results)

    @property
    def _whole(self) -> Storage:
        def trim(x: Array, spec: PartitionSpec) -> Array:
            return lax.slice_in_dim(x, 0, self.num_states, axis=len(spec) - 1) if len(spec) else x

        return jax.tree.map(trim, self.rows, _specs(self.rows))

    def matrix(self) -> Array:
        return self._whole.matrix()

    def mixture(self, weights: Array) -> Array:
        return self._whole.mixture(weights)

    def dense_rewards(self) -> Array:
        return self._whole.dense_rewards()

    def sampler(self) -> Sampler:
        return self._whole.sampler()

    def rebuild(self, **arguments: Any) -> MDP:
        return shard(self._whole.rebuild(**arguments), self.mesh)


def shard(mdp: MDP, mesh: Mesh | None = None) -> MDP:
    """The same model, with its states spread over all the devices of a mesh. Solve it like any other.

    Args:
        mesh: By default every device, those of other processes too.

    Examples:
        >>> jaxmdp.solve(jaxmdp.shard(jaxmdp.problems.transport_robot())).policy.tolist()
        [2, 0, 0, 1, 1, 3]
    """
    require_model(mdp)
    mesh = Mesh(jax.devices() if mesh is None else mesh.devices.ravel(), _AXIS)

    def place(x: Any, spec: PartitionSpec = _COPIED) -> Array:
        return jax.device_put(_pad(x, spec, mesh), NamedSharding(mesh, spec))

    def split(storage: Storage) -> Storage:
        if isinstance(storage, RaggedStorage):
            return RaggedStorage(split(storage.short), jax.tree.map(place, storage.long))
        rows = storage.for_sharding()
        return ShardedStorage(jax.tree.map(place, rows, _specs(rows)), mdp.num_states, mesh)

    # JAX can split only what divides evenly, except inside a compiled call.
    by_state = _COPIED if mdp.num_states % mesh.size else _SPLIT
    tables: Any = {name: place(getattr(mdp, name), by_state) for name in ("rewards", "allowed", "terminal")}
    # The discount stays where it is, so that every process can read it.
    return dataclasses.replace(mdp, storage=split(mdp.storage), **tables)


def _specs(rows: Storage) -> Any:
    def spec(path: Any, _: Any) -> PartitionSpec:
        axis = rows.state_axes.get(jax.tree_util.keystr(path, simple=True, separator="."))
        return _COPIED if axis is None else PartitionSpec(*[None] * axis, _AXIS)

    return jax.tree.map_with_path(spec, rows)


def _pad(x: Any, spec: PartitionSpec, mesh: Mesh) -> Any:
    extra = -x.shape[len(spec) - 1] % mesh.size if len(spec) else 0
    return (
        jnp.pad(x, [(0, extra * (axis == len(spec) - 1)) for axis in range(x.ndim)], "edge") if extra else x
    )
