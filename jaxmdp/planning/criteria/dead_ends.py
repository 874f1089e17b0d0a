"""Solving around dead ends: the model in which every state can end, and its solution in the user's terms."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.tracing import are_known, is_traced
from jaxmdp.models.ends import Ends, dead_starts, may_lack_actions, pairs_entering, swept_ends
from jaxmdp.models.mdp import MDP, Pruned
from jaxmdp.models.operators import prepare_for_planning
from jaxmdp.planning.bellman import backup
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.failure import raise_on_dead_start
from jaxmdp.planning.solution import Solution, Status


def around_dead_ends(
    solve: Callable[[MDP, Choice, Controls], Solution],
    mdp: MDP,
    choice: Choice,
    controls: Controls,
    must_end: bool,
    ends: Ends | None = None,
) -> Solution:
    """A state without an action is a dead end, and with `must_end`, so is one that cannot end."""
    if ends is None:
        if are_known((mdp, choice, controls)):
            # A plain call compiles the search for dead ends only for a model that has some.
            solution = solve(mdp, choice, controls)
            if int(solution.status) != Status.NEVER_ENDS:
                return solution
        elif not must_end and not may_lack_actions(mdp):
            return solve(mdp, choice, controls)
        ends = swept_ends(mdp, choice.policy, must_end)
    model, controls = ended(mdp, controls, ends)
    return _restored(mdp, ends, solve(model, choice, controls), must_end or choice.policy is not None)


def without_dead_ends(mdp: MDP, policy: Array | None) -> MDP:
    """For what is measured from the start. A concrete start that cannot avoid a state without an action raises."""
    if not may_lack_actions(mdp):
        return mdp
    if not is_traced((mdp, policy)):
        raise_on_dead_start(mdp, policy)
    return ended(mdp, Controls(), swept_ends(mdp, policy, False))[0]


def ended(mdp: MDP, controls: Controls, ends: Ends) -> tuple[MDP, Controls]:
    """Idle and dead states become terminal, and risky actions forbidden.

    If there is no answer, nothing changes, and the solve then finds a state that cannot end.
    """
    fields, start = _ended(mdp, controls.start, ends)
    return Pruned(**vars(mdp) | fields | {"episodic": True}), controls._replace(start=start)


@compiled
def _ended(mdp: MDP, start: Array | None, ends: Ends) -> tuple[dict[str, Any], Array | None]:
    solvable = ~(ends.gains | dead_starts(mdp, ends)).any()
    dead = solvable & ends.dead
    terminal = mdp.terminal | dead | (solvable & ends.idle)
    allowed = (mdp.allowed & (ends.kept | (ends.dead | ~solvable)[:, None])) | (dead & ~mdp.allowed.any(1))[
        :, None
    ]
    fields = {"terminal": terminal, "allowed": allowed, "dead": ~mdp.without_dead(~dead, False)}
    return fields, None if start is None else jnp.where(terminal, 0, start)


@functools.partial(compiled, static_argnums=3)
def _restored(mdp: MDP, ends: Ends, solution: Solution, backs_up: bool) -> Solution:
    """The solution of the `ended` model, with `-inf` for what leads to a dead state. NaN stays NaN.

    `backs_up` says that the solution may lack Q-values: those of states that were made terminal, or of risky actions
    that a given policy does not take.
    """
    solved, q, history = ~jnp.isnan(solution.values), solution.q_values, solution.history
    dead = ends.dead & solved
    risky = dead[:, None]
    if backs_up:
        mdp = prepare_for_planning(mdp)
        q = jnp.where(
            (dead | (ends.idle & solved))[:, None], backup(mdp, jnp.where(solved, solution.values, 0)), q
        )
        risky = pairs_entering(lax.stop_gradient(mdp), dead) | (risky & ~mdp.allowed)
    return dataclasses.replace(
        solution,
        values=jnp.where(dead, -jnp.inf, solution.values),
        q_values=jnp.where(risky, -jnp.inf, q),
        history=None if history is None else history - jnp.where(dead, jnp.inf, 0).astype(mdp.dtype)[None],
    )
