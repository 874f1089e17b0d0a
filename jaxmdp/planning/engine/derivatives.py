"""The one derivative rule: the implicit function theorem at the solution.

A change in the model moves the values by the value of the policy's change in one backup. That is one linear
solve, whatever method found the solution and however long it took.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.reductions import magnitude
from jaxmdp._core.tracing import partial_jvp
from jaxmdp.models.chain import average
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import discounted
from jaxmdp.planning.bellman import mask_forbidden
from jaxmdp.planning.criteria.discounted import Criterion
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.loop import default_max_iterations
from jaxmdp.planning.engine.methods import MAX_SWEEPS
from jaxmdp.planning.engine.outcome import Outcome
from jaxmdp.planning.linear.choose import Evaluation
from jaxmdp.planning.linear.refinement import Accuracy, solve_accurately
from jaxmdp.planning.linear.shares import long_run_shares
from jaxmdp.planning.linear.system import System

# However loose `tol` is, a derivative gets this relative accuracy.
_COARSEST = 1e-5

Search = Callable[[MDP, Choice, Any], Outcome]


def implicit_derivative(search: Search, evaluation: Evaluation, strict: bool, criterion: Criterion) -> Search:
    """Differentiates `search(mdp, choice, controls)` in its first two arguments."""
    solver = jax.custom_jvp(search)

    def rule(primals: Any, tangents: Any) -> tuple[Outcome, Outcome]:
        # Through the solver again, so that this rule can itself be differentiated.
        outcome = solver(*primals)
        mdp, choice, controls = primals
        size = magnitude(outcome.values + outcome.offset)
        coarseness = 0.0 if controls.tol is None else jnp.fmin(controls.tol / size, _COARSEST)
        limit = jnp.where(outcome.is_usable(strict), jnp.minimum(default_max_iterations(mdp), MAX_SWEEPS), 0)
        accuracy = Accuracy(coarseness, outcome.by_state, limit)
        moved = _tangents(mdp, choice, tangents[0], tangents[1], outcome, accuracy, evaluation, criterion)
        return outcome, jax.tree.map(_zero_tangent, outcome)._replace(**moved)

    solver.defjvp(rule, symbolic_zeros=True)
    return solver


def _zero_tangent(x: Array) -> Any:
    return (
        jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.floating) else np.zeros(x.shape, jax.dtypes.float0)
    )


def _tangents(
    mdp: MDP,
    choice: Choice,
    d_mdp: MDP,
    d_choice: Choice,
    outcome: Outcome,
    accuracy: Accuracy,
    evaluation: Evaluation,
    criterion: Criterion,
) -> dict[str, Array]:
    values, policy = outcome.values, outcome.policy(mdp, choice)

    def policy_backup(mdp: MDP) -> tuple[Array, Array]:
        system = System.of(mdp, policy, False)
        chain, discount = system.chain, system.discount
        # Differentiating only the actions that are taken saves an event model a pass over all the others.
        computed = None if mdp.repriced or policy.ndim == 2 else chain.storage.computed_rewards()
        earned = average(mdp, policy, mdp.rewards) if computed is None else computed[:, 0]
        earned = jnp.where(mdp.terminal, 0, earned)
        if not (criterion.has_gain or criterion.must_end):
            return earned + discount * chain.expect(values), discount
        # Rows sum to 1 only up to rounding, which long episodes would multiply. Differences are free of it.
        return earned - system.exits * values + discount * chain.expect_change(values), discount

    d_backup, d_discount = partial_jvp(policy_backup, mdp, d_mdp)
    if not choice.is_greedy:
        q = outcome.q if outcome.decision is None else outcome.decision
        d_backup += partial_jvp(lambda choice: choice.values(mdp, mask_forbidden(mdp, q)), choice, d_choice)

    if criterion.has_gain:
        system = System.of(mdp, policy, mdp.is_unpinned)
        shares, anchor = long_run_shares(system, mdp.initial, accuracy.max_sweeps, evaluation)
        # From the shares, the gain's change is free of the rounding of biases that may be far larger.
        drift = d_offset = jnp.where(system.deflated, (shares * d_backup).sum(), 0)
        system, accuracy = dataclasses.replace(system, anchor=anchor), accuracy._replace(by_state=True)
        d_values = solve_accurately(system, d_backup, accuracy, evaluation, periodic=True)
    else:
        system = System.of(
            mdp,
            policy,
            False if (unpinned := criterion.is_unpinned(mdp)) is False else unpinned & ~outcome.by_state,
        )
        d_values = solve_accurately(system, d_backup, accuracy, evaluation)
        drift = system.drift(d_values)
        d_offset = (drift + d_discount * outcome.offset) / jnp.where(mdp.complement > 0, mdp.complement, 1)

    d_q = partial_jvp(lambda mdp: mdp.rewards + discounted(mdp, values), mdp, d_mdp)
    d_q = jnp.where(mdp.allowed, d_q + discounted(mdp, d_values) - drift, 0)
    is_soft = choice.policy is None and not choice.is_greedy
    return {"values": d_values, "q": d_q, "offset": d_offset} | ({"decision": d_q} if is_soft else {})
