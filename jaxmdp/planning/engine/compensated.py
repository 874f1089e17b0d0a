"""The backup that is as accurate in each state as that state's own inputs allow.

It keeps each value as two floats, and works on differences between a state and its successors. Its rounding
then scales with those differences and with the state's reward, whatever the values are worth here or elsewhere.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxmdp.arrays import magnitude, maxima, pick, two_sum, unit_roundoff
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.engine.centred import SETTLED_SHARE
from jaxmdp.planning.engine.choice import Choice, average
from jaxmdp.planning.engine.loop import Iterate
from jaxmdp.planning.linear.system import System, is_unpinned
from jaxmdp.planning.solution import Status

_MAX_SETBACKS = 8
# A value that shrinks this much in one step is mostly that step's error, and is better started again from 0.
_COLLAPSE = 1e-3


class Criterion:
    """What a criterion can change in the compensated backup. As it stands, this is the discounted one."""

    # Whether the residual settles at a constant other than 0.
    has_gain = False

    def resolution(self, mdp: MDP) -> float:
        """The share of a value below which a difference from it goes unresolved. Two remainders are this large."""
        return 2 * unit_roundoff(mdp.dtype)

    def improve(self, mdp: MDP, q: Array, policy: Array, best: Array, tolerance: Array) -> Array:
        """The next actions. One changes only for a gain that rounding cannot explain, so ties cannot flip."""
        return jnp.where(pick(q, best) - pick(q, policy) > tolerance, best, policy)

    def fault(self, mdp: MDP, choice: Choice, old: Iterate, new: Iterate) -> Array:
        """The `Status` of a model that has turned out to have no solution."""
        return jnp.int32(Status.CONVERGED)


def advantages(
    mdp: MDP, rewards: Array, values: Array, remainder: Array, resolution: float
) -> tuple[Array, Array]:
    """`Q - v` as `[S, A]`, and a bound on its rounding. A reward of `-inf` forbids its action."""
    change, distance = mdp.expect_change(values, remainder, resolution)
    allowed, forgone = mdp.allowed & (rewards > -jnp.inf), (mdp.complement * values)[:, None]
    sizes = jnp.abs(jnp.where(allowed, rewards, 0)) + jnp.abs(forgone)
    # Below this, a remainder would underflow.
    smallest = float(jnp.finfo(mdp.dtype).tiny) / unit_roundoff(mdp.dtype)
    errors = mdp.backup_error(distance, sizes) + smallest
    return jnp.where(allowed, rewards + mdp.discount * change - forgone, -jnp.inf), errors


@dataclasses.dataclass(frozen=True)
class Compensated:
    mdp: MDP
    choice: Choice
    criterion: Criterion
    rewards: Array
    floor: Array  # [S]: a residual that is small enough, whatever the rounding
    reduction: float  # the method's

    def first(self, values: Array, policy: Array | None) -> Iterate:
        """A `policy` is evaluated once before anything may improve on it."""
        remainder = jnp.zeros_like(values)
        q, errors = self._advantages(values, remainder)
        if policy is None:
            return self._measure(values, remainder, q, errors, self.choice.act(self.mdp, q))
        iterate = self._measure(values, remainder, q, errors, policy)
        return iterate._replace(spread=jnp.maximum(iterate.spread, 2 * iterate.target))

    def after(self, iterate: Iterate, correction: Array) -> Iterate:
        mdp, old = self.mdp, iterate.policy
        assert old is not None and iterate.remainder is not None
        values, remainder = add(iterate.values, iterate.remainder, correction)
        if not self.criterion.has_gain:
            # Otherwise a value of exactly 0 would be approached a few digits a step, down to underflow.
            collapsed = mdp.terminal | (jnp.abs(values) < _COLLAPSE * jnp.abs(iterate.values))
            values, remainder = jnp.where(collapsed, 0, values), jnp.where(collapsed, 0, remainder)
        q, errors = self._advantages(values, remainder)
        policy = self.choice.act(mdp, q)
        if self.choice.is_greedy:
            policy = self.criterion.improve(mdp, q, old, policy, self._tolerance(pick(errors, old)))
        same = (policy == old).all() if policy.ndim == 1 else (jnp.abs(policy - old) < 1e-3).all()
        new = self._measure(values, remainder, q, errors, policy)
        setback = iterate.same_policy & (new.spread >= self.reduction * iterate.spread)
        setbacks = jnp.where(same, iterate.setbacks + setback.astype(jnp.int32), 0)
        fault = self.criterion.fault(mdp, self.choice, iterate, new)
        stopped = (setbacks >= _MAX_SETBACKS) | (fault != Status.CONVERGED)
        return new._replace(stopped=stopped, same_policy=same, setbacks=setbacks, fault=fault)

    def system(self, iterate: Iterate) -> System:
        assert iterate.policy is not None
        return System.of(self.mdp, iterate.policy, False, has_rare_exits=True)

    def _advantages(self, values: Array, remainder: Array) -> tuple[Array, Array]:
        return advantages(self.mdp, self.rewards, values, remainder, self.criterion.resolution(self.mdp))

    def _tolerance(self, rounding: Array) -> Array:
        return jnp.maximum(SETTLED_SHARE * rounding, self.floor)

    def _measure(self, values: Array, remainder: Array, q: Array, errors: Array, policy: Array) -> Iterate:
        mdp, following = self.mdp, Choice(policy, self.choice.temperature)
        backed_up = following.values(mdp, jnp.where(q > -jnp.inf, q, 0))
        q_sizes, choice_error = following.rounding(mdp, q, backed_up)
        rounding = average(mdp, policy, errors) + choice_error * q_sizes
        tolerance, gain = self._tolerance(rounding), jnp.zeros((), mdp.dtype)
        if self.criterion.has_gain:
            # The states with the least rounding have the most say.
            above, below = maxima(backed_up - tolerance, -backed_up - tolerance)
            gain = jnp.where(is_unpinned(mdp), above / 2 - below / 2, 0)
        distance = jnp.abs(backed_up - gain)
        unsettled = ~(distance <= tolerance)
        spread = magnitude(jnp.where(unsettled, distance, 0))
        # Left in, the noise of the largest states would drown what the smallest still lack.
        residual = jnp.where(distance <= tolerance / 2, 0, backed_up - gain)
        smallest = jnp.where(unsettled, tolerance, tolerance.max()).min()
        return Iterate(
            values=values,
            q=q,
            backed_up=backed_up,
            gain=gain,
            residual=residual,
            spread=spread,
            target=jnp.maximum(smallest / 2, unit_roundoff(mdp.dtype) * spread),
            rounding=rounding,
            stopped=jnp.bool_(False),
            remainder=remainder,
            errors=errors,
            policy=policy,
            same_policy=jnp.bool_(self.choice.policy is not None),
            setbacks=jnp.int32(0),
            fault=jnp.int32(Status.CONVERGED),
        )


def add(values: Array, remainder: Array, amount: Array) -> tuple[Array, Array]:
    """A sum that is kept as two floats."""
    values, lost = two_sum(values, amount)
    return two_sum(values, remainder + lost)
