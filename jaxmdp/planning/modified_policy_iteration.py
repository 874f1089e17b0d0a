"""Modified policy iteration."""

from collections.abc import Callable

from jax import Array

from jaxmdp._core.inputs import as_count
from jaxmdp._core.types import Labelled, Scalar
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.methods import PolicyStep
from jaxmdp.planning.engine.solver import find_fixed_point
from jaxmdp.planning.solution import Solution


def modified_policy_iteration(
    mdp: MDP,
    *,
    sweeps: int | None = None,
    initial_values: Labelled | None = None,
    tol: Scalar | None = None,
    max_iterations: int | Array | None = None,
    strict: bool = True,
    progress: bool | Callable[[Solution], object] = False,
) -> Solution:
    """The optimal values and policy, by one backup and then some plain sweeps under its greedy policy, in turn.

    Args:
        sweeps: How many follow each backup. By default, enough to cut their residual 20-fold.

    The other arguments are those of `solve`.

    Examples:
        >>> jaxmdp.modified_policy_iteration(jaxmdp.problems.transport_robot(), sweeps=5).policy.tolist()
        [2, 0, 0, 1, 1, 3]
    """
    require_model(mdp)
    method = PolicyStep(
        "iterative", partial=True, sweeps=None if sweeps is None else as_count(sweeps, "sweeps", 0)
    )
    controls = Controls.of(mdp, initial_values, tol, max_iterations)
    return find_fixed_point(mdp, method, Choice(), controls, strict=strict, progress=progress)
