"""Two uses of the same transitions: estimate a model and solve it, or run Q-learning over them."""

import jax
import jax.numpy as jnp
import numpy as np
from figures import panels, save

import jaxmdp
from jaxmdp import plot

SEEDS, STEPS = 16, 10 ** np.arange(3, 7)
store = jaxmdp.problems.retail_store(discount=0.95)
loss, step_size = jaxmdp.policy_loss(store), jaxmdp.rescaled_linear(0.95)


@jax.jit
def q_learning_over(log):
    def update(tables, t):
        q, visits = tables
        pair = t.states, t.actions
        error = t.rewards + store.discount * q[t.next_states].max() - q[pair]
        return (q.at[pair].add(step_size(visits[pair]) * error), visits.at[pair].add(1)), None

    return jax.lax.scan(update, (jnp.zeros((16, 16)), jnp.zeros((16, 16), int)), log)[0][0]


def solved_estimate(log):
    columns = log.states, log.actions, log.rewards, log.next_states
    return jaxmdp.solve(
        jaxmdp.from_transitions(
            *columns, 0.95, num_states=16, num_actions=16, unexplored="terminal"
        ).to_dense()
    ).q_values


logs = [
    jaxmdp.simulate(jax.random.key(seed), store, np.full((16, 16), 1 / 16), STEPS[-1])
    for seed in range(SEEDS)
]
figure, ax = panels(1)
for name, method in (("estimated model", solved_estimate), ("Q-learning", q_learning_over)):
    losses = [[loss(method(jaxmdp.Trajectory(*(x[:steps] for x in log)))) for steps in STEPS] for log in logs]
    print(f"{name}: median value lost {np.median(losses, 0).round(2)} after {STEPS} steps")
    plot.bands(STEPS, losses, ax=ax, label=name, marker="o")
ax.set(xscale="log", yscale="log", xlabel="logged transitions", ylabel="value lost by the policy")
ax.legend()
save(figure, "model_or_q_learning")
