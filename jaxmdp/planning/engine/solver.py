"""From a method to a Solution: the criterion, the refinement, the derivative rule and the failure."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import in_blocks
from jaxmdp._core.compiling import compiled
from jaxmdp._core.memory import require_memory
from jaxmdp._core.tracing import are_known, is_abstract, is_traced, is_tracing
from jaxmdp.models.graph import undiscounted, with_loops_ended
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import scratch_entries
from jaxmdp.planning.bellman import backup, mask_forbidden
from jaxmdp.planning.criteria.dead_ends import around_dead_ends
from jaxmdp.planning.criteria.discounted import Criterion, as_outcome
from jaxmdp.planning.criteria.total import Total
from jaxmdp.planning.engine import turns
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, admit
from jaxmdp.planning.engine.derivatives import implicit_derivative
from jaxmdp.planning.engine.failure import nan_unless, policy_if, raise_on_failure, watch_derivatives
from jaxmdp.planning.engine.methods import Method, PolicyStep, Sweeps
from jaxmdp.planning.engine.outcome import UNREFINED, Outcome
from jaxmdp.planning.engine.progress import with_progress
from jaxmdp.planning.engine.turns import Plan
from jaxmdp.planning.ordered.search import with_ordered_work
from jaxmdp.planning.solution import Solution, Status

Solver = Callable[..., Solution]


def find_fixed_point(
    mdp: MDP,
    method: Method,
    choice: Choice,
    controls: Controls,
    *,
    strict: bool,
    history: int = 0,
    progress: bool | Callable[[Solution], object] = False,
) -> Solution:
    if history:
        needed = 2 * history * mdp.num_states * mdp.dtype.itemsize
        require_memory(needed, f"A history of {history:,} iterates", "Keep fewer.")
    solver = fixed_point_solver(mdp, method, history, dead_ends=True)
    if progress and not is_traced((mdp, choice, controls)):
        if history:
            raise ValueError("Pass history or progress, not both.")
        solver = functools.partial(with_progress, solver, progress)
    # The rows of a history that no iteration reached are NaN by design.
    with jax.debug_nans(False) if history else contextlib.nullcontext():
        return run_solver(solver, mdp, choice, controls, strict)


def fixed_point_solver(mdp: MDP, method: Method, history: int = 0, dead_ends: bool = False) -> Solver:
    """Without `dead_ends`, every state must be able to end at a discount of 1."""
    at_one = undiscounted(mdp)
    plan = Plan(method, Criterion() if at_one is False else Total(may_discount=at_one is None), history)

    def solver(
        mdp: MDP, choice: Choice, controls: Controls, *, strict: bool, resumed: bool = False
    ) -> Solution:
        ends = None
        # Entropy is a reward, so under a temperature no cycle is free.
        avoids = dead_ends and at_one is not False and choice.temperature is None
        # A method that the user names runs as it is.
        is_default = method == PolicyStep(partial=choice.policy is None) and choice.temperature is None
        if is_default and not resumed and are_known((mdp, choice, controls)):
            controls, ends = with_ordered_work(mdp, choice.policy, controls, bool(at_one), avoids)
        solve = functools.partial(in_stages, _solve, plan, strict=strict)
        return around_dead_ends(solve, mdp, choice, controls, avoids, ends)

    return solver


def in_stages(
    solver: Solver, plan: Plan, mdp: MDP, choice: Choice, controls: Controls, *, strict: bool
) -> Solution:
    """Most models need no refinement, and a plain call compiles it only for those that do."""
    is_certain = not plan.searches or (plan.criterion.must_end and controls.tol is None)
    if not (is_tracing() or is_certain or controls.solved is not None):
        rough = solver(mdp, choice, controls, plan=dataclasses.replace(plan, refines=False), strict=strict)
        if int(rough.status) != UNREFINED:
            return rough
        # The search is not repeated, unless a history shows its start.
        if not plan.history:
            controls = controls._replace(start=_finite_or_zero(rough.values), done=rough.iterations)
    return solver(mdp, choice, controls, plan=plan, strict=strict)


@compiled
def _finite_or_zero(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values).all(), values, 0)


def run_solver(solver: Solver, mdp: MDP, choice: Choice, controls: Controls, strict: bool) -> Solution:
    """Raises wherever a failure, of the solve or of a derivative, is concrete."""
    if strict and not is_abstract(controls):
        mdp, choice = watch_derivatives((mdp, choice))
    solution = solver(mdp, choice, controls, strict=bool(strict))
    if is_traced(solution.status) or not strict:
        return solution
    raise_on_failure(solution, mdp, choice)
    values, gain = watch_derivatives((solution.values, solution.gain))
    return dataclasses.replace(solution, values=values, gain=gain)


def differentiable_outcome(mdp: MDP, choice: Choice, controls: Controls, plan: Plan, strict: bool) -> Outcome:
    """Runs a solve on checked input, with its refusal as the status, a batch in blocks, and a derivative."""

    def safe_search(mdp: MDP, choice: Choice, controls: Controls) -> Outcome:
        if controls.solved is None:
            outcome = turns.solve(mdp, choice, controls, plan)
        else:
            outcome = as_outcome(mdp, choice, controls.solved, controls.tol, *[jnp.bool_(True)] * 3)
        if plan.history:
            outcome = outcome._replace(history=_history(mdp, controls, outcome, plan.history))
        status = jnp.where(controls.refusal != Status.CONVERGED, controls.refusal, outcome.status)
        outcome = outcome._replace(status=status)
        usable = outcome.is_usable(strict)
        # A failed element hands on zeros, which cannot spoil a parameter that it shares with others.
        values, offset = (jnp.where(usable, x, 0) for x in (outcome.values, outcome.offset))
        q, decision = jnp.where(usable & mdp.allowed, outcome.q, 0), outcome.decision
        if decision is not None and not choice.is_greedy:
            decision = jnp.where(usable & mdp.allowed, decision, 0)
        bounds = jnp.where(outcome.is_usable(strict=False), outcome.bounds, jnp.inf)
        return outcome._replace(values=values, q=q, offset=offset, decision=decision, bounds=bounds)

    scratch = scratch_entries(mdp.storage, mdp.allowed.shape, not isinstance(plan.method, Sweeps))
    solver = implicit_derivative(
        in_blocks(safe_search, scratch), plan.method.evaluation, strict, plan.criterion
    )
    return solver(mdp, choice, lax.stop_gradient(controls))


def as_solution(mdp: MDP, choice: Choice, outcome: Outcome, level: Array, strict: bool) -> Solution:
    """`level` is the constant that makes the outcome's values the user's."""
    usable, logits = outcome.is_usable(strict), outcome.q if outcome.decision is None else outcome.decision
    log_policy = None if choice.temperature is None else choice.decide(mdp, mask_forbidden(mdp, logits))[2]
    values, q, log_policy = nan_unless(
        usable, (outcome.values + level, mask_forbidden(mdp, outcome.q) + level, log_policy)
    )
    bounds, history = lax.stop_gradient((outcome.bounds, outcome.history))
    return Solution(
        values=values,
        q_values=q,
        policy=policy_if(usable, outcome.policy(mdp, choice)),
        error_bound=bounds.max(),
        error_bounds=bounds,
        converged=outcome.status == Status.CONVERGED,
        status=outcome.status,
        iterations=outcome.iterations,
        history=history,
        log_policy=log_policy,
    )


@functools.partial(compiled, static_argnames=("plan", "strict"))
def _solve(mdp: MDP, choice: Choice, controls: Controls, *, plan: Plan, strict: bool) -> Solution:
    if plan.criterion.must_end and controls.solved is None:
        mdp = with_loops_ended(mdp)
    mdp, choice, controls = admit(mdp, choice, controls, plan.criterion.must_end)
    outcome = differentiable_outcome(mdp, choice, controls, plan, strict)
    return as_solution(mdp, choice, outcome, outcome.offset, strict)


def _history(mdp: MDP, controls: Controls, outcome: Outcome, length: int) -> Array:
    start = controls.start_or_zeros(mdp)
    if outcome.history is None:
        # Swept afresh: adding the constant back would turn a textbook's exact zeros into rounding noise.
        rows = lax.scan(lambda v, _: (backup(mdp, v).max(1), v), start, length=length)[1]
    else:
        # The start is the first policy's values if that was given. The last improvement left the policy as it was.
        rows = outcome.history.at[0].set(jnp.where(controls.done > 0, start, outcome.history[0]))
        last = jnp.where(outcome.status == Status.CONVERGED, outcome.values, jnp.nan)
        rows = rows.at[outcome.iterations].set(last, mode="drop")
    reached = (jnp.arange(length, dtype=jnp.int32) <= outcome.iterations) & (
        controls.refusal == Status.CONVERGED
    )
    return jnp.where(reached[:, None], rows, jnp.nan)
