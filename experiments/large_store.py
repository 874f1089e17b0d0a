"""The retail store with room for 2,000 units. The afterstate is the shelf once the order has arrived."""

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks import by_hand
from figures import panels, save

import jaxmdp

jax.config.update("jax_enable_x64", True)
TOL, DISCOUNT, PRICES = 1e-5, 0.98, {"delivery_cost": 100.0, "unit_cost": 0.5, "holding_cost": 0.02}


def leftovers(capacity, demand_rate):
    """The chance of each stock after a week of geometric demand, from each shelf."""
    sold = np.subtract.outer(*[np.arange(capacity + 1)] * 2)
    chances = np.where(sold >= 0, (1 - demand_rate) ** np.abs(sold), 0)
    chances[:, 1:] *= demand_rate
    return jnp.asarray(chances)


def week(matrix):
    units = jnp.arange(len(matrix))
    sales = units - matrix @ units

    def choose(prices, stock, order):
        shelf = jnp.minimum(stock + order, len(matrix) - 1)
        costs = prices["delivery_cost"] * (order > 0) + prices["unit_cost"] * (shelf - stock)
        return shelf, sales[shelf] - costs - prices["holding_cost"] * stock

    return choose


def store(matrix):
    size = len(matrix)
    return jaxmdp.from_afterstates(
        week(matrix), matrix, PRICES, num_states=size, num_actions=size, discount=DISCOUNT
    )


@jax.jit
def store_by_hand(matrix):
    units, choose = jnp.arange(len(matrix)), week(matrix)

    def backup(values, stock=units[:, None], order=units[None]):
        shelf, reward = choose(PRICES, stock, order)
        return reward + DISCOUNT * (matrix @ values)[shelf]

    return by_hand.iterate(
        backup, lambda policy: lambda v: backup(v, units, policy), 0.0 * units, DISCOUNT, TOL
    )


MATRIX = leftovers(2000, 0.002)

if __name__ == "__main__":
    small = jaxmdp.problems.retail_store(discount=DISCOUNT, demand_rate=0.002, **PRICES)
    np.testing.assert_allclose(
        jaxmdp.solve(store(leftovers(15, 0.002))).values, jaxmdp.solve(small).values, atol=1e-9
    )
    solution = jaxmdp.solve(store(MATRIX), tol=TOL)
    gap, orders = np.abs(solution.values - store_by_hand(MATRIX)).max(), np.asarray(solution.policy)
    assert gap < 2 * TOL
    print(
        f"Order up to {orders[0]:,} below a stock of {orders.argmin():,}. Within {gap:.0e} of the solution by hand"
    )
    figure, axes = panels(2)
    for ax, curve, name in zip(axes, (solution.values, orders), ("value", "order")):
        ax.plot(curve)
        ax.set(xlabel="stock", ylabel=name)
    save(figure, "large_store")
