"""The one loop that every method runs: correct the values, back them up, and measure."""

import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.models.mdp import MDP
from jaxmdp.planning.bellman import backup, mask_forbidden, reward_table
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.stopping import Frame, Point, centre, coarsest, may_be_noise, measure, target_spread


class Progress(NamedTuple):
    point: Point
    iterations: Array
    history: Array
    last_spread: Array  # before the last step


class Step(NamedTuple):
    correction: Array  # right up to a constant
    iterations: Array | int
    history: Array


class Method(Protocol):
    """Hashable, because it is a static argument."""

    @property
    def evaluation(self) -> str | None:
        """How linear systems are solved, those of the derivatives too."""

    @property
    def sweeps_only(self) -> bool:
        """Whether it is value iteration."""

    @property
    def partial(self) -> bool:
        """Whether a policy that may soon change is evaluated only roughly."""

    @property
    def first_iteration(self) -> int:
        """What the backup of the starting values counts as."""

    def step(
        self, mdp: MDP, choice: Choice, frame: Frame, progress: Progress, target: Array, limit: Array
    ) -> Step:
        """Moves towards a residual of `target`, without passing `limit` iterations in all."""

    def history(self, mdp: MDP, start: Array, recorded: Array, iterations: Array, values: Array) -> Array:
        """The plain iterates, given those that the steps recorded and the answer."""


def iterate(
    mdp: MDP,
    choice: Choice,
    method: Method,
    start: Array | None,
    tol: Array | None,
    limit: Array,
    history: int,
) -> tuple[Frame, Progress]:
    rewards = reward_table(mdp)
    zeros, zero = jnp.zeros(mdp.num_states, mdp.dtype), jnp.zeros((), mdp.dtype)
    plain = Frame(rewards, zeros, zero, zero, mdp.reward_error)

    def visit(table: Array, values: Array) -> Point:
        centred = centre(mdp, values)
        coarse, skipped = coarsest(mdp, centred, tol)
        point = measure(mdp, choice, centred, backup(coarse, table, centred))
        return point._replace(rounding=point.rounding + skipped)

    def step(frame: Frame, progress: Progress) -> Progress:
        old = progress.point
        taken = method.step(mdp, choice, frame, progress, target_spread(mdp, frame, old, tol), limit)
        new = visit(frame.table, old.values + taken.correction)
        return Progress(new, progress.iterations + taken.iterations, taken.history, old.spread)

    def unsettled(frame: Frame, progress: Progress) -> Array:
        return progress.point.spread > target_spread(mdp, frame, progress.point, tol)

    def may_go_on(progress: Progress) -> Array:
        return jnp.isfinite(progress.point.spread) & (progress.iterations < limit)

    def stalled(progress: Progress) -> Array:
        return (progress.point.spread >= progress.last_spread) & may_be_noise(mdp, progress.point)

    def needs_step(frame: Frame, progress: Progress) -> Array:
        # A point carried over from another frame certifies nothing until it has been backed up again.
        carried_over = progress.last_spread == jnp.inf
        return carried_over | (may_go_on(progress) & unsettled(frame, progress) & ~stalled(progress))

    def needs_frame(frame: Frame, progress: Progress) -> Array:
        # Far from its base, a frame carries the rounding of values that are no longer the answer's.
        travelled = mdp.backup_error(progress.point.values_size, zero)
        outgrown = (frame.base_size > 0) & (travelled > frame.error / 4)
        return may_go_on(progress) & (unsettled(frame, progress) | outgrown)

    def run_frame(frame: Frame, progress: Progress) -> tuple[Frame, Progress]:
        """Stalling in the plain frame starts a shaped one, and trouble in that leads back."""
        point = progress.point
        table = point.q - point.values[:, None] - point.middle
        shaped = Frame(table, point.values, point.values_size, point.middle, plain.error + point.rounding)
        enter = (frame.base_size == 0) & (point.values_size > 0) & stalled(progress)
        # Masked after the choice, the plain table need not be kept beside this one.
        new = jax.tree.map(functools.partial(jnp.where, enter), shaped, plain._replace(table=mdp.rewards))
        new = new._replace(table=mask_forbidden(mdp, new.table))
        shift, tilt = frame.base - new.base, frame.gain - new.gain
        point = point._replace(
            values=point.values + shift, backed_up=point.backed_up + shift + tilt, middle=point.middle + tilt
        )
        progress = progress._replace(point=point, last_spread=zero + jnp.inf)
        return new, lax.while_loop(functools.partial(needs_step, new), functools.partial(step, new), progress)

    # The backup of zero is the rewards, and costs nothing.
    point = measure(mdp, choice, zeros, rewards) if start is None else visit(rewards, start)
    recorded = jnp.full((history, mdp.num_states), jnp.nan, mdp.dtype)
    progress = Progress(point, jnp.int32(method.first_iteration), recorded, zero + jnp.inf)
    return lax.while_loop(lambda s: needs_frame(*s), lambda s: run_frame(*s), (plain, progress))
