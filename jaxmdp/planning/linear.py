"""Solving a `System`: by factorising, doubling, sweeping or a Krylov method, and the choice among them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import contract, take
from jaxmdp.batching import in_blocks, when
from jaxmdp.memory import require_memory
from jaxmdp.models.mdp import scratch_entries
from jaxmdp.planning.system import System

EVALUATIONS = ("direct", "iterative", "krylov")

# Factorising beats any iteration up to the first size. Up to the second, it is the remedy for slow mixing.
_ALWAYS_DIRECT, _SOMETIMES_DIRECT = 128, 3000
_TINY = 24
_KRYLOV_STEPS = 100
# A block of 12 sweeps turns the periods 2, 3, 4 and 6 into one slow mode.
_BLOCK, _LONGEST_BLOCK, _DEPTH = 12, 192, 3
_MAX_DOUBLINGS = 48


class Goal(NamedTuple):
    """When an iterative solve may stop."""

    residual: Array | float
    max_sweeps: Array | int
    # From this many sweeps on, the looser residual will do.
    patience: Array | int = 0
    loose_residual: Array | float = 0.0


class Attempt(NamedTuple):
    solution: Array
    residual: Array
    sweeps: Array


def solve_system(system: System, b: Array, goal: Goal, evaluation: str | None) -> Attempt:
    """Approximate: the caller measures the true residual, and solves again for what is left."""
    start = Attempt(jnp.zeros_like(b), b, jnp.int32(0))
    if evaluation == "direct" or (evaluation is None and len(b) <= _ALWAYS_DIRECT):
        return _factorise(system, start)
    if evaluation == "krylov":
        return _krylov(system, start, goal)
    if evaluation == "iterative":
        return _sweep(system, start, goal)
    # Sweeping for as long as an exact method would take, and then using that, is never far from the best.
    if system.chain.width == 1 and not system.lazy:
        exact, allowance = _double, 4 * _BLOCK
    elif len(b) <= _SOMETIMES_DIRECT:
        exact, allowance = _factorise, 8 + len(b) ** 2 // (100 * system.chain.width)
    else:
        scratch = scratch_entries(system.chain.storage, (len(b), system.chain.num_actions), by_policy=False)
        return in_blocks(_accelerate, scratch)(system, start, goal)
    tried = _accelerate(system, start, goal._replace(max_sweeps=jnp.minimum(goal.max_sweeps, allowance)))
    slow = (tried.sweeps >= allowance) & (system.size(tried.residual) > system.size(b) / 1000)
    return when(slow & ~_met(system, tried, goal), functools.partial(exact, system), tried)


def _met(system: System, attempt: Attempt, goal: Goal) -> Array:
    loose = jnp.where(attempt.sweeps >= goal.patience, goal.loose_residual, 0)
    # Written so that NaN stops the loop.
    return ~(system.size(attempt.residual) > jnp.maximum(goal.residual, loose))


def _repeat(step: Callable[[Attempt], Attempt], system: System, attempt: Attempt, goal: Goal) -> Attempt:
    return lax.while_loop(lambda a: ~_met(system, a, goal) & (a.sweeps < goal.max_sweeps), step, attempt)


def _factorise(system: System, attempt: Attempt) -> Attempt:
    b = attempt.residual
    require_memory(
        3 * len(b) ** 2 * b.dtype.itemsize,
        f"Direct evaluation of {len(b):,} states",
        'Use evaluation="iterative" or "krylov", or leave the choice to the solver.',
    )
    if len(b) <= _TINY:
        z = _eliminate(system.matrix(), b)
    else:
        # LAPACK reads columns. Handed rows as columns, it spares every sweep's chain a copy in that layout.
        rows = dataclasses.replace(system, transposed=False).matrix()
        z = jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(rows.T), b, trans=int(not system.transposed))
    return Attempt(attempt.solution + z, jnp.zeros_like(b), attempt.sweeps + 1)


def _eliminate(matrix: Array, b: Array) -> Array:
    """Gauss-Jordan elimination with pivoting, which on tiny systems compiles faster than LAPACK loads."""
    index = jnp.arange(len(b), dtype=jnp.int32)
    line = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    # Rows stay in place, and each remembers the column that it cleared. A turn begins by subtracting the last
    # turn's pivot row, because XLA copies a table that is read before it is updated.
    def choose_pivot(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        columns, row, factors, cleared, pivots = carry
        columns -= row[:, None] * factors
        column = line(columns, k, 0)
        best = lax.argmax(jnp.where(cleared < 0, jnp.abs(column), -1), 0, jnp.int32)
        row, chosen = line(columns, best, 1), index == best
        factors = jnp.where(chosen, 0, column / line(row, k, 0))
        return columns, row, factors, jnp.where(chosen, k, cleared), jnp.where(chosen, column, pivots)

    columns, zeros = jnp.concatenate([matrix.T, b[None]]), jnp.zeros_like(b)
    start = columns, jnp.zeros_like(columns[:, 0]), zeros, jnp.full_like(index, -1), zeros
    columns, row, factors, cleared, pivots = lax.fori_loop(
        jnp.int32(0), jnp.int32(len(b)), choose_pivot, start
    )
    return jnp.where(cleared == index[:, None], (columns[-1] - row[-1] * factors) / pivots, 0).sum(1)


def _double(system: System, attempt: Attempt) -> Attempt:
    """Where each state has one successor, k rounds of jumping twice as far do the work of 2**k sweeps."""
    successors, weights = system.chain.jumps()
    shrink = jnp.where(system.deflated, system.discount, 0)

    def jump(carry: Any) -> Any:
        z, successors, weights, rounds = carry
        z = z.at[successors].add(weights * z) if system.transposed else z + weights * take(z, successors)
        return z, take(successors, successors), weights * take(weights, successors), rounds + 1

    def reaches_further(carry: Any) -> Array:
        return (carry[2].max() > jnp.finfo(weights.dtype).eps) & (carry[3] < _MAX_DOUBLINGS)

    # The jumps solve the system as it is before deflation.
    b = attempt.residual
    b = b.at[-1].add(-shrink * b.sum()) if system.transposed else b
    z = lax.while_loop(reaches_further, jump, (b, successors, system.discount * weights, jnp.int32(0)))[0]
    z = z if system.transposed else z - shrink * z[-1]
    return Attempt(attempt.solution + z, jnp.zeros_like(z), attempt.sweeps + 1)


def _one_sweep(system: System, attempt: Attempt) -> Attempt:
    return Attempt(attempt.solution + attempt.residual, system.apply(attempt.residual), attempt.sweeps + 1)


def _sweep(system: System, attempt: Attempt, goal: Goal) -> Attempt:
    """Sums `b + apply(b) + ...`. The terms shrink with their own rounding, so this never stalls."""
    return _repeat(functools.partial(_one_sweep, system), system, attempt, goal)


def _accelerate(system: System, attempt: Attempt, goal: Goal) -> Attempt:
    """Sweeps, and if that is slow, Anderson acceleration over blocks of sweeps.

    Closed classes and short periods make a few slow modes, which a block leaves almost alone. The mix of
    the last blocks that best cancels the residual is taken only if it halves it, so nothing gets slower.
    """
    attempt = _sweep(system, attempt, goal._replace(max_sweeps=jnp.minimum(goal.max_sweeps, _BLOCK)))

    def block(carry: tuple[Attempt, list[Any], Array]) -> tuple[Attempt, list[Any], Array]:
        before, earlier, length = carry
        length = jnp.minimum(length, goal.max_sweeps - before.sweeps).astype(jnp.int32)
        # At size 1, no square underflows.
        size = system.size(before.residual)
        b = before.residual / size

        def sweep(z: Array) -> Array:
            return b + system.apply(z)

        step = lax.fori_loop(jnp.int32(0), length - 1, lambda _, z: sweep(z), b)
        left = sweep(step) - step
        blocks = [(step, b - left), *earlier]
        effects = jnp.stack([*(effect for _, effect in blocks), left])
        products = contract("is,js->ij", effects[:-1], effects)
        ridge = jnp.diag(jnp.diag(products)) * (100 * jnp.finfo(size.dtype).eps) + 1e-30 * jnp.eye(_DEPTH)
        shares = _eliminate(products[:, :-1] + ridge, products[:, -1])
        extra, cancelled = (sum(share * part[i] for share, part in zip(shares, blocks)) for i in (0, 1))
        helps = system.size(left - cancelled) < system.size(left) / 2
        step, left = jnp.where(helps, step + extra, step), jnp.where(helps, left - cancelled, left)
        after = Attempt(before.solution + size * step, size * left, before.sweeps + length)
        # Where mixing does not help, longer blocks make its cost vanish.
        slow = ~helps & (system.size(left) > 1 / 2) & (after.sweeps > (_DEPTH + 1) * _BLOCK)
        return after, blocks[:-1], jnp.where(slow, jnp.minimum(2 * length, _LONGEST_BLOCK), length)

    def unfinished(carry: tuple[Attempt, list[Any], Array]) -> Array:
        return ~_met(system, carry[0], goal) & (carry[0].sweeps < goal.max_sweeps)

    nothing = jnp.zeros_like(attempt.solution)
    return lax.while_loop(
        unfinished, block, (attempt, [(nothing, nothing)] * (_DEPTH - 1), jnp.int32(_BLOCK))
    )[0]


def _krylov(system: System, attempt: Attempt, goal: Goal) -> Attempt:
    """Restarted BiCGStab. It breaks down on cycles, so sweeps replace any round that does not help."""

    def restart(attempt: Attempt) -> Attempt:
        b, size = attempt.residual, system.size(attempt.residual)
        reduction = jnp.maximum(goal.residual / size, 10 * jnp.finfo(b.dtype).eps) / 2
        steps = jnp.minimum(goal.max_sweeps - attempt.sweeps, _KRYLOV_STEPS)
        unit, _ = jax.scipy.sparse.linalg.bicgstab(
            lambda z: z - system.apply(z), b / size, tol=reduction, maxiter=steps
        )
        left = b - size * (unit - system.apply(unit))
        helped = system.size(left) < size / 2
        better = Attempt(attempt.solution + size * unit, left, attempt.sweeps + 1)
        attempt = jax.tree.map(lambda new, old: jnp.where(helped, new, old), better, attempt)
        limit = jnp.minimum(goal.max_sweeps, attempt.sweeps + jnp.where(helped, 0, 10 * _KRYLOV_STEPS))
        return _sweep(system, attempt, goal._replace(max_sweeps=limit))

    return _repeat(restart, system, attempt, goal)
