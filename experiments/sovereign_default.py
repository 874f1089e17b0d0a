"""A government that may default on its bonds, with the parameters of C. Arellano (2008).

Lenders price a bond by the chance of default, which depends on the price. So each backup builds the model anew.
"""

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.by_hand import utility
from figures import panels, save

import jaxmdp

jax.config.update("jax_enable_x64", True)
BONDS, PATIENCE, RATE, REENTRY = jnp.linspace(-0.45, 0.45, 251), 0.953, 0.017, 0.282
LOGS, MATRIX = jaxmdp.problems.tauchen(51, 0.945, 0.025)
OUTPUT = jnp.exp(LOGS)
DEFAULT_OUTPUT = jnp.minimum(OUTPUT, 0.969 * OUTPUT.mean())
# One more position means being shut out of the market. As an action, it is to default.
OUT, NO_DEBT = len(BONDS), len(BONDS) // 2
STATES = jaxmdp.Fields(position=OUT + 1, output=len(OUTPUT))
MARKET = jnp.eye(OUT + 1).at[OUT, OUT].set(1 - REENTRY).at[OUT, NO_DEBT].set(REENTRY)


def government(prices):
    """`prices` is `[output, next bonds]`."""
    cash = jnp.append(BONDS[:, None] + OUTPUT[None], jnp.full(len(OUTPUT), -jnp.inf))
    costs = jnp.pad(prices * BONDS[None], [(0, 0), (0, 1)])

    def choose(_, state, action):
        output = STATES.unpack(state).output
        spent = jnp.where(action == OUT, DEFAULT_OUTPUT[output], cash[state] - costs[output, action])
        return STATES.index(action, output), utility(spent)

    sizes = {"num_states": STATES.size, "num_actions": OUT + 1}
    return jaxmdp.from_afterstates(choose, (MARKET, MATRIX), discount=PATIENCE, **sizes)


def priced(defaults):
    return (1 - MATRIX @ defaults.T) / (1 + RATE)


@jax.jit
def update(values, prices):
    values = jaxmdp.bellman(government(prices), values.ravel()).max(1).reshape(STATES.shape)
    return values, priced(values[:OUT] == values[OUT])


@jax.jit
def update_by_hand(values, prices):
    later = PATIENCE * MATRIX @ values.T
    spent = BONDS[:, None, None] + OUTPUT[None, :, None] - (prices * BONDS[None])[None]
    repay = (utility(spent) + later[None, :, :OUT]).max(-1)
    default = utility(DEFAULT_OUTPUT) + REENTRY * later[:, NO_DEBT] + (1 - REENTRY) * later[:, OUT]
    return jnp.vstack([jnp.maximum(repay, default), default]), priced(repay <= default)


START = jnp.zeros(STATES.shape), jnp.full((len(OUTPUT), OUT), 1 / (1 + RATE))


def equilibrium(update):
    (values, prices), change = START, 1
    while change > 1e-8:
        new, prices = update(values, prices)
        values, change = new, jnp.abs(new - values).max()
    return values, prices


if __name__ == "__main__":
    (values, prices), independent = equilibrium(update), equilibrium(update_by_hand)
    np.testing.assert_allclose(prices, independent[1], atol=1e-12)
    # At those prices, the certified policy must give the prices back.
    mdp = government(prices)
    solution = jaxmdp.solve(mdp, tol=1e-9)
    defaults = solution.policy.reshape(STATES.shape)[:OUT] == OUT
    np.testing.assert_allclose(priced(defaults), prices, atol=1e-12)
    np.testing.assert_allclose(solution.values, independent[0].ravel(), atol=1e-6)
    shares = jaxmdp.stationary_distribution(mdp, solution.policy).reshape(STATES.shape)
    print(
        f"It defaults in {(shares[:OUT] * defaults).sum():.2%} of quarters. The prices are those found by hand"
    )

    figure, (left, right) = panels(2)
    for level in (1.05, 0.95):
        left.plot(BONDS, prices[np.searchsorted(OUTPUT, level)], label=f"output {level}")
    left.set(xlabel="next bonds", ylabel="price", xlim=(-0.35, 0), xticks=[-0.3, -0.2, -0.1, 0])
    left.legend()
    figure.colorbar(right.pcolormesh(BONDS, OUTPUT, 1 - (1 + RATE) * prices), label="chance of default")
    right.set(xlabel="next bonds", ylabel="output", xlim=(-0.45, 0.05))
    save(figure, "sovereign_default")
