"""Elimination without subtraction for a chain whose moves are short, in time and memory that grow with its length."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.indexing import take
from jaxmdp.planning.linear import gth
from jaxmdp.planning.linear.system import Attempt, System

# The longest move, as the states are numbered. A move to a terminal state may be of any length.
REACH = 8
_WIDTH = 2 * REACH + 1


def is_banded(system: System, num_states: int) -> Array:
    def is_far(goes_on: Array, successors: Array, states: Array) -> Array:
        return jnp.where(jnp.abs(successors - states) > REACH, take(goes_on, successors), 0)

    goes_on = (~system.chain.has_ended(num_states)).astype(system.discount.dtype)
    return ~system.chain.expect_term(is_far, goes_on).any()


def factorise(system: System, attempt: Attempt) -> Attempt:
    b, chain = attempt.residual, system.chain
    states, ended = jnp.arange(len(b), dtype=jnp.int32), chain.has_ended(len(b))

    def chance_of(colour: Array) -> Array:
        """No two states of one colour lie in one row's band. The last two colours are for the terminal states."""
        marked = jnp.where(ended, colour >= _WIDTH, states % _WIDTH == colour)
        return system.discount * chain.expect(jnp.where(marked, jnp.where(colour > _WIDTH, b, 1), 0))

    chances = lax.map(chance_of, jnp.arange(_WIDTH + 2, dtype=jnp.int32))
    columns = states[:, None] + jnp.arange(-REACH, REACH + 1, dtype=jnp.int32)[None]
    band = jnp.take_along_axis(chances.T, columns % _WIDTH, 1, mode="promise_in_bounds")
    exits = jnp.where(ended, 1, system.exits + chances[-2])
    columns = jnp.clip(columns, 0, len(b) - 1)
    elimination = gth.Elimination(
        band.at[:, REACH].set(0), band[:, REACH], exits, columns, _factorise, _substitute
    )
    z = gth.eliminate(system, b if system.transposed else b + chances[-1], elimination)
    if system.transposed:
        z += jnp.where(ended, system.discount * chain.spread(z), 0)
    return attempt.finished(2 * z if system.lazy else z)


def _factorise(moves: Array, exits: Array) -> Array:
    """For each state, what arrives from the next few when it is eliminated, its pivot, and what leads on to them."""

    def eliminate(window: Array, row: Array) -> tuple[Array, Array]:
        """The window's rows begin with their exits, and go on with their moves to the oldest state and beyond."""
        table = jnp.concatenate([window, row[None]])
        onward, arriving = table[0, 2 : REACH + 2], table[1:, 1]
        pivot = table[0, 0] + onward.sum()
        table = table[1:] + arriving[:, None] * (table[:1] / pivot)
        window = jnp.concatenate([table[:, :1], table[:, 2:], jnp.zeros_like(table[:, :1])], 1)
        return window, jnp.concatenate([arriving, pivot[None], onward])

    # States that only exit fill the window before the first state and after the last.
    spare = jnp.zeros((REACH, _WIDTH + 1), moves.dtype).at[:, 0].set(1)
    rows = jnp.concatenate([jnp.column_stack([exits, moves]), spare])
    return lax.scan(eliminate, spare, rows)[1][REACH:]


def _substitute(factors: Array, b: Array, transposed: bool) -> Array:
    arriving, pivots, onward = factors[:, :REACH], factors[:, REACH], factors[:, REACH + 1 :]
    arriving, onward = (onward, arriving) if transposed else (arriving, onward)

    def push(passed_on: Array, state: tuple[Array, ...]) -> tuple[Array, Array]:
        own, weights, pivot = state
        own = (own + passed_on[0]) / pivot
        return jnp.pad(passed_on[1:], (0, 1)) + weights * own, own

    def pull(later: Array, state: tuple[Array, ...]) -> tuple[Array, Array]:
        own, weights, pivot = state
        own += (weights * later).sum() / pivot
        return jnp.concatenate([own[None], later[:-1]]), own

    nothing = jnp.zeros(REACH, b.dtype)
    b = lax.scan(push, nothing, (b, arriving, pivots))[1]
    return lax.scan(pull, nothing, (b, onward, pivots), reverse=True)[1]
