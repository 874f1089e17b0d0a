"""The error bound and the stopping rule.

With `d = Tv - v`, both the exact solution and the greedy policy's value lie between
`Tv + discount / (1 - discount) * min(d)` and the same with `max(d)` (MacQueen's bounds). The solvers return
the middle of that interval. They iterate on values minus a constant, so that rounding scales with how much
the values differ and not with their size.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmdp.arrays import magnitude, maxima, unit_roundoff
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.system import MOST_SKIPPED, floats_freely

# Once the residual is this share of the rounding, further work could tighten the bound by a fifth at most.
_FLOOR = 1 / 4
_MAX_DEFAULT_ITERATIONS = 10**7
# The share of `tol` that skipped outcomes may use up.
_SKIPPED_SHARE = 1 / 32


class Frame(NamedTuple):
    """The model with the values `base + gain / (1 - discount)` taken out, by shaping its rewards.

    Iterating on what is left rounds relative to that small remainder. Without this, float32 iterations
    stall, or flip between tied actions for ever.
    """

    table: Array  # [S, A] shaped rewards
    base: Array
    base_size: Array
    gain: Array
    error: Array  # the rounding frozen into `table`


class Point(NamedTuple):
    """An iterate within a frame, and what one backup of it shows."""

    values: Array
    q: Array
    backed_up: Array
    middle: Array  # of the residual
    spread: Array  # the residual's largest distance from its middle
    values_size: Array
    q_size: Array
    rounding: Array  # of this backup alone

    @property
    def residual(self) -> Array:
        return self.backed_up - self.values - self.middle


def _middle(mdp: MDP, highest: Array, negated_lowest: Array) -> Array:
    return jnp.where(floats_freely(mdp), highest / 2 - negated_lowest / 2, 0)


def centre(mdp: MDP, values: Array) -> Array:
    return values - _middle(mdp, *maxima(values, -values))


def coarsest(mdp: MDP, values: Array, tol: Array | None) -> tuple[MDP, Array | float]:
    """The model without the rare outcomes that `tol` can spare, and the error that this puts in a backup."""
    if tol is None or not mdp.storage.can_skip:
        return mdp, 0.0
    size = magnitude(values)
    mass = jnp.fmin(_SKIPPED_SHARE * tol * mdp.complement / size, MOST_SKIPPED)
    return mdp.coarsened(jnp.maximum(mass, unit_roundoff(mdp.dtype))), 1.01 * mass * size


def measure(mdp: MDP, choice: Choice, values: Array, q: Array) -> Point:
    backed_up = choice.values(mdp, q)
    residual = backed_up - values
    q_sizes, choice_error = choice.rounding(mdp, q, backed_up)
    above, below, values_size, q_size = maxima(residual, -residual, jnp.abs(values), q_sizes)
    middle = _middle(mdp, above, below)
    rounding = mdp.backup_error(values_size, q_size) + choice_error * q_size
    spread = jnp.maximum(above - middle, below + middle)
    return Point(values, q, backed_up, middle, spread, values_size, q_size, rounding)


def offset(mdp: MDP, frame: Frame, point: Point) -> Array:
    """The constant that turns `frame.base + point.backed_up` into the answer."""
    return (frame.gain + mdp.discount * point.middle) / mdp.complement


def final_rounding(mdp: MDP, frame: Frame, point: Point) -> Array:
    """The rounding of adding up the answer's parts."""
    parts = frame.base_size + point.q_size + (jnp.abs(frame.gain) + jnp.abs(point.middle)) / mdp.complement
    return 10 * unit_roundoff(mdp.dtype) * parts


def error_bound(mdp: MDP, frame: Frame, point: Point) -> Array:
    per_step = mdp.discount * point.spread + frame.error + point.rounding
    # The factor covers this line's own rounding.
    return 1.0001 * per_step / mdp.complement + final_rounding(mdp, frame, point)


def target_spread(mdp: MDP, frame: Frame, point: Point, tol: Array | None) -> Array:
    """The residual at which to stop: enough for `tol`, or as small as is worth having."""
    floor = _FLOOR * (frame.error + point.rounding)
    if tol is None:
        return floor
    slack = tol - error_bound(mdp, frame, point._replace(spread=jnp.zeros_like(point.spread)))
    return jnp.maximum(floor, 0.999 * slack * mdp.complement)


def may_be_noise(mdp: MDP, point: Point) -> Array:
    """Whether rounding, piled up over the discount's horizon, could account for the residual."""
    return point.spread <= point.rounding * jnp.minimum(1 / mdp.complement, 1e-3 / unit_roundoff(mdp.dtype))


def default_max_iterations(mdp: MDP) -> Array:
    """Twice what value iteration needs, at its worst, to reach the rounding level."""
    needed = -jnp.log(unit_roundoff(mdp.dtype) * mdp.complement) / mdp.complement
    return jnp.minimum(100 + 2 * needed, _MAX_DEFAULT_ITERATIONS).astype(jnp.int32)
