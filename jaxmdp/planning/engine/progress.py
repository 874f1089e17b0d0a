"""Running a long solve in stretches, each of which starts from the values of the one before."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxmdp.models.mdp import MDP
from jaxmdp.planning.engine.loop import default_max_iterations
from jaxmdp.planning.solution import Interrupted, Solution, Status
from jaxmdp.progress import progress_bar

_STRETCH_SECONDS = 1.0
# A stretch spends one backup on finding its feet.
_SHORTEST_STRETCH = 2


def with_progress(
    solver: Callable[..., Solution], progress: Any, mdp: MDP, choice: Any, controls: Any, *, strict: bool
) -> Solution:
    """`progress` is True for a progress bar, or a function that is given the solution so far."""
    limit = controls.max_iterations or int(default_max_iterations(mdp))
    values = jnp.zeros(mdp.num_states, mdp.dtype) if controls.start is None else controls.start
    solution, done, length, bound = None, 0, _SHORTEST_STRETCH, math.inf
    try:
        with progress_bar(not callable(progress), "iterations") as show:
            while solution is None or (solution.status == Status.ITERATION_LIMIT and done < limit):
                started, length = time.perf_counter(), min(length, limit - done)
                part = solver(
                    mdp, choice, controls._replace(start=values, max_iterations=length), strict=False
                )
                done, values = done + int(part.iterations), part.values
                solution = dataclasses.replace(part, iterations=jnp.int32(done))
                # Rounding the values between stretches can undo a short one's work.
                growth = (
                    min(8, _STRETCH_SECONDS / (time.perf_counter() - started))
                    if part.error_bound < bound
                    else 2
                )
                length, bound = max(_SHORTEST_STRETCH, int(length * growth)), float(part.error_bound)
                show(done, f"bound={bound:.3g}")
                if callable(progress):
                    progress(solution)
    except KeyboardInterrupt:
        raise Interrupted(solution) from None
    return solution
