"""The transport robot: its Q tables by sweep, Q-learning, and the contraction of the backup."""

import jax
import numpy as np
from figures import panels, save

import jaxmdp
from jaxmdp import plot

jax.config.update("jax_enable_x64", True)
np.set_printoptions(precision=2, suppress=True)
robot, key = jaxmdp.problems.transport_robot(), jax.random.key(0)
best = jaxmdp.value_iteration(robot, history=100)
for sweeps in (1, 4, 19):
    print(f"Q after {sweeps} sweeps:\n{jaxmdp.bellman(robot, best.history[sweeps - 1])}")
print(f"Q*:\n{best.q_values}")
table = jaxmdp.to_table(robot, best)
print("Policy:", dict(zip(robot.state_names, table["action"])))

figure, (sweeping, ratios, learning) = panels(3)
plot.convergence(best, ax=sweeping, label="sweeps")
sweeping.plot(best.values.max() * robot.discount ** np.arange(100), "k:", label="$0.95^k$")
sweeping.legend()

first, second = 10 * jax.random.normal(key, (2, 10_000, 6, 4))
backup = jax.vmap(lambda q: jaxmdp.bellman(robot, q.max(1)))
shrinkage = np.abs(backup(first) - backup(second)).max((1, 2)) / np.abs(first - second).max((1, 2))
print(f"Over 10,000 pairs of tables, a backup leaves at most {shrinkage.max():.6f} of their distance")
ratios.hist(shrinkage, 50)
ratios.axvline(robot.discount, color="black", linestyle=":")
ratios.set(xlabel="distance after a backup / before", ylabel="pairs of random tables")

learned = jaxmdp.q_learning(
    jax.random.split(key, 256),
    robot,
    100_000,
    record=jaxmdp.q_error(robot),
    record_at=jaxmdp.log_spaced(100_000),
)
print(f"Q-learning: median error {np.median(learned.records[:, -1]):.3f}")
print(f"Seeds with the optimal policy: {(learned.policy == best.policy).all(1).mean():.0%}")
plot.bands(learned.record_steps, learned.records, ax=learning)
learning.set(xscale="log", yscale="log", ylabel="Q-learning's largest error")
save(figure, "robot")
