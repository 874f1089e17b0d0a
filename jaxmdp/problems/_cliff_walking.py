"""The cliff of Sutton and Barto, "Reinforcement Learning: An Introduction", 2nd edition, Example 6.6."""

import jaxmdp
from jaxmdp._core.types import Scalar
from jaxmdp.problems._gridworld import gridworld


def cliff_walking(
    *, step_reward: Scalar = -1.0, cliff_reward: Scalar = -100.0, discount: Scalar = 1.0
) -> "jaxmdp.MDP":
    """A 4 x 12 `gridworld` whose start and goal lie at the two ends of a cliff.

    Examples:
        >>> round(float(jaxmdp.solve(jaxmdp.problems.cliff_walking()).values[36]))
        -13
    """
    rows = [*["." * 12] * 3, "S" + "C" * 10 + "G"]
    return gridworld(rows, step_reward=step_reward, cliff_reward=cliff_reward, discount=discount)
