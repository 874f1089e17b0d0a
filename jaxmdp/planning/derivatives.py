"""The one derivative rule: the implicit function theorem at the solution.

A change in the model moves the values by the value of the policy's change in one backup. That is one linear
solve, whatever method found the solution and however long it took.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.arrays import partial_jvp
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.bellman import backup, mask_forbidden
from jaxmdp.planning.choice import Choice, average
from jaxmdp.planning.refinement import solve_accurately
from jaxmdp.planning.stopping import default_max_iterations
from jaxmdp.planning.system import System


class Answer(NamedTuple):
    """Values and Q-values minus a constant, which is kept apart so that their differences stay accurate."""

    values: Array
    q: Array  # 0 where forbidden
    offset: Array  # or, at a discount of 1, the gain
    actions: Array | None
    usable: Array
    accuracy: Array  # relative: what was asked of the values, and so is asked of their derivatives

    def policy(self, mdp: MDP, choice: Choice) -> Array:
        return choice.act(mdp, mask_forbidden(mdp, self.q)) if self.actions is None else self.actions


def implicit_derivative(
    search: Callable[..., Any], evaluation: str | None, periodic: bool = False
) -> Callable[..., Any]:
    """Differentiates `search(mdp, choice, settings) -> (answer, report)` in its first two arguments."""
    solver = jax.custom_jvp(search)

    def rule(primals: Any, tangents: Any) -> Any:
        # Through the solver again, so that this rule can itself be differentiated.
        results = solver(*primals)
        still = jax.tree.map(_zero_tangent, results)
        moved = _tangents(primals[0], primals[1], tangents[0], tangents[1], results[0], evaluation, periodic)
        return results, (still[0]._replace(**moved), still[1])

    solver.defjvp(rule, symbolic_zeros=True)
    return solver


def _zero_tangent(x: Array) -> Any:
    return (
        jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.floating) else np.zeros(x.shape, jax.dtypes.float0)
    )


def _tangents(
    mdp: MDP,
    choice: Choice,
    d_mdp: Any,
    d_choice: Any,
    answer: Answer,
    evaluation: str | None,
    periodic: bool,
) -> dict[str, Array]:
    values, q = answer.values, mask_forbidden(mdp, answer.q)
    policy = answer.policy(mdp, choice)

    def policy_backup(mdp: MDP) -> tuple[Array, Array]:
        chain = mdp.follow(policy)
        # Differentiating only the actions that are taken saves an event model a pass over all the others.
        computed = None if mdp.repriced or policy.ndim == 2 else chain.storage.computed_rewards()
        earned = (
            average(mdp, policy, mdp.rewards)
            if computed is None
            else jnp.where(mdp.terminal, 0, computed[:, 0])
        )
        return earned + mdp.discount * chain.expect(values), mdp.discount

    d_backup, d_discount = partial_jvp(policy_backup, mdp, d_mdp)
    if not choice.is_greedy:
        d_backup += partial_jvp(lambda choice: choice.values(mdp, q), choice, d_choice)
    system = System.of(mdp, policy)
    limit = jnp.where(answer.usable, default_max_iterations(mdp), 0)
    d_values = solve_accurately(system, d_backup, answer.accuracy, limit, evaluation, periodic)

    drift = system.drift(d_values)
    d_q = partial_jvp(lambda mdp: backup(mdp, mdp.rewards, values), mdp, d_mdp) + mdp.discount * mdp.expect(
        d_values
    )
    return {
        "values": d_values,
        "q": jnp.where(mdp.allowed, d_q - drift, 0),
        "offset": (drift + d_discount * answer.offset) / jnp.where(mdp.complement > 0, mdp.complement, 1),
    }
