"""What a solver returns, and how it fails."""

import dataclasses
import enum

import jax
from jax import Array


class Status(enum.IntEnum):
    """Why a solve stopped. `Solution.status` holds one of these codes."""

    CONVERGED = 0
    ITERATION_LIMIT = 1
    PRECISION_LIMIT = 2
    NOT_FINITE = 3
    INVALID_MODEL = 4
    INVALID_ARGUMENT = 5
    UNDISCOUNTED = 6


class SolveError(RuntimeError):
    """A solve, a derivative or a learning run failed. The message says what to try."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """A pytree. Where a traced solve fails, its values are NaN and its actions are -1.

    Attributes:
        values: `[S]`.
        q_values: `[S, A]`, `-inf` where the action is forbidden.
        policy: Actions `int[S]`, or probabilities `[S, A]`.
        error_bound: In every state, `values` is this close to the exact solution and to the exact value of
            `policy`. Rounding is included.
        converged: Whether `status` is `Status.CONVERGED`.
        status: A `Status` code.
        iterations: Sweeps for value iteration, evaluations for policy iteration.
        history: The first plain iterates, `[history, S]`. Rows past `iterations` are NaN.
        log_policy: With a temperature, the logarithm of `policy`, free of underflow. Otherwise None.
    """

    values: Array
    q_values: Array
    policy: Array
    error_bound: Array
    converged: Array
    status: Array
    iterations: Array
    history: Array
    log_policy: Array | None


_USE_FLOAT64 = 'enable float64 with jax.config.update("jax_enable_x64", True)'
_ADVICE = {
    Status.ITERATION_LIMIT: "It stopped at the limit of {iterations:,} iterations, with an error bound of "
    "{bound:.3g}. Raise max_iterations or tol, or pass strict=False to get the last iterate.",
    Status.PRECISION_LIMIT: "In {dtype} the error bound cannot be brought under {bound:.3g} on this model. "
    "Pass a larger tol{or_float64}.",
    Status.NOT_FINITE: "The values overflowed {dtype}. Scale the rewards down{or_float64}.",
    Status.INVALID_MODEL: "The model was built from traced arrays that fail its checks. Build it from the "
    "same numbers outside jit, vmap and grad to see the state, the action and the cause.",
    Status.INVALID_ARGUMENT: "A traced policy, temperature, tol or starting point fails its checks. Pass the "
    "same numbers outside jit, vmap and grad to see the cause.",
    Status.UNDISCOUNTED: "The discount is 1, and the solvers need one below 1.",
}


def raise_on_failure(solution: Solution) -> None:
    status = Status(int(solution.status))
    if status != Status.CONVERGED:
        advice = _ADVICE[status].format(
            iterations=int(solution.iterations),
            bound=float(solution.error_bound),
            dtype=solution.values.dtype,
            or_float64=f", or {_USE_FLOAT64}" if solution.values.dtype == "float32" else "",
        )
        raise SolveError(f"The solve failed with {status.name}. {advice}")
