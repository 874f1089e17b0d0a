"""The planning workloads, and their tables as other libraries take them."""

import jax
import numpy as np
from scipy import sparse

import jaxmdp
from jaxmdp import problems


def random_dense(num_states=2000):
    rng = np.random.default_rng(0)
    weights = rng.random((num_states, 10, num_states))
    weights /= weights.sum(-1, keepdims=True)
    return jaxmdp.dense(weights, rng.random((num_states, 10)), 0.99)


def random_sparse(num_states=100_000, **options):
    options = {"num_actions": 10, "num_successors": 10, "discount": 0.99} | options
    return problems.garnet(jax.random.key(0), num_states=num_states, **options)


def perishable(issue="lifo", shelf_life=3, lead_time=2, **options):
    return problems.perishable_inventory(shelf_life=shelf_life, lead_time=lead_time, issue=issue, **options)


def stores(count):
    build = jax.vmap(lambda price: problems.retail_store(price=price, discount=0.99).to_dense())
    return build(np.linspace(0.8, 2, count))


def maze(size):
    """A quarter of the cells are walls, which shut some others in."""
    cells = np.where(np.random.default_rng(0).random((size, size)) < 0.25, "#", ".")
    cells[:3, :3] = cells[-3:, -3:] = "."
    cells[0, 0], cells[-1, -1] = "S", "G"
    return problems.gridworld(cells, discount=0.9999)


def cycle(size=100_000):
    """One or two steps round a ring."""
    successors = (np.arange(size)[:, None, None] + [[1], [2]]) % size
    return jaxmdp.sparse(
        successors, np.ones(successors.shape), np.random.default_rng(0).random((size, 2)), 0.9999
    )


def as_tables(mdp):
    """Transitions `[S * A, S]` with repeated successors merged, and rewards `[S, A]`. Terminal states loop."""
    rewards = np.array(mdp.rewards)
    if mdp.storage.form == "dense":
        return np.array(mdp.transitions).reshape(rewards.size, -1), rewards
    pairs, successors, chances = mdp.storage.outcomes()
    states = pairs // mdp.num_actions
    successors = np.where(np.asarray(mdp.terminal)[states], states, successors)
    return sparse.csr_matrix(
        (chances, (np.int32(pairs), np.int32(successors))), (rewards.size, len(rewards))
    ), rewards
