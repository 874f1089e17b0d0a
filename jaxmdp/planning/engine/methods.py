"""The two ways to correct the values: more backups, or solving for the current policy's values."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxmdp._core import hardware
from jaxmdp._core.batching import repeat, sweeps_in_a_block
from jaxmdp._core.inputs import require_choice
from jaxmdp._core.reductions import row_max
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.bellman import backup as plain_backup
from jaxmdp.planning.engine.loop import Backup, Iterate, Tally, default_max_iterations
from jaxmdp.planning.linear.choose import EVALUATIONS, Evaluation, solve_system
from jaxmdp.planning.linear.system import Goal, System

# A partial evaluation ends once its residual has fallen this far, or after this many sweeps.
_PARTIAL_REDUCTION, _PARTIAL_SWEEPS = 20, 400
# How far below the foreseen residual of the next backup an evaluation still goes.
_FORESIGHT_MARGIN = 100
# The most sweeps of one linear solve, which keeps a chain that hardly mixes from running for hours.
MAX_SWEEPS = 10**6


@dataclasses.dataclass(frozen=True)
class Sweeps:
    """Value iteration."""

    evaluation = None

    def __call__(self, backup: Backup, iterate: Iterate, tally: Tally, limit: Array) -> tuple[Array, Tally]:
        if sweeps_in_a_block() == 1:
            return iterate.residual, tally._replace(iterations=tally.iterations + 1)
        count = jnp.minimum(sweeps_in_a_block(), limit - tally.iterations - 1)
        values = repeat(lambda v: row_max(plain_backup(backup.mdp, v)), iterate.backed_up, count)
        return values - iterate.values, tally._replace(iterations=tally.iterations + count + 1)


@dataclasses.dataclass(frozen=True)
class PolicyStep:
    """Newton's method: it solves for the current policy's values, fully or in part."""

    evaluation: Evaluation = None
    partial: bool = False
    sweeps: int | None = None  # of a partial evaluation, if their number is fixed
    patience: int | None = None  # the sweeps that a backup is worth, if not one for each action

    def __post_init__(self) -> None:
        require_choice(self.evaluation, "evaluation", EVALUATIONS)

    def __call__(self, backup: Backup, iterate: Iterate, tally: Tally, limit: Array) -> tuple[Array, Tally]:
        mdp, system = backup.mdp, backup.system(iterate)
        # With a fixed policy the sweeps are the whole method, so they are what counts as iterations.
        counts_sweeps = backup.choice.policy is not None
        most = limit - tally.iterations if counts_sweeps else default_max_iterations(mdp)
        goal = Goal(iterate.target / 2, jnp.minimum(most, MAX_SWEEPS), is_slow=tally.is_slow)
        if self.sweeps is not None:
            goal = Goal(goal.residual, self.sweeps)
        elif self.partial:
            # Newton's method squares its rate, so the next residual can be foreseen. Going far below it is wasted.
            foreseen = iterate.spread * jnp.minimum(iterate.spread / tally.last_spread, 1) ** 2
            full = iterate.cautious | iterate.same_policy
            rough = (~full).astype(mdp.dtype)
            # A policy that may soon change deserves a backup's worth of sweeps, and then only a rough answer.
            goal = goal._replace(
                residual=jnp.maximum(goal.residual, rough * foreseen / _FORESIGHT_MARGIN),
                max_sweeps=jnp.where(full, goal.max_sweeps, jnp.minimum(goal.max_sweeps, _PARTIAL_SWEEPS)),
                patience=self.patience or _backup_in_sweeps(mdp, system),
                loose_residual=rough * iterate.spread / _PARTIAL_REDUCTION,
            )
            system = system.rough
        attempt = solve_system(system, iterate.residual, goal, self.evaluation)
        correction, history = attempt.solution + attempt.residual, tally.history
        if history is not None:
            history = history.at[tally.iterations].set(iterate.values + correction, mode="drop")
        iterations = tally.iterations + (jnp.maximum(attempt.sweeps, 1) if counts_sweeps else 1)
        return correction, Tally(iterations, iterate.spread, jnp.bool_(attempt.factorised), history)


Method = Sweeps | PolicyStep


def _backup_in_sweeps(mdp: MDP, system: System) -> int:
    shared = mdp.storage.shared_products // hardware.BATCHED_GATHER
    return 2 + (mdp.num_actions + shared) // (system.chain.num_actions + shared)


def finishing(method: Method) -> PolicyStep:
    """The method for all turns but the first, whose backups cost too much to repeat for every few sweeps."""
    if isinstance(method, Sweeps) or (method.partial and method.evaluation is not None):
        return PolicyStep(partial=True)
    return method
