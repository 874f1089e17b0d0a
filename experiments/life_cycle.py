"""Saving over 60 ages, with retirement and a risk of death. Then patience and risk aversion from a cohort's wealth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from figures import panels, save

import jaxmdp

jax.config.update("jax_enable_x64", True)
AGES, RETIREMENT, TRUTH = 60, 40, jnp.array([0.97, 2.0])
LOGS, MATRIX = jaxmdp.problems.rouwenhorst(7, 0.9, 0.15)
SURVIVAL = 1 - 0.001 * jnp.exp(jnp.arange(AGES) / 12)
# By age and shock: a wage that peaks in middle age, and then a flat pension.
YEARS = jnp.arange(AGES)[:, None]
INCOMES = jnp.where(YEARS < RETIREMENT, jnp.exp(0.04 * YEARS - 0.0008 * YEARS**2 + LOGS[None]), 0.5)


def grid(size):
    return 25 * jnp.linspace(0, 1, size) ** 1.5


def utility(spent, aversion):
    return jnp.where(spent > 0, spent ** (1 - aversion) / (1 - aversion), -jnp.inf)


def household(assets, tastes, age):
    states = jaxmdp.Fields(assets=len(assets), income=len(LOGS))

    def choose(_, state, saved):
        held, income = states.unpack(state)
        return states.index(saved, income), utility(
            1.03 * assets[held] + INCOMES[age, income] - assets[saved], tastes[1]
        )

    options = {"num_states": states.size, "num_actions": len(assets), "initial": states.index(0, 3)}
    return jaxmdp.from_afterstates(
        choose, (len(assets), MATRIX), discount=tastes[0] * SURVIVAL[age], **options
    )


def plan(assets, tastes, temperature=None):
    model = functools.partial(household, assets, tastes)
    return model, jaxmdp.solve_finite_horizon(model, AGES, temperature=temperature, keep_q_values=False)


@jax.jit
def plan_by_hand(assets, tastes):
    def step(later, age):
        spent = 1.03 * assets[:, None, None] + INCOMES[age][None, :, None] - assets
        q = utility(spent, tastes[1]) + tastes[0] * SURVIVAL[age] * (MATRIX @ later.T)[None]
        return q.max(-1), (q.max(-1).ravel(), q.argmax(-1).ravel())

    return jax.lax.scan(step, jnp.zeros((len(assets), len(LOGS))), jnp.arange(AGES), reverse=True)[1]


def mean_wealth(assets, model, solution):
    return jaxmdp.distributions(model, solution.policy) @ assets.repeat(len(LOGS))


def estimate(assets, observed, temperature):
    """The method of moments. The temperature lets the choices respond smoothly to the tastes."""

    def misfit(x):
        return (
            (mean_wealth(assets, *plan(assets, x * jnp.array([0.01, 1]), temperature)) - observed) ** 2
        ).mean()

    optimiser = optax.lbfgs()

    @jax.jit
    def improve(x, state):
        value, slope = optax.value_and_grad_from_state(misfit)(x, state=state)
        update, state = optimiser.update(slope, state, x, value=value, grad=slope, value_fn=misfit)
        return optax.apply_updates(x, update), state

    # Patience is in hundredths, which puts both numbers on one scale.
    x = jnp.array([94.0, 3.0])
    state = optimiser.init(x)
    for _ in range(15):
        x, state = improve(x, state)
    return x * jnp.array([0.01, 1])


if __name__ == "__main__":
    fine, coarse = grid(200), grid(50)
    model, solution = plan(fine, TRUTH)
    gap = np.abs(solution.values[:-1] - plan_by_hand(fine, TRUTH)[0]).max()
    assert gap < 1e-10
    wealth = mean_wealth(fine, model, solution)
    print(
        f"Mean wealth peaks at {wealth.max():.2f}, at age {25 + wealth.argmax()}. Within {gap:.0e} of the plan by hand"
    )

    soft_model, soft = plan(coarse, TRUTH, 0.01)
    cohort = jaxmdp.simulate(jax.random.split(jax.random.key(0), 20_000), soft_model, soft.policy, AGES)
    observed = jnp.append(0, coarse[cohort.next_states // len(LOGS)].mean(0))
    found = estimate(coarse, observed, 0.01)
    np.testing.assert_allclose(found, TRUTH, rtol=0.05)
    print(
        f"From 20,000 lives: patience {found[0]:.4f} and risk aversion {found[1]:.3f}, for {TRUTH.tolist()}"
    )

    figure, (left, right) = panels(2)
    ages = 25 + np.arange(AGES + 1)
    below = jaxmdp.distributions(model, solution.policy).reshape(AGES + 1, len(fine), -1).sum(2).cumsum(1)
    left.fill_between(
        ages, *(fine[(below < share).sum(1)] for share in (0.1, 0.9)), alpha=0.3, label="10% to 90%"
    )
    left.plot(ages, wealth, label="mean")
    right.plot(ages, observed, ".", label="simulated cohort")
    right.plot(ages, mean_wealth(coarse, *plan(coarse, found, 0.01)), label="fitted model")
    for ax in (left, right):
        ax.set(xlabel="age", ylabel="wealth")
        ax.legend()
    save(figure, "life_cycle")
