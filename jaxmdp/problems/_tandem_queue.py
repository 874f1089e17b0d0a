"""Two queues in series, which mix slowly."""

import jax.numpy as jnp
from jax import Array

import jaxmdp
from jaxmdp._core.types import Scalar


def tandem_queue(
    *,
    size: int = 30,
    arrival_rate: Scalar = 0.25,
    slow_rate: Scalar = 0.1,
    fast_rate: Scalar = 0.3,
    fast_cost: Scalar = 3.0,
    first_holding_cost: Scalar = 1.0,
    second_holding_cost: Scalar = 2.0,
    discount: Scalar = 0.999,
) -> "jaxmdp.MDP":
    """Jobs pass through two servers. In each step a job arrives, or one server finishes one, or nothing happens.

    The state is `size * first + second`, the lengths of the two queues, each from 0 to `size - 1`. It starts
    empty. A full first queue turns arrivals away, and a full second one blocks the first server. The action
    sets each server's speed. Rewards are minus the costs.

    Args:
        arrival_rate, slow_rate, fast_rate: The chances, in a step, of an arrival and of a finished job.
        fast_cost: For each server that runs fast, in each step.
        first_holding_cost, second_holding_cost: For each job in that queue, in each step.

    Examples:
        >>> jaxmdp.problems.tandem_queue().action_names
        ('slow, slow', 'slow, fast', 'fast, slow', 'fast, fast')
    """
    queues, speeds = jaxmdp.Fields(first=size, second=size), jaxmdp.Fields(first=2, second=2)

    def chances(_: None, state: Array, action: Array) -> Array:
        first, second = (jnp.where(fast, fast_rate, slow_rate) for fast in speeds.unpack(action))
        return jnp.array([arrival_rate, first, second, 1 - arrival_rate - first - second])

    def step(_: None, state: Array, action: Array, event: Array) -> tuple[Array, Array]:
        first, second = queues.unpack(state)
        arrives = (event == 0) & (first < size - 1)
        moves = (event == 1) & (first > 0) & (second < size - 1)
        leaves = (event == 2) & (second > 0)
        cost = (
            first_holding_cost * first + second_holding_cost * second + fast_cost * sum(speeds.unpack(action))
        )
        return queues.index(first + arrives - moves, second + moves - leaves), -cost

    return jaxmdp.from_events(
        step,
        chances,
        num_states=queues.size,
        num_actions=speeds.size,
        discount=discount,
        initial=0,
        action_names=[f"{first}, {second}" for first in ("slow", "fast") for second in ("slow", "fast")],
    )
