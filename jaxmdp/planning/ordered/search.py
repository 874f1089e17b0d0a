"""A deep model's values, found in order. At a discount of 1, its error model is solved in order too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.indexing import MAX_INT32
from jaxmdp.models.chain import average
from jaxmdp.models.ends import Ends, find_ends
from jaxmdp.models.listing import Listing
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import reward_error
from jaxmdp.planning.criteria.dead_ends import ended
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.compensated import MARGIN, add, advantages
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.outcome import Solved
from jaxmdp.planning.ordered.blocks import Blocks, best_rows
from jaxmdp.planning.ordered.deep import Deep, if_deep
from jaxmdp.planning.ordered.layout import Layout, lay_out

# The most passes over the model for its values, and for one error model.
_PASSES, _ERROR_PASSES = 6, 3
# A bound up to this many times the policy's own rounding is as tight as any method would make it.
_INFLATION = 100
# With a `tol`, the first passes leave a residual that suits episodes of this many steps.
_GUESSED_STEPS = 4000


class _Measured(NamedTuple):
    """Values as two floats, and one compensated backup of them, by the pairs of the graph."""

    values: np.ndarray
    remainder: np.ndarray
    advantages: np.ndarray
    rounding: np.ndarray


def with_ordered_work(
    mdp: MDP, policy: Array | None, controls: Controls, undiscounted: bool, dead_ends: bool
) -> tuple[Controls, Ends | None]:
    """For a deep model, the controls gain its solution or a start. The ends are those found on the way, if any."""
    deep = if_deep(mdp, policy, undiscounted)
    if deep is None:
        return controls, None
    start, tol, limit, valid = lax.stop_gradient(
        (controls.start, controls.tol, controls.max_iterations, controls.valid)
    )
    if not all(jax.tree.leaves(valid)) or not (tol is None or tol > 0):
        return controls, None
    tol, ends = None if tol is None else float(tol), None
    if (
        undiscounted
        and not deep.graph.reaching(deep.kinds.allowed, deep.graph.having(deep.kinds.ending)).all()
    ):
        if not dead_ends:
            return controls, None
        ends = find_ends(deep.graph, deep.kinds)
        model = ended(deep.mdp, Controls(), ends)[0]
        terminal, allowed = np.asarray(model.terminal), ends.kept | ends.dead[:, None]
        if terminal.all() or np.array_equal(terminal, deep.mdp.terminal):
            return controls, ends
        kinds = deep.kinds._replace(
            allowed=allowed & deep.kinds.allowed, ending=(deep.kinds.ending & allowed) | terminal[:, None]
        )
        deep = Deep(model, deep.policy, deep.graph.only(allowed & ~terminal[:, None]), kinds)
    # Values that overflow, or that gain for ever, fail their checks. The other methods then name the cause.
    with np.errstate(all="ignore"), jax.debug_nans(False):
        if undiscounted:
            found = _solve_total(deep, start, tol, MAX_INT32 if limit is None else int(limit))
        else:
            found = _head_start(deep, start, tol)
    if isinstance(found, Solved):
        return controls._replace(solved=found), ends
    return controls if found is None else controls._replace(start=jnp.asarray(found)), ends


def _head_start(deep: Deep, start: Array | None, tol: float | None) -> np.ndarray | None:
    """Values from which a discounted solve has little left to do."""
    mdp, terminal = deep.mdp, np.asarray(deep.mdp.terminal)
    rewards, exits = map(np.asarray, _rewards_and_exits(mdp, deep.policy))
    layout = lay_out(deep.graph, deep.kinds.allowed & ~terminal[:, None], exits, terminal, None)
    floor = 0 if tol is None else tol * float(mdp.complement) / 4
    blocks, rewards = Blocks(deep.graph, layout, mdp.dtype), _by_row(layout, rewards)
    found = blocks.solve(
        rewards, _floor(layout, floor, mdp.dtype), _first_values(mdp, layout, rewards, start)
    )
    return None if found is None else _by_state(layout, found)


def _solve_total(
    deep: Deep, start: Array | None, tol: float | None, limit: int
) -> Solved | np.ndarray | None:
    """The certified solution of a model in which every state can end. Failing that, values to start from, if any."""
    mdp, graph, kinds = deep.mdp, deep.graph, deep.kinds
    live = kinds.allowed & ~np.asarray(mdp.terminal)[:, None]
    waiting = graph.end_components(live & kinds.free & ~kinds.ending)
    groups = waiting.components if (waiting.states != waiting.successors).any() else None
    rewards, exits = map(np.asarray, _rewards_and_exits(mdp, deep.policy))
    layout = lay_out(graph, live, exits, graph.having(kinds.ending), groups)
    blocks, zeros = Blocks(graph, layout, mdp.dtype), np.zeros(mdp.num_states, mdp.dtype)
    # Within a free end component, values that are equal make a backup exact.
    checked = live & ~waiting.pairs_with(np.ones(len(waiting.pairs), bool))

    floor = 0.0 if tol is None else tol / (2 * _GUESSED_STEPS)
    found, tolerance = _Measured(zeros, zeros, rewards, rewards), _floor(layout, floor, mdp.dtype)
    last = min(_PASSES, limit)
    for passes in range(1, last + 1):
        paid = _by_row(layout, found.advantages)
        first = _first_values(mdp, layout, paid, start) if passes == 1 else np.zeros(len(tolerance))
        correction = blocks.solve(paid, tolerance / 2, first)
        if correction is None:
            break
        taken = layout.pairs[best_rows(paid + layout.moves @ correction, layout.place_starts)]
        found = _corrected(deep, found, _by_state(layout, correction))
        rounding = found.rounding.take(taken)
        tolerance = np.maximum(rounding, floor)
        if (np.abs(found.advantages.take(taken)) > tolerance).any() and passes < last:
            continue
        errors = _errors(deep, blocks, found, taken, checked, floor)
        bound = np.inf if errors is None else float((errors + np.abs(found.remainder)).max())
        is_final = floor <= rounding.min() or passes == last
        if (tol is not None and bound <= 0.999 * tol) or (
            is_final and passes < limit and _is_tight(deep, blocks, found, taken, bound)
        ):
            actions = None if deep.policy is not None else _actions(deep, waiting, taken)
            return Solved(found.values, found.remainder, errors, actions, np.int32(passes))
        if is_final:
            break
        floor = 0.0 if tol is None or passes > 1 or errors is None else floor * tol / bound / 4
        tolerance = np.maximum(rounding, floor)
    return None if found.values is zeros or not np.isfinite(found.values).all() else found.values


def _is_tight(deep: Deep, blocks: Blocks, found: _Measured, taken: np.ndarray, bound: float) -> bool:
    """Tied actions that keep an episode going almost for ever inflate the bound. A ceiling then does better."""
    if bound <= unit_roundoff(deep.mdp.dtype) ** (1 / 3) * np.abs(found.values).max() + 1e-22:
        return True
    layout = blocks.layout
    paid = np.full_like(found.rounding, -np.inf)
    paid.put(taken, found.rounding.take(taken))
    own = blocks.solve(_by_row(layout, paid), paid.take(taken), np.zeros(len(taken)))
    return own is not None and bound <= _INFLATION * own.max()


def _errors(
    deep: Deep, blocks: Blocks, found: _Measured, taken: np.ndarray, checked: np.ndarray, floor: float
) -> np.ndarray | None:
    """How far above the values lie some that no checked pair can raise, or None if it finds none.

    The policy loses so much against them that it cannot lower the values that lie as far below.
    """
    layout, upper = blocks.layout, found
    # The policy's backup is linear, so its advantages below and above add up to twice these.
    owed = np.zeros_like(found.rounding)
    owed.put(taken, 2 * np.maximum(found.rounding.take(taken) - found.advantages.take(taken), 0))
    margin = np.maximum((MARGIN - 1) * found.rounding.take(taken), floor)
    margins = np.repeat(margin, np.diff(layout.place_starts)) / layout.leaving
    # Each new backup rounds afresh, so an action that rounds more than the policy's needs more room.
    margins = np.maximum(margins, (MARGIN - 1) * _by_row(layout, found.rounding))
    excess = found.advantages + found.rounding + owed
    for _ in range(_ERROR_PASSES):
        correction = blocks.solve(
            _by_row(layout, excess) + margins, margin / 2, np.zeros(len(margin), margin.dtype)
        )
        if correction is None:
            return None
        upper = _corrected(deep, upper, _by_state(layout, correction))
        excess = upper.advantages + upper.rounding + owed
        if (~checked | (excess < 0)).all():
            return (upper.values - found.values) + (upper.remainder - found.remainder)
    return None


def _corrected(deep: Deep, old: _Measured, correction: np.ndarray) -> _Measured:
    return _Measured(*map(np.asarray, _measure(deep.mdp, deep.policy, *old[:2], correction)))


@compiled
def _measure(
    mdp: MDP, policy: Array | None, values: Array, remainder: Array, correction: Array
) -> tuple[Array, ...]:
    values, remainder = add(values, remainder, correction)
    # A resolution far above that of two floats leaves the sweeps for the bound room for their own rounding.
    q, rounding = advantages(mdp, values, remainder, unit_roundoff(mdp.dtype) ** 0.5)
    rounding += reward_error(mdp)[:, None]
    if policy is None:
        return values, remainder, q, rounding
    mean = Choice(policy).values(mdp, q)
    sizes, choice_error = Choice(policy).rounding(mdp, q, mean)
    return values, remainder, mean[:, None], (average(mdp, policy, rounding) + choice_error * sizes)[:, None]


@compiled
def _rewards_and_exits(mdp: MDP, policy: Array | None) -> tuple[Array, ...]:
    tables = mdp.rewards, jnp.broadcast_to(mdp.complements, mdp.rewards.shape)
    return tables if policy is None else tuple(average(mdp, policy, x)[:, None] for x in tables)


def _first_values(mdp: MDP, layout: Layout, rewards: np.ndarray, start: Array | None) -> np.ndarray:
    """Low where every action costs. From above, sweeps would count down round each cycle, one cost at a time."""
    if start is not None:
        values = np.zeros(len(layout.place_starts))
        values[layout.places] = start
        return values[:-1]
    best = np.maximum.reduceat(rewards, layout.place_starts[:-1])
    horizon = 1 / max(float(mdp.complement), 1 / len(best))
    return np.where(best < 0, horizon * best.min(), 0)


def _floor(layout: Layout, floor: float, dtype: np.dtype) -> np.ndarray:
    return np.full(len(layout.place_starts) - 1, max(floor, np.finfo(dtype).tiny / unit_roundoff(dtype)))


def _by_row(layout: Layout, table: np.ndarray) -> np.ndarray:
    return table.take(layout.pairs) / layout.leaving


def _by_state(layout: Layout, values: np.ndarray) -> np.ndarray:
    return np.append(values, values.dtype.type(0)).take(layout.places)


def _actions(deep: Deep, waiting: Listing, taken: np.ndarray) -> np.ndarray:
    """In a free end component, one state takes the way out, and the others make for that state."""
    num_states, num_actions = deep.graph.shape
    actions, leaves = np.zeros(num_states, np.int32), np.zeros(num_states, bool)
    terminal = np.asarray(deep.mdp.terminal)
    actions[terminal] = deep.kinds.allowed[terminal].argmax(1)
    states = taken // num_actions
    actions[states], leaves[states] = taken - states * num_actions, True
    if not (leaves | terminal).all():
        nearer = waiting.outwards(leaves)[1]
        states, steps = np.divmod(waiting.pairs[waiting.successors == nearer[waiting.states]], num_actions)
        actions[states] = steps
    return actions
