"""The retail store solved: V*, the form of the policy, and value against policy iteration."""

import functools
import timeit

import jax
import numpy as np
from figures import panels, save

import jaxmdp
from jaxmdp import plot

jax.config.update("jax_enable_x64", True)
store = jaxmdp.problems.retail_store()
best = jaxmdp.solve(store)
reorder_point = np.flatnonzero(best.policy).max()
print("V* =", np.round(best.values, 3))
print(f"policy = {best.policy}: order up to {best.policy[0]} when the stock is {reorder_point} or less")

figure, (values, orders) = panels(2)
plot.values(store, best.values, ax=values).set(xlabel="stock", ylabel="V*")
plot.policy(store, best.policy, ax=orders).set(xlabel="stock", ylabel="order")
save(figure, "store_solution")

figure, (early, by_iteration, by_time) = panels(3)
for method in ("direct", "iterative", "krylov"):
    solution = jaxmdp.policy_iteration(store, evaluation=method)
    print(f"Policy iteration, {method}: {solution.iterations} iterations, bound {solution.error_bound:.1e}")


def plain_sweeps(store, count):
    start = jax.numpy.zeros(store.num_states)
    return jax.lax.fori_loop(0, count, lambda _, v: jaxmdp.bellman(store, v).max(1), start)


def stopped_early(solver):
    return lambda store, count: solver(store, max_iterations=count, strict=False).values


runs = {
    "plain sweeps": (plain_sweeps, (1, 10, 20, 100, 200, 400, 600, 800)),
    "value_iteration": (stopped_early(jaxmdp.value_iteration), (2, 6, 12, 20)),
    "policy_iteration": (stopped_early(jaxmdp.policy_iteration), range(1, 4)),
}
# One solve is too short to time, so each call runs 200, one after another.
copies = jax.tree.map(lambda x: np.stack([x] * 200), store.to_dense())
for name, (run, counts) in runs.items():
    repeated = jax.jit(lambda copies, count, run=run: jax.lax.map(lambda m: run(m, count), copies)[0])
    calls = [functools.partial(repeated, jax.device_put(copies), count) for count in counts]
    errors = [max(np.abs(call() - best.values).max(), 1e-14) for call in calls]
    # Taking turns, the calls share the machine's slow and fast spells.
    rounds = [
        [timeit.timeit(lambda c=c: c().block_until_ready(), number=1) for c in calls] for _ in range(40)
    ]
    times = 1e6 / 200 * np.min(rounds, 0)
    first = np.array(counts) <= 20
    early.semilogy(np.array(counts)[first], np.array(errors)[first], "o-", label=name)
    by_iteration.semilogy(counts, errors, "o-")
    by_time.loglog(times, errors, "o-")
    print(f"{name}: error {errors[-1]:.0e} after {counts[-1]} iterations and {times[-1]:.0f} microseconds")
early.set(xlabel="the first iterations", ylabel="largest error", xticks=range(0, 21, 5))
early.legend()
by_iteration.set(xlabel="iterations")
by_time.set(xlabel="microseconds")
save(figure, "store_convergence")
