"""The conditions under which Q-learning converges, each one met and each one broken.

The error follows `D <- (1 - a) D + a F`. It goes to 0 if (1) the step sizes lie in [0, 1], with an infinite sum
and a finite sum of squares, (2) the mean of F is at most `discount * |D|`, and (3) its variance is at most
`C (1 + |D|**2)`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from figures import panels, save

import jaxmdp
from jaxmdp import plot

ROUNDS, DISCOUNT = 30_000, 0.8
store = jaxmdp.problems.retail_store(capacity=3, demand_rate=0.4, discount=DISCOUNT)
exact, keys = jaxmdp.solve(store).q_values, jax.random.split(jax.random.key(0), 1000)
steps = jaxmdp.log_spaced(ROUNDS)
meeting = {
    "1 / (1 + n)": jaxmdp.polynomial(1),
    "(1 + n)^-0.8": jaxmdp.polynomial(0.8),
    "(1 + n)^-0.6": jaxmdp.polynomial(0.6),
    "1 / (1 + 0.2 n)": jaxmdp.rescaled_linear(DISCOUNT),
}
breaking = {
    "0.1: squares sum to infinity": 0.1,
    "(1 + n)^-1.5: finite sum": jaxmdp.polynomial(1.5),
}
overshooting = {"3 / (1 + 0.02 n)": lambda n: 3 / (1 + 0.02 * n)}

figure, (met, broken, above_one) = panels(3)
for ax, schedules in ((met, meeting), (broken, breaking), (above_one, overshooting)):
    for name, step_size in schedules.items():
        errors = jaxmdp.synchronous_q_learning(
            keys, store, ROUNDS, step_size=step_size, record=jaxmdp.q_error(store), record_at=steps
        ).records
        late, median = steps >= ROUNDS / 10, np.median(errors, 0)
        rate = np.polyfit(np.log(steps[late]), np.log(median[late]), 1)[0]
        print(f"{name:>36}: error {median[-1]:.3g} (at worst {median.max():.3g}), going like n^{rate:.2f}")
        plot.bands(steps, errors, ax=ax, label=name)
    ax.set(xscale="log", yscale="log", xlabel="updates of each pair", ylabel="largest error")
    ax.legend(fontsize="small", loc="upper right" if ax is above_one else "lower left")
met.set(title="Conditions met", ylim=(5e-3, 5))
broken.set(title="A condition on the sums broken", ylim=(5e-3, 5))
above_one.set_title("Above 1 at first")
save(figure, "convergence_rates")

figure, (sums, means, variances) = panels(3)
visits = np.arange(10**6)
rates = np.asarray(jaxmdp.rescaled_linear(DISCOUNT)(visits))
sums.semilogx(visits + 1, rates.cumsum(), label="sum")
sums.semilogx(visits + 1, (rates**2).cumsum(), label="sum of squares")
sums.set(xlabel="updates", title="1. Step sizes 1 / (1 + 0.2 n)")
sums.legend()

# With a step size of 1, one round from a table gives a sample of its targets, and so of F.
tables = jaxmdp.synchronous_q_learning(
    keys[:4], store, 300, record=lambda q: q, record_at=jaxmdp.log_spaced(300, 15)
)
tables = tables.records.reshape(-1, *exact.shape)
samples = jax.random.split(jax.random.key(1), 100_000)
noise = jax.lax.map(
    lambda q: (
        jaxmdp.synchronous_q_learning(samples, store, 1, step_size=1, initial_q_values=q).q_values - exact
    ),
    tables,
)
distance = jnp.abs(tables - exact).max((1, 2))
pull, spread = jnp.abs(noise.mean(1)).max((1, 2)) / distance, noise.var(1).max((1, 2)) / (1 + distance**2)
print(f"|mean F| / |D| is at most {pull.max():.3f}, and var F / (1 + |D|^2) at most {spread.max():.3f}")
means.plot(distance, pull, ".")
means.axhline(DISCOUNT, color="black", linestyle=":")
means.set(xlabel="|D| along a run", title="2. |mean F| / |D|", ylim=(0, 1))
variances.plot(distance, spread, ".")
variances.set(xlabel="|D| along a run", title="3. var F / (1 + |D|²)", ylim=(0, None))
save(figure, "convergence_conditions")
