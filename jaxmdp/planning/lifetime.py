"""Error bounds from the length of a policy's episodes."""

import jax.numpy as jnp
from jax import Array

from jaxmdp.arrays import magnitude
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.choice import Choice, average
from jaxmdp.planning.linear import Goal, solve_system
from jaxmdp.planning.stopping import Frame, Point, final_rounding
from jaxmdp.planning.system import System


def lifetime_margin(mdp: MDP, policy: Array, lifetime: Array) -> tuple[Array, Array]:
    """The most that each action adds to a guessed lifetime, and the least that the policy takes off it.

    The true lifetime is at most the guess over that margin, if the margin is positive.
    """
    longest = magnitude(lifetime)
    change = mdp.discount * mdp.expect(lifetime) - lifetime[:, None] + mdp.backup_error(longest, longest)
    return change, jnp.where(mdp.terminal, 1, -average(mdp, policy, change)).min()


def lifetime_bound(mdp: MDP, choice: Choice, frame: Frame, point: Point) -> Array:
    """An error adds up over the steps that are left, which may be far fewer than 1 / (1 - discount).

    Let `w` be the policy's discounted lifetime and `e` the error of one step. The policy is worth at least
    `v - e w`. No policy is worth more than `v + e w`, plus whatever a backup of that still gains.
    """
    policy = choice.act(mdp, point.q)
    alive = (~mdp.terminal).astype(mdp.dtype)
    goal = Goal(1 / 32, jnp.minimum(1 / mdp.complement, 1e6).astype(jnp.int32))
    lifetime = jnp.abs(solve_system(System.of(mdp, policy), alive, goal, None).solution) * alive

    longest = magnitude(lifetime)
    change, margin = lifetime_margin(mdp, policy, lifetime)

    rounding = frame.error + point.rounding
    scale = 1.1 * (point.spread + rounding) / margin
    gains = choice.values(mdp, point.q - point.values[:, None] + scale * change) + rounding
    left_over = jnp.where(mdp.terminal, 0, gains).max()
    bound = 1.0001 * (scale * longest + left_over / mdp.complement) + final_rounding(mdp, frame, point)
    return jnp.where(margin > 0, bound, jnp.inf)
