"""Curves that are recorded on the device as a run goes on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.arrays import magnitude
from jaxmdp.inputs import as_count, as_floats, as_indices
from jaxmdp.memory import require_memory
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.evaluate import evaluate
from jaxmdp.planning.solve import solve

_DEFAULT_RECORDS = 100


def log_spaced(num_steps: int, count: int = 50) -> np.ndarray:
    """Up to `count` distinct steps from 1 to `num_steps`, evenly spaced on a log scale, for `record_at`.

    Examples:
        >>> jaxmdp.log_spaced(1000, 4).tolist()
        [1, 10, 100, 1000]
    """
    steps = np.geomspace(as_count(num_steps, "num_steps"), 1, as_count(count, "count"))
    return np.unique(steps.round().astype(np.int32))


def q_error(mdp: MDP) -> Callable[[Array], Array]:
    """A `record` function: the largest distance from Q*, over the allowed pairs."""
    exact = solve(mdp).q_values
    return lambda q: magnitude(jnp.where(mdp.allowed, as_floats(q, "q_values") - exact, 0))


def policy_loss(mdp: MDP) -> Callable[[Array], Array]:
    """A `record` function: the most value that the greedy policy loses, in any state."""
    exact = solve(mdp).values

    def loss(q: Any) -> Array:
        q = jnp.asarray(q)
        lost = jnp.maximum(exact - evaluate(mdp, q.argmax(1)).values, 0)
        return jnp.where(jnp.isnan(q).any(), jnp.nan, magnitude(lost))

    return loss


def record_steps(num_steps: int, recording: bool, record_every: Any, record_at: Any) -> np.ndarray:
    """The rising step counts at which to record."""
    if record_at is not None:
        if record_every is not None:
            raise ValueError("Pass record_every or record_at, not both.")
        with jax.ensure_compile_time_eval():
            steps = np.asarray(as_indices(record_at, "record_at"))
        whole = steps.ndim == 1 and steps.dtype.kind == "i"
        if not whole or (np.diff(steps) <= 0).any() or ((steps < 0) | (steps > num_steps)).any():
            raise ValueError(f"record_at must list rising whole steps from 0 to {num_steps:,}, not {steps}.")
        return steps.astype(np.int32)
    if record_every is None:
        count = min(num_steps, _DEFAULT_RECORDS) if recording else 0
        return (np.arange(1, count + 1) * num_steps // max(count, 1)).astype(np.int32)
    every = as_count(record_every, "record_every")
    require_memory(16 * (num_steps // every), f"Keeping {num_steps // every:,} records", "Record less often.")
    return np.arange(1, num_steps // every + 1, dtype=np.int32) * every
