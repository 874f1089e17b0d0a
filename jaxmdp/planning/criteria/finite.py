"""Backward induction, and the bound on its rounding."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.compiling import compiled
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.indexing import take
from jaxmdp._core.reductions import magnitude
from jaxmdp._core.xla import maxima, stored
from jaxmdp.models.chain import average
from jaxmdp.models.ends import are_starts
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import backup_error, discounted, entering, prepare_for_planning, reward_error
from jaxmdp.models.policies import as_policy
from jaxmdp.models.stages import Stages
from jaxmdp.planning.bellman import backup
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, judged
from jaxmdp.planning.engine.failure import nan_unless, policy_if
from jaxmdp.planning.engine.outcome import LOOSE_BOUND, first_of
from jaxmdp.planning.solution import Solution, Status

# The values are as accurate either way. A bound for each state costs two more passes, so it is worked out only
# where some first value is this many times smaller than the largest, and one bound would be loose for it.
_ONE_SIZE = 1000
# Covers the products of roundings, which the account leaves out.
_SLACK = 1.01


class _Stage(NamedTuple):
    """One stage's problem, with the next values made finite."""

    mdp: MDP
    choice: Choice
    later: Array
    refusal: Array
    doomed: Any = None  # the states that cannot avoid a value of -inf
    stuck: Any = False  # those that have no action at all


@dataclasses.dataclass(frozen=True)
class _Problem:
    stages: Stages
    choice: Choice  # its policy and its temperature have an axis of stages
    controls: Controls
    forbids: bool  # whether a value may be -inf

    def stage(self, index: Array, later: Array) -> _Stage:
        mdp, policy, temperature = self.stages.at(index), self.choice.policy, self.choice.temperature
        policy, valid = None if policy is None else take(policy, index), self.controls.valid
        if self.stages.change and policy is not None:
            policy, is_policy_valid = as_policy(mdp, policy)
            valid = valid, is_policy_valid
        choice = Choice(policy, take(temperature, index) if np.ndim(temperature) else temperature)
        mdp, choice, controls = judged(mdp, choice, self.controls._replace(valid=valid))
        stage = _Stage(mdp, choice, later, controls.refusal)
        return _avoiding_ruin(stage) if self.forbids else stage


@functools.partial(compiled, static_argnames=("horizon", "keep_q_values", "forbids"))
def induct(
    stages: Stages,
    choice: Choice,
    controls: Controls,
    *,
    horizon: int,
    keep_q_values: bool,
    forbids: bool,
) -> Solution:
    final, indices, first = controls.start, jnp.arange(horizon, dtype=jnp.int32), stages.outline
    assert final is not None
    # A model that serves one backup is not worth putting in another form.
    stages = stages if stages.change else Stages(prepare_for_planning(first))
    problem = _Problem(stages, choice, controls, forbids)

    # Checkpointed, so that a derivative keeps one vector of values for each stage.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(later: Array, index: Array) -> tuple[Array, Any]:
        ruined = later == -jnp.inf
        mdp, choice, later, refusal, doomed, stuck = problem.stage(index, later)
        q = stored(lambda: backup(mdp, later), mdp.rewards)
        values, policy, log_policy = choice.decide(mdp, q)
        q_sizes, choice_error = choice.rounding(mdp, q, values)
        later_size, q_size = maxima(*lax.stop_gradient((jnp.abs(later), q_sizes)))
        error = backup_error(mdp, later_size, q_size) + choice_error * q_size + reward_error(mdp).max()
        if forbids:
            values = jnp.where(doomed, -jnp.inf, values)
            q = jnp.where(_in_vain(mdp, choice, doomed, stuck, ruined), -jnp.inf, q) if keep_q_values else q
        account = lax.stop_gradient((error, mdp.largest_discount, refusal, jnp.any(stuck)))
        return values, (values, q if keep_q_values else None, policy, log_policy, account)

    values, q, policy, log_policy, account = lax.scan(step, final, indices, reverse=True)[1]
    (errors, discounts, refusals, lack_actions), values = account, jnp.concatenate([values, final[None]])
    frozen = _Problem(*lax.stop_gradient((stages, choice)), controls, forbids)
    bounds = _error_bounds(frozen, lax.stop_gradient(values), errors, discounts, first.terminal)
    refusal = refusals.max() if horizon else judged(stages.at(0), Choice(), controls)[2].refusal
    status = first_of(
        (refusal != Status.CONVERGED, refusal),
        (~jnp.isfinite(errors).all(), Status.NOT_FINITE),
        (lack_actions.any() & (are_starts(first) & (values[0] == -jnp.inf)).any(), Status.NEVER_ENDS),
    )
    usable = status == Status.CONVERGED
    values, q, log_policy = nan_unless(usable, (values, q, log_policy))
    bounds = jnp.where(usable, bounds, jnp.inf)
    return Solution(
        values=values,
        q_values=q,
        policy=policy_if(usable, policy),
        error_bound=magnitude(bounds),
        error_bounds=bounds,
        converged=usable,
        status=status,
        iterations=jnp.int32(horizon),
        history=None,
        log_policy=log_policy,
    )


def _avoiding_ruin(stage: _Stage) -> _Stage:
    """A doomed state is solved as if it were not, which keeps its numbers finite."""
    mdp, policy, ruined = stage.mdp, stage.choice.policy, stage.later == -jnp.inf
    frozen, stuck = lax.stop_gradient(mdp), ~mdp.allowed.any(1)

    def look_ahead(_: Any) -> tuple[Array, Array]:
        risky = ~mdp.allowed | entering(frozen, ruined)
        doomed = risky.all(1)
        if policy is not None:
            doomed |= average(frozen, lax.stop_gradient(policy), risky.astype(mdp.dtype)) > 0
        return ~risky | (mdp.allowed & doomed[:, None]) | stuck[:, None], doomed

    allowed, doomed = when((ruined | stuck).any(), look_ahead, (mdp.allowed, stuck))
    mdp, later = dataclasses.replace(mdp, allowed=allowed), jnp.where(ruined, 0, stage.later)
    return _Stage(mdp, stage.choice, later, stage.refusal, doomed, stuck)


def _in_vain(mdp: MDP, choice: Choice, doomed: Array, stuck: Array, ruined: Array) -> Array:
    """The pairs of doomed states that are worth -inf. A given policy may doom a state that has a safe action."""
    if choice.policy is None:
        return doomed[:, None]
    return stuck[:, None] | (doomed[:, None] & entering(lax.stop_gradient(mdp), ruined))


def _error_bounds(
    problem: _Problem, values: Array, errors: Array, discounts: Array, terminal: Array
) -> Array:
    """Each stage adds its rounding to the discounted error of the next. A value of `-inf` is exact."""
    sizes, roundoff = jnp.where(values == -jnp.inf, 0, jnp.abs(values)), unit_roundoff(values.dtype)
    size, last = magnitude(sizes), roundoff * sizes[-1]

    def overall(later: Array, stage: tuple[Array, Array]) -> tuple[Array, Array]:
        return (now := (1 + 4 * roundoff) * (_SLACK * stage[0] + stage[1] * later)), now

    def in_each_state(later_errors: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        mdp, choice, later, *_ = problem.stage(*inputs)
        q, inherited = backup(mdp, later), later_errors + 2 * backup_error(mdp, jnp.abs(later), 0.0)
        now = choice.values(mdp, q)
        # This backup may round differently from the one that made the values, so both roundings count.
        own = 2 * backup_error(mdp, 0.0, jnp.abs(jnp.where(mdp.allowed, q, 0)))
        highest = (q - now[:, None]) + (own + discounted(mdp, inherited))
        q_sizes, choice_error = choice.rounding(mdp, q, now)
        errors = choice.values(mdp, highest) + 3 * choice_error * q_sizes
        errors = (1 + backup_error(mdp, 1.0, 0.0)) * errors + reward_error(mdp)
        return errors, errors

    def by_state(_: Array) -> Array:
        inputs = jnp.arange(len(errors), dtype=jnp.int32), values[1:]
        return jnp.concatenate([lax.scan(in_each_state, last, inputs, reverse=True)[1], last[None]])

    shared = jnp.append(lax.scan(overall, last.max(), (errors, discounts), reverse=True)[1], last.max())
    is_small = (_ONE_SIZE * sizes[0] < size) & (LOOSE_BOUND * sizes[0] < shared[0])
    mixed = (~terminal & (values[0] > -jnp.inf) & is_small).any() | (discounts > 1).any()
    bounds = jnp.broadcast_to(shared[:, None], values.shape)
    bounds = when(jnp.isfinite(errors).all() & mixed, by_state, bounds) if len(errors) else bounds
    return jnp.where((values == -jnp.inf) & jnp.isfinite(bounds), 0, bounds)
