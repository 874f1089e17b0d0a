"""The retail store of E. Kaufmann, "From planning to reinforcement learning" (2015)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxmdp
from jaxmdp._core.compiling import compiled
from jaxmdp._core.types import Numbers, Scalar


@compiled
def _week(
    prices: dict[str, Array], capacity: int, stock: Array, order: Array, demand: Array
) -> tuple[Array, Array]:
    shelf = jnp.minimum(stock + order, capacity)
    sold = jnp.minimum(demand, shelf)
    costs = (
        prices["delivery_cost"] * (order > 0)
        + prices["unit_cost"] * (shelf - stock)
        + prices["holding_cost"] * stock
    )
    return shelf - sold, prices["price"] * sold - costs


def retail_store(
    *,
    capacity: int = 15,
    delivery_cost: Scalar = 0.8,
    unit_cost: Scalar = 0.5,
    holding_cost: Scalar = 0.3,
    price: Scalar = 1.0,
    demand_rate: Scalar = 0.1,
    demand: Numbers | None = None,
    discount: Scalar = 0.98,
) -> "jaxmdp.MDP":
    """A store that orders stock each week. The state is the stock, the action the order, and it starts full.

    An order past capacity is clipped, and only what fits is paid for. Demand that finds no stock is lost.

    Args:
        delivery_cost: Paid once for any order.
        unit_cost, holding_cost, price: For each unit bought, held at the week's start, and sold.
        demand_rate: Demand is geometric, `P(d) = rate * (1 - rate)**d`, with its whole tail on `capacity`.
        demand: Any other distribution, as the probabilities of 0, 1, 2, ... units.

    Examples:
        >>> jaxmdp.problems.retail_store()
        MDP(events, 16 states, 16 actions, discount 0.98, float32)
    """
    if not (capacity >= 0 and capacity == int(capacity)):
        raise ValueError(f"capacity must be a whole number of units, not {capacity}.")
    capacity = int(capacity)
    if demand is None:
        if not isinstance(demand_rate, jax.core.Tracer) and not 0 <= demand_rate <= 1:
            raise ValueError(f"demand_rate must be between 0 and 1, not {demand_rate}.")
        demand = _geometric(demand_rate, capacity)
    prices = {
        "delivery_cost": delivery_cost,
        "unit_cost": unit_cost,
        "holding_cost": holding_cost,
        "price": price,
    }
    return jaxmdp.from_events(
        lambda prices, *indices: _week(prices, capacity, *indices),
        demand,
        {name: 1.0 * amount for name, amount in prices.items()},
        num_states=capacity + 1,
        num_actions=capacity + 1,
        discount=discount,
        initial=capacity,
    )


def _geometric(rate: Any, capacity: int) -> Any:
    # Plain operators keep a concrete rate in float64 numpy, and a traced one in JAX.
    units = np.arange(capacity + 1.0)
    below = 1.0 * (units < capacity)
    return (1.0 - rate) ** units * (rate * below + (1 - below))
