"""What a criterion tells the turns of a solve. As it stands, this is the discounted one, and the others amend it."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.batching import repeat, when
from jaxmdp._core.reductions import magnitude
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.bellman import backup
from jaxmdp.planning.engine.centred import ROUND_UP, Centred
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.compensated import Compensated, add
from jaxmdp.planning.engine.loop import Iterate, Patience, Tally
from jaxmdp.planning.engine.methods import Method
from jaxmdp.planning.engine.outcome import LOOSE_BOUND, UNREFINED, Outcome, Solved, decide, judge
from jaxmdp.planning.linear.direct import ALWAYS_DIRECT
from jaxmdp.planning.linear.system import System
from jaxmdp.planning.solution import Status

# Values count as of one size if the largest rounding is at most this many times what any state meets by itself
# within a few steps.
_ONE_SIZE, _FEW_STEPS = 16, 4


class Search(NamedTuple):
    """What the plain turns have found."""

    outcome: Outcome
    values: Array  # before the last backup
    margin: Array  # for the next turn to earn, or 0
    horizon: Array  # for the next search to aim by

    @classmethod
    def blank(cls, start: Iterate, choice: Choice, horizon: Array, iterations: Array) -> "Search":
        decision, zeros = decide(choice, start.q, start.policy), start.residual
        outcome = Outcome(
            zeros, start.q, start.gain, decision, zeros, jnp.int32(0), iterations, start.stopped
        )
        return cls(outcome, zeros, start.gain, horizon)


class Side(NamedTuple):
    """What a compensated turn has found: the values as two floats, or a bound on them."""

    values: Array
    remainder: Array
    above: Array
    below: Array
    gain: Array
    decision: Array | None
    spread: Array
    settled: Array
    stopped: Array
    fault: Array
    iterations: Array
    history: Array | None

    @classmethod
    def of(cls, choice: Choice, found: Iterate, tally: Tally) -> "Side":
        fine, decision = found.fine, decide(choice, found.q, found.policy)
        state = found.spread, found.settled, found.stopped, fine.fault, tally.iterations, tally.history
        return cls(found.values, fine.remainder, fine.above, fine.below, found.gain, decision, *state)

    def minus(self, other: "Side") -> Array:
        return (self.values - other.values) + (self.remainder - other.remainder)

    def mirrored(self, lower: "Side") -> tuple[Array, Array]:
        """As far above these values as the lower bound lies below them."""
        return add(self.values, self.remainder, self.minus(lower))


@dataclasses.dataclass(frozen=True)
class Criterion:
    # Whether the residual settles at a constant other than 0.
    has_gain: ClassVar[bool] = False
    # Whether only the policies that end count.
    must_end: ClassVar[bool] = False

    def is_unpinned(self, mdp: MDP) -> Array | bool:
        return mdp.is_unpinned

    def horizon(self, mdp: MDP) -> Array:
        """The steps over which a residual adds up in the answer."""
        return 1 / mdp.complement

    def damping(self, mdp: MDP) -> Array | None:
        """The chance to end that each step of a search's linear systems is lent."""
        return None

    def has_rare_exits(self, mdp: MDP) -> bool:
        """A discount is an exit, so only a small system, where it costs nothing, needs to allow for rarer ones."""
        return mdp.num_states <= ALWAYS_DIRECT

    # The plain turns.

    def plain_turns(self, tol: Array | None) -> int:
        return 1

    def search_start(
        self, mdp: MDP, choice: Choice, method: Method, start: Iterate, is_given: bool
    ) -> tuple[Iterate, Array | bool]:
        """It also says whether a search is worth making. `is_given` says that the user chose the values."""
        return start, True

    def patience(self, mdp: MDP, method: Method, usual: Patience, is_plain: Any, is_margin: Any) -> Patience:
        return usual

    def searched(self, plain: Centred, found: Iterate, tally: Tally) -> Search:
        mdp, choice = plain.mdp, plain.choice
        offset = mdp.largest_discount * found.gain * plain.horizon
        centred_sizes = mdp.without_dead(choice.rounding(mdp, found.q, found.backed_up)[0], 0)
        largest = magnitude(centred_sizes + mdp.cancellation)
        bound = plain.bound(found.spread, found.rounding, magnitude(centred_sizes), found.gain)
        # Where Q-values or rewards cancel, a value is as uncertain as its parts are large.
        sizes = choice.rounding(mdp, found.q + offset, found.backed_up + offset)[0] + mdp.cancellation
        size = jnp.where(jnp.isfinite(bound), magnitude(mdp.without_dead(sizes, 0)), jnp.inf)
        status = judge(bound, size, plain.tol, found.settled, found.stopped)
        unrefined, converged = status == Status.PRECISION_LIMIT, status == Status.CONVERGED
        outcome = plain_outcome(plain, found, tally, offset, jnp.where(mdp.terminal, 0, bound), status)
        if plain.tol is None:
            mixed = _has_small_states(mdp, choice, outcome, sizes, largest / _ONE_SIZE, converged)
            unrefined |= converged & (mixed | (bound > LOOSE_BOUND * size + 1e-20))
        outcome = outcome._replace(status=jnp.where(unrefined, UNREFINED, status))
        return Search(outcome, found.values, jnp.zeros_like(bound), plain.horizon)

    def after_plain(
        self, plain: Centred, earlier: Search, found: Iterate, tally: Tally, is_margin: Any
    ) -> tuple[Search, Any]:
        """It also says whether the next plain turn is wanted."""
        return self.searched(plain, found, tally), False

    # The compensated turns.

    def sides(self, choice: Choice) -> tuple[int, ...]:
        """The first finds the policy, the second keeps it, and the third may improve on it."""
        return 0, -1, 1

    def floor(self, mdp: MDP, tol: Array | None) -> Array:
        """A residual that is small enough. A bound pays for it, for the margin and for an action nearly as good."""
        return jnp.zeros((), mdp.dtype) if tol is None else tol * mdp.complement / 8

    def refinement_start(self, mdp: MDP, choice: Choice, search: Search, start: Iterate) -> Iterate:
        """`start` is pending if the refinement is wanted."""
        rough = search.outcome
        policy = rough.policy(mdp, choice) if choice.policy is None else None
        return start._replace(values=rough.values + rough.offset, policy=policy)

    def after(self, compensated: Compensated, old: Iterate, correction: Array) -> Iterate:
        return compensated.after(old, correction)[0]

    def needs_next_side(self, mdp: MDP, choice: Choice, tol: Array | None, side: Side, turn: Array) -> Array:
        is_sound = (side.fault == Status.CONVERGED) & jnp.isfinite(side.spread)
        if tol is None:
            return is_sound
        return is_sound & ~(jnp.maximum(side.above, side.below) < tol * mdp.complement / 2)

    def conclude(
        self, mdp: MDP, choice: Choice, tol: Array | None, sides: tuple[Side, ...], limit: Array
    ) -> Outcome:
        centre, lower, upper = sides
        return bounded(
            mdp, choice, tol, centre, centre, jnp.maximum(fall(mdp, centre, lower), rise(mdp, centre, upper))
        )


def plain_outcome(
    plain: Centred, found: Iterate, tally: Tally, offset: Array, bounds: Array, status: Array
) -> Outcome:
    choice = plain.choice
    actions = found.policy if plain.keeps_actions or not choice.is_greedy else choice.act(plain.mdp, found.q)
    decision = decide(choice, found.q, actions)
    return Outcome(
        found.backed_up, found.q, offset, decision, bounds, status, tally.iterations, jnp.bool_(False)
    )


def _has_small_states(
    mdp: MDP, choice: Choice, outcome: Outcome, sizes: Array, small: Array, wanted: Array
) -> Array:
    def any_is_small(sizes: Array) -> Array:
        return (~mdp.terminal & (sizes < small)).any()

    def look_ahead(_: Array) -> Array:
        # A value that is near 0 by chance, among larger ones, could not be made any more accurate.
        system = System.of(mdp, outcome.policy(mdp, choice), False).rough
        return any_is_small(repeat(lambda x: jnp.maximum(x, system.apply(x)), sizes, _FEW_STEPS))

    return when(wanted & any_is_small(sizes), look_ahead, jnp.bool_(False))


def _shortfall(mdp: MDP, excess: Array) -> Array:
    """What a bound must move by, if a backup still moves it outwards by `excess`."""
    return jnp.where(excess <= 0, 0, excess / mdp.complement)


def fall(mdp: MDP, centre: Side, lower: Side) -> Array:
    """How far the policy's exact values may lie below those that were found."""
    return centre.minus(lower) + _shortfall(mdp, lower.below)


def rise(mdp: MDP, centre: Side, upper: Side) -> Array:
    """How far the best values may lie above them."""
    return upper.minus(centre) + _shortfall(mdp, upper.above)


def bounded(mdp: MDP, choice: Choice, tol: Array | None, first: Side, centre: Side, errors: Array) -> Outcome:
    solved = Solved(centre.values, centre.remainder, errors, first.decision, first.iterations)
    outcome = as_outcome(mdp, choice, solved, tol, jnp.isfinite(first.spread), first.settled, first.stopped)
    return outcome._replace(history=first.history)


def as_outcome(
    mdp: MDP, choice: Choice, solved: Solved, tol: Array | None, finite: Array, settled: Array, stopped: Array
) -> Outcome:
    # A bound that failed with NaN is no bound.
    errors = jnp.where(jnp.isnan(solved.errors), jnp.inf, solved.errors)
    bounds = jnp.where(mdp.terminal, 0, ROUND_UP * (errors + jnp.abs(solved.remainder)))
    # From the values afresh: `values + advantages` would lose a small Q-value in a state of great worth.
    q = backup(mdp, solved.values)
    size = magnitude(choice.rounding(mdp, q, solved.values)[0] + mdp.cancellation)
    return Outcome(
        values=solved.values,
        q=q,
        offset=jnp.zeros((), mdp.dtype),
        decision=solved.decision,
        bounds=bounds,
        status=judge(magnitude(bounds), jnp.where(finite, size, jnp.inf), tol, settled, stopped),
        iterations=solved.iterations,
        by_state=jnp.bool_(True),
    )
