"""Policy iteration."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.fixed_point import find_fixed_point
from jaxmdp.planning.policy_step import PolicyStep
from jaxmdp.planning.solution import Solution


@dataclasses.dataclass(frozen=True)
class _AfterFirstPolicy(PolicyStep):
    """The starting values are the first policy's, so its evaluation has been done."""

    first_iteration = 1

    def history(self, mdp: MDP, start: Array, recorded: Array, iterations: Array, values: Array) -> Array:
        return super().history(mdp, start, recorded.at[0].set(start), iterations, values)


def policy_iteration(
    mdp: MDP,
    *,
    initial_policy: Any = None,
    evaluation: str | None = None,
    history: int = 0,
    tol: Any = None,
    max_iterations: Any = None,
    strict: bool = True,
    progress: Any = False,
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
    method, start = PolicyStep(evaluation), None
    valid: Any = ()
    if initial_policy is not None:
        policy, valid = as_policy(mdp, initial_policy, "initial_policy")
        frozen, policy = lax.stop_gradient((mdp, policy))
        first = find_fixed_point(frozen, method, policy=policy, tol=tol, max_iterations=None, strict=False)
        # If that failed, so will the solve, and with the reason.
        method, start = _AfterFirstPolicy(evaluation), jnp.nan_to_num(first.values)
    return find_fixed_point(
        mdp,
        method,
        initial_values=start,
        valid=valid,
        history=history,
        tol=tol,
        max_iterations=max_iterations,
        strict=strict,
        progress=progress,
    )
