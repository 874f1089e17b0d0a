"""The total reward at a discount of 1: policy iteration that never leaves the policies that end.

A greedy policy may loop for ever among tied actions, so a change that would close a loop is dropped. If such a
change gains more than the values' error can explain, the loop gains reward.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import select, when
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.indexing import pick
from jaxmdp._core.reductions import magnitude, row_argmax
from jaxmdp.models.graph import can_end, ending_policy
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import discounted, reward_error
from jaxmdp.planning.criteria.growth import grows, may_be_infinite, shortest_lived
from jaxmdp.planning.engine.centred import ROUND_UP, Centred
from jaxmdp.planning.engine.certificate import Setup, conclude, solve_and_certify
from jaxmdp.planning.engine.choice import Choice, as_probabilities
from jaxmdp.planning.engine.compensated import Criterion, add, advantages
from jaxmdp.planning.engine.loop import Iterate, Method, run
from jaxmdp.planning.engine.methods import Sweeps, finishing
from jaxmdp.planning.engine.outcome import Outcome, first_of
from jaxmdp.planning.linear.direct import SOMETIMES_DIRECT
from jaxmdp.planning.solution import Status

# The outcomes and the sweeps that the search for an upper bound may spend on a small model.
_CEILING_WORK, _CEILING_SWEEPS = 10**9, 20_000
# The sweeps after which it gives up some tightness to finish.
_PATIENCE = 50
# With a `tol`, the first attempt leaves a residual that suits episodes of this many steps.
GUESSED_STEPS = 4000


class _Total(Criterion):
    def has_rare_exits(self, mdp: MDP) -> bool:
        return True

    def resolution(self, mdp: MDP) -> float:
        # Only elimination can follow an exit that is rarer than the rounding of a value.
        return super().resolution(mdp) if mdp.num_states <= SOMETIMES_DIRECT else 1 / 16

    def improve(
        self, mdp: MDP, policy: Array, best: Array, gains: Array, tolerance: Array, spread: Array
    ) -> Array:
        strength = jnp.log2(gains) - jnp.log2(tolerance + spread)

        def drop_weakest(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            changed = carry[0]
            stuck = changed & ~can_end(mdp, jnp.where(changed, best, policy))
            # Real gains that lead into a false loop survive it. Dropping a 16-fold range at once keeps this short.
            weakest = strength <= jnp.where(stuck, strength, jnp.inf).min() + 4
            return changed & ~(stuck & weakest), stuck.any()

        # After a partial evaluation, a gain may be nothing but the residual.
        changed = gains > spread
        return jnp.where(
            lax.while_loop(lambda c: c[1], drop_weakest, (changed, changed.any()))[0], best, policy
        )

    def fault(self, mdp: MDP, choice: Choice, old: Iterate, new: Iterate) -> Array:
        if choice.is_greedy or choice.policy is not None:
            return super().fault(mdp, choice, old, new)
        # A soft policy finds a loop that gains by making its episodes ever longer, until no chance to end is left.
        return first_of((~can_end(mdp, new.policy).all(), Status.UNBOUNDED))


def search(
    mdp: MDP, choice: Choice, method: Method, start: Array | None, tol: Array | None, done: int, limit: Array
) -> Outcome:
    values, iterations, preferred = jnp.zeros(mdp.num_states, mdp.dtype), jnp.int32(done), mdp.allowed
    if start is not None or isinstance(method, Sweeps):
        centred = Centred.of(mdp, choice, None, keeps_actions=False)
        guess = centred.first(start)
        if isinstance(method, Sweeps):
            # Sweeps may settle on a value that no ending policy earns, or never settle. They only give a start.
            most = jnp.minimum(limit - 1, 10**4 + 10 * mdp.num_states)
            most = jnp.where(can_end(mdp, None).all(), most, 0)
            guess, iterations, *_ = run(centred, method, guess, done, most)
        values, preferred = guess.values, guess.q >= (guess.q.max(1) - guess.rounding)[:, None]
    if choice.policy is None:
        policy, ends = ending_policy(mdp, preferred)
        if mdp.discount_varies:
            thrifty = shortest_lived(mdp)
            policy = jnp.where(grows(mdp) & can_end(mdp, thrifty).all(), thrifty, policy)
        policy = policy if choice.is_greedy else as_probabilities(mdp, policy)
    else:
        policy, ends = choice.policy, can_end(mdp, choice.policy)

    first = Setup(values, policy, jnp.zeros((), mdp.dtype), iterations, jnp.where(ends.all(), limit, 0))
    finish = functools.partial(_finish, mdp, choice, method, tol)
    outcome = finish(first)[0] if tol is None else _roughly_at_first(finish, first, tol)
    return outcome._replace(status=first_of((~ends.all(), Status.NEVER_ENDS), (True, outcome.status)))


def _roughly_at_first(finish: Callable[[Setup], tuple[Outcome, Array]], first: Setup, tol: Array) -> Outcome:
    """The residual that `tol` allows depends on the length of an episode. If a guess fails, rounding is the aim."""

    def attempt(carry: tuple[Setup, Outcome, Array]) -> tuple[Setup, Outcome, Array]:
        given = carry[0]
        outcome, policy = finish(given)
        again = (outcome.status > Status.ITERATION_LIMIT) & (given.floor > 0) & (given.limit > 0)
        return Setup(outcome.values, policy, 0 * given.floor, outcome.iterations, given.limit), outcome, again

    first = first._replace(floor=tol / (2 * GUESSED_STEPS))
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(finish, first)[0])
    return lax.while_loop(lambda carry: carry[2], attempt, (first, nothing, jnp.bool_(True)))[1]


def _finish(
    mdp: MDP, choice: Choice, method: Method, tol: Array | None, first: Setup
) -> tuple[Outcome, Array]:
    """The certified outcome, from a policy that ends, and the last policy."""
    certified = solve_and_certify(mdp, choice, _Total(), finishing(method), first, policy_only=True)
    found = certified.progress.iterate
    errors = jnp.where((certified.excess <= 0).all(), certified.errors, jnp.inf)
    outcome, fault = conclude(mdp, choice, certified, errors, tol), found.fault
    if choice.is_greedy:
        rise, fault = _ceiling(mdp, found, errors, first.limit, first.floor)
        bounds = jnp.maximum(outcome.bounds, ROUND_UP * (rise + jnp.abs(found.remainder)))
        missed = (outcome.status == Status.CONVERGED) & (tol is not None and magnitude(bounds) > tol)
        outcome = outcome._replace(
            bounds=bounds, status=jnp.where(missed, Status.PRECISION_LIMIT.value, outcome.status)
        )
    elif choice.policy is None:
        fault = jnp.where(
            jnp.isinf(errors).any() & (found.settled | found.stopped), Status.UNBOUNDED.value, fault
        )
    if mdp.discount_varies:
        # The error model pays something in every state, so a positive solution proves that the discounts shrink.
        shrinks = ((errors >= 0) & (errors < jnp.inf)).all()
        infinite = grows(mdp) & ~shrinks & (outcome.status != Status.ITERATION_LIMIT)
        infinite |= choice.policy is None and may_be_infinite(mdp, found.values)
        fault = jnp.where(infinite, Status.UNBOUNDED.value, fault)
        outcome = outcome._replace(bounds=jnp.where(shrinks, outcome.bounds, jnp.inf))
    status = first_of((fault != Status.CONVERGED, fault), (True, outcome.status))
    return outcome._replace(status=status), found.policy


def _ceiling(mdp: MDP, found: Iterate, errors: Array, limit: Array, floor: Array) -> tuple[Array, Array]:
    """How far above the values lie some that no backup can raise, which no policy that ends can beat, and a fault.

    It is infinite if none are found, as when a cycle's gains and losses cancel. The values have a residual of up to
    `floor`.
    """
    known, resolution = jnp.isfinite(errors).all(), _Total().resolution(mdp)
    errors = jnp.where(known, errors, 0)
    affordable = min(_CEILING_WORK // (mdp.rewards.size * mdp.storage.num_outcomes), _CEILING_SWEEPS)
    # A raise travels one state a sweep, and must have time to cross a grid a few times.
    most = 100 + jnp.minimum(limit, affordable + 8 * math.isqrt(mdp.num_states))
    # Rough values are not worth a long search.
    most = jnp.where(floor > 0, 100 + 8 * math.isqrt(mdp.num_states), most)

    def raise_values(
        carry: tuple[tuple[Array, Array], Array, Array],
    ) -> tuple[tuple[Array, Array], Array, Array]:
        ceiling = carry[0]
        q, rounding = advantages(mdp, mdp.rewards, *ceiling, resolution)
        excess = jnp.where(mdp.live, q + rounding + reward_error(mdp)[:, None], -jnp.inf)
        impatient, unchanged = carry[2] >= _PATIENCE, (ceiling, jnp.bool_(True))
        raised = when(
            ~(excess <= 0).all(),
            lambda _: _raised(mdp, ceiling, excess, rounding + floor / 2, impatient),
            unchanged,
        )
        return *raised, carry[2] + 1

    # The errors bound those of the policy's exact values, so a gain beyond them is real.
    doubt = found.errors + (errors + reward_error(mdp))[:, None] + ROUND_UP * discounted(mdp, errors)
    best = row_argmax(found.q - doubt)
    gains = known & found.settled & ~mdp.terminal & (pick(found.q - doubt, best) > 8 * floor)

    def judge_gains(_: Array) -> Array:
        ends = can_end(mdp, jnp.where(gains, best, found.policy)).all()
        return first_of((ends, Status.PRECISION_LIMIT), (True, Status.UNBOUNDED))

    fault = when(gains.any(), judge_gains, first_of())
    wanted = known & found.settled & ~gains.any()
    # Lifting every state by an eighth of `tol` leaves room in each action that may end.
    lift = jnp.where(mdp.terminal, 0, floor * (GUESSED_STEPS / 4))
    start = add(found.values, found.remainder, errors + lift), jnp.bool_(False), jnp.int32(0)
    (high, low), holds, _ = lax.while_loop(lambda c: wanted & ~c[1] & (c[2] < most), raise_values, start)
    return jnp.where(holds, (high - found.values) + (low - found.remainder), jnp.inf), fault


def _raised(
    mdp: MDP, ceiling: tuple[Array, Array], excess: Array, rounding: Array, impatient: Array
) -> tuple[tuple[Array, Array], Array]:
    """The next ceiling, and whether this one already holds.

    Around a free loop, rounding leaves no room to spare. But an action that earns nothing is worth no more than its
    best successor, exactly, so a state rises no further than that.
    """
    high, low = ceiling
    best = mdp.storage.highest(high, low)
    is_free = mdp.rewards + reward_error(mdp)[:, None] <= 0
    # A discount below 1 would raise a negative value.
    is_free &= (mdp.complements == 0) | ((mdp.complements > 0) & (best[0] > 0))
    cap = jnp.where(is_free, best[0], jnp.inf), best[1]
    room = (cap[0] - high[:, None]) + (cap[1] - low[:, None])
    # Overshooting by two roundings leaves the next sweep some room.
    wish = jnp.where(excess > 0, excess + 2 * rounding, 0)
    # A free loop with a rare exit would creep up for ever, so where the room is negligible it is taken at once.
    negligible = room <= unit_roundoff(mdp.dtype) ** 0.5 * jnp.abs(high)[:, None] + 1e-22
    wish = jnp.where(impatient & negligible & (excess > 0), jnp.maximum(wish, room), wish)
    holds = ((excess <= 0) | (room <= 0)).all()
    action = row_argmax(jnp.where(excess > 0, jnp.minimum(wish, room), 0))
    wish, room = pick(wish, action), pick(room, action)
    raised = select(room <= wish, (pick(cap[0], action), pick(cap[1], action)), add(high, low, wish))
    return select((wish > 0) & (room > 0), raised, ceiling), holds
