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
from jaxmdp.planning.linear.sparse import try_factorising
from jaxmdp.planning.linear.sweeps import sweep
from jaxmdp.planning.linear.system import Attempt, Goal, System

Evaluation = Literal["direct", "iterative", "krylov"] | None
EVALUATIONS = ("direct", "iterative", "krylov", None)
# Up to this many states, a dense factorisation is as quick as a call to the host.
_SPARSE = 500
# What the quickest sparse factorisation costs.
_FIRST_SWEEPS = 16 * BLOCK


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
    """Sweeps until they have cost as much as a sparse factorisation would, which the host says when it is asked."""

    def advance(carry: tuple[Attempt, Array]) -> tuple[Attempt, Array]:
        attempt = accelerate(system, carry[0], goal.within(carry[1]))
        size, target = system.size(attempt.residual), jnp.maximum(goal.residual, goal.loose_residual)
        # Sweeps that are over half way there finish sooner by themselves.
        slow = goal.is_open(system, attempt) & (size / system.size(start.residual) > target / size)
        return when(slow, lambda _: try_factorising(system, attempt, slow), (attempt, 2 * attempt.sweeps))

    return lax.while_loop(lambda c: goal.is_open(system, c[0]), advance, (start, jnp.int32(_FIRST_SWEEPS)))[0]
