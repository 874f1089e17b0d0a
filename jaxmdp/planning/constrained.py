"""The best reward within limits on expected discounted costs: a linear program over occupancies."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.arrays import is_traced
from jaxmdp.inputs import as_array, as_floats, require_shape
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.criteria.constrained import solve_by_mixing, solve_paying, solve_whole
from jaxmdp.planning.occupancy import occupancy
from jaxmdp.planning.solution import SolveError

# The time of the whole program grows faster than the cube of the states.
_MAX_WHOLE_STATES, _MAX_WHOLE_OUTCOMES = 200, 2**20


class ConstrainedSolution(NamedTuple):
    """`value`, `costs` and `occupancy` are those of `policy`, evaluated afresh from `mdp.initial`.

    Attributes:
        policy: Probabilities `[S, A]`.
        value: The expected discounted reward.
        costs: The expected discounted costs, shaped like the limits.
        multipliers: The value gained for each unit by which a limit rises, shaped like the limits.
        occupancy: `[S, A]`.
        error_bound: No policy within the limits earns more than `value + error_bound`.
    """

    policy: Array
    value: Array
    costs: Array
    multipliers: Array
    occupancy: Array
    error_bound: Array


def solve_constrained(mdp: MDP, costs: Any, limits: Any) -> ConstrainedSolution:
    """The best policy whose expected discounted costs from `mdp.initial` stay within the limits.

    It runs SciPy's HiGHS on the host, so not under `jit`, `vmap` or `grad`. The discount must be below 1.

    Args:
        costs: `[S, A]` with one limit, or `[C, S, A]` with C of them. A limit of `inf` never binds.

    Raises:
        SolveError: If no policy meets the limits. It gives the least that each cost can be.

    Examples:
        >>> bandit = jaxmdp.dense([[[1], [1]]], [[0, 1]], 0.5)
        >>> jaxmdp.solve_constrained(bandit, [[0, 1]], 0.5).policy.tolist()
        [[0.75, 0.25]]
    """
    require_model(mdp)
    if is_traced((mdp, costs, limits)):
        raise ValueError("solve_constrained runs on the host, so it cannot be used under jit, vmap or grad.")
    if not mdp.complement > 0:
        raise ValueError("solve_constrained needs a discount below 1.")
    limits, live = np.asarray(as_array(limits, "limits"), float), np.asarray(mdp.live)
    costs = np.asarray(as_array(costs, "costs"), float)
    require_shape(costs, "costs", {"that of limits and then [S, A]": limits.shape + live.shape})
    costs = np.where(live, costs, 0).reshape(-1, *live.shape)
    if not np.isfinite(costs).all() or not (limits > -np.inf).all():
        raise ValueError("The costs of allowed actions must be finite, and no limit may be NaN or -inf.")
    binding = np.isfinite(limits.ravel())
    tables = np.concatenate([np.asarray(mdp.rewards, float)[None], costs[binding]])
    small = (
        mdp.num_states <= _MAX_WHOLE_STATES and live.size * mdp.storage.num_outcomes <= _MAX_WHOLE_OUTCOMES
    )
    program = mdp, tables, limits.ravel()[binding]
    # HiGHS often cannot tell limits that are out of reach from its own failure. Mixing can.
    answer = (solve_whole(*program) if small else None) or solve_by_mixing(*program)
    if answer is None:
        least = [float(f"{-_from_start(mdp, solve_paying(mdp, -cost).values):.6g}") for cost in costs]
        raise SolveError(
            f"No policy meets the limits {limits.ravel().tolist()}. Each alone, the costs can fall to {least}."
        )
    multipliers = np.zeros(len(costs))
    visits, multipliers[binding] = answer

    # The program says nothing of states that it never visits. The priced model does, and checks the program.
    priced = solve_paying(mdp, tables[0] - np.tensordot(multipliers, costs, 1))
    weights = np.where(
        visits.any(1, keepdims=True), visits, np.arange(mdp.num_actions) == priced.policy[:, None]
    )
    policy = jnp.asarray(as_floats(weights / weights.sum(1, keepdims=True), "policy"))
    found = occupancy(mdp, policy)
    value, spent = (found * mdp.rewards).sum(), (found * costs).sum((1, 2))
    ceiling = (
        _from_start(mdp, priced.values) + priced.error_bound + multipliers[binding] @ limits.ravel()[binding]
    )
    shaped = (jnp.asarray(x, mdp.dtype).reshape(limits.shape) for x in (spent, multipliers))
    return ConstrainedSolution(policy, value, next(shaped), next(shaped), found, jnp.abs(ceiling - value))


def _from_start(mdp: MDP, values: Array) -> Array:
    return (mdp.initial * values).sum()
