"""Elimination without subtraction (Grassmann, Taksar and Heyman, 1985).

A pivot is the chance of leaving a state. Found as a sum of the ways out, and not as 1 minus the chance of
staying, it keeps its relative accuracy however slowly the chain mixes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxmdp._core.floats import contract
from jaxmdp._core.indexing import take
from jaxmdp._core.memory import require_memory
from jaxmdp.planning.linear.system import System

_SMALLEST_BLOCK, _MOST_BLOCKS = 48, 24


def require_room(b: Array) -> None:
    require_memory(
        3 * len(b) ** 2 * b.dtype.itemsize,
        f"Direct evaluation of {len(b):,} states",
        'Use evaluation="iterative" or "krylov", or leave the choice to the solver.',
    )


def moves_and_exits(system: System) -> tuple[Array, Array, Array]:
    """The discounted chances `[S, S]` of moving to another state, and those `[S]` of staying and of leaving."""
    transitions = system.discount * system.chain.matrix()
    stays = jnp.eye(len(transitions), dtype=bool)
    exits = jnp.where(system.chain.has_ended(len(transitions)), 1, system.exits)
    return jnp.where(stays, 0, transitions), jnp.where(stays, transitions, 0).sum(1), exits


def factorise(moves: Array, exits: Array) -> Array:
    """The LU factors of `diag(moves.sum(1) + exits) - moves`, in one matrix."""
    size = len(exits)
    num_blocks = min(-(-size // _SMALLEST_BLOCK), _MOST_BLOCKS)
    if num_blocks == 1:
        return _factorise_block(moves, exits)
    width = -(-size // num_blocks)
    padding = (0, -size % width)
    rows = jnp.arange(size + padding[1], dtype=jnp.int32)

    def eliminate(first: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, exits = carry
        first, later = first * width, rows >= (first + 1) * width
        across, down = (lax.dynamic_slice_in_dim(matrix, first, width, axis) for axis in (0, 1))
        own_exits, onward = lax.dynamic_slice_in_dim(exits, first, width), jnp.where(later[None], across, 0)
        # Entries off the diagonal are negative, so each minus sign here adds sizes.
        block = _factorise_block(
            -lax.dynamic_slice_in_dim(across, first, width, 1), own_exits - onward.sum(1)
        )
        upper = solve_triangular(block, jnp.column_stack([onward, own_exits]), lower=True, unit_diagonal=True)
        lower = solve_triangular(block, jnp.where(later[:, None], down, 0).T, trans=1).T
        update = contract("ik,kj->ij", lower, upper)
        matrix = matrix - update[:, :-1]
        matrix = lax.dynamic_update_slice_in_dim(
            matrix, jnp.where(later[None], upper[:, :-1], across), first, 0
        )
        down = lax.dynamic_update_slice_in_dim(jnp.where(later[:, None], lower, down), block, first, 0)
        return lax.dynamic_update_slice_in_dim(matrix, down, first, 1), exits - update[:, -1]

    start = jnp.pad(-moves, padding), jnp.pad(exits, padding, constant_values=1)
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(rows) // width), eliminate, start)[0][:size, :size]


def _factorise_block(moves: Array, exits: Array) -> Array:
    index = jnp.arange(len(exits) + 1, dtype=jnp.int32)

    def eliminate(k: Array, table: Array) -> Array:
        onward = jnp.where(index > k, lax.dynamic_index_in_dim(table, k, 0, keepdims=False), 0)
        arriving = jnp.where(index[:-1] > k, lax.dynamic_index_in_dim(table, k, 1, keepdims=False), 0)
        return table + arriving[:, None] * (onward / onward.sum())[None]

    table = lax.fori_loop(
        jnp.int32(0), jnp.int32(len(exits) - 1), eliminate, jnp.column_stack([moves, exits])
    )
    upper = jnp.triu(table, 1)
    pivots = upper.sum(1)
    return jnp.diag(pivots) - upper[:, :-1] - jnp.tril(table[:, :-1], -1) / pivots[None]


def substitute(factors: Array, b: Array, transposed: bool) -> Array:
    trans = int(transposed)
    for lower in (False, True) if transposed else (True, False):
        b = solve_triangular(factors, b, trans=trans, lower=lower, unit_diagonal=lower)
    return b


def solve(system: System, b: Array) -> Array:
    """The solution of any system, from its whole matrix."""
    require_room(b)
    columns = jnp.arange(len(b), dtype=jnp.int32)[None]
    return eliminate(system, b, Elimination(*moves_and_exits(system), columns, factorise, substitute))


class Elimination(NamedTuple):
    """A system's chances in some layout, and how to factorise in that layout."""

    moves: Array  # [S, width]
    stays: Array
    exits: Array
    columns: Array  # the state that each of the moves leads to
    factorise: Callable[[Array, Array], Array]  # its factors are shaped like the moves
    substitute: Callable[[Array, Array, bool], Array]


def eliminate(system: System, b: Array, elimination: Elimination) -> Array:
    """A deflated system is cut open at its most visited state."""
    moves, stays, exits, columns, factorise, substitute = elimination
    if system.deflated is False:
        return substitute(factorise(moves, exits), b, system.transposed)
    # Visits are counted against the hub's, so a rare hub would make them overflow. An exit that is far rarer
    # than any move, yet far from underflow, finds a common one.
    ones, rare_exit = jnp.ones_like(b), jnp.finfo(b.dtype).tiny ** 0.5

    def factorise_and_find_hub(
        carry: tuple[Array, Array], extra_exit: Array
    ) -> tuple[tuple[Array, Array], None]:
        is_hub = carry[1]
        entering = jnp.where(take(is_hub, columns), moves, 0)
        # Staying in the hub is a return to it, like any other.
        staying = jnp.where(is_hub, stays, 0)
        factors = factorise(moves - entering, exits + entering.sum(1) + staying + extra_exit)
        found = system.deflated & (jnp.arange(len(b), dtype=int) == substitute(factors, ones, True).argmax())
        return (factors, jnp.where(extra_exit > 0, found, is_hub)), None

    start = jnp.zeros_like(moves), jnp.zeros(len(b), bool)
    factors, is_hub = lax.scan(factorise_and_find_hub, start, jnp.array([rare_exit, 0], b.dtype))[0]
    visits = substitute(factors, is_hub.astype(b.dtype), True)
    shares = visits / jnp.where(system.deflated, visits.sum(), 1)
    if system.transposed:
        total = jnp.where(system.deflated, b.sum(), 0)
        spread = substitute(factors, b.at[system.anchor_state].add(-system.discount * total), True)
        return spread + (total - spread.sum()) * shares
    gain = (shares * b).sum()
    relative = substitute(factors, b - gain, False)
    return relative - system.drift(relative) + gain
