"""The linear program over occupancies: whole for a small model, and by mixing policies for a large one.

Both take `tables`, the rewards and then each cost as `[1 + C, S, A]`, and finite limits `[C]`. Both return the
visits `[S, A]` and the multipliers, or None if they find no policy within the limits.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.floats import unit_roundoff
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import with_rewards
from jaxmdp.planning.occupancy import occupancy
from jaxmdp.planning.solution import Solution, SolveError, Status
from jaxmdp.planning.solve import solve

_TOLERANCE = 1e-9
# With rewards larger than this, the rounding of their prices would pass the tolerance.
_WIDEST_OBJECTIVE = 1e6
_POLICIES_FOR_A_LIMIT = 500

Answer = tuple[np.ndarray, np.ndarray]


def solve_for_rewards(mdp: MDP, rewards: np.ndarray) -> Solution:
    """A loose bound will do, since prices that cancel the rewards leave values with no size to be relative to."""
    priced = with_rewards(mdp, jnp.asarray(rewards, mdp.dtype))
    solution = solve(priced, strict=False)
    # Any other failure is solved again, to raise its error.
    return solution if solution.status <= Status.PRECISION_LIMIT else solve(priced)


def solve_whole(mdp: MDP, tables: np.ndarray, limits: np.ndarray) -> Answer | None:
    # Importing SciPy takes longer than importing the whole package.
    from scipy import sparse

    pairs, successors, chances = mdp.storage.outcomes()
    chances = chances / np.bincount(pairs, chances)[pairs]
    live, alive = np.asarray(mdp.live), ~np.asarray(mdp.terminal)
    shape, columns = (mdp.num_states, live.size), np.arange(live.size)
    leaving = sparse.csc_array((np.ones(live.size), (columns // mdp.num_actions, columns)), shape)
    chances *= np.broadcast_to(mdp.exact_discount, live.shape).ravel()[pairs]
    flow = leaving - sparse.csc_array((chances, (successors, pairs)), shape)
    found = _maximise(
        tables[:, live], limits, flow[:, live.ravel()][alive], np.asarray(mdp.initial, float)[alive]
    )
    if found is None:
        return None
    visits = np.zeros(live.shape)
    visits[live] = found[0]
    return visits, found[1]


def solve_by_mixing(mdp: MDP, tables: np.ndarray, limits: np.ndarray) -> Answer | None:
    """Dantzig and Wolfe's decomposition. A small program finds the best mix of some policies and prices the costs.

    The best policy at those prices joins the others, until it would add nothing.
    """
    policies, totals, sizes = [], [], []
    accuracy = max(16 * unit_roundoff(mdp.dtype), _TOLERANCE)

    def visits_of(policy: Array) -> np.ndarray:
        return np.asarray(occupancy(mdp, policy), float)

    def add_best(prices: np.ndarray) -> bool:
        """Whether it beats all the others at these prices of the reward and the costs."""
        policies.append(solve_for_rewards(mdp, np.tensordot(prices, tables, 1)).policy)
        terms = tables * visits_of(policies[-1])
        totals.append(terms.sum((1, 2)))
        sizes.append(np.abs(terms).sum((1, 2)))
        worth = np.array(totals) @ prices
        gains = worth[-1] > worth[:-1].max(initial=-np.inf) + accuracy * sizes[-1] @ np.abs(prices)
        if gains and len(policies) > _POLICIES_FOR_A_LIMIT * len(tables):
            raise SolveError(f"The best mix was not found among {len(policies):,} policies. Use float64.")
        return bool(gains)

    def best_mix() -> Answer | None:
        return _maximise(np.transpose(totals), limits, np.ones((1, len(totals))), np.ones(1))

    def nearest_mix() -> Answer:
        """The mix that passes the limits least. A last variable buys room under them all."""
        costs = np.transpose(totals)[1:]
        # Room comes in units of what the thriftiest policy spends, which keeps the program well scaled.
        room = np.maximum(np.abs(costs).min(1), _scales(costs, limits))
        bought = np.arange(len(totals) + 1) == len(totals)
        rows = np.vstack([-1.0 * bought, np.column_stack([costs, -room])])
        return _required(_maximise(rows, limits, 1.0 - bought[None], np.ones(1)))

    add_best(np.eye(len(tables))[0])
    while (mix := best_mix()) is None:
        shares, prices = nearest_mix()
        if not add_best(np.append(0, -prices / max(prices.max(), np.finfo(float).tiny))):
            # Unless the limits are the least that the costs can be, to rounding, they cannot be met.
            limits = limits + accuracy * (shares[:-1] @ sizes[:-1])[1:]
            mix = best_mix()
            break
    if mix is None:
        return None
    while add_best(np.append(1, -mix[1])):
        mix = _required(best_mix())
    return np.sum([share * visits_of(policy) for share, policy in zip(mix[0], policies) if share], 0), mix[1]


def _scales(rows: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The size of each limit, or where that is 0, of its row's smallest entry."""
    sizes = np.abs(rows)
    smallest = np.where(sizes > 0, sizes, np.inf).min(1, initial=np.inf)
    return np.where(limits != 0, np.abs(limits), np.where(smallest < np.inf, smallest, 1))


def _required(answer: Answer | None) -> Answer:
    if answer is None:
        raise SolveError("HiGHS failed on a program that has a solution. Use float64, or loosen the limits.")
    return answer


def _maximise(rows: np.ndarray, limits: np.ndarray, balance: Any, supply: np.ndarray) -> Answer | None:
    """The `x >= 0` that maximises `rows[0] @ x`, given `rows[1:] @ x <= limits` and `balance @ x == supply`."""
    from scipy import optimize

    # HiGHS has absolute tolerances, and drops entries under 1e-9. So each limit is brought to size 1, and then
    # each variable to the size that the limits leave room for.
    scales = _scales(rows[1:], limits)
    costs = rows[1:] / scales[:, None]
    units = 1 / costs.max(0, initial=1)
    gains = rows[0] * units
    scale = max(_scales(gains[None], np.zeros(1))[0], np.abs(gains).max() / _WIDEST_OBJECTIVE)
    options = {"primal_feasibility_tolerance": _TOLERANCE, "dual_feasibility_tolerance": _TOLERANCE}
    program = -gains / scale, costs * units, limits / scales, balance * units[None], supply
    result = optimize.linprog(*program, options=options)
    if not result.success:
        return None
    return np.maximum(result.x, 0) * units, np.maximum(-result.ineqlin.marginals, 0) * scale / scales
