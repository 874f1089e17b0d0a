"""The engine replacement model of J. Rust, "Optimal replacement of GMC bus engines" (1987)."""

import jax.numpy as jnp
from jax import Array

import jaxmdp
from jaxmdp._core.types import Numbers, Scalar

# Rust's bus group 4: the months in which the mileage rose by 0, 1 and 2 bins.
_INCREMENTS = tuple(months / 4292 for months in (1682, 2555, 55))


def bus_engine(
    *,
    replacement_cost: Scalar = 10.075,
    maintenance_cost: Scalar = 2.293,
    increments: Numbers = _INCREMENTS,
    num_states: int = 90,
    discount: Scalar = 0.9999,
) -> "jaxmdp.MDP":
    """Each month, keep a bus's engine or replace it. The state is its mileage, in bins of 5,000.

    Rust's choice probabilities are the policy of `solve(mdp, temperature=1)`. The defaults are his estimates
    for bus group 4.

    Args:
        replacement_cost: Rust's RC. The new engine starts the month in bin 0.
        maintenance_cost: Rust's theta. Keeping an engine costs `0.001 * theta * bin`.
        increments: The chances that the mileage rises by 0, 1, 2, ... bins. It stops at the last bin.

    Examples:
        >>> jaxmdp.problems.bus_engine()
        MDP(events, 90 states, 2 actions, discount 0.9999, float32)
    """

    def month(_: None, mileage: Array, replaces: Array, rise: Array) -> tuple[Array, Array]:
        cost = jnp.where(replaces, replacement_cost, 0.001 * maintenance_cost * mileage)
        return jnp.minimum(jnp.where(replaces, 0, mileage) + rise, num_states - 1), -cost

    return jaxmdp.from_events(
        month,
        increments,
        num_states=num_states,
        num_actions=2,
        discount=discount,
        initial=0,
        action_names=("keep", "replace"),
    )
