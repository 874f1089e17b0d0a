"""A household that saves against a Tauchen income, and a firm that pays to adjust its output.

Both models follow QuantEcon's lectures on dynamic programming in JAX, by T. Sargent and J. Stachurski.
"""

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks import by_hand
from figures import panels, save

import jaxmdp
from jaxmdp.problems import tauchen

jax.config.update("jax_enable_x64", True)
TOL = 1e-5


def household(assets, logs, matrix):
    states, incomes = jaxmdp.Fields(assets=len(assets), income=len(logs)), jnp.exp(logs)

    def choose(_, state, saved):
        held, income = states.unpack(state)
        return states.index(saved, income), by_hand.utility(
            1.01 * assets[held] + incomes[income] - assets[saved]
        )

    sizes = {"num_states": states.size, "num_actions": len(assets)}
    return jaxmdp.from_afterstates(choose, (len(assets), matrix), discount=0.98, **sizes)


@jax.jit
def household_by_hand(assets, logs, matrix):
    cash = 1.01 * assets[:, None, None] + jnp.exp(logs)[None, :, None]
    return by_hand.choose_next(
        lambda saved: by_hand.utility(cash - assets[saved]), matrix, len(assets), 0.98, TOL
    )


def profit(output, demand, next_output):
    return (9 - output + demand) * output - 25 * (next_output - output) ** 2


def firm(outputs, demands, matrix):
    states = jaxmdp.Fields(output=len(outputs), demand=len(demands))

    def choose(_, state, action):
        output, demand = states.unpack(state)
        return states.index(action, demand), profit(outputs[output], demands[demand], outputs[action])

    sizes = {"num_states": states.size, "num_actions": len(outputs)}
    return jaxmdp.from_afterstates(choose, (len(outputs), matrix), discount=1 / 1.04, **sizes)


@jax.jit
def firm_by_hand(outputs, demands, matrix):
    def reward(action):
        return profit(outputs[:, None, None], demands[None, :, None], outputs[action])

    return by_hand.choose_next(reward, matrix, len(outputs), 1 / 1.04, TOL)


MODELS = {
    "assets": (household, household_by_hand, (jnp.linspace(0.01, 5, 150), *tauchen(100, 0.9, 0.1))),
    "output": (firm, firm_by_hand, (jnp.linspace(0, 20, 100), *tauchen(150, 0.9, 1.0))),
}

if __name__ == "__main__":
    figure, axes = panels(2)
    for ax, (name, (build, independent, arguments)) in zip(axes, MODELS.items()):
        solution, grid = jaxmdp.solve(build(*arguments), tol=TOL), arguments[0]
        gap = np.abs(solution.values - independent(*arguments)).max()
        assert gap < 2 * TOL
        print(f"{name}: {solution.values.size:,} states, within {gap:.0e} of the solution by hand")
        chosen = grid[solution.policy.reshape(len(grid), -1)]
        for column, label in ((-1, "highest shock"), (chosen.shape[1] // 2, "middle"), (0, "lowest shock")):
            ax.plot(grid, chosen[:, column], label=label)
        ax.plot(grid, grid, "k:")
        ax.set(xlabel=name, ylabel=f"next {name}")
    axes[0].legend()
    save(figure, "savings_and_investment")
