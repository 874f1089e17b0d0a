"""The price that maximises the store's profit, when demand falls as the price rises."""

import jax
import jax.numpy as jnp
import optax
from figures import panels, save

import jaxmdp


def profit(price):
    mean_demand = 9 * jnp.exp(1 - price)
    store = jaxmdp.problems.retail_store(price=price, demand_rate=1 / (1 + mean_demand))
    return jaxmdp.solve(store).values[15]


optimiser = optax.sgd(0.004)


def climb(carry, _):
    price, state = carry
    value, slope = jax.value_and_grad(profit)(price)
    update, state = optimiser.update(-slope, state)
    return (optax.apply_updates(price, update), state), (price, value)


start = jnp.array(1.0)
_, (prices, values) = jax.lax.scan(climb, (start, optimiser.init(start)), length=40)
grid = jnp.linspace(0.8, 3.5, 541)
curve = jax.vmap(profit)(grid)
print(f"Gradient ascent: price {prices[-1]:.3f}, value {values[-1]:.3f}")
print(f"Grid search:     price {grid[curve.argmax()]:.3f}, value {curve.max():.3f}")

figure, ax = panels(1)
ax.plot(grid, curve, label="V*(15)")
ax.plot(prices, values, "o", label="steps of gradient ascent")
ax.set(xlabel="price")
ax.legend()
save(figure, "best_price")
