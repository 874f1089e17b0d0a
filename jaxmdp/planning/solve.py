"""The solver that most users call."""

from collections.abc import Callable

from jax import Array

from jaxmdp._core.types import Labelled, Scalar
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, as_temperature
from jaxmdp.planning.engine.methods import PolicyStep
from jaxmdp.planning.engine.nearby import with_head_start
from jaxmdp.planning.engine.solver import find_fixed_point
from jaxmdp.planning.solution import Solution


def solve(
    mdp: MDP,
    *,
    initial_values: Labelled | None = None,
    temperature: Scalar | None = None,
    tol: Scalar | None = None,
    max_iterations: int | Array | None = None,
    strict: bool = True,
    progress: bool | Callable[[Solution], object] = False,
) -> Solution:
    """The optimal values and policy, within `error_bound`, by the fastest method for this model.

    That is policy iteration for a small model, and modified policy iteration for a large one. At a
    discount of 1 it finds the best policy among those that end with probability 1.

    Args:
        initial_values: `[S]`. A nearby model's values save iterations.
        temperature: Solves the entropy-regularised problem, `V = t * logsumexp(Q / t)`. The policy is then
            `softmax(Q / t)`. It is one number, or `[S]`.
        tol: The largest acceptable `error_bound`, in the units of the values. By default, as tight as the
            float type can certify.
        max_iterations: By default, twice what value iteration needs at its worst.
        strict: If False, a solve that misses `tol` returns its last iterate and that iterate's bound.
        progress: In a plain call, True shows the iteration and the bound, and a function is given the
            solution so far, about once a second. Ctrl-C then raises `Interrupted`, which holds it too.

    Raises:
        SolveError: If the solve fails. Under `jit` or `vmap` it cannot raise: that element's values and
            derivatives are NaN, its actions are -1, and `status` says why.

    Examples:
        >>> solution = jaxmdp.solve(jaxmdp.problems.retail_store())
        >>> solution.policy[:6].tolist(), round(float(solution.values[15]), 2)
        ([10, 9, 8, 7, 0, 0], 62.1)
    """
    require_model(mdp)
    controls, choice = (
        Controls.of(mdp, initial_values, tol, max_iterations),
        Choice(None, as_temperature(temperature, mdp)),
    )
    controls = with_head_start(mdp, choice, controls)
    return find_fixed_point(mdp, PolicyStep(partial=True), choice, controls, strict=strict, progress=progress)
