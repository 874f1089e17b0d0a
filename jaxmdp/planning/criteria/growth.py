"""Discounts above 1, which leave the values finite only if their products shrink in the long run."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.reductions import row_max
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import discounted

_MAX_SWEEPS = 10_000
# A lifetime counts as finite once no sweep adds more than this. Anything below 1 is a proof, rounding aside.
_SHRUNK = 0.99


def grows(mdp: MDP) -> Array | bool:
    """Whether a discount passes 1."""
    return mdp.discount_varies and (mdp.complements < 0).any()


def lifetimes(mdp: MDP, choose: Callable[[Array], Array], wanted: Array | bool) -> tuple[Array, Array]:
    """Sweeps towards the discounted count of steps. It gives what follows each pair, and whether that is finite.

    `choose` picks each state's entry of a table `[S, A]`. If a sweep adds less than 1 everywhere, the discounted
    chain takes a positive vector to a smaller one, so its powers vanish.
    """
    mdp = lax.stop_gradient(mdp)

    def sweep(carry: Any) -> Any:
        steps, _, _, count = carry
        later = discounted(mdp, steps)
        longer = 1 + choose(later)
        return longer, later, (longer - steps).max(), count + 1

    def goes_on(carry: tuple[Array, ...]) -> Array:
        steps, _, added, count = carry
        return (
            wanted
            & (added > _SHRUNK)
            & (count < _MAX_SWEEPS)
            & (steps.max() * unit_roundoff(mdp.dtype) < 1e-4)
        )

    ones = jnp.ones(mdp.num_states, mdp.dtype)
    _, later, added, _ = lax.while_loop(
        goes_on, sweep, (ones, jnp.zeros_like(mdp.rewards), ones[0], jnp.int32(0))
    )
    return later, added <= _SHRUNK


def shortest_lived(mdp: MDP) -> Array:
    """The actions under which the discounts shrink soonest."""

    def least(table: Array) -> Array:
        return jnp.where(mdp.allowed, table, jnp.inf).min(1)

    return jnp.where(mdp.allowed, lifetimes(mdp, least, grows(mdp))[0], jnp.inf).argmin(1).astype(jnp.int32)


def may_be_infinite(mdp: MDP, values: Array) -> Array:
    """Whether a policy under which the discounts grow might beat these values, which no backup raises.

    It cannot if no reward is positive. Nor can it if no value is negative, since they then bound each partial sum.
    """
    mixed = grows(mdp) & (mdp.rewards > 0).any() & (values < 0).any()
    return mixed & ~lifetimes(mdp, row_max, mixed)[1]
