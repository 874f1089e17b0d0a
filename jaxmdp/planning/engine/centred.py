"""The plain backup, which bounds all states with one number.

With `d = Tv - v`, both the exact solution and the greedy policy's value lie between
`Tv + discount / (1 - discount) * min(d)` and the same with `max(d)` (MacQueen's bounds), and the best gain lies
between `min(d)` and `max(d)`. The answer is the middle of that interval. The iterates are values minus a constant,
so that rounding scales with how much the values differ and not with their size.
"""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import batch_max
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.reductions import magnitude
from jaxmdp._core.xla import maxima
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import backup_error, reward_error, without_rare_events
from jaxmdp.planning.bellman import backup, mask_forbidden
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.loop import Iterate
from jaxmdp.planning.linear.system import MOST_SKIPPED

# Once the residual is this share of the rounding, further work could tighten the bound by a fifth at most.
_SETTLED_SHARE = 1 / 4
# The share of `tol` that skipped outcomes may use up.
_SKIPPED_SHARE = 1 / 32
# A bound is computed in a few operations, which this factor covers the rounding of.
ROUND_UP = 1.0001


@dataclasses.dataclass(frozen=True)
class Centred:
    mdp: MDP
    choice: Choice
    tol: Array | None
    horizon: Array  # the steps over which a residual adds up in the answer
    unpinned: Array | bool
    worst_reward_error: Array
    keeps_actions: bool  # value iteration has no use for them
    margin: Any = None  # earned in each step, on top of the rewards

    @classmethod
    def of(
        cls, mdp: MDP, choice: Choice, tol: Array | None, horizon: Array, unpinned: Any, keeps_actions: bool
    ) -> Self:
        common = without_rare_events(mdp, unit_roundoff(mdp.dtype))
        return cls(
            common,
            choice,
            tol,
            horizon,
            unpinned,
            reward_error(mdp).max(),
            keeps_actions and choice.policy is None,
        )

    def after(self, iterate: Iterate, correction: Array) -> Iterate:
        mdp, (values, size) = self.mdp, self.centre(iterate.values + correction)
        skipped: Array | float = 0.0
        if self.tol is not None and mdp.storage.can_skip:
            mass = jnp.fmin(_SKIPPED_SHARE * self.tol / self.horizon / size, MOST_SKIPPED)
            # The mass is a rounded sum, which may be a little short.
            mdp, skipped = (
                without_rare_events(mdp, jnp.maximum(mass, unit_roundoff(mdp.dtype))),
                1.01 * mass * size,
            )
        # The backup of zero is the rewards, and costs nothing.
        q = lax.cond(
            batch_max(size != 0), lambda: backup(mdp, values), lambda: mask_forbidden(mdp, mdp.rewards)
        )
        if not self.keeps_actions:
            return self.measure(iterate._replace(q=q), values, size, self.choice.values(mdp, q), skipped)
        backed_up, policy, _ = self.choice.decide(mdp, q)
        return self.measure(iterate._replace(q=q, policy=policy), values, size, backed_up, skipped)

    def centre(self, values: Array) -> tuple[Array, Array]:
        """The values around 0, if they are unpinned, and their size."""
        middle, size = self._range(values)
        return (
            jnp.where(self.mdp.terminal, 0, values - middle) if self.mdp.episodic else values - middle
        ), size

    def _range(self, x: Array) -> tuple[Array, Array]:
        """The part of `x` that all states share, and the size of the rest."""
        above, below = maxima(*(self.mdp.without_dead(y, -jnp.inf) for y in (x, -x)))
        middle = jnp.where(self.unpinned, (above - below) / 2, 0)
        return middle, lax.max(above - middle, below + middle)

    def bound(self, spread: Array | float, rounding: Array, size: Array, gain: Array) -> Array:
        # Working out the offset and adding it takes fewer than ten roundings.
        assembly = 10 * unit_roundoff(self.mdp.dtype) * (size + jnp.abs(gain) * self.horizon)
        return ROUND_UP * (self.mdp.largest_discount * spread + rounding) * self.horizon + assembly

    def measure(
        self, old: Iterate, values: Array, size: Array, backed_up: Array, skipped: Array | float
    ) -> Iterate:
        """`old` already holds the new Q-values and policy."""
        mdp, q, roundoff = self.mdp, old.q, unit_roundoff(self.mdp.dtype)
        change = backed_up - values
        if self.margin is not None:
            change += jnp.where(mdp.terminal, 0, self.margin)
        (gain, spread), (q_sizes, choice_error) = self._range(change), self.choice.rounding(mdp, q, backed_up)
        q_size = magnitude(mdp.without_dead(q_sizes, 0))
        worst, others = (
            backup_error(mdp, size, q_size),
            choice_error * q_size + self.worst_reward_error + skipped,
        )
        rounding = worst + others

        # Many roundings mostly cancel, and add up to about the root of their number. Plain iteration gets that close.
        likely = jnp.sqrt(worst) * jnp.sqrt(1.5 * roundoff * lax.max(size, q_size))
        target = lax.min(_SETTLED_SHARE * worst, likely) + _SETTLED_SHARE * others
        if self.tol is not None:
            # Aiming a little under `tol` keeps the final bound from rounding to just over it.
            slack = 0.999 * (self.tol - self.bound(0.0, rounding, q_size, gain))
            target = lax.max(target, slack / self.horizon)
        if self.margin is not None:
            target = jnp.where(self.margin > 0, self.margin / 8, target)
        # Rounding can pile up over the horizon, and then iterates cycle or flip between tied actions for ever. A
        # residual above a thousandth of the values is real at any horizon.
        noise = rounding * jnp.minimum(self.horizon, 1e-3 / roundoff)
        return old._replace(
            values=values,
            backed_up=backed_up,
            gain=gain,
            residual=mdp.without_dead(change - gain, 0),
            spread=spread,
            target=target,
            rounding=rounding,
            stopped=(spread >= old.spread) & (spread <= noise),
        )
