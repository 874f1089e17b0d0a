"""The best reward within limits on expected discounted costs: a linear program over occupancies."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.inputs import as_array, require_shape
from jaxmdp._core.tracing import is_traced
from jaxmdp._core.types import Labelled, Numbers
from jaxmdp.models.labels import axes, by_label
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.criteria.constrained import solve_by_mixing, solve_for_rewards, solve_whole
from jaxmdp.planning.criteria.dead_ends import without_dead_ends
from jaxmdp.planning.occupancy import occupancy
from jaxmdp.planning.solution import SolveError

# The time of the whole program grows faster than the cube of the states.
_MAX_WHOLE_STATES, _MAX_WHOLE_OUTCOMES = 200, 2**20
# The roundings of a total that is added up from the rewards, the visits and the starting chances.
_ROUNDINGS = 16
# A policy that passes a limit by more than rounding is sought again under a tighter one, up to this many times in
# all. One that may lose over this share of its value is refused.
_ATTEMPTS, _WORST_LOSS = 3, 1e-2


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


def solve_constrained(mdp: MDP, costs: Labelled, limits: Numbers) -> ConstrainedSolution:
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
    mdp = without_dead_ends(mdp, None)
    limits, live = np.asarray(as_array(limits, "limits"), float), np.asarray(mdp.live)
    costs = np.asarray(as_array(by_label(costs, "costs", *axes(live.shape, *mdp.names)), "costs"), float)
    require_shape(costs, "costs", {"that of limits and then [S, A]": limits.shape + live.shape})
    costs = np.where(live, costs, 0).reshape(-1, *live.shape)
    if not np.isfinite(costs).all() or not (limits > -np.inf).all():
        raise ValueError("The costs of allowed actions must be finite, and no limit may be NaN or -inf.")
    # In continuous time, costs are rates.
    step_time, mdp = (
        1.0 if mdp.clock is None else float(mdp.clock.step_time),
        dataclasses.replace(mdp, clock=None),
    )
    costs = costs * step_time
    binding = np.isfinite(limits.ravel())
    tables = np.concatenate([np.asarray(mdp.rewards, float)[None], costs[binding]])
    small = (
        mdp.num_states <= _MAX_WHOLE_STATES and live.size * mdp.storage.num_outcomes <= _MAX_WHOLE_OUTCOMES
    )
    finite = limits.ravel()[binding]

    def certify(visits: np.ndarray, prices: np.ndarray) -> tuple[ConstrainedSolution, np.ndarray, float]:
        """The program's policy, evaluated afresh; how far it passes each limit; and the share that it may lose."""
        # The program says nothing of states that it never visits. The priced model does, and checks the program.
        priced = solve_for_rewards(mdp, tables[0] - np.tensordot(prices, tables[1:], 1))
        greedy = np.arange(mdp.num_actions) == np.asarray(priced.policy)[:, None]
        weights = np.where(visits.any(1, keepdims=True), visits, greedy)
        policy = jnp.asarray(weights / weights.sum(1, keepdims=True), mdp.dtype)
        found = occupancy(mdp, policy)
        totals, sizes = (np.tensordot(x, np.asarray(found, float), 2) for x in (tables, np.abs(tables)))
        size = sizes[0] + prices @ sizes[1:]
        gap = abs(_from_start(mdp, priced.values) + prices @ finite - totals[0])
        doubt = _from_start(mdp, priced.error_bounds) + _ROUNDINGS * unit_roundoff(mdp.dtype) * size
        multipliers = np.zeros(len(costs))
        multipliers[binding] = prices
        spent = np.tensordot(costs, np.asarray(found, float), 2)
        numbers = (
            totals[0],
            spent.reshape(limits.shape),
            multipliers.reshape(limits.shape),
            found * step_time,
            gap + doubt,
        )
        solution = ConstrainedSolution(policy, *(jnp.asarray(x, mdp.dtype) for x in numbers))
        excess = np.where(totals[1:] > finite + slack * sizes[1:], totals[1:] - finite, 0)
        return solution, excess, 0.0 if gap <= doubt else gap / max(size, np.finfo(float).tiny)

    # HiGHS can drop rare moves and small costs, and often cannot tell its own failure from limits that are out of
    # reach. Mixing can, so it decides whatever the whole program leaves in doubt.
    slack = max(1000 * unit_roundoff(mdp.dtype), 1e-8)
    if small and (answer := solve_whole(mdp, tables, finite)):
        solution, excess, loss = certify(*answer)
        if not excess.any() and loss <= slack:
            return solution
    margins = np.zeros_like(finite)
    for _ in range(_ATTEMPTS):
        if (answer := solve_by_mixing(mdp, tables, finite - margins)) is None:
            least = [
                float(f"{-_from_start(mdp, solve_for_rewards(mdp, -cost).values):.6g}") for cost in costs
            ]
            raise SolveError(
                f"No policy meets the limits {limits.ravel().tolist()}. Each alone, the costs can fall to {least}."
            )
        solution, excess, loss = certify(*answer)
        if not excess.any() and loss <= _WORST_LOSS:
            return solution
        margins += 2 * excess
    raise SolveError(
        "No policy could be certified to keep the limits and to be the best that does. Use float64, or forbid the "
        "actions whose rewards or costs dwarf the others."
    )


def _from_start(mdp: MDP, values: Array) -> float:
    return float(np.asarray(mdp.initial, float) @ np.asarray(values, float))
