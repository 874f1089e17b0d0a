"""From a method to a Solution: the criterion, the refinement, the derivative rule and the failure."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import in_blocks, when
from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import MAX_INT32
from jaxmdp._core.memory import require_memory
from jaxmdp._core.tracing import is_abstract, is_traced, is_tracing
from jaxmdp.models.ends import swept_ends
from jaxmdp.models.graph import undiscounted, with_loops_ended
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import scratch_entries
from jaxmdp.planning.bellman import backup, mask_forbidden
from jaxmdp.planning.criteria import discounted, total
from jaxmdp.planning.criteria.dead_ends import ended, restored
from jaxmdp.planning.engine.certificate import as_outcome
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, admit
from jaxmdp.planning.engine.derivatives import Search, implicit_derivative
from jaxmdp.planning.engine.failure import nan_unless, policy_if, raise_on_failure, watch_derivatives
from jaxmdp.planning.engine.loop import Method, default_max_iterations
from jaxmdp.planning.engine.methods import PolicyStep, Sweeps
from jaxmdp.planning.engine.outcome import UNREFINED, Outcome
from jaxmdp.planning.engine.progress import with_progress
from jaxmdp.planning.ordered.deep import are_known
from jaxmdp.planning.ordered.search import with_ordered_work
from jaxmdp.planning.solution import Solution, Status

Solver = Callable[..., Solution]

# A traced solve reserves the refinement's memory whether or not it is used, and with a `tol` it rarely is. Above
# this size that would cost gigabytes, so only a plain call refines.
_MOST_REFINED_PAIRS = 2**24
# The smallest states may need every digit of a float's range, which is up to this many times its precision.
_RANGE_IN_PRECISIONS = 20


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
    solve = functools.partial(_solve, method=method, history=history, undiscounted=at_one)

    def in_stages(mdp: MDP, choice: Choice, controls: Controls, strict: bool) -> Solution:
        if is_tracing() and not at_one:
            return solve(mdp, choice, controls, strict=strict, stage="both")
        # Most models need no refinement, and a plain call compiles it only for those that do.
        rough = solve(mdp, choice, controls, strict=strict, stage="search")
        if at_one or int(rough.status) != UNREFINED:
            return rough
        controls = controls._replace(rough=(rough.values, rough.iterations))
        return solve(mdp, choice, controls, strict=strict, stage="refine")

    def solver(
        mdp: MDP, choice: Choice, controls: Controls, *, strict: bool, resumed: bool = False
    ) -> Solution:
        known, ends = are_known((mdp, choice, controls)), None
        # Entropy is a reward, so under a temperature no cycle is free.
        avoids = dead_ends and at_one is not False and choice.temperature is None
        # A method that the user names runs as it is.
        is_default = method == PolicyStep(partial=choice.policy is None) and choice.temperature is None
        if known and is_default and not resumed:
            controls, ends = with_ordered_work(mdp, choice.policy, controls, bool(at_one), avoids)
        if ends is None:
            if known or not avoids:
                solution = in_stages(mdp, choice, controls, strict)
                # A plain call compiles the search for dead ends only for a model that has some.
                if not avoids or int(solution.status) != Status.NEVER_ENDS:
                    return solution
            ends = swept_ends(mdp, choice.policy)
        model, controls = ended(mdp, controls, ends)
        return restored(mdp, ends, in_stages(model, choice, controls, strict))

    return solver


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


def differentiable_outcome(
    search: Search,
    mdp: MDP,
    choice: Choice,
    controls: Controls,
    *,
    method: Method,
    strict: bool,
    criterion: str,
) -> Outcome:
    """Runs a search on checked input, with its refusal as the status, a batch in blocks, and a derivative."""

    def safe_search(mdp: MDP, choice: Choice, controls: Controls) -> Outcome:
        outcome = search(mdp, choice, controls)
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

    scratch = scratch_entries(mdp.storage, mdp.allowed.shape, not isinstance(method, Sweeps))
    solver = implicit_derivative(in_blocks(safe_search, scratch), method.evaluation, strict, criterion)
    return solver(mdp, choice, lax.stop_gradient(controls))


def as_solution(mdp: MDP, choice: Choice, outcome: Outcome, level: Array, strict: bool) -> Solution:
    """`level` is the constant that makes the outcome's values the user's."""
    usable, logits = outcome.is_usable(strict), outcome.q if outcome.decision is None else outcome.decision
    log_policy = None if choice.temperature is None else choice.log_policy(mdp, mask_forbidden(mdp, logits))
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


@functools.partial(compiled, static_argnames=("method", "history", "undiscounted", "strict", "stage"))
def _solve(
    mdp: MDP,
    choice: Choice,
    controls: Controls,
    *,
    method: Method,
    history: int,
    undiscounted: bool | None,
    strict: bool,
    stage: Literal["search", "refine", "both"],
) -> Solution:
    """`undiscounted` is None if the discount is traced and may be 1."""

    def solve_discounted(mdp: MDP, choice: Choice, controls: Controls, limit: Array) -> Outcome:
        start, tol, done = controls.start, controls.tol, controls.done
        if history and not isinstance(method, Sweeps):
            # Every policy's values are shown, so every one must be right in each state.
            return discounted.refine(mdp, choice, method, controls.start_or_zeros(mdp), tol, done, limit)

        def refine(start: Array, done: Array, wanted: Array | bool = True) -> Outcome:
            allowed = controls.limit(_RANGE_IN_PRECISIONS * default_max_iterations(mdp))
            most = jnp.where(wanted, done + jnp.minimum(allowed, MAX_INT32 - done), 0)
            return discounted.refine(mdp, choice, method, start, tol, done, most)

        if controls.rough is not None:
            return refine(*controls.rough)
        rough = discounted.search(mdp, choice, method, start, tol, done, limit)
        if stage == "search":
            return rough
        wanted = rough.status == UNREFINED
        if tol is not None and mdp.allowed.size > _MOST_REFINED_PAIRS:
            return rough._replace(status=jnp.where(wanted, jnp.int32(Status.PRECISION_LIMIT), rough.status))
        return when(wanted, lambda x: refine(x.values + x.offset, x.iterations, wanted), rough)

    def search(mdp: MDP, choice: Choice, controls: Controls) -> Outcome:
        if controls.solved is not None:
            yes = jnp.bool_(True)
            return as_outcome(mdp, choice, controls.solved, controls.tol, yes, yes, yes)
        limit = controls.limit(default_max_iterations(mdp))

        def solve_total(wanted: Array | bool) -> Outcome:
            most = jnp.where(wanted, limit, 0)
            return total.search(mdp, choice, method, controls.start, controls.tol, controls.done, most)

        if undiscounted is None:
            ends = mdp.complement == 0
            harmless = dataclasses.replace(mdp, discount=jnp.where(ends, 0.5, mdp.discount))
            outcome = solve_discounted(harmless, choice, controls, jnp.where(ends, 0, limit))
            outcome = when(ends, lambda _: solve_total(ends), outcome)
        else:
            outcome = solve_total(True) if undiscounted else solve_discounted(mdp, choice, controls, limit)
        return outcome._replace(history=_history(mdp, controls, outcome, history)) if history else outcome

    if undiscounted is not False and controls.solved is None:
        mdp = with_loops_ended(mdp)
    mdp, choice, controls = admit(mdp, choice, controls, undiscounted)
    criterion = "discounted" if undiscounted is False else "total"
    outcome = differentiable_outcome(
        search, mdp, choice, controls, method=method, strict=strict, criterion=criterion
    )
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
