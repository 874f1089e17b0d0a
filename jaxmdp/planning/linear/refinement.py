"""A differentiable linear solve that is accurate or NaN."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.floats import unit_roundoff
from jaxmdp.planning.linear import gth
from jaxmdp.planning.linear.choose import Evaluation, is_direct, solve_system
from jaxmdp.planning.linear.direct import SOMETIMES_DIRECT
from jaxmdp.planning.linear.system import Attempt, Goal, System

# In units of rounding: a residual that is not worth refining, overall and in one state, and one that rounding
# cannot explain.
_NOISE, _STATE_NOISE, _FAILURE = 4, 8, 1024
# A residual grows into an error by the chain's memory, in steps. Memories up to this length lose no more digits
# than plain iteration at an everyday discount, and are not worth measuring.
_SHORT_MEMORY = 20_000
# Where elimination cannot take over, a solution whose estimated relative error passes this is refused.
_WORST_ERROR = 1e-2


class Accuracy(NamedTuple):
    residual: Array | float  # as a share of `b`: what is accepted besides rounding
    by_state: Array | bool  # whether each state's residual must reach that state's own rounding
    max_sweeps: Array


def solve_accurately(
    system: System, b: Array, accuracy: Accuracy, evaluation: Evaluation, periodic: bool = False
) -> Array:
    """Solves `z = b + system.apply(z)`. `periodic` says that no discount damps a periodic chain."""
    frozen, accuracy = _frozen(system), lax.stop_gradient(accuracy)
    return lax.custom_linear_solve(
        lambda z: z - system.apply(z),
        b,
        solve=lambda _, b: _solve(frozen, b, accuracy, evaluation, periodic),
        transpose_solve=lambda _, b: _solve(frozen.transpose, b, accuracy, evaluation, periodic),
    )


def _frozen(system: System) -> System:
    return dataclasses.replace(lax.stop_gradient(system), deflated=system.deflated)


def _solve(system: System, b: Array, accuracy: Accuracy, evaluation: Evaluation, periodic: bool) -> Array:
    def eliminate(_: Array) -> Array:
        z = gth.solve(system, b)
        return jnp.where(jnp.isfinite(z).all(), z, jnp.nan)

    direct = is_direct(len(b), evaluation)
    if direct and (periodic or accuracy.by_state is True):
        return eliminate(b)
    wanted, may_be_long = accuracy.max_sweeps > 0, system.complement * _SHORT_MEMORY < 1
    iterated = dataclasses.replace(system, lazy=periodic)
    if direct:
        needs_elimination = wanted & (may_be_long | accuracy.by_state)
        rough = accuracy._replace(
            by_state=False, max_sweeps=jnp.where(needs_elimination, 0, accuracy.max_sweeps)
        )
        return when(needs_elimination, eliminate, _refine(iterated, b, rough, evaluation))

    can_eliminate = evaluation is None and len(b) <= SOMETIMES_DIRECT
    longest = _WORST_ERROR / unit_roundoff(b.dtype)
    longest = _SHORT_MEMORY / 20 if can_eliminate else longest

    def solve_next(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Rounds 0 and 1 are inverse iteration, whose growth estimates the memory. Round 2 solves for `b`."""
        count, z, memory = carry
        probing = count < 2
        rough = Accuracy(jnp.where(count == 0, 0.01 / len(b), 0.05), False, accuracy.max_sweeps)
        goal = Accuracy(*(jnp.where(probing, x, y) for x, y in zip(rough, accuracy)))
        goal = goal._replace(max_sweeps=jnp.where(memory <= longest, goal.max_sweeps, 0))
        z = _refine(iterated, jnp.where(probing, z / system.size(z), b), goal, evaluation)
        return count + 1, z, jnp.where(probing, jnp.maximum(memory, system.size(z)), memory)

    start = jnp.where(may_be_long, jnp.int32(0), 2), _arbitrary(b), jnp.zeros((), b.dtype)
    z = lax.while_loop(lambda carry: carry[0] < 3, solve_next, start)[1]
    return when(wanted & jnp.isnan(z).any(), eliminate, z) if can_eliminate else z


def _arbitrary(like: Array) -> Array:
    """Positive numbers with no pattern that a chain's slow modes could be blind to."""
    words = lax.iota(jnp.uint32, len(like)) + 1
    for _ in range(3):
        words = (words ^ (words >> 15)) * jnp.uint32(0x9E3779B9)
    return (words >> 8).astype(like.dtype) + 1


def _refine(system: System, b: Array, accuracy: Accuracy, evaluation: Evaluation) -> Array:
    """Solves again for the true residual, for as long as that halves it."""
    size, roundoff = system.size(b), unit_roundoff(b.dtype)
    system = system.skipping(jnp.where(accuracy.by_state, 0, roundoff).astype(b.dtype))
    rough = system.rough
    # At size 1, no residual underflows.
    unit = b / jnp.where(size > 0, size, 1) / (2 if system.lazy else 1)
    floor = accuracy.residual + jnp.finfo(b.dtype).tiny / roundoff

    def unexplained(residual: Array, sizes: Array, roundings: Array) -> tuple[Array, Array]:
        """The part of a residual that is worth solving for, and how small a solve should make it."""
        overall = accuracy.residual + roundings * _NOISE * roundoff * system.size(sizes)
        own = floor + roundings * _STATE_NOISE * roundoff * sizes
        counts = jnp.where(
            accuracy.by_state, ~(jnp.abs(residual) <= own), ~(system.size(residual) <= overall)
        )
        # Solving also for what nearly counts keeps it from counting next time.
        nearly = counts.any() & ~(accuracy.by_state & (jnp.abs(residual) <= own / 2))
        smallest = system.size(jnp.where(counts, jnp.where(counts, own, jnp.inf).min(), 0))
        left = jnp.where(nearly, residual, 0)
        return left, jnp.where(
            accuracy.by_state, jnp.maximum(smallest, roundoff * system.size(left)), overall
        ) / 2

    def refine(carry: tuple[Attempt, Array, Array, Array]) -> tuple[Attempt, Array, Array, Array]:
        attempt, target, roundings, _ = carry
        step = solve_system(
            rough, attempt.residual, Goal(target, accuracy.max_sweeps - attempt.sweeps), evaluation
        )
        z = attempt.solution + (step.solution + step.residual)
        residual, sizes = (unit - z) + system.apply(z), jnp.abs(unit) + jnp.abs(z)
        sizes = when(accuracy.by_state, lambda sizes: sizes + system.apply(jnp.abs(z), 1), sizes)
        # A long sum can round by more than the usual noise. One round that does not help allows for that.
        helped = system.size(unexplained(residual, sizes, roundings)[0]) < system.size(attempt.residual) / 2
        stuck, roundings = ~helped & (roundings > 1), jnp.where(helped, roundings, _FAILURE / _NOISE)
        left, target = unexplained(residual, sizes, roundings)
        return Attempt(z, left, attempt.sweeps + step.sweeps), target, roundings, stuck

    def worth_refining(carry: tuple[Attempt, Array, Array, Array]) -> Array:
        return (system.size(carry[0].residual) > 0) & ~carry[3] & (carry[0].sweeps < accuracy.max_sweeps)

    first_target = (accuracy.residual + _NOISE * roundoff * jnp.ones_like(size)) / 2
    start = (
        Attempt(jnp.zeros_like(b), unit, jnp.int32(0)),
        first_target,
        jnp.ones_like(size),
        jnp.bool_(False),
    )
    attempt = lax.while_loop(worth_refining, refine, start)[0]
    # A singular system has huge solutions, whose residuals are lost in their rounding.
    solved = (system.size(attempt.residual) == 0) & (_NOISE * roundoff * system.size(attempt.solution) < 0.1)
    return jnp.where(solved, attempt.solution * size, jnp.nan)
