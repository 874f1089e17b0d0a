"""The perishable stock of De Moor, Gijsbrechts and Boute (2022)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxmdp
from jaxmdp._core.compiling import compiled
from jaxmdp._core.types import Scalar


def perishable_inventory(
    *,
    shelf_life: int = 2,
    lead_time: int = 1,
    issue: str = "lifo",
    max_order: int = 10,
    max_demand: int = 100,
    demand_mean: Scalar = 4.0,
    demand_variation: Scalar = 0.5,
    order_cost: Scalar = 3.0,
    shortage_cost: Scalar = 5.0,
    waste_cost: Scalar = 7.0,
    holding_cost: Scalar = 1.0,
    discount: Scalar = 0.99,
) -> "jaxmdp.MDP":
    """Each day: order, serve demand from the opening stock, expire the oldest, age the rest, and receive.

    The state has `lead_time - 1 + shelf_life` fields, each from 0 to `max_order`: the orders on their way,
    latest first, and then the stock by age, freshest first. It starts empty. Rewards are minus the costs.

    Args:
        issue: "lifo" sells the freshest units first, and "fifo" the oldest.
        demand_mean, demand_variation: The mean and the coefficient of variation of a gamma distribution.
            Demand is that, rounded, and capped at `max_demand`.
        order_cost, shortage_cost, waste_cost, holding_cost: For each unit ordered, short, expired and kept.

    Examples:
        >>> jaxmdp.problems.perishable_inventory(shelf_life=3)
        MDP(events, 1,331 states, 11 actions, discount 0.99, float32)
    """
    if issue not in ("lifo", "fifo"):
        raise ValueError(f"issue must be 'lifo' or 'fifo', not {issue!r}.")
    if min(shelf_life, lead_time, max_demand) < 1:
        raise ValueError("shelf_life, lead_time and max_demand must be at least 1.")
    fields = jaxmdp.Fields(**{f"field_{i}": max_order + 1 for i in range(lead_time - 1 + shelf_life)})

    def day(costs: list[Array], state: Array, order: Array, demand: Array) -> tuple[Any, Any]:
        opening = fields.unpack(state)
        on_the_way, stock = opening[: lead_time - 1], list(opening[lead_time - 1 :])
        for age in range(shelf_life) if issue == "lifo" else reversed(range(shelf_life)):
            sold = jnp.minimum(stock[age], demand)
            stock[age], demand = stock[age] - sold, demand - sold
        *kept, expired = stock
        amounts = order, demand, expired, sum(kept)
        return fields.index(order, *on_the_way, *kept), -sum(cost * x for cost, x in zip(costs, amounts))

    return jaxmdp.from_events(
        day,
        _rounded_gamma(demand_mean, demand_variation, max_demand),
        [1.0 * cost for cost in (order_cost, shortage_cost, waste_cost, holding_cost)],
        num_states=fields.size,
        num_actions=max_order + 1,
        discount=discount,
        initial=0,
    )


@functools.partial(compiled, static_argnums=2)
def _rounded_gamma(mean: Array, variation: Array, cap: int) -> Array:
    # Differences of the upper tail keep the small probabilities accurate.
    mean, shape = jnp.asarray(mean, float), 1.0 / jnp.asarray(variation, float) ** 2
    tails = jax.scipy.special.gammaincc(shape, (jnp.arange(cap, dtype=float) + 0.5) * shape / mean)
    return -jnp.diff(tails, prepend=1.0, append=0.0)
