"""What a criterion's search hands on, and the status that it earns."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmdp.models.mdp import MDP
from jaxmdp.planning.derivatives import Answer
from jaxmdp.planning.solution import Status

# Shares of the answer's size. Without a `tol`, a bound above the first is worth tightening, and one above the
# second certifies too little to be called a solution.
LOOSE_BOUND, _USELESS_BOUND = 1e-5, 0.1


class Outcome(NamedTuple):
    values: Array  # minus `offset`, as is `q`
    q: Array
    offset: Array
    actions: Array | None  # the greedy policy, unless it is given or soft
    bound: Array
    policy_bound: Array  # on the distance from the returned policy's value alone
    size: Array
    settled: Array  # whether further work would gain nothing
    fault: Array  # the `Status` of a model that has no solution
    iterations: Array
    history: Array


class Report(NamedTuple):
    error_bound: Array
    status: Array
    iterations: Array
    history: Array


def first_of(*cases: tuple[Any, Any]) -> Array:
    """The status of the first case that holds."""
    status = jnp.int32(Status.CONVERGED)
    for holds, code in reversed(cases):
        status = jnp.where(holds, jnp.int32(code), status)
    return status


def judge(
    mdp: MDP, outcome: Outcome, refusal: Array, tol: Array | None, strict: bool
) -> tuple[Answer, Report]:
    fault = jnp.where(refusal != Status.CONVERGED, refusal, outcome.fault)
    # All-zero values have no size, and a bound of a few denormals.
    useful = outcome.settled & (outcome.policy_bound <= _USELESS_BOUND * outcome.size + 1e-25)
    met = useful if tol is None else outcome.bound <= tol
    finite = jnp.isfinite(outcome.policy_bound + outcome.size)
    status = first_of(
        (fault != Status.CONVERGED, fault),
        (~finite, Status.NOT_FINITE),
        (~met & outcome.settled, Status.PRECISION_LIMIT),
        (~met, Status.ITERATION_LIMIT),
    )
    sound = finite & (fault == Status.CONVERGED)
    usable = status == Status.CONVERGED if strict else sound
    accuracy = 0 * outcome.size if tol is None else jnp.minimum(tol / outcome.size, LOOSE_BOUND)

    # A failed element hands on zeros, which cannot spoil a parameter that it shares with others.
    values, offset, accuracy = (jnp.where(usable, x, 0) for x in (outcome.values, outcome.offset, accuracy))
    q = jnp.where(usable & mdp.allowed, outcome.q, 0)
    report = Report(jnp.where(sound, outcome.bound, jnp.inf), status, outcome.iterations, outcome.history)
    return Answer(values, q, offset, outcome.actions, usable, accuracy), report
