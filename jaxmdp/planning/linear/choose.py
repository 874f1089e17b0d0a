"""Choosing how to solve a `System`. The choice goes by its shapes alone, so it is the same however it is called."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.batching import in_blocks, when
from jaxmdp.models.listing import listed_entries
from jaxmdp.models.operators import scratch_entries
from jaxmdp.models.storage.base import Storage
from jaxmdp.planning.linear import band
from jaxmdp.planning.linear.anderson import BLOCK, Remedy, accelerate
from jaxmdp.planning.linear.direct import ALWAYS_DIRECT, SOMETIMES_DIRECT, factorise
from jaxmdp.planning.linear.doubling import double
from jaxmdp.planning.linear.krylov import bicgstab
from jaxmdp.planning.linear.sweeps import sweep
from jaxmdp.planning.linear.system import Attempt, Goal, System

Evaluation = Literal["direct", "iterative", "krylov"] | None
EVALUATIONS = ("direct", "iterative", "krylov", None)


def is_direct(num_states: int, evaluation: Evaluation) -> bool:
    return evaluation == "direct" or (evaluation is None and num_states <= ALWAYS_DIRECT)


def may_factorise_band(storage: Storage, num_states: int, is_mixed: bool) -> bool:
    """`is_mixed` says that the policy has several actions in a state."""
    return (
        (is_mixed or storage.num_outcomes > 1)
        and num_states > SOMETIMES_DIRECT
        and listed_entries(storage) > 0
    )


def solve_system(system: System, b: Array, goal: Goal, evaluation: Evaluation) -> Attempt:
    """Approximate: the caller measures the true residual, and solves again for what is left."""
    start, chain = Attempt(jnp.zeros_like(b), b, jnp.int32(0)), system.chain
    if is_direct(len(b), evaluation):
        return factorise(system, start)
    if evaluation is not None:
        return (bicgstab if evaluation == "krylov" else sweep)(system, start, goal)
    # Jumps add up the gain before they take it out, which only a chain too long to factorise must put up with.
    if chain.width == 1 and not system.lazy and not (system.has_gain and len(b) <= SOMETIMES_DIRECT):
        return accelerate(Remedy(double, 4 * BLOCK), system, start, goal)
    if len(b) <= SOMETIMES_DIRECT:
        return accelerate(
            Remedy(factorise, 8 * BLOCK + len(b) ** 2 // (100 * chain.width)), system, start, goal
        )
    remedy = (
        Remedy(_factorise_if_banded, 24 * BLOCK)
        if may_factorise_band(chain.storage, len(b), chain.num_actions > 1 or system.lazy)
        else None
    )
    scratch = scratch_entries(chain.storage, (len(b), chain.num_actions), by_policy=False)
    return in_blocks(functools.partial(accelerate, remedy), scratch)(system, start, goal)


def _factorise_if_banded(system: System, attempt: Attempt) -> Attempt:
    def finish(attempt: Attempt) -> Attempt:
        return attempt.finished(attempt.residual) if system.skips_band else band.factorise(system, attempt)

    return when(band.is_banded(system, len(attempt.residual)), finish, attempt)
