"""The store's three costs, recovered from its owner's choices by maximum likelihood.

The owner chooses by a logit rule. The price is held fixed: with it free, the Hessian is singular.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from figures import panels, save

import jaxmdp

jax.config.update("jax_enable_x64", True)
NAMES, TRUTH = ("delivery_cost", "unit_cost", "holding_cost"), jnp.array([0.8, 0.5, 0.3])


def owner(costs):
    store = jaxmdp.problems.retail_store(**dict(zip(NAMES, costs)))
    return store, jaxmdp.solve(store, temperature=0.25)


store, truth = owner(TRUTH)
path = jaxmdp.simulate(jax.random.key(0), store, truth.policy, 5000)
counts = jnp.zeros((16, 16)).at[path.states, path.actions].add(1)


def surprise(costs):
    return -(counts * owner(costs)[1].log_policy).sum()


optimiser = optax.lbfgs()


def improve(carry, _):
    costs, state = carry
    value, slope = jax.value_and_grad(surprise)(costs)
    update, state = optimiser.update(slope, state, costs, value=value, grad=slope, value_fn=surprise)
    return (optax.apply_updates(costs, update), state), costs


start = jnp.full(3, 0.1)
(estimate, _), steps = jax.lax.scan(improve, (start, optimiser.init(start)), length=20)
errors = np.sqrt(np.diag(np.linalg.inv(jax.hessian(surprise)(estimate))))

figure, ax = panels(1)
for index, name in enumerate(NAMES):
    print(f"{name}: {estimate[index]:.3f} +- {errors[index]:.3f} (true {TRUTH[index]})")
    ax.plot(steps[:, index], label=name)
    ax.axhline(TRUTH[index], color=f"C{index}", linestyle=":")
    ax.errorbar(len(steps), estimate[index], 1.96 * errors[index], color=f"C{index}", marker="o", capsize=3)
ax.set(xlabel="L-BFGS step", ylabel="estimate (dotted: the truth)")
ax.legend()
save(figure, "recover_costs")
