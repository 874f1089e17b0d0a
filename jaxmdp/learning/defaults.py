"""The step size and the exploration that a learner uses unless told otherwise.

experiments/learning_defaults.py compares them with the alternatives.
"""

from typing import Any

import jax.numpy as jnp

from jaxmdp.learning.rules import Rule
from jaxmdp.learning.schedules import Formula, linear_decay, power_decay
from jaxmdp.models.mdp import MDP

_EPSILON = 0.5
# Where episodes end, they and not the discount may set the horizon. At 1 the step size must still fall.
_SLOWEST_DECAY = 1e-3


def step_size(mdp: MDP) -> Formula:
    return Formula(linear_decay, jnp.maximum(mdp.complement, _SLOWEST_DECAY * mdp.episodic))


def exploration(mdp: MDP, rule: Rule) -> Any:
    """An on-policy rule learns the value of its own exploration, so that must fade for it to reach Q*."""
    if not rule.is_on_policy:
        return _EPSILON
    # Epsilon stays high for the first 100 visits or so to each pair.
    return Formula(_fading, 1 / (100.0 * mdp.allowed.size))


def _fading(rate: Any, step: Any) -> Any:
    return _EPSILON * power_decay(0.5, rate * step)
