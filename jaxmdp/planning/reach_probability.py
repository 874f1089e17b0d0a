"""The chance of ever reaching a set of states."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.tracing import are_known, is_traced, stand_in
from jaxmdp._core.types import Policy, Scalar, States
from jaxmdp.models.ends import Graph, Mask, Swept
from jaxmdp.models.mdp import MDP, Pruned, require_model
from jaxmdp.models.operators import expect
from jaxmdp.models.options import as_terminal
from jaxmdp.models.policies import as_policy
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.failure import nan_unless, or_float64, policy_if
from jaxmdp.planning.engine.methods import PolicyStep
from jaxmdp.planning.engine.outcome import first_of
from jaxmdp.planning.engine.solver import fixed_point_solver, run_solver
from jaxmdp.planning.ordered.deep import if_deep
from jaxmdp.planning.solution import Solution, SolveError, Status


def reach_probability(
    mdp: MDP,
    targets: States,
    *,
    avoid: States = None,
    minimise: bool = False,
    policy: Policy | None = None,
    tol: Scalar | None = None,
    max_iterations: int | Array | None = None,
    strict: bool = True,
) -> Solution:
    """The largest chance, from each state, of ever reaching a target, and a policy that has it.

    Rewards and the discount play no part. A path fails if it meets a state to avoid or a terminal state first, or
    if it goes on for ever. `q_values` holds the chance after each action.

    Args:
        targets, avoid: A mask `[S]`, or a collection of states or of their names. A state in both is a target.
        minimise: Finds the smallest chance instead. A forbidden action's Q-value is then `inf`.
        policy: Finds this policy's chance instead: actions `[S]` or probabilities `[S, A]`.

    The other arguments are those of `solve`.

    Examples:
        >>> lake = jaxmdp.problems.gridworld(["S.G", ".H."], slip=0.2, goals={"G": 0, "H": 0})
        >>> round(float(jaxmdp.reach_probability(lake, [2]).values[0]), 4)
        1.0
        >>> round(float(jaxmdp.reach_probability(lake, [2], policy=["right"] * 6).values[0]), 4)
        0.8
    """
    require_model(mdp)
    if targets is None:
        raise ValueError("targets must be a mask or a collection of states, not None.")
    if minimise and policy is not None:
        raise ValueError("A given policy leaves nothing to minimise. Pass minimise or policy, not both.")
    goal, lost = (
        as_terminal(states, mdp.num_states, mdp.state_names, name)
        for states, name in ((targets, "targets"), (() if avoid is None else avoid, "avoid"))
    )
    # The chance is the total reward of a model that pays for entering a target, and ends there.
    fields = vars(dataclasses.replace(mdp, clock=None, reward_noise=None).replace(discount=1))
    roundings = mdp.roundings._replace(reward=mdp.roundings.probability + mdp.storage.roundings + 1)
    fields = fields | _paid_on_entry(mdp, goal, lost, minimise=bool(minimise))
    ending = Pruned(**fields | {"roundings": roundings, "repriced": True})
    actions, valid = (None, ()) if policy is None else as_policy(mdp, policy)
    choice, controls = Choice(actions), Controls.of(ending, None, tol, max_iterations, valid)
    solver = fixed_point_solver(ending, PolicyStep(partial=policy is None), dead_ends=True)

    def certified(model: MDP, choice: Choice, controls: Controls, strict: bool) -> Solution:
        solution = solver(model, choice, controls, strict=strict)
        solution, unbounded = _as_chances(ending, goal, solution, minimise=bool(minimise), strict=strict)
        if strict and not is_traced(unbounded) and unbounded:
            raise SolveError(
                f"The solve failed with PRECISION_LIMIT. Paths take so many steps to be decided that {mdp.dtype} can "
                f"certify no error bound, whatever the tol. Pass strict=False for chances without a bound"
                f"{or_float64(mdp.dtype)}."
            )
        return solution

    return run_solver(certified, _avoiding(ending) if minimise else ending, choice, controls, strict)


@functools.partial(compiled, static_argnames="minimise")
def _paid_on_entry(mdp: MDP, goal: Array, lost: Array, *, minimise: bool) -> dict[str, Any]:
    # A path that meets a state without an action goes no further.
    stuck, prizes = ~mdp.allowed.any(1), (-1 if minimise else 1) * goal.astype(mdp.dtype)
    terminal = mdp.terminal | goal | lost | stuck
    return {
        "rewards": jnp.where(terminal[:, None], 0, expect(mdp, prizes)),
        "prizes": prizes,
        "terminal": terminal,
        "allowed": mdp.allowed | stuck[:, None],
        "dead": jnp.zeros_like(terminal),
        "cancellation": jnp.zeros_like(mdp.cancellation),
    }


def _avoiding(mdp: MDP) -> MDP:
    """Where the targets can be avoided for ever, only that is allowed. Otherwise a solve would insist on ending."""
    deep = if_deep(mdp, None, True) if are_known(mdp) else None
    allowed = _swept_avoiding(mdp) if deep is None else _kept(deep.graph, deep.kinds.allowed, deep.kinds.free)
    return dataclasses.replace(mdp, allowed=jnp.asarray(allowed))


@compiled
def _swept_avoiding(mdp: MDP) -> Array:
    mdp = lax.stop_gradient(mdp)
    return _kept(Swept(mdp, None), mdp.allowed, mdp.allowed & (mdp.rewards == 0))


def _kept(graph: Graph, allowed: Mask, free: Mask) -> Mask:
    avoids = graph.staying(free)
    return avoids | (allowed & ~graph.having(avoids)[:, None])


@functools.partial(compiled, static_argnames=("minimise", "strict"))
def _as_chances(
    mdp: MDP, goal: Array, totals: Solution, *, minimise: bool, strict: bool
) -> tuple[Solution, Array]:
    """Also says whether it has no bound. A total may go without one, but for a chance that is a failure."""

    def clipped(x: Array) -> Array:
        return stand_in(x, ~((x <= 0) | (x > 1)), (x > 1).astype(x.dtype))

    values = clipped(goal.astype(mdp.dtype) + (-totals.values if minimise else totals.values))
    # NaN is kept out of the product, where it would spoil the derivatives of a batch's other elements.
    solved = ~jnp.isnan(values)
    q = jnp.where(
        (mdp.terminal | ~solved)[:, None], values[:, None], expect(mdp, stand_in(values, solved, 0))
    )
    q = jnp.where(mdp.allowed | ~solved[:, None], clipped(q), jnp.inf if minimise else -jnp.inf)
    unbounded = jnp.isinf(totals.error_bound) & (totals.converged | (totals.status == Status.PRECISION_LIMIT))
    usable = ~(unbounded & strict)
    return dataclasses.replace(
        totals,
        values=nan_unless(usable, values),
        q_values=nan_unless(usable, q),
        policy=policy_if(usable, totals.policy),
        status=first_of((unbounded, Status.PRECISION_LIMIT), (True, totals.status)),
        converged=totals.converged & ~unbounded,
    ), unbounded
