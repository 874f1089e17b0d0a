"""The long-run reward for each step, or for each unit of time."""

import dataclasses
import functools

from jax import Array

from jaxmdp._core.compiling import compiled
from jaxmdp._core.types import Labelled, Policy, Scalar
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.operators import with_complement, with_rewards
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.criteria.average import Average, first_state
from jaxmdp.planning.criteria.dead_ends import around_dead_ends
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, admit, as_temperature
from jaxmdp.planning.engine.failure import nan_unless
from jaxmdp.planning.engine.methods import PolicyStep
from jaxmdp.planning.engine.solver import as_solution, differentiable_outcome, in_stages, run_solver
from jaxmdp.planning.engine.turns import Plan
from jaxmdp.planning.solution import Solution


def solve_average(
    mdp: MDP,
    *,
    initial_values: Labelled | None = None,
    temperature: Scalar | None = None,
    tol: Scalar | None = None,
    max_iterations: int | Array | None = None,
    strict: bool = True,
) -> Solution:
    """The best long-run reward for each step, as `gain`. It ignores the discount, and accepts periodic models.

    `values` is the bias, 0 at state 0, and `error_bound` covers `gain`: the best, and that of the policy. A
    terminal state earns 0 for ever. In continuous time, the gain is for each unit of time. The arguments
    are those of `solve`.

    Raises:
        SolveError: As `solve` does, and if the best gain differs between states.

    Examples:
        >>> round(float(jaxmdp.solve_average(jaxmdp.problems.transport_robot()).gain), 4)
        1.6667
    """
    require_model(mdp)
    return _run(
        mdp,
        Choice(None, as_temperature(temperature, mdp)),
        Controls.of(mdp, initial_values, tol, max_iterations),
        strict,
    )


def evaluate_average(
    mdp: MDP,
    policy: Policy,
    *,
    initial_values: Labelled | None = None,
    temperature: Scalar | None = None,
    tol: Scalar | None = None,
    max_iterations: int | Array | None = None,
    strict: bool = True,
) -> Solution:
    """The `gain` and the bias of a given policy: actions `[S]` or probabilities `[S, A]`. See `solve_average`.

    Examples:
        >>> round(float(jaxmdp.evaluate_average(jaxmdp.problems.transport_robot(), [2, 0, 0, 1, 1, 3]).gain), 4)
        1.6667
    """
    require_model(mdp)
    policy, valid = as_policy(mdp, policy)
    return _run(
        mdp,
        Choice(policy, as_temperature(temperature, mdp)),
        Controls.of(mdp, initial_values, tol, max_iterations, valid),
        strict,
    )


def _run(mdp: MDP, choice: Choice, controls: Controls, strict: bool) -> Solution:
    def solver(mdp: MDP, choice: Choice, controls: Controls, strict: bool) -> Solution:
        solve = functools.partial(in_stages, _solve, Plan(PolicyStep(partial=True), Average()), strict=strict)
        return around_dead_ends(solve, mdp, choice, controls, must_end=False)

    return run_solver(solver, mdp, choice, controls, strict)


@functools.partial(compiled, static_argnames=("plan", "strict"))
def _solve(mdp: MDP, choice: Choice, controls: Controls, *, plan: Plan, strict: bool) -> Solution:
    mdp, choice, controls = admit(with_complement(mdp, 0), choice, controls)
    if mdp.clock is not None:
        # Paid its reward rates in each step, the model has the same gain, and a bias that counts steps.
        rate, step_time = mdp.clock.rate, mdp.clock.step_time
        mdp, controls = (
            with_rewards(mdp, mdp.rewards / step_time),
            controls._replace(start=controls.start_or_zeros(mdp) * rate),
        )
        if choice.temperature is not None:
            choice = Choice(choice.policy, choice.temperature / step_time)
    outcome = differentiable_outcome(mdp, choice, controls, plan, strict)
    if mdp.clock is not None:
        outcome = outcome._replace(values=outcome.values / rate, q=outcome.q / rate)
    solution = as_solution(mdp, choice, outcome, -outcome.values[first_state(mdp)], strict)
    return dataclasses.replace(solution, gain=nan_unless(outcome.is_usable(strict), outcome.offset))
