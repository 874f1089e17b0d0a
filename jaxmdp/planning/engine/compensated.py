"""The backup that is as accurate in each state as that state's own inputs allow.

It keeps each value as two floats, and works on differences between a state and its successors. Its rounding
then scales with those differences and with the state's reward, whatever the values are worth here or elsewhere.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.floats import two_sum, unit_roundoff
from jaxmdp._core.indexing import pick
from jaxmdp._core.reductions import row_argmax
from jaxmdp._core.xla import maxima
from jaxmdp.models.chain import average
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import backup_error, expect_change
from jaxmdp.planning.bellman import mask_forbidden
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.loop import Iterate
from jaxmdp.planning.linear.direct import ALWAYS_DIRECT
from jaxmdp.planning.linear.system import System, is_unpinned
from jaxmdp.planning.solution import Status

# Each setback doubles the tolerance, up to a point, and the last ends the solve.
_FORGIVEN_SETBACKS, _MAX_SETBACKS = 3, 8
# The roundings of a correction that may be wrong, a linear solve's included.
_CORRECTION_NOISE = 32


class Criterion:
    """What a criterion can change in the compensated backup. As it stands, this is the discounted one."""

    # Whether the residual settles at a constant other than 0.
    has_gain = False
    # A step that keeps the policy and leaves this share of the spread is a setback.
    reduction = 1 / 2

    def has_rare_exits(self, mdp: MDP) -> bool:
        """A discount is an exit, so only a small system, where it costs nothing, needs to allow for rarer ones."""
        return mdp.num_states <= ALWAYS_DIRECT

    def resolution(self, mdp: MDP) -> float:
        """The share of a value below which a difference from it goes unresolved. Two remainders are this large."""
        return 2 * unit_roundoff(mdp.dtype)

    def improve(
        self, mdp: MDP, policy: Array, best: Array, gains: Array, tolerance: Array, spread: Array
    ) -> Array:
        """The next actions, given what the best gain beyond their `tolerance`, and the policy's own residual."""
        return jnp.where(gains > 0, best, policy)

    def fault(self, mdp: MDP, choice: Choice, old: Iterate, new: Iterate) -> Array:
        """The `Status` of a model that has turned out to have no solution."""
        return jnp.int32(Status.CONVERGED)


def advantages(
    mdp: MDP, rewards: Array, values: Array, remainder: Array, resolution: float
) -> tuple[Array, Array]:
    """`Q - v` as `[S, A]`, and a bound on its rounding. A reward of `-inf` forbids its action."""
    change, distance = expect_change(mdp, values, remainder, resolution)
    allowed, forgone = mdp.allowed & (rewards > -jnp.inf), mdp.complements * values[:, None]
    sizes = jnp.abs(jnp.where(allowed, rewards, 0)) + jnp.abs(forgone)
    # Below this, a remainder would underflow.
    smallest = float(jnp.finfo(mdp.dtype).tiny) / unit_roundoff(mdp.dtype)
    errors = backup_error(mdp, mdp.discounts * distance, sizes) + smallest
    return jnp.where(allowed, rewards + mdp.discounts * change - forgone, -jnp.inf), errors


@dataclasses.dataclass(frozen=True)
class Compensated:
    mdp: MDP
    choice: Choice
    criterion: Criterion
    rewards: Array
    floor: Array  # [S]: a residual that is small enough, whatever the rounding
    surcharge: Array  # the multiple of its own rounding that each pair earns on top of its reward
    policy: Array | None  # the first to evaluate, if not the greedy one

    def first(self, values: Array) -> Iterate:
        """A placeholder, which the loop backs up before its first step. So the backup is compiled only once."""
        mdp, zero, no = self.mdp, jnp.zeros((), values.dtype), jnp.bool_(False)
        vector, table = jnp.zeros_like(values), jnp.zeros(mdp.allowed.shape, values.dtype)
        policy = self.choice.act(mdp, mask_forbidden(mdp, table)) if self.policy is None else self.policy
        return Iterate(
            values=values,
            q=table,
            backed_up=vector,
            gain=zero,
            residual=vector,
            spread=zero,
            target=zero,
            rounding=vector,
            stopped=no,
            remainder=vector,
            errors=table,
            policy=policy,
            same_policy=no,
            setbacks=jnp.int32(0),
            reluctance=vector + 1,
            fault=jnp.int32(Status.CONVERGED),
            pending=~no,
        )

    def system(self, iterate: Iterate) -> System:
        return System.of(self.mdp, iterate.policy, False, self.criterion.has_rare_exits(self.mdp))

    def after(self, old: Iterate, correction: Array) -> Iterate:
        mdp, noise = self.mdp, _CORRECTION_NOISE * unit_roundoff(self.mdp.dtype) * jnp.abs(correction)
        values, remainder = add(old.values, old.remainder, correction)
        if self.criterion.has_gain:
            # Any constant may be taken out. This one keeps the values small where the rewards are.
            anchor = average(mdp, old.policy, jnp.abs(self.rewards)).argmin()
            values, remainder = add(values, remainder, jnp.where(is_unpinned(mdp), -values[anchor], 0))
        else:
            # Otherwise a value of exactly 0 would be approached a few digits a step, down to underflow.
            vanished = mdp.terminal | (jnp.abs(values) < noise)
            values, remainder = jnp.where(vanished, 0, values), jnp.where(vanished, 0, remainder)
        q, errors = advantages(mdp, self.rewards, values, remainder, self.criterion.resolution(mdp))
        new = old._replace(values=values, remainder=remainder, q=q + self.surcharge * errors, errors=errors)
        new, postponed = self._choose(new, noise.max())
        new = self._measure(new, postponed)

        setback = old.same_policy & ~old.pending & (new.spread >= self.criterion.reduction * old.spread)
        setbacks = jnp.where(new.same_policy, old.setbacks + setback.astype(jnp.int32), 0)
        fault = self.criterion.fault(mdp, self.choice, old, new)
        stopped = (setbacks >= _MAX_SETBACKS) | (fault > Status.CONVERGED)
        return new._replace(stopped=stopped, setbacks=setbacks, fault=fault, pending=jnp.bool_(False))

    def _tolerance(self, iterate: Iterate, rounding: Array, floor: Array) -> Array:
        leniency = (1 << jnp.minimum(iterate.setbacks, _FORGIVEN_SETBACKS)).astype(rounding.dtype)
        return jnp.maximum(leniency / 2 * rounding, floor)

    def _choose(self, iterate: Iterate, noise: Array) -> tuple[Iterate, Array]:
        """Sets the next policy, and says whether a change that may be needed was put off."""
        mdp, q, old = self.mdp, iterate.q, iterate.policy
        unevaluated = iterate.pending & (self.policy is not None)
        if self.choice.policy is not None:
            return iterate._replace(same_policy=jnp.bool_(True)), jnp.bool_(False)
        if not self.choice.is_greedy:
            best = self.choice.act(mdp, q)
            # A soft policy never repeats exactly.
            same = (jnp.abs(best - old) < 1e-3).all()
            return iterate._replace(policy=jnp.where(unevaluated, old, best), same_policy=same), unevaluated

        # An action must gain more than its own rounding. One that rarely moves has little, and little to gain.
        tolerances = self._tolerance(iterate, iterate.errors, self.floor[:, None])
        sure = q - iterate.reluctance[:, None] * tolerances
        own, own_tolerance = pick(q, old), pick(tolerances, old)
        own = own if self.criterion.has_gain else jnp.where(jnp.abs(own) <= own_tolerance, 0, own)
        best = row_argmax(sure)
        gains, tolerance = jnp.where(mdp.terminal, 0, pick(sure, best) - own), pick(tolerances, best)
        unsettled = jnp.where(mdp.terminal, 0, jnp.abs(own)).max()
        # A gain that the last correction's error could explain gets another look after the next. Once shortcuts
        # have failed, every gain waits until the policy has been evaluated in full.
        too_early = iterate.cautious & (unsettled > 0) & (not self.criterion.has_gain)
        noise = jnp.where(unevaluated | too_early, jnp.inf, noise)
        policy = self.criterion.improve(
            mdp, old, best, jnp.where(gains > noise, gains, 0), tolerance, unsettled
        )
        # Rounding also piles up over the horizon, and can fake a gain again and again between tied actions. A
        # gain above a hundredth of the state's own numbers is real at any horizon.
        may_be_tie = gains < tolerance * jnp.minimum(8 / mdp.complement, 1e-2 / unit_roundoff(mdp.dtype))
        iterate = iterate._replace(
            policy=policy,
            same_policy=(policy == old).all() & ~iterate.pending,
            reluctance=jnp.where((policy != old) & may_be_tie, 2 * iterate.reluctance, iterate.reluctance),
        )
        return iterate, ((gains > 0) & (gains <= noise)).any()

    def _measure(self, iterate: Iterate, postponed: Array) -> Iterate:
        mdp, q, following = self.mdp, iterate.q, Choice(iterate.policy, self.choice.temperature)
        backed_up = following.values(mdp, q)
        q_sizes, choice_error = following.rounding(mdp, q, backed_up)
        rounding = average(mdp, iterate.policy, iterate.errors) + choice_error * q_sizes
        tolerance, gain = self._tolerance(iterate, rounding, self.floor), iterate.gain
        if self.criterion.has_gain:
            # The states with the least rounding have the most say.
            above, below = maxima(backed_up - tolerance, -backed_up - tolerance)
            gain = jnp.where(is_unpinned(mdp), above / 2 - below / 2, 0)
        distance = jnp.abs(backed_up - gain)
        settled = distance <= tolerance
        spread, least = maxima(jnp.where(settled, 0, distance), jnp.where(settled, -jnp.inf, -tolerance))
        target = jnp.where(spread > 0, jnp.maximum(-least / 2, unit_roundoff(mdp.dtype) * spread), 0)
        return iterate._replace(
            backed_up=backed_up,
            gain=gain,
            # Left in, the noise of the largest states would drown what the smallest still lack.
            residual=jnp.where((distance <= tolerance / 2) | (spread == 0), 0, backed_up - gain),
            # A change that was put off gets another look, even if there is nothing to correct.
            spread=jnp.where(postponed & (spread == 0), jnp.finfo(mdp.dtype).tiny, spread),
            target=target,
            rounding=rounding,
        )


def add(values: Array, remainder: Array, amount: Array) -> tuple[Array, Array]:
    """A sum that is kept as two floats."""
    values, lost = two_sum(values, amount)
    return two_sum(values, remainder + lost)
