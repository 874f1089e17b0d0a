"""From a method to a Solution: the arguments, the status and the failure, shared by every solver."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp.arrays import is_traced, magnitude, stand_in, unit_roundoff, when
from jaxmdp.inputs import as_count, as_number
from jaxmdp.memory import require_memory
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.bellman import as_values, mask_forbidden
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.derivatives import Answer, implicit_derivative
from jaxmdp.planning.episodic import lifetime_bound
from jaxmdp.planning.failure import nan_unless, watch_derivatives
from jaxmdp.planning.iteration import Method, iterate
from jaxmdp.planning.linear import floats_freely
from jaxmdp.planning.solution import Solution, Status, raise_on_failure
from jaxmdp.planning.stopping import default_max_iterations, error_bound, offset, target_spread

# Shares of the values' size. Without a `tol`, a bound above the first is worth tightening, and one above the
# second certifies too little to be called a solution.
_LOOSE_BOUND, _USELESS_BOUND = 1e-5, 0.1


class Controls(NamedTuple):
    """The arguments that the answer does not depend on."""

    start: Array | None
    tol: Any
    max_iterations: Any
    valid: Any


class Report(NamedTuple):
    error_bound: Array
    status: Array
    iterations: Array
    history: Array


def _is_positive(number: Any) -> Any:
    return (number > 0) & (number < math.inf)


def find_fixed_point(
    mdp: MDP,
    method: Method,
    *,
    policy: Array | None = None,
    temperature: Any = None,
    initial_values: Any = None,
    valid: Any = np.True_,
    tol: Any,
    max_iterations: Any,
    strict: bool,
    history: int = 0,
) -> Solution:
    """`policy` has been checked, and `valid` says how that and any other check went."""
    start, start_valid = None, np.True_
    if initial_values is not None:
        start, start_valid = as_values(mdp, initial_values, "initial_values")
    if tol is not None:
        tol = as_number(tol, "tol", lambda x: x > 0, "positive")
    if temperature is not None:
        temperature = as_number(temperature, "temperature", _is_positive, "positive and finite, or None")
    if max_iterations is not None and not is_traced(max_iterations):
        max_iterations = as_count(max_iterations, "max_iterations")
    if history:
        history = as_count(history, "history")
        needed = 2 * history * mdp.num_states * mdp.dtype.itemsize
        require_memory(needed, f"A history of {history:,} iterates", "Keep fewer.")

    controls = Controls(start, tol, max_iterations, (valid, start_valid))
    choice = Choice(policy, temperature)
    if strict and not (is_traced(controls) and is_traced(lax.stop_gradient(controls))):
        mdp, choice = watch_derivatives((mdp, choice))
    solution = _solve(mdp, choice, controls, method, history, bool(strict))
    if is_traced(solution.status) or not strict:
        return solution
    raise_on_failure(solution)
    return dataclasses.replace(solution, values=watch_derivatives(solution.values))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _solve(
    mdp: MDP, choice: Choice, controls: Controls, method: Method, history: int, strict: bool
) -> Solution:
    refusal, mdp, choice = screen(mdp.for_planning(), choice, controls)
    search = functools.partial(_search, method=method, history=history, strict=strict)
    answer, report = implicit_derivative(search, method.evaluation)(
        mdp, choice, lax.stop_gradient((controls, refusal))
    )

    q = mask_forbidden(mdp, answer.q)
    policy, log_policy = choice.act(mdp, q), choice.log_policy(mdp, q)
    floats = answer.values + answer.offset, q + answer.offset, log_policy
    values, q, log_policy = nan_unless(answer.usable, floats)
    policy = nan_unless(answer.usable, policy) if policy.ndim == 2 else jnp.where(answer.usable, policy, -1)
    bound, status, iterations, iterates = lax.stop_gradient(report)
    return Solution(
        values, q, policy, bound, status == Status.CONVERGED, status, iterations, iterates, log_policy
    )


def screen(mdp: MDP, choice: Choice, controls: Controls) -> tuple[Array, MDP, Choice]:
    """The status that traced input earns before any work, and stand-ins that keep the arithmetic finite."""
    valid = jnp.array(controls.valid).all()
    if controls.tol is not None:
        valid &= controls.tol > 0
    if choice.temperature is not None:
        temperature = jnp.asarray(choice.temperature, mdp.dtype)
        valid &= _is_positive(temperature)
        choice = Choice(choice.policy, stand_in(temperature, _is_positive(temperature), 1))
    refusal = _first_of(
        (~mdp.valid, Status.INVALID_MODEL),
        (~valid, Status.INVALID_ARGUMENT),
        (mdp.complement == 0, Status.UNDISCOUNTED),
    )
    discount = stand_in(mdp.discount, mdp.valid & (mdp.complement > 0), 0.5)
    return refusal, dataclasses.replace(mdp, discount=discount), choice


def _first_of(*cases: tuple[Array, Any]) -> Array:
    status = jnp.int32(Status.CONVERGED)
    for holds, code in reversed(cases):
        status = jnp.where(holds, jnp.int32(code), status)
    return status


def _search(
    mdp: MDP, choice: Choice, settings: tuple[Controls, Array], *, method: Method, history: int, strict: bool
) -> tuple[Answer, Report]:
    (start, tol, limit, _), refusal = settings
    mdp = mdp.coarsened(unit_roundoff(mdp.dtype))
    refused = refusal != Status.CONVERGED
    tol = None if tol is None else jnp.asarray(tol, mdp.dtype)
    limit = default_max_iterations(mdp) if limit is None else jnp.asarray(limit).astype(jnp.int32)
    frame, progress = iterate(mdp, choice, method, start, tol, jnp.where(refused, 0, limit), history)

    point = progress.point
    values, level = frame.base + point.backed_up, offset(mdp, frame, point)
    size = jnp.maximum(magnitude(values + level), point.q_size + mdp.cancellation)
    settled = point.spread <= target_spread(mdp, frame, point, tol)
    bound = error_bound(mdp, frame, point)
    if mdp.episodic:
        loose = ~refused & ~floats_freely(mdp) & (bound > (_LOOSE_BOUND * size if tol is None else tol))
        bound = when(loose, lambda b: jnp.fmin(b, lifetime_bound(mdp, choice, frame, point)), bound)

    # All-zero values have no size, and a bound of a few denormals.
    met = settled & (bound <= _USELESS_BOUND * size + 1e-25) if tol is None else bound <= tol
    finite = jnp.isfinite(bound + size)
    status = _first_of(
        (refused, refusal),
        (~finite, Status.NOT_FINITE),
        (~met & settled, Status.PRECISION_LIMIT),
        (~met, Status.ITERATION_LIMIT),
    )
    usable = status == Status.CONVERGED if strict else finite & ~refused
    iterates = progress.history
    if history:
        first = jnp.zeros_like(values) if start is None else start
        iterates = method.history(
            mdp, first, iterates, progress.iterations, jnp.where(met, values + level, jnp.nan)
        )
        iterates = jnp.where(
            (jnp.arange(history) <= progress.iterations)[:, None] & ~refused, iterates, jnp.nan
        )

    # A failed element hands on zeros, which cannot spoil a parameter that it shares with others.
    q = jnp.where(usable & mdp.allowed, point.q + frame.base[:, None], 0)
    accuracy = 0 * size if tol is None else jnp.minimum(tol / size, _LOOSE_BOUND)
    answer = Answer(
        jnp.where(usable, values, 0), q, jnp.where(usable, level, 0), usable, jnp.where(usable, accuracy, 0)
    )
    return answer, Report(jnp.where(finite & ~refused, bound, jnp.inf), status, progress.iterations, iterates)
