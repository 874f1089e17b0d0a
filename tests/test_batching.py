"""Under `vmap`, a batch is taken whole, in blocks or one by one, with the same answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp._core import batching, hardware
from tests import reference
from tests.support import random_problem


@pytest.mark.parametrize(("scratch", "block"), [(1, 11), (30, 3), (60, None)])
def test_blocks_cover_a_batch_that_they_do_not_divide(scratch, block, monkeypatch):
    # A GPU takes a batch whole.
    monkeypatch.setattr(batching, "_has_one_cpu_device", lambda: True)
    monkeypatch.setattr(hardware, "CACHE_ENTRIES", 100)
    monkeypatch.setattr(hardware, "LARGE_ELEMENT", 50)

    def plain(x, shared):
        return {"sum": x + shared, "shared": shared}, batching.batch_max(x)

    def twice(function):
        return jax.vmap(jax.vmap(function, (0, None)), (None, 0))(jnp.arange(11), jnp.arange(4))[0]

    blocked = batching.in_blocks(plain, scratch)
    jax.tree.map(assert_array_equal, twice(blocked), twice(plain))
    highest = jax.vmap(blocked, (0, None))(jnp.arange(11), 0)[1]
    assert highest[0] == (block or 1) - 1
    assert jax.vmap(blocked)(jnp.arange(0), jnp.arange(0))[1].shape == (0,)


def test_one_large_model_of_a_batch_fails_alone():
    problem = random_problem(shape=(301, 3, 4))
    mdp, rewards = problem.build("sparse"), problem.table.rewards

    def value(scale):
        return jaxmdp.solve(mdp.replace(rewards=scale * rewards)).values.sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(jnp.array([1, np.nan, 2]))
    exact = reference.solve(problem.table).sum()
    assert_allclose([values, slopes], [[exact, np.nan, 2 * exact], [exact, np.nan, exact]], rtol=1e-4)


def test_a_sharded_batch_stays_on_its_devices():
    mdp = random_problem(shape=(302, 3, 4)).build("sparse")
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "runs"), jax.P("runs"))
    discounts = jax.device_put(np.linspace(0.5, 0.9, 2 * jax.device_count()), sharding)
    values = jax.jit(jax.vmap(lambda g: jaxmdp.solve(mdp.replace(discount=g)).values))(discounts)
    assert values.sharding.is_equivalent_to(sharding, 2)
