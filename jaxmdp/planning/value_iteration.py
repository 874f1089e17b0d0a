"""Value iteration."""

import dataclasses
from typing import Any

from jax import Array, lax

from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.bellman import backup, reward_table
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.fixed_point import find_fixed_point
from jaxmdp.planning.iteration import Progress, Step
from jaxmdp.planning.solution import Solution
from jaxmdp.planning.stopping import Frame


@dataclasses.dataclass(frozen=True)
class _ValueIteration:
    evaluation = None
    sweeps_only = True
    partial = False
    first_iteration = 1

    def step(
        self, mdp: MDP, choice: Choice, frame: Frame, progress: Progress, target: Array, limit: Array
    ) -> Step:
        return Step(progress.point.residual, 1, progress.history)

    def history(self, mdp: MDP, start: Array, recorded: Array, iterations: Array, values: Array) -> Array:
        # Swept afresh: adding the constant back would turn a textbook's exact zeros into rounding noise.
        rewards = reward_table(mdp)
        return lax.scan(lambda v, _: (backup(mdp, rewards, v).max(1), v), start, length=len(recorded))[1]


def value_iteration(
    mdp: MDP,
    *,
    initial_values: Any = None,
    history: int = 0,
    tol: Any = None,
    max_iterations: Any = None,
    strict: bool = True,
    progress: Any = False,
) -> Solution:
    """The optimal values and policy, by repeating `V <- max_a (r + discount * P V)`.

    The answer is the last sweep, moved to the middle of the interval that must hold the exact values.

    Args:
        initial_values: `[S]`, zero by default.
        history: How many plain sweeps to keep. Row k is the result of k sweeps.

    The other arguments are those of `solve`.

    Examples:
        >>> jaxmdp.value_iteration(jaxmdp.problems.transport_robot(), history=3).history[2].tolist()
        [0.0, 0.0, 0.0, 0.0, 9.5, 10.0]
    """
    require_model(mdp)
    return find_fixed_point(
        mdp,
        _ValueIteration(),
        initial_values=initial_values,
        history=history,
        tol=tol,
        max_iterations=max_iterations,
        strict=strict,
        progress=progress,
    )
