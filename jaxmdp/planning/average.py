"""The long-run reward for each step.

Every state's best gain lies between the least and the greatest entry of `Tv - v`, whatever `v` is. Each
iteration corrects `v` by solving a discounted model whose rewards are the advantages under `v`. That is an
implicit step of value iteration, so it converges on periodic models, and no policy makes it singular.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import compiled, magnitude, unit_roundoff
from jaxmdp.batching import in_blocks, when
from jaxmdp.models.graph import can_reach
from jaxmdp.models.mdp import MDP, require_model, scratch_entries
from jaxmdp.planning.bellman import backup, reward_table
from jaxmdp.planning.choice import Choice
from jaxmdp.planning.derivatives import Answer, implicit_derivative
from jaxmdp.planning.failure import nan_unless
from jaxmdp.planning.fixed_point import Controls, as_solution, run_solver, screen
from jaxmdp.planning.iteration import iterate
from jaxmdp.planning.outcome import Outcome, Report, first_of, judge
from jaxmdp.planning.policy_step import PolicyStep
from jaxmdp.planning.solution import Solution, Status
from jaxmdp.planning.stopping import Point, centre, measure

_DEFAULT_ITERATIONS, _INNER_ITERATIONS = 1000, 10_000
# One minus the discount of the first correction. It falls while corrections do not help enough.
_FIRST_COMPLEMENT = 1e-4


def solve_average(
    mdp: MDP, *, initial_values: Any = None, tol: Any = None, max_iterations: Any = None, strict: bool = True
) -> Solution:
    """The best long-run reward for each step, as `gain`. It ignores the discount, and accepts periodic models.

    `values` is the bias, 0 at state 0, and `error_bound` covers `gain`: the best, and that of the policy. A
    terminal state earns 0 for ever. The arguments are those of `solve`.

    Raises:
        SolveError: As `solve` does, and if the best gain differs between states.

    Examples:
        >>> round(float(jaxmdp.solve_average(jaxmdp.problems.transport_robot()).gain), 4)
        1.6667
    """
    require_model(mdp)
    return run_solver(_solve, mdp, Choice(), Controls.of(mdp, initial_values, tol, max_iterations), strict)


@functools.partial(compiled, static_argnames="strict")
def _solve(mdp: MDP, choice: Choice, controls: Controls, *, strict: bool) -> Solution:
    refusal, mdp, choice = screen(mdp.with_complement(0), choice, controls, True)
    search = in_blocks(
        functools.partial(_search, strict=strict), scratch_entries(mdp.storage, mdp.allowed.shape)
    )
    answer, report = implicit_derivative(search, None, periodic=True)(
        mdp, choice, lax.stop_gradient((controls, refusal))
    )
    solution = as_solution(mdp, choice, answer, report, -answer.values[0])
    return dataclasses.replace(solution, gain=nan_unless(answer.usable, answer.offset))


def _search(
    mdp: MDP, choice: Choice, settings: tuple[Controls, Array], *, strict: bool
) -> tuple[Answer, Report]:
    controls, refusal = settings
    tol, limit = controls.limits(mdp, refusal, _DEFAULT_ITERATIONS)
    rewards, roundoff = reward_table(mdp), unit_roundoff(mdp.dtype)
    fast = mdp.coarsened(roundoff)

    def visit(values: Array) -> Point:
        centred = centre(mdp, values)
        return measure(mdp, choice, centred, backup(fast, rewards, centred))

    def bound(point: Point) -> Array:
        return 1.0001 * (point.spread + point.rounding + mdp.reward_error)

    def settled(point: Point) -> Array:
        return (point.spread <= point.rounding / 2) | (tol is not None and bound(point) <= tol)

    def correct(carry: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
        old, complement, iterations, _ = carry
        advantages = jnp.where(mdp.live, old.q - old.values[:, None] - old.middle, 0)
        shaped = fast.with_complement(complement).paying(advantages)
        inner_tol = jnp.maximum(old.spread * 1e-4, old.rounding / 16) / complement
        frame, inner = iterate(
            shaped, choice, PolicyStep(partial=True), None, inner_tol, jnp.int32(_INNER_ITERATIONS), 0
        )
        new = visit(old.values + frame.base + inner.point.backed_up)
        slow = new.spread > old.spread / 10
        differs = when(slow, lambda _: _gains_differ(mdp, choice, new), jnp.bool_(False))
        return (
            new,
            jnp.where(slow, jnp.maximum(complement / 10, max(200 * roundoff, 1e-9)), complement),
            iterations + 1,
            differs,
        )

    def goes_on(carry: tuple[Point, Array, Array, Array]) -> Array:
        return ~settled(carry[0]) & jnp.isfinite(carry[0].spread) & (carry[2] < limit) & ~carry[3]

    first = visit(jnp.zeros(mdp.num_states, mdp.dtype) if controls.start is None else controls.start)
    start = first, jnp.asarray(_FIRST_COMPLEMENT, mdp.dtype), jnp.int32(0), jnp.bool_(False)
    point, _, iterations, differs = lax.while_loop(goes_on, correct, start)
    actions = choice.act(mdp, point.q)
    outcome = Outcome(
        values=point.backed_up - point.middle,
        q=point.q - point.middle,
        offset=point.middle,
        actions=actions,
        bound=bound(point),
        policy_bound=bound(point),
        size=magnitude(Choice(actions).values(mdp, rewards)) + mdp.cancellation,
        settled=settled(point),
        fault=first_of((differs, Status.GAINS_DIFFER)),
        iterations=iterations,
        history=jnp.zeros((0, mdp.num_states), mdp.dtype),
    )
    return judge(mdp, outcome, refusal, tol, strict)


def _gains_differ(mdp: MDP, choice: Choice, point: Point) -> Array:
    """Whether some states can never leave the low residuals, while the policy stays among the high ones."""
    residual, doubt = point.residual, point.rounding + mdp.reward_error
    divide = (residual.max() + residual.min()) / 2
    escapes = can_reach(mdp, None, residual >= divide - doubt)
    falls = can_reach(mdp, choice.act(mdp, point.q), residual <= divide + doubt)
    return ~escapes.all() & ~falls.all()
