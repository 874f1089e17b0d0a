"""Running a long solve in segments, each of which starts from the values of the one before."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxmdp._core.progress import in_segments, progress_bar
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.loop import default_max_iterations
from jaxmdp.planning.solution import Interrupted, Solution, Status

_SEGMENT_SECONDS = 1.0
# A segment spends one backup on measuring its start.
_SHORTEST_SEGMENT = 2


def with_progress(
    solver: Callable[..., Solution],
    progress: bool | Callable[[Solution], object],
    mdp: MDP,
    choice: Choice,
    controls: Controls,
    *,
    strict: bool,
) -> Solution:
    latest: Any = None
    shortest = 0

    def take_segment(done: int, length: int) -> int | None:
        nonlocal latest, shortest
        start, length = (
            controls.start_or_zeros(mdp) if latest is None else jnp.nan_to_num(latest.values, neginf=0),
            max(length, shortest),
        )
        part = solver(
            mdp,
            choice,
            controls._replace(start=start, max_iterations=min(length, limit - done)),
            strict=False,
            resumed=latest is not None,
        )
        # Rounding the values between segments can undo a short one's work.
        shortest = 0 if latest is None or part.error_bound < latest.error_bound else 2 * length
        done += int(part.iterations)
        latest = dataclasses.replace(part, iterations=jnp.int32(done))
        show(done, f"bound={float(part.error_bound):.3g}")
        if callable(progress):
            progress(latest)
        return done if part.status == Status.ITERATION_LIMIT else None

    limit = controls.max_iterations or int(default_max_iterations(mdp))
    try:
        with progress_bar(not callable(progress), "iterations") as show:
            in_segments(take_segment, limit, _SHORTEST_SEGMENT, _SEGMENT_SECONDS, _SHORTEST_SEGMENT)
    except KeyboardInterrupt:
        raise Interrupted(latest) from None
    return latest
