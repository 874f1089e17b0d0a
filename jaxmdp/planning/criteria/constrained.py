"""The linear program over occupancies: whole for a small model, and by mixing policies for a large one.

Both take `tables`, the rewards and then each cost as `[1 + C, S, A]`, and finite limits `[C]`. Both return the
visits `[S, A]` and the multipliers, or None if they find no policy within the limits.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmdp.arrays import unit_roundoff
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.occupancy import occupancy
from jaxmdp.planning.solution import Solution, SolveError
from jaxmdp.planning.solve import solve

_TOLERANCE = 1e-9
_POLICIES_FOR_A_LIMIT = 500

Answer = tuple[np.ndarray, np.ndarray]


def solve_paying(mdp: MDP, rewards: np.ndarray) -> Solution:
    return solve(mdp.paying(jnp.asarray(rewards, mdp.dtype)))


def solve_whole(mdp: MDP, tables: np.ndarray, limits: np.ndarray) -> Answer | None:
    # Importing SciPy takes longer than importing the whole package.
    from scipy import sparse

    pairs, successors, chances = mdp.storage.outcomes()
    chances = chances / np.bincount(pairs, chances)[pairs]
    live, alive = np.asarray(mdp.live), ~np.asarray(mdp.terminal)
    shape, columns = (mdp.num_states, live.size), np.arange(live.size)
    leaving = sparse.csc_array((np.ones(live.size), (columns // mdp.num_actions, columns)), shape)
    flow = leaving - mdp.exact_discount * sparse.csc_array((chances, (successors, pairs)), shape)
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
    policies, totals, sizes = [], [], np.zeros(len(tables))
    accuracy = max(16 * unit_roundoff(mdp.dtype), _TOLERANCE)

    def visits_of(policy: Any) -> np.ndarray:
        return np.asarray(occupancy(mdp, policy), float)

    def add_best(prices: np.ndarray) -> bool:
        """Whether it beats all the others at these prices of the reward and the costs."""
        policies.append(solve_paying(mdp, np.tensordot(prices, tables, 1)).policy)
        terms = tables * visits_of(policies[-1])
        totals.append(terms.sum((1, 2)))
        np.maximum(sizes, np.abs(terms).sum((1, 2)), out=sizes)
        worth = np.array(totals) @ prices
        doubt = accuracy * np.abs(terms).sum((1, 2)) @ np.abs(prices)
        gains = worth[-1] > worth[:-1].max(initial=-np.inf) + doubt
        if gains and len(policies) > _POLICIES_FOR_A_LIMIT * len(tables):
            raise SolveError(f"The best mix was not found among {len(policies):,} policies. Use float64.")
        return bool(gains)

    def best_mix() -> Answer | None:
        return _maximise(np.transpose(totals), limits, np.ones((1, len(totals))), np.ones(1))

    def excess_prices() -> np.ndarray:
        """The multipliers of the mix that passes the limits least. A last variable buys room under them all."""
        rows = np.column_stack([*totals, -np.maximum(sizes, np.abs([0, *limits]))])
        rows[0] = -1.0 * (np.arange(len(totals) + 1) == len(totals))
        return _required(_maximise(rows, limits, 1 + rows[:1], np.ones(1)))[1]

    add_best(np.eye(len(tables))[0])
    while (mix := best_mix()) is None:
        if not add_best(np.append(0, -excess_prices())):
            # Unless the limits are the least that the costs can be, to rounding, they cannot be met.
            limits = limits + accuracy * sizes[1:]
            mix = best_mix()
            break
    if mix is None:
        return None
    while add_best(np.append(1, -mix[1])):
        mix = _required(best_mix())
    return np.sum([share * visits_of(policy) for share, policy in zip(mix[0], policies) if share], 0), mix[1]


def _required(answer: Answer | None) -> Answer:
    if answer is None:
        raise SolveError("HiGHS failed on a program that has a solution. Use float64, or loosen the limits.")
    return answer


def _maximise(rows: np.ndarray, limits: np.ndarray, balance: Any, supply: np.ndarray) -> Answer | None:
    """The `x >= 0` that maximises `rows[0] @ x`, given `rows[1:] @ x <= limits` and `balance @ x == supply`."""
    from scipy import optimize

    # HiGHS has absolute tolerances, so each row of numbers is brought to size 1.
    scales = np.abs(rows).max(1)
    scales[scales == 0] = 1
    rows = rows / scales[:, None]
    options = {"primal_feasibility_tolerance": _TOLERANCE, "dual_feasibility_tolerance": _TOLERANCE}
    result = optimize.linprog(-rows[0], rows[1:], limits / scales[1:], balance, supply, options=options)
    if not result.success:
        return None
    return np.maximum(result.x, 0), np.maximum(-result.ineqlin.marginals, 0) * scales[0] / scales[1:]
