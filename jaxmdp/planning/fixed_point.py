"""From a method to a Solution: the arguments, the criterion and the failure, shared by every solver."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import compiled, is_abstract, is_traced, stand_in
from jaxmdp.batching import in_blocks, when
from jaxmdp.inputs import as_count, as_number
from jaxmdp.memory import require_memory
from jaxmdp.models.graph import undiscounted, with_loops_ended
from jaxmdp.models.mdp import MDP, scratch_entries
from jaxmdp.planning.bellman import as_values, mask_forbidden
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.derivatives import Answer, implicit_derivative
from jaxmdp.planning.discounted import search_discounted
from jaxmdp.planning.failure import nan_unless, policy_if, raise_on_failure, watch_derivatives
from jaxmdp.planning.iteration import Method
from jaxmdp.planning.outcome import Report, first_of, judge
from jaxmdp.planning.solution import Solution, Status
from jaxmdp.planning.stopping import default_max_iterations
from jaxmdp.planning.stretches import in_stretches
from jaxmdp.planning.total import search_total


class Controls(NamedTuple):
    """The arguments that the answer does not depend on."""

    start: Array | None = None
    tol: Any = None
    max_iterations: Any = None
    valid: Any = ()  # a pytree of flags, one for each check of traced input

    @classmethod
    def of(cls, mdp: MDP, initial_values: Any, tol: Any, max_iterations: Any, valid: Any = ()) -> "Controls":
        start: Array | None = None
        if initial_values is not None:
            start, start_valid = as_values(mdp, initial_values, "initial_values")
            valid = valid, start_valid
        if tol is not None:
            tol = as_number(tol, "tol", lambda x: x > 0, "positive")
        if max_iterations is not None and not is_traced(max_iterations):
            max_iterations = as_count(max_iterations, "max_iterations")
        return cls(start, tol, max_iterations, valid)

    def limits(self, mdp: MDP, refusal: Array, default: Any) -> tuple[Array | None, Array]:
        """The tolerance, and the most iterations: none for a solve that is refused."""
        limit = jnp.asarray(default if self.max_iterations is None else self.max_iterations).astype(jnp.int32)
        tol = None if self.tol is None else jnp.asarray(self.tol, mdp.dtype)
        return tol, jnp.where(refusal == Status.CONVERGED, limit, 0)


def _is_positive(number: Any) -> Any:
    return (number > 0) & (number < math.inf)


def as_temperature(temperature: Any) -> Any:
    if temperature is None:
        return None
    return as_number(temperature, "temperature", _is_positive, "positive and finite, or None")


def find_fixed_point(
    mdp: MDP,
    method: Method,
    *,
    policy: Array | None = None,
    temperature: Any = None,
    initial_values: Any = None,
    valid: Any = (),
    tol: Any,
    max_iterations: Any,
    strict: bool,
    history: int = 0,
    progress: Any = False,
) -> Solution:
    """`policy` has been checked, and `valid` says how that and any other check went."""
    controls = Controls.of(mdp, initial_values, tol, max_iterations, valid)
    choice = Choice(policy, as_temperature(temperature))
    if history:
        history = as_count(history, "history")
        needed = 2 * history * mdp.num_states * mdp.dtype.itemsize
        require_memory(needed, f"A history of {history:,} iterates", "Keep fewer.")
    solver = fixed_point_solver(mdp, method, history)
    if progress and not is_traced((mdp, choice, controls)):
        if history:
            raise ValueError("Pass history or progress, not both.")
        return run_solver(functools.partial(in_stretches, solver, progress), mdp, choice, controls, strict)
    return run_solver(solver, mdp, choice, controls, strict)


def fixed_point_solver(mdp: MDP, method: Method, history: int = 0) -> Callable[..., Solution]:
    return functools.partial(_solve, method=method, history=history, total=undiscounted(mdp))


def run_solver(
    solver: Callable[..., Solution], mdp: MDP, choice: Choice, controls: Controls, strict: bool
) -> Solution:
    """Raises wherever a failure, of the solve or of a derivative, is concrete."""
    if strict and not is_abstract(controls):
        mdp, choice = watch_derivatives((mdp, choice))
    solution = solver(mdp, choice, controls, strict=bool(strict))
    if is_traced(solution.status) or not strict:
        return solution
    raise_on_failure(solution, mdp, choice.policy)
    values, gain = watch_derivatives((solution.values, solution.gain))
    return dataclasses.replace(solution, values=values, gain=gain)


def screen(
    mdp: MDP, choice: Choice, controls: Controls, may_be_undiscounted: bool
) -> tuple[Array, MDP, Choice]:
    """The status that traced input earns before any work, and stand-ins that keep the arithmetic finite."""
    valid = jnp.array(jax.tree.leaves(controls.valid), bool).all()
    if controls.tol is not None:
        valid &= controls.tol > 0
    if controls.max_iterations is not None:
        valid &= controls.max_iterations >= 1
    if choice.temperature is not None:
        temperature = jnp.asarray(choice.temperature, mdp.dtype)
        valid &= _is_positive(temperature)
        choice = Choice(choice.policy, stand_in(temperature, _is_positive(temperature), 1))
    solvable = (mdp.complement > 0) | may_be_undiscounted
    refusal = first_of(
        (~mdp.valid, Status.INVALID_MODEL), (~valid, Status.INVALID_ARGUMENT), (~solvable, Status.NEVER_ENDS)
    )
    discount = stand_in(mdp.discount, mdp.valid & solvable, 0.5)
    return refusal, dataclasses.replace(mdp.for_planning(), discount=discount), choice


def screen_criterion(
    mdp: MDP, choice: Choice, controls: Controls, total: bool | None
) -> tuple[Array, MDP, Choice]:
    """`screen` where the discount picks the criterion. `total` is what `undiscounted` says of the model."""
    if total is False:
        return screen(mdp, choice, controls, False)
    return screen(with_loops_ended(mdp), choice, controls, True)


def as_solution(mdp: MDP, choice: Choice, answer: Answer, report: Report, level: Array) -> Solution:
    """`level` is the constant that makes the answer's values the user's."""
    q = mask_forbidden(mdp, answer.q)
    policy = answer.policy(mdp, choice)
    values, q, log_policy = nan_unless(
        answer.usable, (answer.values + level, q + level, choice.log_policy(mdp, q))
    )
    policy = policy_if(answer.usable, policy)
    bound, status, iterations, iterates = lax.stop_gradient(report)
    return Solution(
        values, q, policy, bound, status == Status.CONVERGED, status, iterations, iterates, log_policy
    )


@functools.partial(compiled, static_argnames=("method", "history", "total", "strict"))
def _solve(
    mdp: MDP,
    choice: Choice,
    controls: Controls,
    *,
    method: Method,
    history: int,
    total: bool | None,
    strict: bool,
) -> Solution:
    refusal, mdp, choice = screen_criterion(mdp, choice, controls, total)
    search: Callable[..., Any] = functools.partial(
        _search, method=method, history=history, total=total, strict=strict
    )
    search = in_blocks(search, scratch_entries(mdp.storage, mdp.allowed.shape, not method.sweeps_only))
    answer, report = implicit_derivative(search, method.evaluation)(
        mdp, choice, lax.stop_gradient((controls, refusal))
    )
    return as_solution(mdp, choice, answer, report, answer.offset)


def _search(
    mdp: MDP,
    choice: Choice,
    settings: tuple[Controls, Array],
    *,
    method: Method,
    history: int,
    total: bool | None,
    strict: bool,
) -> tuple[Answer, Report]:
    controls, refusal = settings
    tol, limit = controls.limits(mdp, refusal, default_max_iterations(mdp))

    def run(search: Callable[..., Any], mdp: MDP, wanted: Any = True) -> Any:
        return search(mdp, choice, method, controls.start, tol, jnp.where(wanted, limit, 0), history)

    if total is None:
        ends = mdp.complement == 0
        outcome = run(
            search_discounted, dataclasses.replace(mdp, discount=jnp.where(ends, 0.5, mdp.discount)), ~ends
        )
        outcome = when(ends, lambda _: run(search_total, mdp, ends), outcome)
    else:
        outcome = run(search_total if total else search_discounted, mdp)
    answer, report = judge(mdp, outcome, refusal, tol, strict)
    if history:
        first = jnp.zeros_like(answer.values) if controls.start is None else controls.start
        last = jnp.where(report.status == Status.CONVERGED, outcome.values + outcome.offset, jnp.nan)
        iterates = method.history(mdp, first, outcome.history, outcome.iterations, last)
        reached = (jnp.arange(history) <= outcome.iterations) & (refusal == Status.CONVERGED)
        report = report._replace(history=jnp.where(reached[:, None], iterates, jnp.nan))
    return answer, report
