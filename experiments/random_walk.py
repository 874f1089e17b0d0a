"""TD(lambda) on a random walk, over lambda and the step size: Sutton and Barto, 2nd edition, Figure 12.6."""

import jax
import jax.numpy as jnp
import numpy as np
from figures import panels, save

import jaxmdp

walk, keys = jaxmdp.problems.random_walk(), jax.random.split(jax.random.key(0), 1000)
policy = np.zeros(walk.num_states, int)
exact = jaxmdp.evaluate(walk, policy).values


def mean_error(trace_decay, step_size):
    """Over the first 10 episodes. It is NaN if a run diverges."""
    return jaxmdp.td_lambda(
        keys,
        walk,
        policy,
        trace_decay=trace_decay,
        step_size=step_size,
        num_episodes=10,
        record=lambda values: jnp.sqrt(((values - exact)[1:-1] ** 2).mean()),
        record_every=1,
    ).records.mean()


decays, step_sizes = (
    [0, 0.4, 0.8, 0.9, 0.95, 0.99],
    np.array([0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1]),
)
errors = np.nan_to_num(jaxmdp.sweep(mean_error, trace_decay=decays, step_size=step_sizes), nan=np.inf)

figure, ax = panels(1)
for decay, curve in zip(decays, errors):
    ax.plot(step_sizes, np.minimum(curve, 1), label=f"λ = {decay}")
    print(f"Lambda {decay}: an error of {curve.min():.3f} at a step size of {step_sizes[curve.argmin()]}.")
ax.set(xlabel="step size", ylabel="RMS error over 10 episodes", ylim=(0.22, 0.6))
ax.legend(ncols=2, fontsize="small", loc="upper right")
save(figure, "random_walk")
