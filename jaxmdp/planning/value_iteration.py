"""Value iteration."""

from collections.abc import Callable

from jax import Array

from jaxmdp._core.inputs import as_count
from jaxmdp._core.types import Labelled, Scalar
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.methods import Sweeps
from jaxmdp.planning.engine.solver import find_fixed_point
from jaxmdp.planning.solution import Solution


def value_iteration(
    mdp: MDP,
    *,
    initial_values: Labelled | None = None,
    history: int = 0,
    tol: Scalar | None = None,
    max_iterations: int | Array | None = None,
    strict: bool = True,
    progress: bool | Callable[[Solution], object] = False,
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
    # The backup of the starting values is the first sweep.
    controls, history = (
        Controls.of(mdp, initial_values, tol, max_iterations, done=1),
        as_count(history or 0, "history", 0),
    )
    return find_fixed_point(
        mdp, Sweeps(), Choice(), controls, strict=strict, history=history, progress=progress
    )
