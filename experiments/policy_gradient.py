"""Exact policy gradient on a softmax policy, which reaches V*."""

import jax
import jax.numpy as jnp
import optax
from figures import panels, save

import jaxmdp

jax.config.update("jax_enable_x64", True)
store = jaxmdp.problems.retail_store()
best = jaxmdp.solve(store)
# The mean over all states keeps every state's gradient alive. A small step keeps the softmax from saturating.
optimiser = optax.adam(0.02, b2=0.9, eps=1e-16)


def objective(logits):
    values = jaxmdp.evaluate(store, jax.nn.softmax(logits)).values
    return -values.mean(), values


def climb(carry, _):
    logits, state = carry
    slope, values = jax.grad(objective, has_aux=True)(logits)
    update, state = optimiser.update(slope, state)
    return (optax.apply_updates(logits, update), state), (best.values - values).max()


start = jnp.zeros((16, 16))
(logits, _), gaps = jax.lax.scan(climb, (start, optimiser.init(start)), length=1000)
print(f"Largest gap to V*: {gaps[0]:.1f} at first, {gaps[-1]:.1e} after {len(gaps):,} steps")
print("Likeliest actions:", logits.argmax(1))

figure, ax = panels(1)
ax.semilogy(gaps)
ax.set(xlabel="gradient step", ylabel="largest gap to V*")
save(figure, "policy_gradient")
