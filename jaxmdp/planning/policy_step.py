"""The step that solves for the current policy's values, fully or in part. It is Newton's method."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxmdp.inputs import require_choice
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.iteration import Progress, Step
from jaxmdp.planning.linear import EVALUATIONS, Goal, solve_system
from jaxmdp.planning.stopping import Frame, default_max_iterations
from jaxmdp.planning.system import System

# A partial evaluation ends once its residual has fallen this far, or after this many sweeps.
_PARTIAL_REDUCTION = 20
_PARTIAL_SWEEPS = 400
_FORESIGHT_MARGIN = 100


@dataclasses.dataclass(frozen=True)
class PolicyStep:
    evaluation: str | None = None
    partial: bool = False
    sweeps: int | None = None  # of a partial evaluation, if their number is fixed

    sweeps_only = False
    first_iteration = 0

    def __post_init__(self) -> None:
        require_choice(self.evaluation, "evaluation", (*EVALUATIONS, None))

    def step(
        self, mdp: MDP, choice: Choice, frame: Frame, progress: Progress, target: Array, limit: Array
    ) -> Step:
        point = progress.point
        system = System.of(mdp, choice.act(mdp, point.q))
        # With a fixed policy the sweeps are the whole method, so they are what counts as iterations.
        counts_sweeps = choice.policy is not None
        goal = Goal(target / 2, limit - progress.iterations if counts_sweeps else default_max_iterations(mdp))
        if self.sweeps is not None:
            goal = Goal(goal.residual, self.sweeps)
        elif self.partial:
            # A policy that may soon change deserves a backup's worth of sweeps, and then only a rough answer.
            patience = 2 + mdp.num_actions // system.chain.num_actions
            # Newton's method squares its rate, so the next residual can be foreseen. Going far below it is wasted.
            foreseen = point.spread * jnp.minimum(point.spread / progress.last_spread, 1) ** 2
            goal = Goal(
                jnp.maximum(goal.residual, foreseen / _FORESIGHT_MARGIN),
                _PARTIAL_SWEEPS,
                patience,
                point.spread / _PARTIAL_REDUCTION,
            )
            system = system.rough
        attempt = solve_system(system, point.residual, goal, self.evaluation)
        correction = attempt.solution + attempt.residual

        history = progress.history
        if len(history):
            level = (frame.gain + point.middle + system.drift(correction)) / mdp.complement
            history = history.at[progress.iterations].set(
                frame.base + point.values + correction + level, mode="drop"
            )
        return Step(correction, jnp.maximum(attempt.sweeps, 1) if counts_sweeps else 1, history)

    def history(self, mdp: MDP, start: Array, recorded: Array, iterations: Array, values: Array) -> Array:
        # The last improvement left the policy as it was.
        return recorded.at[iterations].set(values, mode="drop")
