"""Q-learning and SARSA on the cliff: Sutton and Barto, 2nd edition, Example 6.6."""

import jax
import numpy as np
from figures import panels, save

import jaxmdp
from jaxmdp import plot

cliff, keys = jaxmdp.problems.cliff_walking(), jax.random.split(jax.random.key(0), 1000)
figure, (by_reward, by_length) = panels(2)
for name, learner in {"Q-learning": jaxmdp.q_learning, "SARSA": jaxmdp.sarsa}.items():
    learned = learner(keys, cliff, num_episodes=500, step_size=0.5, exploration=0.1)
    episodes, returns = np.arange(1, 501), np.asarray(learned.episode_returns)
    by_reward.plot(episodes, returns.mean(0), label=name)
    plot.bands(episodes, learned.episode_lengths, ax=by_length, label=name)
    print(f"{name} earns {returns[:, 400:].mean():.1f} an episode in episodes 401 to 500.")
by_reward.set(xlabel="episode", ylabel="mean reward of the episode", ylim=(-100, 0))
by_length.set(xlabel="episode", ylabel="steps of the episode", ylim=(0, 100))
by_reward.legend()
save(figure, "cliff")
