"""Solving with the compensated backup, and then bounding the error in each state.

An error is the sum of the residuals and the rounding along the way. So it is the value of an error model, which
has the same transitions and pays those. The same loop solves that model roughly, with a margin added to its
rewards that covers the roughness. docs/internals.md has the proof.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.reductions import magnitude
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import reward_error, without_rare_events
from jaxmdp.planning.bellman import backup
from jaxmdp.planning.engine.centred import ROUND_UP
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.compensated import Compensated, Criterion
from jaxmdp.planning.engine.loop import Iterate, Method, Progress, run
from jaxmdp.planning.engine.outcome import Outcome, Solved, decide, judge
from jaxmdp.planning.solution import Status

# The margin, in roundings, and the share of it that the error model may leave as its residual.
MARGIN, _ROUGHNESS = 1.5, 1 / 8
# The error model has rounding of its own, and pays itself this many times that: once for the rounding, and the
# rest for a residual and a slightly better action.
SURCHARGE = 3.0
# Adding up the error model's rewards rounds a little more.
ERROR_SLACK = 1.25
# The error model may take this many iterations more than the model itself was allowed.
_EXTRA_ITERATIONS = 100


class Setup(NamedTuple):
    values: Array
    policy: Array | None  # by default the greedy one
    floor: Any  # a residual that is small enough
    done: Array | int
    limit: Array


class Certified(NamedTuple):
    progress: Progress
    errors: Array  # [S]: the error model's values
    excess: Array  # [S]: what one exact backup of those could add. They are a bound if none is positive


def solve_and_certify(
    mdp: MDP,
    choice: Choice,
    criterion: Criterion,
    method: Method,
    start: Setup,
    *,
    policy_only: bool = False,
    worth_tightening: Callable[[Iterate, Array], Array] | None = None,
) -> Certified:
    """With `policy_only`, the errors are those of evaluating the last policy.

    `worth_tightening` is given the solution and the excess at errors of 0, and can skip the error model.
    """
    # No event is skipped, but an event model may keep what it would compute again and again.
    mdp = without_rare_events(mdp, 0.0)

    def solve_one(carry: tuple[Array, Array, Setup], surcharge: Array) -> tuple[Any, tuple[Progress, Array]]:
        rewards, old_margin, given = carry
        exact = Compensated(mdp, choice, criterion, rewards, given.floor, surcharge, given.policy)
        progress = run(exact, method, exact.first(given.values), given.done, given.limit)
        found = progress.iterate
        highest = found.q + (ERROR_SLACK - surcharge) * found.errors
        if policy_only and choice.is_greedy:
            highest = jnp.where(jax.nn.one_hot(found.policy, mdp.num_actions, dtype=bool), highest, -jnp.inf)
        q_sizes, choice_error = choice.rounding(mdp, found.q, found.backed_up)
        excess = choice.values(mdp, highest) + choice_error * q_sizes - old_margin

        residual = found.backed_up - found.gain
        # The policy's own action pays the residual's size, so that one solution bounds the error both ways.
        shift = jnp.abs(residual) - found.backed_up + choice_error * q_sizes + reward_error(mdp)
        margin = MARGIN * found.rounding + jnp.abs(residual) + reward_error(mdp)
        wanted = (given.limit > 0) & (found.fault <= Status.CONVERGED) & jnp.isfinite(found.spread)
        if worth_tightening is not None:
            wanted &= worth_tightening(found, choice.values(mdp, highest) + shift)
        limit = jnp.where(wanted, jnp.minimum(given.limit, 2**30) + _EXTRA_ITERATIONS, 0)
        policy = None if given.policy is None else found.policy
        rough = Setup(jnp.zeros_like(margin), policy, _ROUGHNESS * margin, jnp.int32(0), limit)
        return (highest + (shift + margin)[:, None], margin, rough), (progress, excess)

    zeros = jnp.zeros_like(start.values)
    start = start._replace(floor=zeros + start.floor, done=jnp.int32(start.done))
    # As two turns of one scan, the model and its error model share their compiled code.
    both, excess = lax.scan(solve_one, (mdp.rewards, zeros, start), jnp.array([0, SURCHARGE], mdp.dtype))[1]
    solved = jax.tree.map(lambda x: x[0], both)
    return Certified(solved, both.iterate.values[1], jnp.where(mdp.terminal, 0, excess[1]))


def conclude(mdp: MDP, choice: Choice, certified: Certified, errors: Array, tol: Array | None) -> Outcome:
    """The outcome of a discounted or total solve whose values, as two floats, have these errors."""
    found, iterations, memory, *_ = certified.progress
    solved = Solved(found.values, found.remainder, errors, decide(choice, found.q, found.policy), iterations)
    outcome = as_outcome(mdp, choice, solved, tol, jnp.isfinite(found.spread), found.settled, found.stopped)
    return outcome._replace(history=getattr(memory, "history", None))


def as_outcome(
    mdp: MDP, choice: Choice, solved: Solved, tol: Array | None, finite: Array, settled: Array, stopped: Array
) -> Outcome:
    bounds = jnp.where(mdp.terminal, 0, ROUND_UP * (solved.errors + jnp.abs(solved.remainder)))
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
