"""The store's value, policy and sensitivities over a grid of prices and holding costs, in one vmap."""

import jax
import numpy as np
from figures import panels, save

import jaxmdp


def full_store(price, holding_cost):
    solution = jaxmdp.solve(jaxmdp.problems.retail_store(price=price, holding_cost=holding_cost))
    return solution.values[15], solution.policy[0]


prices, costs = np.meshgrid(np.linspace(0.6, 1.6, 60), np.linspace(0.05, 0.6, 60))
study = jax.jit(jax.vmap(jax.value_and_grad(full_store, (0, 1), has_aux=True)))
(values, orders), (by_price, by_cost) = study(prices.ravel(), costs.ravel())

figure, axes = panels(4)
maps = {
    "V*(15)": values,
    "order when empty": orders,
    "dV* / d price": by_price,
    "dV* / d holding cost": by_cost,
}
for ax, (title, numbers) in zip(axes, maps.items()):
    figure.colorbar(ax.pcolormesh(prices, costs, numbers.reshape(prices.shape)))
    ax.set(title=title, xlabel="price", ylabel="holding cost")
save(figure, "store_sensitivity")

defaults = {
    "price": 1.0,
    "holding_cost": 0.3,
    "unit_cost": 0.5,
    "delivery_cost": 0.8,
    "demand_rate": 0.1,
    "discount": 0.98,
}
slopes = jax.grad(lambda p: jaxmdp.solve(jaxmdp.problems.retail_store(**p)).values[15])(defaults)
for name, slope in slopes.items():
    print(f"dV*(15) / d {name} = {slope:.2f}")
