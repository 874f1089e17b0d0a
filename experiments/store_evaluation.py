"""The retail store under one policy: a trajectory, a Monte-Carlo estimate, and three exact methods."""

import timeit

import jax
import numpy as np
from figures import panels, save

import jaxmdp
from jaxmdp import plot

store, key = jaxmdp.problems.retail_store(), jax.random.key(0)
stock = np.arange(store.num_states)
policy = np.where(stock <= 2, 15 - stock, 0)  # fill up when 2 or fewer are left
exact = float(jaxmdp.evaluate(store, policy).values[15])
figure, (stocks, profits, estimates) = panels(3)

path = jaxmdp.simulate(key, store, policy, 250)
plot.trajectory(store, jax.tree.map(lambda x: x[:60], path), ax=stocks).set(xlabel="week", ylabel="stock")
profits.plot(np.cumsum(store.discount ** np.arange(250) * path.rewards), label="one trajectory")
profits.axhline(exact, color="black", linestyle="--", label="exact value")
profits.set(xlabel="week", ylabel="discounted profit so far")
profits.legend()

print(f"Exact value of a full store: {exact:.3f}")
for episodes in (10, 100, 1000, 10_000, 100_000):
    estimate = jaxmdp.monte_carlo(key, store, policy, episodes)
    margin = 1.96 * estimate.standard_error + estimate.truncation_bound
    print(f"{episodes:>7,} episodes: {estimate.mean:.3f} +- {margin:.3f}")
    estimates.errorbar(episodes, estimate.mean, margin, color="C0", marker="o", capsize=3)
estimates.axhline(exact, color="black", linestyle="--")
estimates.set(xscale="log", xlabel="episodes", ylabel="estimate, with its 95% interval")
save(figure, "store_evaluation")

methods = {
    name: lambda name=name: jaxmdp.evaluate(store, policy, evaluation=name).values[15]
    for name in ("direct", "iterative", "krylov")
}
methods["Monte-Carlo"] = lambda: jaxmdp.monte_carlo(key, store, policy, 10_000).mean
for name, method in methods.items():
    seconds = min(timeit.repeat(lambda method=method: float(method()), number=1, repeat=20))
    print(f"{name:>11}: {method():.4f} in {1000 * seconds:.2f} ms")
