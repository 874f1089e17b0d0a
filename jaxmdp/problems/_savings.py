"""A household that saves against a risky income."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxmdp
from jaxmdp._core.indexing import take
from jaxmdp._core.types import Discount, Scalar
from jaxmdp.problems._markov_chains import tauchen


def savings(
    *,
    num_assets: int = 150,
    num_incomes: int = 100,
    least_assets: Scalar = 0.01,
    most_assets: Scalar = 5.0,
    interest_rate: Scalar = 0.01,
    wage: Scalar = 1.0,
    risk_aversion: Scalar = 2.0,
    persistence: Scalar = 0.9,
    income_risk: Scalar = 0.1,
    discount: Discount = 0.98,
) -> "jaxmdp.MDP":
    """The state is `num_incomes * assets + income`, and the action picks the next assets from an even grid.

    The household consumes the rest, `c`, which must be positive, and earns `(c**(1 - g) - 1) / (1 - g)` at a risk
    aversion of `g`. At 1 that is `log(c)`.

    Args:
        persistence, income_risk: Those of `tauchen`, for the logarithm of income over the wage.

    Examples:
        >>> household = jaxmdp.problems.savings(num_assets=20, num_incomes=3)
        >>> jaxmdp.solve(household).policy.reshape(20, 3)[10].tolist()
        [9, 9, 9]
    """
    states = jaxmdp.Fields(assets=num_assets, income=num_incomes)
    logs, matrix = tauchen(num_incomes, persistence, income_risk)
    assets, incomes = jnp.linspace(least_assets, most_assets, states.shape[0]), wage * jnp.exp(logs)
    cash = ((1 + interest_rate) * assets[:, None] + incomes[None]).ravel()

    def choose(_: None, state: Array, saved: Array) -> tuple[Array, Array]:
        reward = _utility(take(cash, state) - take(assets, saved), risk_aversion)
        return saved * states.shape[1] + lax.rem(state, np.int32(states.shape[1])), reward

    return jaxmdp.from_afterstates(
        choose, (len(assets), matrix), num_states=states.size, num_actions=len(assets), discount=discount
    )


def _utility(consumption: Array, aversion: Any) -> Array:
    power, logarithm = 1 - aversion, jnp.log(consumption)
    # Near 0 the series takes over, so the logarithmic case has its derivatives too.
    is_log, exponent = abs(power) < 1e-5, power * logarithm
    series = logarithm * (1 + exponent / 2 + exponent**2 / 6)
    utility = jnp.where(is_log, series, jnp.expm1(exponent) / jnp.where(is_log, 1, power))
    return jnp.where(consumption > 0, utility, -jnp.inf)
