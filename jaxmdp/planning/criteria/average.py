"""The long-run reward for each step.

Every state's best gain lies between the least and the greatest entry of `Tv - v`, whatever `v` is. A correction
evaluates the policy with a small chance to end. That is an implicit step of value iteration, so it converges on
periodic models, and no policy makes it singular.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.batching import when
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.reductions import magnitude
from jaxmdp._core.xla import maxima
from jaxmdp.models.chain import average
from jaxmdp.models.graph import can_reach
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.bellman import backup
from jaxmdp.planning.criteria.discounted import Search, Side, plain_outcome
from jaxmdp.planning.criteria.undiscounted import Undiscounted
from jaxmdp.planning.engine.centred import ROUND_UP, Centred
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.compensated import Compensated
from jaxmdp.planning.engine.loop import Iterate, Tally
from jaxmdp.planning.engine.outcome import UNREFINED, Outcome, first_of, judge
from jaxmdp.planning.linear.direct import SOMETIMES_DIRECT
from jaxmdp.planning.solution import Status


@dataclasses.dataclass(frozen=True)
class Average(Undiscounted):
    has_gain = True

    def horizon(self, mdp: MDP) -> Array:
        return jnp.ones((), mdp.dtype)

    def searched(self, plain: Centred, found: Iterate, tally: Tally) -> Search:
        mdp, gain = plain.mdp, found.gain
        bound = plain.bound(found.spread, found.rounding, 0 * gain, gain)
        is_met = (bound <= _good_enough(mdp, plain.tol, gain)) & (found.settled | (plain.tol is not None))
        is_cut_short = ~found.settled & ~found.stopped & jnp.isfinite(bound)
        status = first_of(
            (is_met, Status.CONVERGED), (is_cut_short, Status.ITERATION_LIMIT), (True, UNREFINED)
        )
        outcome = plain_outcome(plain, found, tally, gain, jnp.full_like(found.values, bound), status)
        values = jnp.where(mdp.terminal, 0, outcome.values - gain)
        return Search(
            outcome._replace(values=values, q=outcome.q - gain), found.values, 0 * gain, plain.horizon
        )

    def floor(self, mdp: MDP, tol: Array | None) -> Array:
        rewards = jnp.abs(mdp.rewards)
        # Where nothing is earned, the residual has no rounding to stop at.
        floor = unit_roundoff(mdp.dtype) ** 2 * jnp.where(rewards > 0, rewards, rewards.max()).min()
        # The bound pays for the residual, and for an action that is nearly as good.
        return floor if tol is None else jnp.maximum(floor, tol / 4)

    def refinement_start(self, mdp: MDP, choice: Choice, search: Search, start: Iterate) -> Iterate:
        values = search.outcome.values
        start = super().refinement_start(mdp, choice, search, start)
        return start._replace(values=jnp.where(jnp.isfinite(values).all(), values, 0))

    def after(self, compensated: Compensated, old: Iterate, correction: Array) -> Iterate:
        (new, highest, lowest), mdp, choice = (
            compensated.after(old, correction),
            compensated.mdp,
            compensated.choice,
        )

        def look_for_classes(_: Array) -> Array:
            """Whether some states can never leave the low residuals, while the policy stays among the high."""
            above, below = maxima(*(mdp.without_dead(x, -jnp.inf) for x in (lowest, -highest)))
            middle = above / 2 - below / 2
            high, low = mdp.without_dead(lowest > middle, False), mdp.without_dead(highest < middle, False)
            escapes, falls = (
                can_reach(mdp, choice.policy, ~low),
                can_reach(mdp, choice.policy_or(new.policy), ~high),
            )
            return (low & ~escapes).any() & (high & ~falls).any()

        is_slow = ~old.pending & (new.spread > old.spread / 10)
        differ = when(is_slow, look_for_classes, jnp.bool_(False))
        # What holds back a policy that stays is the damping. Elimination can do with far less of it.
        roundoff, damping = unit_roundoff(mdp.dtype), new.fine.damping
        if mdp.num_states <= SOMETIMES_DIRECT:
            damping = jnp.where(
                is_slow & new.same_policy, jnp.maximum(damping * roundoff**0.25, 1e4 * roundoff**2), damping
            )
        fine = new.fine._replace(damping=damping, fault=first_of((differ, Status.GAINS_DIFFER)))
        return new._replace(fine=fine, stopped=new.stopped | differ)

    def needs_next_side(self, mdp: MDP, choice: Choice, tol: Array | None, side: Side, turn: Array) -> Array:
        bound = jnp.maximum(side.above - side.gain, side.gain + side.below)
        return (
            (side.settled | (turn > 0))
            & (side.fault == Status.CONVERGED)
            & (bound > _good_enough(mdp, tol, side.gain))
        )

    def conclude(
        self, mdp: MDP, choice: Choice, tol: Array | None, sides: tuple[Side, ...], limit: Array
    ) -> Outcome:
        (centre, lower, upper), roundoff, origin = sides, unit_roundoff(mdp.dtype), first_state(mdp)
        above, below, gain = (
            jnp.fmin(centre.above, upper.above),
            jnp.fmin(centre.below, lower.below),
            centre.gain,
        )
        bound = ROUND_UP * jnp.maximum(above - gain, gain + below) + 4 * roundoff * jnp.abs(gain)
        bias = (centre.values - centre.values[origin]) + (centre.remainder - centre.remainder[origin])
        values = jnp.where(mdp.is_unpinned, bias, centre.values)
        outcome = Outcome(
            values=values,
            q=backup(mdp, values) - gain,
            offset=gain,
            decision=centre.decision,
            bounds=jnp.full_like(values, bound),
            status=centre.fault,
            iterations=centre.iterations,
            by_state=jnp.bool_(False),
        )
        # Rewards that cancel can leave a gain near 0, whose bound is then their rounding.
        earned = average(mdp, outcome.policy(mdp, choice), jnp.abs(mdp.rewards))
        size = jnp.maximum(jnp.abs(gain), 10_000 * roundoff * magnitude(earned + mdp.cancellation))
        status = judge(
            bound, jnp.where(jnp.isfinite(bound), size, jnp.inf), tol, centre.settled, centre.stopped
        )
        return outcome._replace(
            status=first_of((centre.fault != Status.CONVERGED, centre.fault), (True, status))
        )


def _good_enough(mdp: MDP, tol: Array | None, gain: Array) -> Array:
    """Without a `tol`, a bound is worth tightening if it leaves the gain under half its digits."""
    return 0.4 * unit_roundoff(mdp.dtype) ** 0.5 * jnp.abs(gain) if tol is None else tol


def first_state(mdp: MDP) -> Array:
    """The state whose bias is 0."""
    return mdp.without_dead(jnp.arange(mdp.num_states, dtype=jnp.int32), mdp.num_states - 1).min()
