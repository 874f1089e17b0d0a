"""Policy iteration."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.inputs import as_count
from jaxmdp._core.types import Policy, Scalar
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.methods import PolicyStep
from jaxmdp.planning.engine.solver import find_fixed_point
from jaxmdp.planning.linear.choose import Evaluation
from jaxmdp.planning.solution import Solution


def policy_iteration(
    mdp: MDP,
    *,
    initial_policy: Policy | None = None,
    evaluation: Evaluation = None,
    history: int = 0,
    tol: Scalar | None = None,
    max_iterations: int | Array | None = None,
    strict: bool = True,
    progress: bool | Callable[[Solution], object] = False,
) -> Solution:
    """The optimal values and policy, by evaluating a policy and making it greedy, in turn.

    It stops on the error bound, not on an unchanged policy, so ties cannot make it cycle.

    Args:
        initial_policy: Actions `[S]` or probabilities `[S, A]`. By default the best immediate reward.
        evaluation: As in `evaluate`.
        history: How many policies' values to keep. Row k is the value after k improvements.

    The other arguments are those of `solve`.

    Examples:
        >>> jaxmdp.policy_iteration(jaxmdp.problems.transport_robot()).policy.tolist()
        [2, 0, 0, 1, 1, 3]
    """
    require_model(mdp)
    history, controls = as_count(history or 0, "history", 0), Controls.of(mdp, None, tol, max_iterations)
    if initial_policy is not None:
        policy, valid = as_policy(mdp, initial_policy, "initial_policy")
        frozen, choice = lax.stop_gradient((mdp, Choice(policy)))
        first = find_fixed_point(
            frozen, PolicyStep(evaluation), choice, Controls(tol=controls.tol), strict=False
        )
        # If that failed, so will the solve, and with the reason.
        controls = controls._replace(start=jnp.nan_to_num(first.values, neginf=0), valid=valid, done=1)
    method = PolicyStep(evaluation)
    return find_fixed_point(
        mdp, method, Choice(), controls, strict=strict, history=history, progress=progress
    )
