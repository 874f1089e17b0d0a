"""Choosing how to solve a `System`."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import has_one_cpu, in_blocks, when
from jaxmdp.models.listing import listed_entries
from jaxmdp.models.operators import scratch_entries
from jaxmdp.planning.linear.anderson import BLOCK, accelerate
from jaxmdp.planning.linear.direct import ALWAYS_DIRECT, SOMETIMES_DIRECT, factorise
from jaxmdp.planning.linear.doubling import double
from jaxmdp.planning.linear.krylov import bicgstab
from jaxmdp.planning.linear.sparse import is_banded, try_factorising
from jaxmdp.planning.linear.sweeps import sweep
from jaxmdp.planning.linear.system import Attempt, Goal, System

Evaluation = Literal["direct", "iterative", "krylov"] | None
EVALUATIONS = ("direct", "iterative", "krylov", None)
# Up to this many states, a dense factorisation is as quick as a call to the host.
_SPARSE = 500
# In sweeps: the first round, and the least that a sparse factorisation costs, with a narrow band and without one.
_FIRST_SWEEPS, _LEAST_COST, _LEAST_WIDE_COST = 4 * BLOCK, 16 * BLOCK, 64 * BLOCK
# A factorisation may cost this many times the sweeps so far.
_STAKE = 6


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
    can_list = len(b) > _SPARSE and has_one_cpu() and listed_entries(system.chain.storage) > 0
    iterate = _accelerate_or_factorise if can_list and system.chain.width > 1 else accelerate
    if system.chain.width == 1 and not system.lazy:
        exact, allowance = double, 4 * BLOCK
    elif len(b) <= SOMETIMES_DIRECT:
        exact, allowance = factorise, 8 + len(b) ** 2 // (100 * system.chain.width)
    else:
        scratch = scratch_entries(system.chain.storage, (len(b), system.chain.num_actions), by_policy=False)
        return in_blocks(iterate, scratch)(system, start, goal)
    tried = iterate(system, start, goal.within(allowance))
    # Sweeps that gained three digits are doing well enough to go on in the next round.
    slow = (tried.sweeps >= allowance) & (system.size(tried.residual) > system.size(b) / 1000)
    return when(slow & ~goal.is_met(system, tried), functools.partial(exact, system), tried)


def _accelerate_or_factorise(system: System, start: Attempt, goal: Goal) -> Attempt:
    """Sweeps in rounds that double, until a sparse factorisation is cheaper than those that are still needed."""

    def advance(carry: tuple[Attempt, Array]) -> tuple[Attempt, Array]:
        before, cost = carry
        attempt = accelerate(system, before, goal.within(jnp.maximum(2 * before.sweeps, _FIRST_SWEEPS)))
        size, target = system.size(attempt.residual), jnp.maximum(goal.residual, goal.loose_residual)
        rate = jnp.log(system.size(before.residual) / size) / (attempt.sweeps - before.sweeps).astype(
            size.dtype
        )
        needed = jnp.log(size / target) / jnp.maximum(rate, 1e-9)
        # The forecast may be wrong, so the sweeps so far limit what is staked on it.
        stake = jnp.minimum(_STAKE * attempt.sweeps, goal.max_sweeps)
        budget = jnp.fmin(needed, stake.astype(size.dtype)).astype(jnp.int32)
        wanted = goal.is_open(system, attempt) & (budget >= cost)
        wanted = when(
            wanted & (budget < _LEAST_WIDE_COST), lambda _: is_banded(system, len(start.residual)), wanted
        )
        budget = jnp.where(wanted, budget, 0)
        return when(wanted, lambda _: try_factorising(system, attempt, budget), (attempt, cost))

    return lax.while_loop(lambda c: goal.is_open(system, c[0]), advance, (start, jnp.int32(_LEAST_COST)))[0]
