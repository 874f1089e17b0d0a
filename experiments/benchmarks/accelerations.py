"""Anderson acceleration and block Gauss-Seidel, each against plain sweeps, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp
from experiments.benchmarks import workloads
from experiments.benchmarks.timing import duration, header, row, timed
from jaxmdp.models.operators import prepare_for_planning

jax.config.update("jax_enable_x64", True)
TOL, BLOCKS = 1e-4, 16


@jax.jit
def gauss_seidel(mdp, policy):
    """A policy's values, by sweeps in which each block of states reads the blocks before it afresh."""
    chain = (
        prepare_for_planning(mdp)
        .storage.restrict(policy)
        .map_rows(lambda successors, chances, _: (successors, chances))
    )
    rewards = jnp.take_along_axis(mdp.rewards, policy[:, None], 1)
    tables = [
        x[:, 0].reshape(BLOCKS, -1, *x.shape[2:])
        for x in (chain[0], chain[1] * ~mdp.terminal[:, None, None], rewards)
    ]

    def update(block, values):
        successors, chances, rewards = (x[block] for x in tables)
        expected = sum(chances[:, k] * values[successors[:, k]] for k in range(chances.shape[1]))
        return jax.lax.dynamic_update_slice(values, rewards + mdp.discount * expected, [block * len(rewards)])

    def sweep(carry):
        values = jax.lax.fori_loop(0, BLOCKS, update, carry[0])
        return values, jnp.abs(values - carry[0]).max()

    start = jnp.zeros(mdp.num_states), jnp.inf
    return jax.lax.while_loop(lambda carry: carry[1] > TOL * (1 - mdp.discount), sweep, start)[0]


if __name__ == "__main__":
    models = {
        "Random sparse, 20,000 states": workloads.random_sparse(20_000),
        "Queues, 100 x 100": jaxmdp.problems.tandem_queue(size=100),
        "Perishable, lifo, 4,096 states": workloads.perishable(max_order=7, max_demand=25),
        "Maze, 100 x 100": workloads.maze(100),
    }
    header("Evaluating the best policy", "Plain sweeps", "Default (Anderson)", "Block Gauss-Seidel")
    for name, mdp in models.items():
        best = jaxmdp.solve(mdp)
        evaluate = functools.partial(jaxmdp.evaluate, mdp, best.policy, tol=TOL)
        timings = [
            timed(lambda e=e, evaluate=evaluate: evaluate(evaluation=e).values) for e in ("iterative", None)
        ]
        timings.append(timed(functools.partial(gauss_seidel, mdp, best.policy)))
        for timing in timings:
            np.testing.assert_allclose(timing.result, best.values, rtol=0, atol=1.1 * TOL)
        row(name, *(duration(timing.warm) for timing in timings))
