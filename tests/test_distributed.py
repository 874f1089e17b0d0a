"""Two processes on loopback give the answers of one."""

import socket
import subprocess
import sys

WORKER = """
import sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
jax.config.update("jax_disable_most_optimizations", True)
import jaxmdp
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(jax.devices(), "devices")
store, keys = jaxmdp.problems.retail_store(), np.arange(16, dtype=np.uint32).reshape(8, 2)
placed = jax.make_array_from_callback(keys.shape, NamedSharding(mesh, PartitionSpec("devices")), keys.__getitem__)
(shard,) = jaxmdp.q_learning(placed, store, 500).q_values.addressable_shards
assert shard.data.shape == (4, 16, 16)
np.testing.assert_array_equal(shard.data, jaxmdp.q_learning(keys, store, 500).q_values[shard.index])

mdp = jaxmdp.problems.garnet(jax.random.key(0), num_states=3001)
spread, alone = jaxmdp.solve(jaxmdp.shard(mdp)), jaxmdp.solve(mdp)
values = process_allgather(spread.values, tiled=True)
np.testing.assert_allclose(values, alone.values, rtol=0, atol=float(spread.error_bound) + float(alone.error_bound))
print("agreed")
"""


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, "-c", WORKER, address, rank] for rank in "01"]
    workers = [
        subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for c in commands
    ]
    try:
        outputs = [worker.communicate(timeout=200)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("agreed" in output for output in outputs), "\n".join(outputs)
