"""A solve is a few turns of the one loop. An easy model takes the first, and leaves.

| Turn | Backup | What it solves for |
|---|---|---|
| Search | Plain | The values, with one bound for all states |
| Margin | Plain | With a `tol` at a discount of 1: the values if each step earned a little more, which give a bound |
| Three sides | Compensated | The values, and those if each step lost or gained its rounding, which lie around them |

docs/internals.md has the proofs.
"""

import dataclasses
from typing import NamedTuple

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
from jaxmdp.planning.linear.system import System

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
    # Without the compensated turns, a model that needs them gets the status `UNREFINED`.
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
        criterion, deflated = self.criterion, self.plain.unpinned
        # Deflation passes each state's rounding to all the others.
        deflated = deflated if criterion.has_gain or deflated is False else deflated & self.is_plain
        system, damping = (
            System.of(self.mdp, self.choice.following(iterate.policy).policy, deflated),
            criterion.damping(self.mdp),
        )
        if damping is not None:
            system = system.damped(damping if iterate.fine is None else iterate.fine.damping)
        has_rare_exits = self.compensated is not None and criterion.has_rare_exits(self.mdp)
        careful = jnp.logical_not(self.is_plain) if has_rare_exits else None
        return dataclasses.replace(system, careful=careful, has_gain=criterion.has_gain)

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
    criterion, method, tol = plan.criterion, plan.method, controls.tol
    limit, patience = controls.limit(default_max_iterations(mdp)), Patience.of(mdp)
    search_limit = criterion.search_limit(mdp, choice, method, limit) if plan.searches else jnp.int32(0)
    plain_turns, signs = criterion.plain_turns(tol), criterion.sides(choice) if plan.refines else ()
    horizon, keeps_actions = criterion.horizon(mdp), not isinstance(method, Sweeps) or plain_turns > 1
    plain = Centred.of(mdp, choice, tol, horizon, criterion.is_unpinned(mdp), keeps_actions)
    first = Iterate.start(mdp, choice, controls.start_or_zeros(mdp))
    if plain_turns == 1 and not signs:
        hasty = criterion.search_patience(mdp, method, patience, False)
        found = run(
            TurnBackup(criterion, plain), method, first, new_tally(mdp, controls.done), search_limit, hasty
        )
        return criterion.searched(plain, *found).outcome

    blank = Search.blank(first, choice, horizon, controls.done)
    if signs:
        damping, zero, zeros = criterion.damping(mdp), first.gain, first.residual
        fine = Fine(
            zeros, zeros + 1, jnp.int32(0), zero, zero, zero if damping is None else damping, jnp.int32(0)
        )
        first = first._replace(fine=fine)
        # No event is skipped, but an event model may keep what it would compute again and again.
        whole, floor = without_rare_events(mdp, 0.0), criterion.floor(mdp, tol)
    blank_start = first._replace(q=None)
    history = 0 if plan.searches else plan.history
    most = controls.limit(_RANGE_IN_PRECISIONS * default_max_iterations(mdp))

    def take_turn(book: _Book) -> _Book:
        turn, search = book.turn, book.search
        is_plain, is_margin = turn < 0, plain_turns > 1 and (turn < 0) & (turn % 2 == 1)
        is_search = is_plain & jnp.logical_not(is_margin)
        margin = jnp.where(is_margin, search.margin, 0) if plain_turns > 1 else None
        backup = TurnBackup(criterion, dataclasses.replace(plain, horizon=search.horizon, margin=margin))
        if signs:
            side = take(jnp.array(signs, mdp.dtype), jnp.maximum(turn, 0))
            compensated = Compensated(
                whole, choice, criterion.has_gain, criterion.must_end, floor, side, turn != 1
            )
            backup = dataclasses.replace(backup, compensated=compensated, is_plain=is_plain)

        def step(backup: TurnBackup, *arguments: Array) -> tuple[Array, Tally]:
            if finishing(method) == method:
                return method(backup, *arguments)
            return lax.cond(
                is_search, lambda: method(backup, *arguments), lambda: finishing(method)(backup, *arguments)
            )

        # Only the search and the first compensated turn count as iterations, and each has a limit of its own.
        done = lax.select(is_search | (turn == 0), search.outcome.iterations, jnp.int32(0))
        extra = (
            done
            + jnp.minimum(most, MAX_INT32 - _EXTRA_ITERATIONS - done)
            + jnp.where(turn == 0, 0, _EXTRA_ITERATIONS)
        )
        own_limit = lax.select(is_search, search_limit, lax.select(limit > 0, extra, limit))
        if plain_turns > 1:
            own_limit = jnp.where(is_margin & (search.margin == 0), 0, own_limit)
        hasty = criterion.search_patience(mdp, method, patience, is_margin)
        own_patience = hasty if hasty is patience else select(is_plain, hasty, patience)
        found, tally = run(
            backup,
            step,
            book.start._replace(q=first.q),
            new_tally(mdp, done, history, book.is_slow),
            own_limit,
            own_patience,
        )

        def after_plain() -> _Book:
            new, goes_on = criterion.after_plain(backup.plain, search, found, tally, is_margin)
            following = (
                turn + 1 if plain_turns == 1 else lax.select(batch_max(goes_on), turn + 1, jnp.int32(0))
            )
            if not plan.searches:
                new = new._replace(outcome=new.outcome._replace(status=jnp.int32(UNREFINED)))
            start = blank_start._replace(values=new.values)
            if signs:
                wanted = (following == 0) & (new.outcome.status == UNREFINED) & (limit > 0)
                refined = criterion.refinement_start(
                    mdp, choice, new, start._replace(pending=wanted, spread=first.gain)
                )
                start = refined if plain_turns == 1 else select(following == 0, refined, start)
                following = jnp.where((following == 0) & ~batch_max(wanted), len(signs), following)
            return _Book(following, start, new, book.sides, tally.is_slow)

        def after_compensated() -> _Book:
            side, earlier = Side.of(choice, found, tally), book.sides[-1]
            wanted = book.start.pending & criterion.needs_next_side(mdp, choice, tol, side, turn)
            mirrored = side.mirrored(earlier) if signs[1] == 0 else earlier.mirrored(side)
            values, remainder = select(wanted & (turn == 1), mirrored, side[:2])
            fine = found.fine._replace(
                remainder=remainder, reluctance=first.fine.reluctance, setbacks=jnp.int32(0)
            )
            start = blank_start._replace(values=values, policy=found.policy, gain=found.gain, fine=fine)
            return _Book(
                turn + 1,
                start._replace(pending=wanted, spread=first.gain),
                search,
                (*book.sides[1:], side),
                tally.is_slow,
            )

        return lax.cond(is_plain, after_plain, after_compensated) if signs else after_plain()

    sides = (Side.of(choice, first, new_tally(mdp, 0, history)),) * len(signs) if signs else ()
    book = _Book(jnp.int32(-plain_turns), blank_start, blank, sides, first.stopped)
    book = lax.while_loop(lambda book: book.turn < len(signs), take_turn, book)
    outcome = book.search.outcome
    if not signs:
        return outcome
    if history:
        outcome = outcome._replace(history=book.sides[0].history)
    return when(
        outcome.status == UNREFINED,
        lambda _: criterion.conclude(whole, choice, tol, book.sides, limit),
        outcome,
    )
