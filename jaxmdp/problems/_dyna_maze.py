"""The maze of Sutton and Barto, "Reinforcement Learning: An Introduction", 2nd edition, Example 8.1."""

import jaxmdp
from jaxmdp._core.types import Scalar
from jaxmdp.problems._gridworld import gridworld

_MAP = """
    .......#G
    ..#....#.
    S.#....#.
    ..#......
    .....#...
    .........
"""


def dyna_maze(*, discount: Scalar = 0.95) -> "jaxmdp.MDP":
    """A 6 x 9 `gridworld` whose only reward is 1 at the goal, 14 steps from the start.

    Examples:
        >>> round(float(jaxmdp.solve(jaxmdp.problems.dyna_maze()).values[18]) / 0.95**13, 4)
        1.0
    """
    return gridworld(_MAP, step_reward=0.0, goals={"G": 1.0}, discount=discount)
