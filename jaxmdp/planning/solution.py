"""What a solver returns, and how it fails."""

import enum

from jax import Array

from jaxmdp._core.pytrees import pytree


class Status(enum.IntEnum):
    """Why a solve stopped. `Solution.status` holds one of these codes."""

    CONVERGED = 0
    ITERATION_LIMIT = 1
    PRECISION_LIMIT = 2
    NOT_FINITE = 3
    INVALID_MODEL = 4
    INVALID_ARGUMENT = 5
    NEVER_ENDS = 6
    UNBOUNDED = 7
    GAINS_DIFFER = 8


class SolveError(RuntimeError):
    """A solve, a derivative or a learning run failed. The message says what to try."""


@pytree
class Solution:
    """A pytree. Where a traced solve fails, its values are NaN and its actions are -1.

    Attributes:
        values: `[S]`.
        q_values: `[S, A]`, `-inf` where the action is forbidden.
        policy: Actions `int[S]`, or probabilities `[S, A]`.
        error_bound: The largest of `error_bounds`.
        error_bounds: Shaped like `values`. Each value is this close to the exact solution and to the exact
            value of `policy`. Rounding is included.
        converged: Whether `status` is `Status.CONVERGED`.
        status: A `Status` code.
        iterations: Sweeps for value iteration, evaluations for policy iteration.
        history: The first plain iterates, `[history, S]`. Rows past `iterations` are NaN. None unless
            it was asked for.
        log_policy: With a temperature, the logarithm of `policy`, free of underflow. Otherwise None.
        gain: From `solve_average`, the long-run reward for each step. Otherwise None.
    """

    values: Array
    q_values: Array
    policy: Array
    error_bound: Array
    error_bounds: Array
    converged: Array
    status: Array
    iterations: Array
    history: Array | None
    log_policy: Array | None
    gain: Array | None = None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a solve that showed its progress. Pass `solution.values` as `initial_values` to go on."""

    def __init__(self, solution: Solution | None) -> None:
        super().__init__()
        self.solution = solution
