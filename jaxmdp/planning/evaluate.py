"""The exact value of a given policy."""

from collections.abc import Callable

from jax import Array

from jaxmdp._core.types import Labelled, Policy, Scalar
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, as_temperature
from jaxmdp.planning.engine.methods import PolicyStep
from jaxmdp.planning.engine.solver import find_fixed_point
from jaxmdp.planning.linear.choose import Evaluation
from jaxmdp.planning.solution import Solution


def evaluate(
    mdp: MDP,
    policy: Policy,
    *,
    evaluation: Evaluation = None,
    initial_values: Labelled | None = None,
    temperature: Scalar | None = None,
    tol: Scalar | None = None,
    max_iterations: int | Array | None = None,
    strict: bool = True,
    progress: bool | Callable[[Solution], object] = False,
) -> Solution:
    """The values and Q-values of a policy: the solution of `V = r + discount * P V`.

    Args:
        policy: Actions `[S]`, as indices or names, or probabilities `[S, A]`.
        evaluation: "direct" factorises an `[S, S]` matrix, "iterative" sweeps, and "krylov" runs BiCGStab.
            None chooses. `iterations` counts factorisations, sweeps and Krylov restarts.
        temperature: Adds this multiple of the policy's entropy to each step's reward.

    The other arguments are those of `solve`.

    Examples:
        >>> always_order_two = [2] * 16
        >>> round(float(jaxmdp.evaluate(jaxmdp.problems.retail_store(), always_order_two).values[0]), 2)
        3.34
    """
    require_model(mdp)
    method, (actions, valid) = PolicyStep(evaluation), as_policy(mdp, policy)
    controls = Controls.of(mdp, initial_values, tol, max_iterations, valid)
    choice = Choice(actions, as_temperature(temperature, mdp))
    return find_fixed_point(mdp, method, choice, controls, strict=strict, progress=progress)
