"""What a gradient costs, beside unrolled sweeps and finite differences, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp
from experiments.benchmarks import workloads
from experiments.benchmarks.timing import compiled_megabytes, duration, header, row, timed

jax.config.update("jax_enable_x64", True)
SWEEPS = 100


def store(numbers, _):
    names = "price", "holding_cost", "unit_cost", "delivery_cost", "demand_rate"
    return jaxmdp.problems.retail_store(**dict(zip(names, numbers)), discount=0.99)


def sparse(rewards, tables):
    return jaxmdp.sparse(*tables, rewards, 0.99)


def events(numbers, _):
    return workloads.perishable(waste_cost=numbers[0], shortage_cost=numbers[1], demand_mean=numbers[2])


def compare(name, build, numbers, tables=None):
    def value(numbers, tables):
        return jaxmdp.solve(build(numbers, tables), tol=1e-6).values.mean()

    def unrolled(numbers, tables):
        mdp = build(numbers, tables)
        sweep = jax.checkpoint(lambda v, _: (jaxmdp.bellman(mdp, v).max(1), None))
        return jax.lax.scan(sweep, jnp.zeros(mdp.num_states), length=SWEEPS)[0].mean()

    functions = value, jax.value_and_grad(value), jax.value_and_grad(unrolled)
    arguments = jax.device_put((numbers, tables))
    alone, ours, swept = (timed(functools.partial(jax.jit(f), *arguments)) for f in functions)
    memory = [compiled_megabytes(f, *arguments) for f in functions[:2]]

    # Along one direction, which takes two solves. A whole gradient takes two for each parameter.
    solve, direction = jax.jit(value), numbers * np.random.default_rng(0).uniform(0.5, 1, numbers.shape)
    difference = (
        solve(numbers + 1e-5 * direction, tables) - solve(numbers - 1e-5 * direction, tables)
    ) / 2e-5
    slope, short_slope = ((timing.result[1] * direction).sum() for timing in (ours, swept))
    np.testing.assert_allclose(slope, difference, rtol=1e-3)
    row(
        f"{name} ({numbers.size:,})",
        duration(alone.warm),
        f"{duration(ours.warm)} ({ours.warm / alone.warm:.2f}x)",
        f"{memory[1] / memory[0]:.2f}x",
        f"{duration(swept.warm)}, off by {abs(short_slope / slope - 1):.0%}",
        f"{duration(2 * numbers.size * alone.warm)}, off by {abs(difference / slope - 1):.0e}",
    )


if __name__ == "__main__":
    header(
        "Model (parameters)",
        "Build and solve",
        "With the gradient",
        "Memory",
        f"{SWEEPS} unrolled sweeps",
        "Finite differences",
    )
    compare("Store", store, np.array([1, 0.3, 0.5, 0.8, 0.1]))
    *tables, rewards = workloads.random_sparse().storage.tables()
    compare("Sparse, 100,000 states", sparse, np.asarray(rewards), tables)
    compare("Perishable stock, 14,641 states", events, np.array([7.0, 5.0, 4.0]))
