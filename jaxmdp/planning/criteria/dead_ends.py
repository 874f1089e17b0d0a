"""Solving around dead ends: the model in which every state can end, and its solution in the user's terms."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp.models.ends import Ends, dead_starts, pairs_entering
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import prepare_for_planning
from jaxmdp.planning.bellman import backup
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.solution import Solution


def ended(mdp: MDP, controls: Controls, ends: Ends) -> tuple[MDP, Controls]:
    """Idle and dead states become terminal, and risky actions forbidden.

    If there is no answer, nothing changes, and the solve then finds a state that cannot end.
    """
    fields, start = _ended(mdp, controls.start, ends)
    return dataclasses.replace(mdp, episodic=True, **fields), controls._replace(start=start)


@compiled
def _ended(mdp: MDP, start: Array | None, ends: Ends) -> tuple[dict[str, Any], Array | None]:
    solvable = ~(ends.gains | dead_starts(mdp, ends)).any()
    terminal = mdp.terminal | (solvable & (ends.idle | ends.dead))
    allowed = mdp.allowed & (ends.kept | (ends.dead | ~solvable)[:, None])
    rewards = jnp.where(allowed & ~terminal[:, None], mdp.rewards, 0)
    fields = {"terminal": terminal, "allowed": allowed, "rewards": rewards}
    return fields, None if start is None else jnp.where(terminal, 0, start)


@compiled
def restored(mdp: MDP, ends: Ends, solution: Solution) -> Solution:
    """The solution of the `ended` model, with `-inf` for what leads to a dead state. NaN stays NaN."""
    mdp, solved = prepare_for_planning(mdp), ~jnp.isnan(solution.values)
    dead = ends.dead & solved
    # The states that were made terminal have Q-values of their own.
    own = backup(mdp, jnp.where(solved, solution.values, 0))
    q = jnp.where((dead | (ends.idle & solved))[:, None], own, solution.q_values)
    history = solution.history
    return dataclasses.replace(
        solution,
        values=jnp.where(dead, -jnp.inf, solution.values),
        q_values=jnp.where(pairs_entering(lax.stop_gradient(mdp), dead), -jnp.inf, q),
        history=None if history is None else history - jnp.where(dead, jnp.inf, 0).astype(mdp.dtype)[None],
    )
