"""The two ways to correct the values: more backups, or solving for the current policy's values."""

import dataclasses
import typing
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmdp._core import hardware
from jaxmdp._core.batching import repeat, sweeps_in_a_block
from jaxmdp._core.inputs import require_choice
from jaxmdp._core.reductions import row_max
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import discounted
from jaxmdp.planning.engine.loop import Backup, Iterate, Method, Progress, default_max_iterations
from jaxmdp.planning.linear.choose import EVALUATIONS, Evaluation, solve_system
from jaxmdp.planning.linear.system import Goal, System

# A partial evaluation ends once its residual has fallen this far, or after this many sweeps.
_PARTIAL_REDUCTION, _PARTIAL_SWEEPS = 20, 400
# How far below the foreseen residual of the next backup an evaluation still goes.
_FORESIGHT_MARGIN = 100
# The most sweeps of one linear solve, which keeps a chain that hardly mixes from running for hours.
MAX_SWEEPS = 10**6


def shaped_rewards(iterate: Iterate) -> Array:
    """The rewards `[S, A]` of the model whose optimal values are what the iterate still lacks."""
    return jnp.minimum(iterate.q - iterate.backed_up[:, None], 0) + iterate.residual[:, None]


@dataclasses.dataclass(frozen=True)
class Sweeps:
    """Value iteration."""

    evaluation = None

    def init(self, mdp: MDP) -> None:
        return None

    def step(self, backup: Backup, progress: Progress, limit: Array) -> tuple[Array, Array | int, None]:
        mdp, iterate = backup.mdp, progress.iterate
        if sweeps_in_a_block() == 1:
            return iterate.residual, 1, None
        count = jnp.minimum(sweeps_in_a_block(), limit - progress.iterations - 1)

        def sweep(z: Array) -> Array:
            return row_max(shaped_rewards(iterate) + discounted(mdp, z))

        return repeat(sweep, iterate.residual, count), count + 1, None


class _Memory(NamedTuple):
    last_spread: Array
    history: Array | None


@dataclasses.dataclass(frozen=True)
class PolicyStep:
    """Newton's method: it solves for the current policy's values, fully or in part."""

    evaluation: Evaluation = None
    partial: bool = False
    sweeps: int | None = None  # of a partial evaluation, if their number is fixed
    history: int = 0  # how many policies' values to keep
    patience: int | None = None  # the sweeps that a backup is worth, if not one for each action

    def __post_init__(self) -> None:
        require_choice(self.evaluation, "evaluation", EVALUATIONS)

    def init(self, mdp: MDP) -> _Memory:
        history = jnp.full((self.history, mdp.num_states), jnp.nan, mdp.dtype) if self.history else None
        return _Memory(jnp.full((), jnp.inf, mdp.dtype), history)

    def step(self, backup: Backup, progress: Progress, limit: Array) -> tuple[Array, Array | int, _Memory]:
        mdp, iterate, memory = backup.mdp, progress.iterate, progress.memory
        system = backup.system(iterate)
        # With a fixed policy the sweeps are the whole method, so they are what counts as iterations.
        counts_sweeps = backup.choice.policy is not None
        most = limit - progress.iterations if counts_sweeps else default_max_iterations(mdp)
        goal = Goal(iterate.target / 2, jnp.minimum(most, MAX_SWEEPS))
        if self.sweeps is not None:
            goal = Goal(goal.residual, self.sweeps)
        elif self.partial:
            memory = memory._replace(last_spread=iterate.spread)
            # A policy that may soon change deserves a backup's worth of sweeps, and then only a rough answer.
            patience = self.patience or _backup_in_sweeps(mdp, system)
            # Newton's method squares its rate, so the next residual can be foreseen. Going far below it is wasted.
            foreseen = iterate.spread * jnp.minimum(iterate.spread / progress.memory.last_spread, 1) ** 2
            full = iterate.cautious | iterate.same_policy
            goal = Goal(
                jnp.maximum(goal.residual, jnp.where(full, 0, foreseen / _FORESIGHT_MARGIN)),
                jnp.where(full, goal.max_sweeps, _PARTIAL_SWEEPS),
                patience,
                jnp.where(full, 0, iterate.spread / _PARTIAL_REDUCTION),
            )
            system = system.rough
        attempt = solve_system(system, iterate.residual, goal, self.evaluation)
        correction = attempt.solution + attempt.residual
        if memory.history is not None:
            row = iterate.values + correction
            memory = memory._replace(history=memory.history.at[progress.iterations].set(row, mode="drop"))
        return correction, jnp.maximum(attempt.sweeps, 1) if counts_sweeps else 1, memory


def _backup_in_sweeps(mdp: MDP, system: System) -> int:
    # Afterstates share the dear part of a backup among all actions.
    shared = mdp.storage.num_outcomes // hardware.BATCHED_GATHER if mdp.storage.form == "afterstates" else 0
    return 2 + (mdp.num_actions + shared) // (system.chain.num_actions + shared)


def finishing(method: Method) -> PolicyStep:
    """The method for the compensated backup, which costs too much to repeat for every few sweeps."""
    plain_sweeps = not isinstance(method, PolicyStep) or (method.partial and method.evaluation is not None)
    return PolicyStep(partial=True) if plain_sweeps else typing.cast(PolicyStep, method)
