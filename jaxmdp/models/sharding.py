"""Spreading a model over devices."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmdp.models.mdp import MDP, rebuild, require_model
from jaxmdp.models.storage.base import Storage
from jaxmdp.models.storage.ragged import RaggedStorage
from jaxmdp.models.storage.sharded import AXIS, COPIED, SPLIT, ShardedStorage, pad_states, state_specs


def shard(mdp: MDP, mesh: Mesh | None = None) -> MDP:
    """The same model, with its states spread over all the devices of a mesh. Solve it like any other.

    Args:
        mesh: By default every device, those of other processes too.

    Examples:
        >>> jaxmdp.solve(jaxmdp.shard(jaxmdp.problems.transport_robot())).policy.tolist()
        [2, 0, 0, 1, 1, 3]
    """
    require_model(mdp)
    mesh = Mesh(jax.devices() if mesh is None else mesh.devices.ravel(), AXIS)

    def place(x: Any, spec: PartitionSpec = COPIED) -> Array:
        return jax.device_put(pad_states(x, spec, mesh), NamedSharding(mesh, spec))

    def split(storage: Storage) -> Storage:
        if isinstance(storage, RaggedStorage):
            return RaggedStorage(split(storage.short), jax.tree.map(place, storage.long))
        rows = storage.for_sharding()
        return ShardedStorage(jax.tree.map(place, rows, state_specs(rows)), mdp.num_states, mesh)

    # JAX can split only what divides evenly, except inside a compiled call.
    by_state = COPIED if mdp.num_states % mesh.size else SPLIT
    tables: Any = {name: place(getattr(mdp, name), by_state) for name in ("rewards", "allowed", "terminal")}
    # The discount stays where it is, so that every process can read it.
    return dataclasses.replace(mdp, storage=split(mdp.storage), **tables)


@rebuild.register
def _(storage: ShardedStorage, /, **arguments: Any) -> MDP:
    return shard(rebuild(storage.whole, **arguments), storage.mesh)
