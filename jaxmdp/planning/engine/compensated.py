"""The backup that is as accurate in each state as that state's own inputs allow.

It keeps each value as two floats, and works on differences between a state and its successors. Its rounding
then scales with those differences and with the state's reward, whatever the values are worth here or elsewhere.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.floats import two_sum, unit_roundoff
from jaxmdp._core.indexing import pick
from jaxmdp._core.reductions import magnitude, row_argmax
from jaxmdp._core.xla import maxima
from jaxmdp.models.chain import average
from jaxmdp.models.graph import can_end
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import backup_error, expect_change, reward_error
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.loop import Iterate
from jaxmdp.planning.engine.outcome import first_of
from jaxmdp.planning.solution import Status

# A bound is the value of a model that gains or loses this many of its own roundings in each step. One covers the
# rounding, and the other a residual and a slightly better action.
MARGIN = 2.0
# Each setback doubles the tolerance, up to a point, and the last ends the solve.
_FORGIVEN_SETBACKS, _MAX_SETBACKS = 3, 8
# The roundings of a correction that may be wrong, a linear solve's included.
_CORRECTION_NOISE = 32


class Fine(NamedTuple):
    """The part of an iterate that only this backup keeps."""

    remainder: Array  # [S]: what rounding took from the values
    reluctance: Array  # [S]: how many tolerances an action must gain to be taken
    setbacks: Array  # the steps that kept this policy and gained too little
    above: Array  # the most that an exact backup can raise a value
    below: Array  # the most that the policy's exact backup can lower one
    damping: Array  # of the next linear system
    fault: Array  # a `Status`

    @classmethod
    def start(cls, mdp: MDP, damping: Array | None) -> "Fine":
        zero, zeros = jnp.zeros((), mdp.dtype), jnp.zeros(mdp.num_states, mdp.dtype)
        return cls(
            zeros, zeros + 1, jnp.int32(0), zero, zero, zero if damping is None else damping, first_of()
        )


def rewards_and_worth(mdp: MDP, values: Array) -> tuple[Array, Array]:
    """Counted as the values of their states, prizes leave every move free, and no reward that a value must cancel."""
    return (mdp.rewards, values) if mdp.prizes is None else (jnp.zeros_like(mdp.rewards), values + mdp.prizes)


def advantages(mdp: MDP, values: Array, remainder: Array, resolution: float = 0) -> tuple[Array, Array]:
    """`Q - v` as `[S, A]`, and a bound on its rounding. `reward_error` comes on top.

    The bound counts a move as at least the share `resolution` of its state's value.
    """
    roundoff, (rewards, worth) = unit_roundoff(mdp.dtype), rewards_and_worth(mdp, values)
    # Two remainders are this share of a value, so a smaller difference from it goes unresolved.
    change, distance = expect_change(mdp, worth, remainder, max(resolution, 2 * roundoff))
    forgone = mdp.complements * values[:, None]
    # Below this, a remainder would underflow.
    smallest = float(jnp.finfo(mdp.dtype).tiny) / roundoff
    errors = backup_error(mdp, mdp.discounts * distance, jnp.abs(rewards) + jnp.abs(forgone)) + smallest
    return jnp.where(mdp.allowed, rewards + mdp.discounts * change - forgone, -jnp.inf), errors


@dataclasses.dataclass(frozen=True)
class Compensated:
    mdp: MDP
    choice: Choice
    has_gain: bool  # whether the residual settles at a constant other than 0
    must_end: bool  # whether only the policies that end count
    floor: Array  # a residual that is small enough, whatever the rounding
    side: Array  # 1 to bound the values from above, -1 from below, and 0 for the values themselves
    improves: Array  # whether the policy may change

    def after(self, old: Iterate, correction: Array) -> tuple[Iterate, Array, Array]:
        """It also gives the most that an exact backup can raise each value, and the least that the policy's can."""
        mdp, fine = self.mdp, old.fine
        noise = _CORRECTION_NOISE * unit_roundoff(mdp.dtype) * jnp.abs(correction)
        values, remainder = add(old.values, fine.remainder, correction)
        if self.has_gain:
            # Any constant may be taken out. This one keeps the values small where the rewards are.
            anchor = mdp.without_dead(
                average(mdp, self.choice.policy_or(old.policy), jnp.abs(mdp.rewards)), jnp.inf
            ).argmin()
            values, remainder = add(values, remainder, jnp.where(mdp.is_unpinned, -values[anchor], 0))
        # Otherwise a value of exactly 0 would be approached a few digits a step, down to underflow.
        vanished = mdp.terminal if self.has_gain else mdp.terminal | (jnp.abs(values) < noise)
        values, remainder = jnp.where(vanished, 0, values), jnp.where(vanished, 0, remainder)

        q, errors = advantages(mdp, values, remainder)
        doubt = errors + reward_error(mdp)[:, None]
        new = old._replace(values=values, q=q + self.side * MARGIN * (doubt + self.floor))
        new, postponed = self._choose(new, errors, noise.max())
        new, lowest = self._measure(new, errors, postponed)
        best = self.choice.values(mdp, q + doubt)
        sizes, choice_error = self.choice.rounding(mdp, q, best)
        highest = best + jnp.where(mdp.terminal, 0, choice_error * sizes) if choice_error else best
        above, below = maxima(*(mdp.without_dead(x, -jnp.inf) for x in (highest, -lowest)))

        reduction = 1 if self.has_gain else 1 / 2
        setback = old.same_policy & ~old.pending & (new.spread >= reduction * old.spread)
        setbacks = lax.select(new.same_policy, fine.setbacks + setback.astype(jnp.int32), jnp.int32(0))
        if not self.has_gain:
            # An upper bound that holds is done.
            new = new._replace(spread=jnp.where((self.side > 0) & (above <= 0), 0, new.spread))
        fine = new.fine._replace(remainder=remainder, setbacks=setbacks, above=above, below=below)
        stopped = (setbacks >= _MAX_SETBACKS) | (fine.fault > Status.CONVERGED)
        return new._replace(stopped=stopped, fine=fine), highest, lowest

    def _tolerance(self, iterate: Iterate, rounding: Array) -> Array:
        leniency = (1 << jnp.minimum(iterate.fine.setbacks, _FORGIVEN_SETBACKS)).astype(rounding.dtype)
        return jnp.maximum(leniency / 2 * rounding, self.floor)

    def _choose(self, iterate: Iterate, errors: Array, noise: Array) -> tuple[Iterate, Array]:
        """Sets the next policy, and says whether a change that may be needed was put off."""
        mdp, q, old, reluctance = self.mdp, iterate.q, iterate.policy, iterate.fine.reluctance
        if self.choice.policy is not None:
            return iterate._replace(same_policy=jnp.bool_(True)), jnp.bool_(False)
        if not self.choice.is_greedy:
            best = jnp.where(self.improves & ~iterate.pending, self.choice.act(mdp, q), old)
            # A soft policy never repeats exactly.
            same = (jnp.abs(best - old) < 1e-3).all()
            # A soft policy finds a loop that gains by making its episodes ever longer, until no chance to end is left.
            fault = first_of((self.must_end and ~can_end(mdp, best).all(), Status.UNBOUNDED))
            iterate = iterate._replace(policy=best, same_policy=same, fine=iterate.fine._replace(fault=fault))
            return iterate, self.improves & iterate.pending

        # An action must gain more than its own rounding. One that rarely moves has little, and little to gain.
        tolerances = self._tolerance(iterate, errors)
        sure = q - reluctance[:, None] * tolerances
        own, best = pick(q, old), row_argmax(sure)
        own = own if self.has_gain else jnp.where(jnp.abs(own) <= pick(tolerances, old), 0, own)
        gains = jnp.where(mdp.terminal | ~self.improves, 0, pick(sure, best) - own)
        # A gain that the last correction's error could explain gets another look after the next. Once shortcuts
        # have failed, every gain waits until the policy has been evaluated in full.
        unsettled = magnitude(jnp.where(mdp.terminal, 0, own))
        too_early = (
            iterate.pending if self.has_gain else iterate.pending | (iterate.cautious & (unsettled > 0))
        )
        noise = jnp.where(too_early, jnp.inf, noise)
        # After a partial evaluation, a gain may be nothing but the residual, and lead to an endless episode.
        policy, fault = (
            jnp.where(gains > (lax.max(noise, unsettled) if self.must_end else noise), best, old),
            iterate.fine.fault,
        )
        if self.must_end:
            ends = when((policy != old).any(), lambda _: can_end(mdp, policy), jnp.ones(len(old), bool))
            policy = jnp.where(ends, policy, old)
            # A cycle has closed in which no action loses, although each pays for its rounding, and one gains.
            gains_for_ever = ~ends.all() & (unsettled == 0) & (iterate.fine.setbacks <= 1) & (self.side < 0)
            fault = jnp.where(gains_for_ever, Status.UNBOUNDED.value, fault)
        # Rounding also piles up over the horizon, and can fake a gain again and again between tied actions. A
        # gain above a hundredth of the state's own numbers is real at any horizon.
        may_be_tie = gains < pick(tolerances, best) * jnp.minimum(
            8 / mdp.complement, 1e-2 / unit_roundoff(mdp.dtype)
        )
        iterate = iterate._replace(
            policy=policy,
            same_policy=(policy == old).all() & ~(iterate.pending & self.improves),
            fine=iterate.fine._replace(
                reluctance=jnp.where((policy != old) & may_be_tie, 2 * reluctance, reluctance), fault=fault
            ),
        )
        return iterate, ((gains > 0) & (gains <= noise)).any()

    def _measure(self, iterate: Iterate, errors: Array, postponed: Array) -> tuple[Iterate, Array]:
        policy = self.choice.policy_or(iterate.policy)
        mdp, q, following = self.mdp, iterate.q, Choice(policy, self.choice.temperature)
        backed_up, rounding = following.values(mdp, q), average(mdp, policy, errors)
        q_sizes, choice_error = following.rounding(mdp, q, backed_up)
        if choice_error:
            mixing = jnp.where(mdp.terminal, 0, choice_error * q_sizes)
            backed_up, rounding = backed_up + self.side * MARGIN * mixing, rounding + mixing
        doubt = rounding + reward_error(mdp)
        lowest = jnp.where(mdp.terminal, 0, backed_up - self.side * MARGIN * (doubt + self.floor) - doubt)
        tolerance, gain = self._tolerance(iterate, rounding), iterate.gain
        if self.has_gain:
            # The states with the least rounding have the most say.
            above, below = maxima(
                *(mdp.without_dead(x - tolerance, -jnp.inf) for x in (backed_up, -backed_up))
            )
            gain = jnp.where(mdp.is_unpinned, above / 2 - below / 2, 0)
        residual = mdp.without_dead(backed_up - gain, 0) if self.has_gain else backed_up
        distance = jnp.abs(residual)
        settled = distance <= tolerance
        spread, least = maxima(jnp.where(settled, 0, distance), jnp.where(settled, -jnp.inf, -tolerance))
        target = lax.max(-least / 2, unit_roundoff(mdp.dtype) * spread)
        return iterate._replace(
            backed_up=backed_up,
            gain=gain,
            # Left in, the noise of the largest states would drown what the smallest still lack.
            residual=jnp.where((distance <= tolerance / 2) | (spread == 0), 0, residual),
            # A change that was put off gets another look, even if there is nothing to correct.
            spread=jnp.where(postponed & (spread == 0), jnp.finfo(mdp.dtype).tiny, spread),
            target=jnp.where(spread > 0, target, 0),
        ), lowest


def add(values: Array, remainder: Array, amount: Array) -> tuple[Array, Array]:
    """A sum that is kept as two floats."""
    values, lost = two_sum(values, amount)
    return two_sum(values, remainder + lost)
