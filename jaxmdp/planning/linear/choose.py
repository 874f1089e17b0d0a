"""Choosing how to solve a `System`."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.batching import in_blocks, when
from jaxmdp.models.operators import scratch_entries
from jaxmdp.planning.linear.anderson import BLOCK, accelerate
from jaxmdp.planning.linear.direct import ALWAYS_DIRECT, SOMETIMES_DIRECT, factorise
from jaxmdp.planning.linear.doubling import double
from jaxmdp.planning.linear.krylov import bicgstab
from jaxmdp.planning.linear.sweeps import sweep
from jaxmdp.planning.linear.system import Attempt, Goal, System

Evaluation = Literal["direct", "iterative", "krylov"] | None
EVALUATIONS = ("direct", "iterative", "krylov", None)


def is_direct(num_states: int, evaluation: Evaluation) -> bool:
    return evaluation == "direct" or (evaluation is None and num_states <= ALWAYS_DIRECT)


def solve_system(system: System, b: Array, goal: Goal, evaluation: Evaluation) -> Attempt:
    """Approximate: the caller measures the true residual, and solves again for what is left."""
    start = Attempt(jnp.zeros_like(b), b, jnp.int32(0))
    if is_direct(len(b), evaluation):
        return factorise(system, start)
    if evaluation is not None:
        return (bicgstab if evaluation == "krylov" else sweep)(system, start, goal)
    # Sweeping for as long as an exact method would take, and then using that, is never far from the best.
    if system.chain.width == 1 and not system.lazy:
        exact, allowance = double, 4 * BLOCK
    elif len(b) <= SOMETIMES_DIRECT:
        exact, allowance = factorise, 8 + len(b) ** 2 // (100 * system.chain.width)
    else:
        scratch = scratch_entries(system.chain.storage, (len(b), system.chain.num_actions), by_policy=False)
        return in_blocks(accelerate, scratch)(system, start, goal)
    tried = accelerate(system, start, goal.within(allowance))
    # Sweeps that gained three digits are doing well enough to go on in the next round.
    slow = (tried.sweeps >= allowance) & (system.size(tried.residual) > system.size(b) / 1000)
    return when(slow & ~goal.is_met(system, tried), functools.partial(exact, system), tried)
