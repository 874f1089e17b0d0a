"""The store under other criteria: its long-run weekly profit, and its value under a limit on lost sales."""

import numpy as np
from figures import panels, save

import jaxmdp
from jaxmdp import plot

store = jaxmdp.problems.retail_store()
average = jaxmdp.solve_average(store)
print(f"Best long-run profit: {average.gain:.4f} a week, with the policy {average.policy}")
spread = np.sqrt(jaxmdp.return_variance(store, jaxmdp.solve(store).policy)[15])
print(f"Standard deviation of a full store's discounted profit: {spread:.2f}")

stock, order, demand = np.ogrid[:16, :16, :16]
chances = 0.9**demand * np.where(demand < 15, 0.1, 1)
lost = (chances * np.maximum(demand - np.minimum(stock + order, 15), 0)).sum(-1)
free = jaxmdp.solve_constrained(store, lost, np.inf)
limits = np.linspace(0, free.costs, 21)
solutions = [jaxmdp.solve_constrained(store, lost, limit) for limit in limits]
half = solutions[10]
print(f"Without a limit: value {free.value:.2f}, discounted lost sales {free.costs:.1f}")
print(f"With half as many: value {half.value:.2f}, and one more lost sale is worth {half.multipliers:.3f}")

figure, (frontier, orders) = panels(2)
frontier.plot(limits, [solution.value for solution in solutions], "o-")
frontier.set(xlabel="limit on discounted lost sales", ylabel="best value")
plot.policy(store, half.policy, ax=orders, cmap="Blues").set(
    xlabel="stock", ylabel="order", title="With half the lost sales"
)
save(figure, "lost_sales")
