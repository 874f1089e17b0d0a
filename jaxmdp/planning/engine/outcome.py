"""What a criterion's search hands on, and the status that it earns."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmdp.models.mdp import MDP
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.solution import Status

# Shares of the answer's size. Without a `tol`, a bound above the first is worth tightening, and one above the
# second certifies too little to be called a solution.
LOOSE_BOUND, _USELESS_BOUND = 1e-4, 0.1
# A status that no user sees: the fast backup has done what it can, and the compensated one must finish.
UNREFINED = -1


class Outcome(NamedTuple):
    values: Array  # minus `offset`, which is kept apart so that their differences stay accurate
    q: Array  # also minus `offset`
    offset: Array  # or, for the average reward, the gain
    decision: Array | None  # the greedy actions, or a soft policy's Q-values up to a constant in each state
    bounds: Array
    status: Array
    iterations: Array
    by_state: Array  # whether each state has its own accuracy, which derivatives must then have too
    history: Array | None = None

    def is_usable(self, strict: bool) -> Array:
        """Whether the user gets the values. Without `strict`, that includes those that fall short of `tol`."""
        return self.status <= (Status.CONVERGED if strict else Status.PRECISION_LIMIT)

    def policy(self, mdp: MDP, choice: Choice) -> Array:
        if choice.policy is not None:
            return choice.policy
        assert self.decision is not None
        return (
            self.decision
            if choice.is_greedy
            else choice.act(mdp, jnp.where(mdp.allowed, self.decision, -jnp.inf))
        )


class Solved(NamedTuple):
    """Values as two floats, and a certified bound on their errors."""

    values: Any
    remainder: Any
    errors: Any
    decision: Any
    iterations: Any


def decide(choice: Choice, q: Array, actions: Array) -> Array | None:
    """An outcome's `decision`."""
    return None if choice.policy is not None else actions if choice.is_greedy else q


def first_of(*cases: tuple[Array | bool, Array | int]) -> Array:
    """The status of the first case that holds."""
    status = jnp.int32(Status.CONVERGED)
    for holds, code in reversed(cases):
        status = jnp.where(holds, jnp.int32(code), status)
    return status


def judge(bound: Array, size: Array, tol: Array | None, settled: Array, stalled: Array) -> Array:
    """The status of an answer of this size. It has `settled` or `stalled`, or else it ran out of iterations."""
    # All-zero values have no size, and a bound not far above underflow.
    met = settled & (bound <= _USELESS_BOUND * size + 1e-20) if tol is None else bound <= tol
    return first_of(
        (~jnp.isfinite(size), Status.NOT_FINITE),
        (~met & (settled | stalled), Status.PRECISION_LIMIT),
        (~met, Status.ITERATION_LIMIT),
    )
