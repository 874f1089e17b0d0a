"""What a saved `LearningState` holds of each seed. Pickles find the class by this module's name and its own."""

from typing import NamedTuple

from jax import Array


class Agent(NamedTuple):
    """Not `jaxmdp.Agent`. A table has a row for each state of each Q-table."""

    q: Array  # -inf where forbidden
    visits: Array
    average: Array | None
    state: Array
    action: Array
    episode_steps: Array  # it also notes the options: see resuming.py
    collected: Array
    collected_remainder: Array
