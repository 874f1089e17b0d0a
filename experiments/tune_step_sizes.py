"""Tunes a step-size schedule with optax, by differentiating the error of Q-learning through its runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from figures import panels, save

import jaxmdp

STEPS = 300
store = jaxmdp.problems.retail_store(capacity=5, discount=0.9)
exact = jaxmdp.solve(store).q_values


def schedule(logs):
    scale, power = jnp.exp(logs)
    return lambda n: (1 + n / scale) ** -power


def error(step_size, key, num_seeds=32):
    keys = jax.random.split(key, num_seeds)
    learned = jaxmdp.synchronous_q_learning(keys, store, STEPS, step_size=step_size)
    return jnp.sqrt(((learned.q_values - exact)[:, store.allowed] ** 2).mean())


optimiser = optax.adam(0.1)


@jax.jit
def improve(logs, state, key):
    loss, slope = jax.value_and_grad(lambda logs: jnp.log(error(schedule(logs), key)))(logs)
    change, state = optimiser.update(slope, state)
    return logs + change, state, jnp.exp(loss)


# It starts from 1 / (1 + n), the textbook's schedule.
logs, errors = jnp.zeros(2), []
state = optimiser.init(logs)
for key in jax.random.split(jax.random.key(0), 100):
    logs, state, loss = improve(logs, state, key)
    errors.append(loss)

figure, (by_turn, by_visit) = panels(2)
by_turn.plot(errors)
by_turn.set(xlabel="step of Adam", ylabel=f"RMS error after {STEPS} updates", ylim=(0, None))
print("The tuned schedule is (1 + n / {:.1f})**-{:.2f}.".format(*jnp.exp(logs)))
visits = np.arange(STEPS)
for name, parameters in {
    "1 / (1 + n)": jnp.zeros(2),
    "default": jnp.log(jnp.array([10, 1])),
    "tuned": logs,
}.items():
    by_visit.loglog(1 + visits, schedule(parameters)(visits), label=name)
    print(f"On 1,000 new seeds, {name} leaves {error(schedule(parameters), jax.random.key(1), 1000):.3f}.")
by_visit.set(xlabel="update", ylabel="step size")
by_visit.legend()
save(figure, "tune_step_sizes")
