"""A solve is a few turns of the one loop. An easy model takes the first, and leaves.

| Turn | Backup | What it solves for |
|---|---|---|
| Search | Plain | The values, with one bound for all states |
| Margin | Plain | With a `tol` at a discount of 1: the values if each step earned a little more, which give a bound |
| Three sides | Compensated | The values, and those if each step lost or gained its rounding, which lie around them |

docs/internals.md has the proofs.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import batch_max, select, when
from jaxmdp._core.indexing import MAX_INT32, take
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import without_rare_events
from jaxmdp.planning.criteria.discounted import Criterion, Search, Side
from jaxmdp.planning.engine.centred import Centred
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.compensated import Compensated, Fine
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.loop import Iterate, Patience, Tally, default_max_iterations, new_tally, run
from jaxmdp.planning.engine.methods import Method, Sweeps, finishing
from jaxmdp.planning.engine.outcome import UNREFINED, Outcome
from jaxmdp.planning.linear.choose import may_factorise_band
from jaxmdp.planning.linear.system import System
from jaxmdp.planning.solution import Status

# The smallest states may need every digit of a float's range, which is up to this many times its precision.
_RANGE_IN_PRECISIONS = 20
# A bound may take this many iterations more than the values themselves were allowed.
_EXTRA_ITERATIONS = 100


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is decided from shapes and arguments, and so all that tells one compiled solve from another."""

    method: Method
    criterion: Criterion
    history: int = 0
    # Without the compensated turns and the band's factorisation, a model that needs them gets the status `UNREFINED`.
    refines: bool = True

    @property
    def searches(self) -> bool:
        """Where every policy's values are shown, every one must be right in each state."""
        return not self.history or isinstance(self.method, Sweeps)


@dataclasses.dataclass(frozen=True)
class TurnBackup:
    """Whichever backup a turn takes. All turns share one linear solver."""

    criterion: Criterion
    plain: Centred
    compensated: Compensated | None = None
    is_plain: Array | bool = True

    @property
    def mdp(self) -> MDP:
        return (self.compensated or self.plain).mdp

    @property
    def choice(self) -> Choice:
        return self.plain.choice

    def system(self, iterate: Iterate) -> System:
        criterion, deflated, refines = self.criterion, self.plain.unpinned, self.compensated is not None
        # Deflation passes each state's rounding to all the others.
        deflated = deflated if criterion.has_gain or deflated is False else deflated & self.is_plain
        system = System.of(self.mdp, self.choice.policy_or(iterate.policy), deflated)
        if (damping := criterion.damping(self.mdp)) is not None:
            system = system.damped(iterate.fine.damping if refines else damping)
        careful = jnp.logical_not(self.is_plain) if refines and criterion.has_rare_exits(self.mdp) else None
        return dataclasses.replace(
            system, careful=careful, has_gain=criterion.has_gain, skips_band=not refines
        )

    def after(self, iterate: Iterate, correction: Array) -> Iterate:
        if (compensated := self.compensated) is None:
            return self.plain.after(iterate, correction)
        return lax.cond(
            self.is_plain,
            self.plain.after,
            lambda *xs: self.criterion.after(compensated, *xs),
            iterate,
            correction,
        )


class _Book(NamedTuple):
    """What one turn hands to the next."""

    turn: Array  # the same for a whole batch. The compensated turns count from 0, and the plain ones up to it
    start: Iterate
    search: Search
    sides: tuple[Side, ...]  # of the last compensated turns, oldest first
    is_slow: Array  # whether sweeps have proved so


def solve(mdp: MDP, choice: Choice, controls: Controls, plan: Plan) -> Outcome:
    turns = _Turns(mdp, choice, controls, plan)
    if turns.num_plain + len(turns.signs) == 1:
        book = turns.take(turns.first_book())
    else:
        book = lax.while_loop(lambda book: book.turn < len(turns.signs), turns.take, turns.first_book())
    outcome = book.search.outcome
    if turns.stops_if_slow:
        is_cut_short = book.is_slow & (outcome.status != Status.CONVERGED)
        return outcome._replace(status=jnp.where(is_cut_short, UNREFINED, outcome.status))
    if not plan.refines:
        return outcome
    return when(
        outcome.status == UNREFINED,
        lambda _: plan.criterion.conclude(turns.whole, choice, controls.tol, book.sides, turns.limit),
        outcome._replace(history=book.sides[0].history),
    )


class _Turns:
    def __init__(self, mdp: MDP, choice: Choice, controls: Controls, plan: Plan) -> None:
        criterion, method, tol = plan.criterion, plan.method, controls.tol
        self.mdp, self.choice, self.controls, self.plan = mdp, choice, controls, plan
        self.num_plain, self.signs = (
            criterion.plain_turns(tol),
            criterion.sides(choice) if plan.refines else (),
        )
        self.history = 0 if plan.searches else plan.history
        self.stops_if_slow = not plan.refines and may_factorise_band(
            mdp.storage, mdp.num_states, choice.is_mixed
        )

        self.limit = controls.limit(default_max_iterations(mdp))
        keeps_actions = not isinstance(method, Sweeps) or self.num_plain > 1
        self.plain = Centred.of(
            mdp, choice, tol, criterion.horizon(mdp), criterion.is_unpinned(mdp), keeps_actions
        )
        self.first = Iterate.start(mdp, choice, controls.start_or_zeros(mdp))
        if plan.refines:
            self.first = self.first._replace(fine=Fine.start(mdp, criterion.damping(mdp)))
            # No event is skipped, but an event model may keep what it would compute again and again.
            self.whole, self.floor = without_rare_events(mdp, 0.0), criterion.floor(mdp, tol)

        first = self.first._replace(q=None)
        self.search_start, is_worthwhile = criterion.search_start(
            mdp, choice, method, first, controls.start is not None
        )
        self.search_limit = jnp.where(plan.searches and is_worthwhile, self.limit, 0)

    def _start(self, **fields: Any) -> Iterate:
        """Between turns, an iterate holds no table. One that is not pending counts as settled."""
        return self.first._replace(q=None, spread=self.first.target, **fields)

    def first_book(self) -> _Book:
        search = Search.blank(self.first, self.choice, self.plain.horizon, self.controls.done)
        tally = new_tally(self.mdp, 0, self.history)
        sides = tuple(Side.of(self.choice, self.first, tally) for _ in self.signs)
        start = self.search_start._replace(pending=self.search_start.pending | (self.search_limit == 0))
        return _Book(jnp.int32(-self.num_plain), start, search, sides, tally.is_slow)

    def take(self, book: _Book) -> _Book:
        mdp, criterion, method, turn = self.mdp, self.plan.criterion, self.plan.method, book.turn
        is_plain: Any = turn < 0 if self.signs else True
        is_margin: Any = self.num_plain > 1 and is_plain & (turn % 2 == 1)
        is_search: Any = is_plain if is_margin is False else is_plain & ~is_margin
        margin = None if is_margin is False else jnp.where(is_margin, book.search.margin, 0)
        plain = dataclasses.replace(self.plain, horizon=book.search.horizon, margin=margin)
        backup = TurnBackup(criterion, plain, self._compensated(turn) if self.signs else None, is_plain)

        def step(*arguments: Any) -> tuple[Array, Tally]:
            if is_search is True or finishing(method) == method:
                return method(*arguments)
            return lax.cond(is_search, lambda: method(*arguments), lambda: finishing(method)(*arguments))

        done, limit = self._counts(book, is_search, is_margin)
        usual = Patience.of(mdp)._replace(stops_if_slow=self.stops_if_slow)
        patience = criterion.patience(mdp, method, usual, is_plain, is_margin)
        start = book.start._replace(
            q=self.first.q, spread=jnp.where(book.start.pending, jnp.inf, book.start.spread)
        )
        found, tally = run(
            backup, step, start, new_tally(mdp, done, self.history, book.is_slow), limit, patience
        )
        book = book._replace(is_slow=tally.is_slow)
        after_plain = functools.partial(self._after_plain, plain, is_margin, book, found, tally)
        if not self.signs:
            return after_plain()
        return lax.cond(is_plain, after_plain, functools.partial(self._after_compensated, book, found, tally))

    def _compensated(self, turn: Array) -> Compensated:
        criterion, side = (
            self.plan.criterion,
            take(jnp.array(self.signs, self.mdp.dtype), jnp.maximum(turn, 0)),
        )
        return Compensated(
            self.whole, self.choice, criterion.has_gain, criterion.must_end, self.floor, side, turn != 1
        )

    def _counts(self, book: _Book, is_search: Any, is_margin: Any) -> tuple[Array, Array]:
        """A turn's first and last iteration. Only a search and the first compensated turn count in the answer."""
        done = book.search.outcome.iterations
        if is_search is True:
            return done, self.search_limit
        done = lax.select(is_search | (book.turn == 0), done, jnp.int32(0))
        most = self.controls.limit(_RANGE_IN_PRECISIONS * default_max_iterations(self.mdp))
        most = jnp.minimum(most, MAX_INT32 - _EXTRA_ITERATIONS - done) + jnp.where(
            book.turn == 0, 0, _EXTRA_ITERATIONS
        )
        is_wanted = (self.limit > 0) & ~(is_margin & (book.search.margin == 0))
        return done, lax.select(is_search, self.search_limit, jnp.where(is_wanted, done + most, 0))

    def _after_plain(
        self, plain: Centred, is_margin: Any, book: _Book, found: Iterate, tally: Tally
    ) -> _Book:
        criterion, turn = self.plan.criterion, book.turn + 1
        search, goes_on = criterion.after_plain(plain, book.search, found, tally, is_margin)
        if self.num_plain > 1:
            turn = lax.select(batch_max(goes_on), turn, jnp.int32(0))
        if not self.plan.searches:
            search = search._replace(outcome=search.outcome._replace(status=jnp.int32(UNREFINED)))
        start = self._start(values=search.values)
        if self.signs:
            wanted = (turn == 0) & (search.outcome.status == UNREFINED) & (self.limit > 0)
            refined = criterion.refinement_start(
                self.mdp, self.choice, search, start._replace(pending=wanted)
            )
            start = refined if self.num_plain == 1 else select(turn == 0, refined, start)
            turn = jnp.where((turn == 0) & ~batch_max(wanted), len(self.signs), turn)
        return book._replace(turn=turn, start=start, search=search)

    def _after_compensated(self, book: _Book, found: Iterate, tally: Tally) -> _Book:
        side, earlier = Side.of(self.choice, found, tally), book.sides[-1]
        wanted = book.start.pending & self.plan.criterion.needs_next_side(
            self.mdp, self.choice, self.controls.tol, side, book.turn
        )
        # The second turn goes on from the first. The third starts from the mirror image of the lower bound.
        mirrored = side.mirrored(earlier) if self.signs[1] == 0 else earlier.mirrored(side)
        values, remainder = select(wanted & (book.turn == 1), mirrored, (side.values, side.remainder))
        fine = found.fine._replace(
            remainder=remainder, reluctance=self.first.fine.reluctance, setbacks=jnp.int32(0)
        )
        start = self._start(values=values, policy=found.policy, gain=found.gain, fine=fine, pending=wanted)
        return book._replace(turn=book.turn + 1, start=start, sides=(*book.sides[1:], side))
