"""The interest rate at which households hold the capital that firms want (S. R. Aiyagari, 1994).

Newton's method goes through `solve` and `stationary_distribution`. A small temperature makes the households'
choices, and so their savings, smooth in the rate.
"""

import jax
import jax.numpy as jnp
import numpy as np
from figures import panels, save
from scipy import optimize, special

import jaxmdp

jax.config.update("jax_enable_x64", True)
ASSETS, INCOMES = jnp.linspace(0, 1, 100) ** 2 * 40, 7
PATIENCE, SHARE, WEAR, TEMPERATURE = 0.96, 0.36, 0.08, 0.005


def economy(rate, risk):
    """The capital that firms want, each state's cash `[assets, income]`, and the transitions of income."""
    capital = (SHARE / (rate + WEAR)) ** (1 / (1 - SHARE))
    logs, matrix = jaxmdp.problems.rouwenhorst(INCOMES, 0.9, risk)
    labour = jnp.exp(logs) / (jnp.exp(logs) @ special.binom(INCOMES - 1, range(INCOMES)) / 2 ** (INCOMES - 1))
    return capital, (1 + rate) * ASSETS[:, None] + (1 - SHARE) * capital**SHARE * labour[None], matrix


def market(rate, risk):
    """The households' savings less the firms' capital, and the distribution of the states."""
    capital, cash, matrix = economy(rate, risk)

    def choose(cash, state, saved):
        spent = cash[state] - ASSETS[saved]
        return saved * INCOMES + state % INCOMES, jnp.where(spent > 0, jnp.log(spent), -jnp.inf)

    sizes = {"num_states": cash.size, "num_actions": len(ASSETS)}
    mdp = jaxmdp.from_afterstates(choose, (len(ASSETS), matrix), cash.ravel(), discount=PATIENCE, **sizes)
    shares = jaxmdp.stationary_distribution(mdp, jaxmdp.solve(mdp, temperature=TEMPERATURE).policy)
    return shares @ ASSETS.repeat(INCOMES) - capital, shares


excess_and_slopes = jax.jit(jax.value_and_grad(market, (0, 1), has_aux=True))


def equilibrium(risk, rate=0.035):
    """The rate, its derivative with respect to the risk, the distribution, and Newton's steps."""
    for steps in range(1, 30):
        (excess, shares), (by_rate, by_risk) = excess_and_slopes(rate, risk)
        rate -= float(excess / by_rate)
        if abs(excess) < 1e-9:
            return rate, -by_risk / by_rate, shares, steps
    raise RuntimeError("Newton's method did not converge.")


def excess_in_numpy(rate, risk):
    """Soft policy iteration, and then the chain's balance equations."""
    capital, cash, matrix = map(np.asarray, economy(rate, risk))
    spent = cash[..., None] - np.asarray(ASSETS)
    utility, values, change = np.log(np.maximum(spent, 1e-300)), np.zeros(cash.shape), 1
    while change > 1e-11:
        q = utility + PATIENCE * (matrix @ values.T)
        best = TEMPERATURE * special.logsumexp(q / TEMPERATURE, -1)
        chain = np.einsum("ija,jk->ijak", special.softmax(q / TEMPERATURE, -1), matrix).reshape(cash.size, -1)
        step = np.linalg.solve(np.eye(cash.size) - PATIENCE * chain, (best - values).ravel())
        values, change = values + step.reshape(cash.shape), np.abs(step).max()
    shares = np.linalg.solve(np.eye(cash.size) - chain.T + 1, np.ones(cash.size))
    return shares @ np.repeat(ASSETS, INCOMES) - capital


if __name__ == "__main__":
    rate, slope, shares, steps = equilibrium(0.2)
    independent = optimize.brentq(excess_in_numpy, 0.02, 0.04, (0.2,), xtol=1e-12)
    differenced = (equilibrium(0.2001, rate)[0] - equilibrium(0.1999, rate)[0]) / 0.0002
    np.testing.assert_allclose([rate, slope], [independent, differenced], rtol=1e-5)
    print(f"The rate is {rate:.6%} after {steps} steps, and {independent:.6%} in numpy")
    print(f"Its derivative with respect to income risk is {slope:.6f}, and {differenced:.6f} by differences")

    figure, (left, right) = panels(2)
    rates = np.linspace(0.015, 0.038, 12)
    wanted = np.array([economy(r, 0.2)[0] for r in rates])
    left.plot(wanted, 100 * rates, label="firms")
    left.plot(wanted + [excess_and_slopes(r, 0.2)[0][0] for r in rates], 100 * rates, label="households")
    left.set(xlabel="capital", ylabel="interest rate, %")
    left.legend()
    right.plot(ASSETS, shares.reshape(-1, INCOMES).sum(1).cumsum())
    right.set(xlabel="assets", ylabel="share of households with no more")
    save(figure, "aiyagari")
