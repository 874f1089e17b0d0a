"""The total reward at a discount of 1, among the policies that end.

A search may settle on values that no such policy earns, so it counts only if its margin turn proves otherwise. The
refinement is policy iteration that never leaves the policies that end. It first solves the model that loses its
rounding in each step. There, waiting for ever is no tie, and no policy grows so long that it cannot be evaluated.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import select, when
from jaxmdp._core.indexing import pick
from jaxmdp._core.reductions import magnitude, row_max
from jaxmdp.models.graph import can_end, ending_policy
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.criteria.ceiling import ceiling
from jaxmdp.planning.criteria.discounted import Search, Side, bounded, fall, rise
from jaxmdp.planning.criteria.growth import grows, may_be_infinite, shortest_lived
from jaxmdp.planning.criteria.undiscounted import Undiscounted
from jaxmdp.planning.engine.centred import ROUND_UP, Centred
from jaxmdp.planning.engine.choice import Choice, as_probabilities
from jaxmdp.planning.engine.loop import Iterate, Tally
from jaxmdp.planning.engine.methods import Method, PolicyStep, Sweeps
from jaxmdp.planning.engine.outcome import UNREFINED, Outcome, first_of
from jaxmdp.planning.solution import Status

# With a `tol`, the first search leaves a residual that suits episodes of this many steps. The second knows better.
_GUESSED_STEPS = 200
# The margin, in units of the search's residual and rounding. The larger it is, the less its own rounding counts.
_MARGIN = 32
# How far the first policy's residual is worth lowering.
_FIRST_REDUCTION = 1e-3


@dataclasses.dataclass(frozen=True)
class Total(Undiscounted):
    may_discount: bool  # whether the discount is traced, and so may turn out to be below 1

    must_end = True

    def is_unpinned(self, mdp: MDP) -> Array | bool:
        return self.may_discount and not mdp.discount_varies and mdp.is_unpinned & (mdp.complement > 0)

    def horizon(self, mdp: MDP) -> Array:
        return jnp.where(mdp.complement > 0, 1 / mdp.complement, _GUESSED_STEPS)

    def plain_turns(self, tol: Array | None) -> int:
        """Without a `tol`, rounding is the aim, so the refinement always follows."""
        return 1 if tol is None else 4

    def search_start(
        self, mdp: MDP, choice: Choice, method: Method, start: Iterate, is_given: bool
    ) -> tuple[Iterate, Array | bool]:
        # A policy that never ends is too dear to evaluate in full.
        if choice.policy is not None:
            return start, can_end(mdp, choice.policy).all()
        if isinstance(method, PolicyStep) and not method.partial:
            return start, mdp.complement > 0
        if is_given or isinstance(method, Sweeps):
            return start, True

        def from_a_policy_that_ends(_: Any) -> tuple[Iterate, Array]:
            """The first greedy policies of a maze would go round in circles, and improve by one state at a time."""
            policy, ends = ending_policy(mdp, mdp.allowed)
            earned = jnp.where(mdp.terminal, 0, pick(mdp.rewards, policy))
            policy, spread = policy if choice.is_greedy else as_probabilities(mdp, policy), magnitude(earned)
            fields: Any = {"residual": earned, "spread": spread, "target": spread * _FIRST_REDUCTION}
            return start._replace(policy=policy, pending=~ends.all() | (spread == 0), **fields), ends.all()

        return when(
            mdp.complement == 0 if self.may_discount else True,
            from_a_policy_that_ends,
            (start, jnp.bool_(True)),
        )

    def searched(self, plain: Centred, found: Iterate, tally: Tally) -> Search:
        search, ends = super().searched(plain, found, tally), plain.mdp.complement == 0
        status = jnp.where(ends, UNREFINED, search.outcome.status)
        margin = jnp.where(ends & jnp.isfinite(found.spread), _MARGIN * (found.spread + found.rounding), 0)
        return search._replace(outcome=search.outcome._replace(status=status), margin=margin)

    def after_plain(
        self, plain: Centred, earlier: Search, found: Iterate, tally: Tally, is_margin: Any
    ) -> tuple[Search, Any]:
        if is_margin is False:
            return self.searched(plain, found, tally), False

        def after_search() -> tuple[Search, Array]:
            assert plain.tol is not None
            search = self.searched(plain, found, tally)
            return search, (search.margin > 0) & (found.spread < plain.tol)

        return lax.cond(is_margin, lambda: _with_bound(plain, earlier, found), after_search)

    def sides(self, choice: Choice) -> tuple[int, ...]:
        if not choice.is_greedy:
            return super().sides(choice)
        return (-1, 0, 1) if self.may_discount else (-1, 0)

    def refinement_start(self, mdp: MDP, choice: Choice, search: Search, start: Iterate) -> Iterate:
        def from_a_policy_that_ends(start: Iterate) -> Iterate:
            q, policy = search.outcome.q, None
            if choice.policy is None:
                policy, ends = ending_policy(mdp, ~(q < (row_max(q) - search.margin / _MARGIN)[:, None]))
                if mdp.discount_varies:
                    thrifty = shortest_lived(mdp)
                    policy = jnp.where(grows(mdp) & can_end(mdp, thrifty).all(), thrifty, policy)
                policy = policy if choice.is_greedy else as_probabilities(mdp, policy)
            else:
                ends = can_end(mdp, choice.policy)
            fault = first_of((~ends.all(), Status.NEVER_ENDS))
            fine = start.fine._replace(fault=fault, damping=jnp.zeros((), mdp.dtype))
            values = jnp.where(jnp.isfinite(start.values).all(), start.values, 0)
            return start._replace(values=values, policy=policy, pending=ends.all(), fine=fine)

        start = super().refinement_start(mdp, choice, search, start)
        return when(start.pending & (mdp.complement == 0), from_a_policy_that_ends, start)

    def needs_next_side(self, mdp: MDP, choice: Choice, tol: Array | None, side: Side, turn: Array) -> Array:
        wanted = super().needs_next_side(mdp, choice, tol, side, turn)
        # Policy iteration cannot pay a margin where a cycle is free, so `ceiling` finds that upper bound.
        return wanted & ((turn == 0) | (mdp.complement > 0)) if choice.is_greedy else wanted

    def conclude(
        self, mdp: MDP, choice: Choice, tol: Array | None, sides: tuple[Side, ...], limit: Array
    ) -> Outcome:
        first, ends, fault = sides[0], mdp.complement == 0, sides[0].fault
        lower, centre = sides[:2] if choice.is_greedy else sides[1::-1]
        errors = fall(mdp, centre, lower)
        # This is the value of a positive margin, which is positive only if the policy's discounts shrink.
        shrinks = ((errors >= 0) & (errors < jnp.inf)).all()
        if len(sides) == 3:
            errors = jnp.maximum(errors, jnp.where(choice.is_greedy & ends, 0, rise(mdp, centre, sides[2])))
        outcome = bounded(mdp, choice, tol, first, centre, errors)
        if choice.is_greedy:
            wanted = ends & first.settled & (fault == Status.CONVERGED) & jnp.isfinite(errors).all()
            high, low, holds = ceiling(mdp, centre.mirrored(lower), jnp.where(wanted, limit, 0))
            above = centre._replace(values=high, remainder=low).minus(centre) + jnp.abs(centre.remainder)
            bounds = jnp.where(
                holds, jnp.maximum(outcome.bounds, ROUND_UP * above), jnp.where(ends, jnp.inf, outcome.bounds)
            )
            missed = (outcome.status == Status.CONVERGED) & (tol is not None and magnitude(bounds) > tol)
            outcome = outcome._replace(
                bounds=bounds, status=first_of((missed, Status.PRECISION_LIMIT), (True, outcome.status))
            )
        elif choice.policy is None:
            uncertain = ends & ~jnp.isfinite(errors).all() & (first.settled | first.stopped)
            fault = first_of((fault != Status.CONVERGED, fault), (uncertain, Status.UNBOUNDED))
        if mdp.discount_varies:
            infinite = grows(mdp) & ~shrinks & (outcome.status != Status.ITERATION_LIMIT)
            infinite |= choice.policy is None and may_be_infinite(mdp, centre.values)
            fault = first_of((fault == Status.NEVER_ENDS, fault), (infinite, Status.UNBOUNDED), (True, fault))
            outcome = outcome._replace(bounds=jnp.where(shrinks, outcome.bounds, jnp.inf))
        return outcome._replace(status=first_of((fault != Status.CONVERGED, fault), (True, outcome.status)))


def _with_bound(plain: Centred, search: Search, found: Iterate) -> tuple[Search, Array]:
    """The search's answer, if the margin turn certifies it. Otherwise, whether a longer search could."""
    assert plain.tol is not None
    mdp, slack = plain.mdp, search.margin / _MARGIN
    # Every action loses at least this much against the margin's values, so they are as high as that many steps.
    loss = search.margin - found.spread - found.rounding
    steps = (found.values - search.values) / (loss - slack)
    holds = (slack > 0) & (loss > 2 * slack) & (steps >= 0).all() & jnp.logical_not(grows(mdp))
    bounds = jnp.where(mdp.terminal, 0, ROUND_UP * slack * (steps + 1))
    is_met, longest = magnitude(bounds) <= plain.tol, 2 * (magnitude(steps) + 1)
    met = search.outcome._replace(bounds=bounds, status=jnp.int32(Status.CONVERGED))
    outcome, again = select(holds & is_met, met, search.outcome), holds & ~is_met & (longest > search.horizon)
    return search._replace(outcome=outcome, horizon=jnp.where(again, longest, search.horizon)), again
