"""The fast backup, which bounds all states with one number.

With `d = Tv - v`, both the exact solution and the greedy policy's value lie between
`Tv + discount / (1 - discount) * min(d)` and the same with `max(d)` (MacQueen's bounds). The answer is the middle
of that interval. The iterates are values minus a constant, so that rounding scales with how much the values
differ and not with their size.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.reductions import magnitude
from jaxmdp._core.xla import maxima
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import backup_error, reward_error, without_rare_events
from jaxmdp.planning.bellman import backup, mask_forbidden
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.loop import Iterate
from jaxmdp.planning.linear.system import MOST_SKIPPED, System, is_unpinned

# Once the residual is this share of the rounding, further work could tighten the bound by a fifth at most.
SETTLED_SHARE = 1 / 4
# The share of `tol` that skipped outcomes may use up.
_SKIPPED_SHARE = 1 / 32
# A bound is computed in a few operations, which this factor covers the rounding of.
ROUND_UP = 1.0001


@dataclasses.dataclass(frozen=True)
class Centred:
    mdp: MDP
    choice: Choice
    tol: Array | None
    worst_reward_error: Array
    keeps_actions: bool  # with which XLA can drop the Q-values between iterations

    @classmethod
    def of(cls, mdp: MDP, choice: Choice, tol: Array | None, keeps_actions: bool = True) -> "Centred":
        return cls(
            without_rare_events(mdp, unit_roundoff(mdp.dtype)),
            choice,
            tol,
            reward_error(mdp).max(),
            keeps_actions and choice.is_greedy,
        )

    def first(self, values: Array | None) -> Iterate:
        if values is not None:
            return self._visit(values, jnp.inf)
        # The backup of zero is the rewards, and costs nothing.
        zeros = jnp.zeros(self.mdp.num_states, self.mdp.dtype)
        return self._measure(zeros, mask_forbidden(self.mdp, self.mdp.rewards), 0.0, jnp.inf)

    def after(self, iterate: Iterate, correction: Array) -> Iterate:
        return self._visit(iterate.values + correction, iterate.spread)

    def policy(self, iterate: Iterate) -> Array:
        return iterate.policy if self.keeps_actions else self.choice.act(self.mdp, iterate.q)

    def system(self, iterate: Iterate) -> System:
        return System.of(self.mdp, self.policy(iterate), is_unpinned(self.mdp))

    def offset(self, iterate: Iterate) -> Array:
        """The constant that turns `backed_up` into the answer."""
        return self.mdp.largest_discount * iterate.gain / self.mdp.complement

    def bound(self, iterate: Iterate) -> Array:
        return self._bound(iterate.spread, iterate.rounding, magnitude(iterate.backed_up), iterate.gain)

    def _bound(self, spread: Array | float, rounding: Array, size: Array, gain: Array) -> Array:
        mdp = self.mdp
        # Working out the offset and adding it takes fewer than ten roundings.
        assembly = 10 * unit_roundoff(mdp.dtype) * (size + jnp.abs(gain) / mdp.complement)
        return ROUND_UP * (mdp.largest_discount * spread + rounding) / mdp.complement + assembly

    def _middle(self, highest: Array, negated_lowest: Array) -> Array:
        return jnp.where(is_unpinned(self.mdp), highest / 2 - negated_lowest / 2, 0)

    def _centre(self, values: Array) -> Array:
        return values - self._middle(*maxima(values, -values))

    def _visit(self, values: Array, last_spread: Array | float) -> Iterate:
        mdp, values = self.mdp, self._centre(values)
        skipped: Array | float = 0.0
        if self.tol is not None and mdp.storage.can_skip:
            size = magnitude(values)
            mass = jnp.fmin(_SKIPPED_SHARE * self.tol * mdp.complement / size, MOST_SKIPPED)
            # The mass is a rounded sum, which may be a little short.
            mdp, skipped = (
                without_rare_events(mdp, jnp.maximum(mass, unit_roundoff(mdp.dtype))),
                1.01 * mass * size,
            )
        return self._measure(values, backup(mdp, values), skipped, last_spread)

    def _measure(
        self, values: Array, q: Array, skipped: Array | float, last_spread: Array | float
    ) -> Iterate:
        mdp, backed_up = self.mdp, self.choice.values(self.mdp, q)
        change = backed_up - values
        q_sizes, choice_error = self.choice.rounding(mdp, q, backed_up)
        above, below, values_size, q_size = maxima(change, -change, jnp.abs(values), q_sizes)
        gain = self._middle(above, below)
        spread = jnp.maximum(above - gain, below + gain)
        worst, others = (
            backup_error(mdp, values_size, q_size),
            choice_error * q_size + self.worst_reward_error + skipped,
        )
        rounding = worst + others

        # Many roundings mostly cancel, and add up to about the root of their number. Plain iteration gets that close.
        likely = (
            1.25 * jnp.sqrt(worst) * jnp.sqrt(unit_roundoff(mdp.dtype) * jnp.maximum(values_size, q_size))
        )
        target = jnp.minimum(SETTLED_SHARE * worst, likely) + SETTLED_SHARE * others
        if self.tol is not None:
            # Aiming a little under `tol` keeps the final bound from rounding to just over it.
            slack = 0.999 * (self.tol - self._bound(0.0, rounding, q_size, gain))
            target = jnp.maximum(target, slack * mdp.complement)
        # Rounding can pile up over the horizon, and then iterates cycle or flip between tied actions for ever. A
        # residual above a thousandth of the values is real at any horizon.
        noise = rounding * jnp.minimum(1 / mdp.complement, 1e-3 / unit_roundoff(mdp.dtype))
        stalled = (spread >= last_spread) & (spread <= noise)
        policy = self.choice.act(mdp, q) if self.keeps_actions else None
        return Iterate(
            values, q, backed_up, gain, change - gain, spread, target, rounding, stalled, policy=policy
        )
