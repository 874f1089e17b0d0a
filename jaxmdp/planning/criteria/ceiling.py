"""An upper bound at a discount of 1: values that no backup can raise, which no policy that ends can beat."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import select, when
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.indexing import pick
from jaxmdp._core.reductions import row_argmax
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import reward_error
from jaxmdp.planning.engine.compensated import add, advantages, rewards_and_worth

# The outcomes and the sweeps that the search may spend on a small model.
_WORK, _SWEEPS = 10**9, 20_000
# The sweeps after which it gives up some tightness to finish.
_PATIENCE = 50


def ceiling(mdp: MDP, start: tuple[Array, Array], limit: Array) -> tuple[Array, Array, Array]:
    """Such values as two floats, and whether they were found. They are not if a cycle's gains and losses cancel."""
    affordable = min(_WORK // (mdp.rewards.size * mdp.storage.num_outcomes), _SWEEPS)
    # A raise travels one state a sweep, and must have time to cross a grid a few times.
    most = jnp.where(limit > 0, 100 + jnp.minimum(limit, affordable + 8 * math.isqrt(mdp.num_states)), 0)

    def raise_values(
        carry: tuple[tuple[Array, Array], Array, Array],
    ) -> tuple[tuple[Array, Array], Array, Array]:
        values, _, count = carry
        q, rounding = advantages(mdp, *values)
        excess = jnp.where(mdp.live, q + rounding + reward_error(mdp)[:, None], -jnp.inf)
        unchanged = values, jnp.bool_(True)
        raised = when(
            ~(excess <= 0).all(),
            lambda _: _raised(mdp, values, excess, rounding, count >= _PATIENCE),
            unchanged,
        )
        return *raised, count + 1

    first = start, jnp.bool_(False), jnp.int32(0)
    values, holds, _ = lax.while_loop(lambda c: ~c[1] & (c[2] < most), raise_values, first)
    return *values, holds


def _raised(
    mdp: MDP, ceiling: tuple[Array, Array], excess: Array, rounding: Array, impatient: Array
) -> tuple[tuple[Array, Array], Array]:
    """The next ceiling, and whether this one already holds.

    Around a free loop, rounding leaves no room to spare. But an action that earns nothing is worth no more than its
    best successor, exactly, so a state rises no further than that.
    """
    high, low = ceiling
    rewards, worth = rewards_and_worth(mdp, high)
    best = mdp.storage.highest(worth, low)
    is_free = rewards + reward_error(mdp)[:, None] <= 0
    # A discount below 1 would raise a negative value.
    is_free &= (mdp.complements == 0) | ((mdp.complements > 0) & (best[0] > 0))
    cap = jnp.where(is_free, best[0], jnp.inf), best[1]
    room = (cap[0] - high[:, None]) + (cap[1] - low[:, None])
    # Overshooting by two roundings leaves the next sweep some room.
    wish = jnp.where(excess > 0, excess + 2 * rounding, 0)
    # A free loop with a rare exit would creep up for ever, so where the room is negligible it is taken at once.
    negligible = room <= unit_roundoff(mdp.dtype) ** 0.5 * jnp.abs(high)[:, None] + 1e-22
    wish = jnp.where(impatient & negligible & (excess > 0), jnp.maximum(wish, room), wish)
    holds = ((excess <= 0) | (room <= 0)).all()
    action = row_argmax(jnp.where(excess > 0, jnp.minimum(wish, room), 0))
    wish, room = pick(wish, action), pick(room, action)
    raised = select(room <= wish, (pick(cap[0], action), pick(cap[1], action)), add(high, low, wish))
    return select((wish > 0) & (room > 0), raised, ceiling), holds
