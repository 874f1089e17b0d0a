"""The variance of a policy's return."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.tracing import is_traced, stand_in
from jaxmdp._core.types import Policy
from jaxmdp.models.graph import with_ends
from jaxmdp.models.mdp import MDP, require_model, require_steps
from jaxmdp.models.operators import with_complement
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.criteria.dead_ends import without_dead_ends
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.methods import PolicyStep
from jaxmdp.planning.engine.solver import fixed_point_solver, run_solver
from jaxmdp.planning.linear.choose import Evaluation
from jaxmdp.planning.solution import Solution


def return_variance(mdp: MDP, policy: Policy, *, evaluation: Evaluation = None) -> Array:
    """The variance `[S]` of the discounted return from each state (Sobel, 1982).

    It is the value, at the squared discount, of each step's own variance. Outcomes pay their own rewards, so
    a model with rewards `[S, A]` has less variance than one with a reward for each outcome.
    That of a dead end is `inf`.

    Args:
        policy, evaluation: As in `evaluate`.

    Examples:
        >>> coin = jaxmdp.sparse([[[0, 0]]], [[[0.5, 0.5]]], [[[-1, 1]]], 0.5)
        >>> round(float(jaxmdp.return_variance(coin, [0])[0]), 4)
        1.3333
    """
    require_model(mdp)
    require_steps(mdp, "return_variance")
    if mdp.reward_noise is not None:
        raise ValueError(
            "The variance of this model's reward noise is unknown. Use monte_carlo's standard_error."
        )
    # Marked as repriced from the start, both solves share one compiled solver.
    mdp = dataclasses.replace(with_ends(mdp), repriced=True)
    policy, valid = as_policy(mdp, policy)
    mdp = without_dead_ends(mdp, policy)
    solve = fixed_point_solver(mdp, PolicyStep(evaluation))

    def solve_both(mdp: MDP, choice: Choice, controls: Controls, strict: bool) -> Solution:
        mean = solve(mdp, choice, controls, strict=strict)
        squared = dataclasses.replace(mdp, **_second_moments(mdp, mean))
        variance = solve(squared, choice, controls, strict=strict)
        return variance if is_traced(mean.converged) or mean.converged else mean

    variances = run_solver(solve_both, mdp, Choice(policy), Controls(valid=valid), True).values
    return mdp.without_dead(variances, jnp.inf)


@compiled
def _second_moments(mdp: MDP, mean: Solution) -> dict[str, Any]:
    """The fields of the model that pays the expected square of each step's temporal difference."""
    values = stand_in(mean.values, mean.converged, 0)

    advantages = stand_in(mean.q_values - values[:, None], mdp.live & mean.converged, 0)
    if not mdp.discount_varies:
        spread = mdp.storage.variance(mdp.discount * values)
    elif not mdp.storage.pays_by_outcome:
        spread = mdp.discounts**2 * mdp.storage.variance(values)
    else:
        # It is a parabola in the pair's own discount, which three points fix.
        below, middle, above = lax.map(mdp.storage.variance, jnp.stack([-values, 0 * values, values]))
        discounts, rest = mdp.discounts, mdp.complements
        spread = above * discounts * (1 + discounts) / 2 + rest * (
            middle * (1 + discounts) - below * discounts / 2
        )
        spread = stand_in(spread, spread > 0, 0)
    squared = with_complement(
        mdp,
        jnp.broadcast_to(
            mdp.complements * (2 - mdp.complements), mdp.allowed.shape if mdp.discount_varies else ()
        ),
    )
    return {
        "rewards": jnp.where(mdp.live, spread + advantages**2, 0),
        "discount": squared.discount,
        "discount_remainder": squared.discount_remainder,
        "cancellation": jnp.zeros_like(mdp.cancellation),
        "rows_valid": mean.converged,
    }
