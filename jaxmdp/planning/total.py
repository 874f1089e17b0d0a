"""The total reward at a discount of 1: policy iteration that never leaves the policies that end.

A greedy policy may loop for ever among tied actions, so an action changes only for a real gain. A change that
still closes a loop proves that the loop gains reward.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import magnitude, pick, take, unit_roundoff
from jaxmdp.models.graph import can_reach, ending_policy
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.bellman import backup, reward_table
from jaxmdp.planning.choice import Choice, as_probabilities
from jaxmdp.planning.iteration import Method
from jaxmdp.planning.lifetime import lifetime_margin
from jaxmdp.planning.linear import Goal, solve_system
from jaxmdp.planning.outcome import Outcome, first_of
from jaxmdp.planning.solution import Status
from jaxmdp.planning.stopping import Point, measure
from jaxmdp.planning.system import System

_MAX_SWEEPS = 10**6
_FIRST_REDUCTION = 1 / 20
# The outcomes and the sweeps that the search for an upper bound may spend, however short the policy's episodes.
_CERTIFICATE_WORK, _CERTIFICATE_SWEEPS = 10**9, 50_000


class _Stand(NamedTuple):
    point: Point
    policy: Array  # the one that `point` evaluates
    proposal: Array
    lifetime: Array
    step_error: Array  # times the lifetime, it bounds the error of the evaluation
    settled: Array
    unbounded: Array
    iterations: Array
    history: Array


def search_total(
    mdp: MDP,
    choice: Choice,
    method: Method,
    start: Array | None,
    tol: Array | None,
    limit: Array,
    history: int,
) -> Outcome:
    mdp = mdp.coarsened(unit_roundoff(mdp.dtype))
    rewards, zeros = reward_table(mdp), jnp.zeros(mdp.num_states, mdp.dtype)

    def visit(values: Array) -> Point:
        return measure(mdp, choice, values, backup(mdp, rewards, values))

    point, iterations = visit(zeros if start is None else jnp.where(mdp.terminal, 0, start)), jnp.int32(0)
    if method.sweeps_only:
        # Sweeps may settle on a value that no ending policy earns, or never settle. They only give a start.
        most = jnp.where(
            can_reach(mdp, None, mdp.terminal).all(), jnp.minimum(limit - 1, 10**4 + 10 * len(zeros)), 0
        )
        point, iterations = lax.while_loop(
            lambda c: (c[0].spread > c[0].rounding) & (c[1] < most),
            lambda c: (visit(c[0].backed_up), c[1] + 1),
            (point, iterations),
        )
    if choice.policy is None:
        informed = start is not None or method.sweeps_only
        preferred = point.q >= (point.q.max(1, keepdims=True) - point.rounding) if informed else mdp.allowed
        policy, can_end = ending_policy(mdp, preferred)
        policy = policy if choice.is_greedy else as_probabilities(mdp, policy)
    else:
        policy, can_end = choice.policy, can_reach(mdp, choice.policy, mdp.terminal)

    def step(stand: _Stand) -> _Stand:
        policy, following = stand.proposal, Choice(stand.proposal, choice.temperature)
        old = measure(mdp, following, stand.point.values, stand.point.q)
        # Leaving out what rounding explains keeps noise from flipping tied actions for ever.
        residual = jnp.where(jnp.abs(old.residual) > old.rounding / 4, old.residual, 0)
        system, target = System.of(mdp, policy).rough, old.rounding / 8
        if method.partial and choice.is_greedy:
            # The first policies will soon change. Later ones are evaluated in full, so this cannot cycle.
            target = jnp.maximum(target, old.spread * _FIRST_REDUCTION ** (1.0 + stand.iterations / 2))
        uncounted = ~mdp.terminal + system.apply(stand.lifetime) - stand.lifetime
        solved = jax.vmap(lambda b, x: solve_system(system, b, Goal(x, _MAX_SWEEPS), method.evaluation))(
            jnp.stack([residual, uncounted]), jnp.stack([target, 1 / 32]).astype(mdp.dtype)
        )
        correction, extension = jnp.where(mdp.terminal, 0, solved.solution + solved.residual)
        lifetime = stand.lifetime + extension

        point = visit(old.values + correction)
        own = measure(mdp, following, point.values, point.q)
        margin = lifetime_margin(mdp, policy, lifetime)[1]
        step_error = 1.1 * (own.spread + own.rounding + mdp.reward_error) / margin
        step_error = jnp.where((margin > 0) & (lifetime >= 0).all(), step_error, jnp.inf)
        proposal, changed, unbounded = _improve(
            mdp, choice, policy, point, own, 2 * step_error * lifetime.max()
        )
        settled = ~changed & (own.spread <= own.rounding)
        recorded = (
            stand.history.at[stand.iterations].set(point.values, mode="drop") if history else stand.history
        )
        return _Stand(
            point, policy, proposal, lifetime, step_error, settled, unbounded, stand.iterations + 1, recorded
        )

    def goes_on(stand: _Stand) -> Array:
        return (
            can_end.all()
            & ~stand.settled
            & ~stand.unbounded
            & jnp.isfinite(stand.step_error)
            & (stand.iterations < limit)
        )

    no, recorded = jnp.bool_(False), jnp.full((history, mdp.num_states), jnp.nan, mdp.dtype)
    stand = lax.while_loop(
        goes_on, step, _Stand(point, policy, policy, zeros, zeros[0], no, no, iterations, recorded)
    )

    values = Choice(stand.policy, choice.temperature).values(mdp, stand.point.q)
    size = jnp.maximum(magnitude(values), stand.point.q_size + mdp.cancellation)
    bound = policy_bound = 1.0001 * stand.step_error * stand.lifetime.max()
    if choice.policy is None:
        bound = jnp.maximum(bound, 1.0001 * (_ceiling(mdp, choice, stand) - values).max())
    # Soft choices find a loop that gains by making their episodes ever longer.
    endless = jnp.isinf(stand.step_error) & jnp.isfinite(size)
    fault = first_of(
        (~can_end.all(), Status.NEVER_ENDS),
        (stand.unbounded | (endless & (choice.policy is None) & (not choice.is_greedy)), Status.UNBOUNDED),
        (endless, Status.PRECISION_LIMIT),
    )
    actions = stand.policy if choice.is_greedy else None
    found = values, stand.point.q, zeros[0], actions, bound, policy_bound, size, stand.settled, fault
    return Outcome(*found, stand.iterations, stand.history)


def _improve(
    mdp: MDP, choice: Choice, policy: Array, point: Point, own: Point, doubt: Array
) -> tuple[Array, Array, Array]:
    """The next policy, whether it is a real change, and whether it found a loop that gains reward."""
    best = choice.act(mdp, point.q)
    if choice.policy is not None:
        return policy, jnp.bool_(False), jnp.bool_(False)
    if not choice.is_greedy:
        return best, point.spread > point.rounding, ~can_reach(mdp, best, mdp.terminal).all()
    gains = pick(point.q, best) - pick(point.q, policy)

    # An error in the values can fake a gain, so a change that closes a loop must exceed the `doubt`.
    def propose(carry: Any) -> Any:
        needed = carry[0]
        proposal = jnp.where(gains > needed, best, policy)
        ends = can_reach(mdp, proposal, mdp.terminal)
        return jnp.where(ends, needed, doubt + needed), proposal, ends.all(), carry[3] + 1

    least = jnp.full_like(gains, 2 * (own.rounding + mdp.reward_error) + own.spread)
    start = least, policy, jnp.bool_(False), jnp.int32(0)
    _, proposal, ends, _ = lax.while_loop(lambda carry: ~carry[2] & (carry[3] < 2), propose, start)
    return proposal, (proposal != policy).any(), ~ends & jnp.isfinite(doubt)


def _ceiling(mdp: MDP, choice: Choice, stand: _Stand) -> Array:
    """Values that no backup can raise, which no policy that ends can beat. Infinite if none are found.

    Around a free loop, rounding leaves no room to spare. But an action that earns nothing is worth no more
    than its best successor, exactly.
    """
    rewards, error = reward_table(mdp), 2 * (stand.point.rounding + mdp.reward_error)
    affordable = min(
        _CERTIFICATE_WORK // (math.prod(rewards.shape) * mdp.storage.num_outcomes), _CERTIFICATE_SWEEPS
    )
    most = 100 + jnp.maximum(10 * stand.lifetime.max(), affordable)

    def raise_values(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values = carry[0]

        def best_successor(successors: Array, chances: Array, rewards: Array) -> Array:
            return jnp.where(
                chances > 0, jnp.where(rewards <= 0, take(values, successors), jnp.inf), -jnp.inf
            ).max(-1)

        q, cap = (
            backup(mdp, rewards, values),
            mdp.storage.map_rows(best_successor) if choice.is_greedy else jnp.inf,
        )
        needed, ample = (choice.values(mdp, jnp.minimum(q + k * error, cap)) for k in (1, 2))
        holds = (needed <= values).all()
        return jnp.where(holds, values, jnp.maximum(values, ample)), holds, carry[2] + 1

    start = (
        stand.point.values + (stand.step_error + 2 * error) * stand.lifetime,
        jnp.bool_(False),
        jnp.int32(0),
    )
    values, holds, _ = lax.while_loop(lambda c: stand.settled & ~c[1] & (c[2] < most), raise_values, start)
    # `error` holds for values of up to twice the size that it was worked out for.
    return jnp.where(holds & (magnitude(values) <= 2 * stand.point.values_size + 1e-25), values, jnp.inf)
