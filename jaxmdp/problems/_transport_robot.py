"""The transport robot of F. S. Melo, "Reinforcement learning: Examples and proofs"."""

import numpy as np

import jaxmdp
from jaxmdp._core.types import Scalar

_ACTIONS = ("Left", "Right", "Load", "Unload")
# Where each action leads. A state is a position, unloaded (U) or loaded (L).
_MOVES = {
    "1U": ("1U", "2U", "1L", "1U"),
    "2U": ("1U", "3U", "2U", "2U"),
    "3U": ("2U", "3U", "3U", "3U"),
    "1L": ("1L", "2L", "1L", "1L"),
    "2L": ("1L", "3L", "2L", "2L"),
    "3L": ("2L", "3L", "3L", "3U"),
}


def transport_robot(*, discount: Scalar = 0.95) -> "jaxmdp.MDP":
    """A robot that loads at position 1 and earns 10 for unloading at position 3.

    Examples:
        >>> jaxmdp.problems.transport_robot().action_names
        ('Left', 'Right', 'Load', 'Unload')
    """
    states = list(_MOVES)
    successors = np.array([[[states.index(target)] for target in row] for row in _MOVES.values()])
    rewards = np.zeros(successors.shape[:2])
    rewards[states.index("3L"), _ACTIONS.index("Unload")] = 10
    return jaxmdp.sparse(
        successors, np.ones(successors.shape), rewards, discount, state_names=states, action_names=_ACTIONS
    )
