"""How often Q-learning and double Q-learning take a losing gamble: Sutton and Barto, 2nd edition, Figure 6.5."""

import jax
import numpy as np
from figures import panels, save

import jaxmdp

gamble, keys = jaxmdp.problems.maximisation_bias(), jax.random.split(jax.random.key(0), 10_000)
figure, ax = panels(1)
for name, learner in {"Q-learning": jaxmdp.q_learning, "Double Q-learning": jaxmdp.double_q_learning}.items():
    learned = learner(keys, gamble, num_episodes=300, step_size=0.1, exploration=0.1)
    # Only an episode that goes left has a second step.
    left = 100 * (np.asarray(learned.episode_lengths) == 2).mean(0)
    ax.plot(np.arange(1, 301), left, label=name)
    print(f"{name} goes left in {left.max():.0f}% of runs at most, and in {left[-1]:.0f}% in episode 300.")
ax.axhline(5, color="grey", linestyle="--", label="best, given exploration")
ax.set(xlabel="episode", ylabel="% of runs that go left", ylim=(0, 100))
ax.legend()
save(figure, "maximisation_bias")
