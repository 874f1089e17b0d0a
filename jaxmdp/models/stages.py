"""A model that may change from stage to stage. One stage is built at a time, inside the loop that uses it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.batching import over_axes, when
from jaxmdp._core.capture import Captured, capture, scalar
from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import MAX_INT32
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.tracing import is_traced
from jaxmdp.models.chain import chain_of
from jaxmdp.models.ends import may_lack_actions
from jaxmdp.models.graph import settle_within
from jaxmdp.models.mdp import MDP, require_model, require_steps
from jaxmdp.models.options import as_start
from jaxmdp.models.policies import Policies, as_policies, as_policy, check_each, read_policies

# A model, or a function from the stage, a traced integer from 0, to that stage's model.
StagedModel: TypeAlias = MDP | Callable[[Array], MDP]


def _stage_type() -> np.dtype:
    """As wide as the floats. JAX divides a narrower integer in float32, so `age / 2000` would lose eight digits."""
    return jax.dtypes.canonicalize_dtype(int)


@pytree
class Stages:
    source: MDP | Captured
    shared: dict[str, Any] | None = None  # the first stage's terminal states and start

    @classmethod
    def of(cls, model: StagedModel) -> "Stages":
        if not callable(model):
            require_model(model)
            return cls(model)

        def build(stage: Array) -> MDP:
            require_model(mdp := model(stage))
            require_steps(mdp, "A model by stage")
            return mdp

        source = capture(build, "The function of the stage", scalar(_stage_type()))
        return cls(source, _shared(source))

    @property
    def change(self) -> bool:
        return isinstance(self.source, Captured)

    @property
    def valid(self) -> Array:
        """What `policies_by_stage` has not checked."""
        return self.at(0).start_valid if self.change else self.at(0).valid

    def at(self, stage: Array | int) -> MDP:
        if isinstance(self.source, MDP):
            return self.source
        assert self.shared is not None
        mdp = self.source(jnp.asarray(stage, _stage_type()))
        valid = mdp.rows_valid & (mdp.terminal == self.shared["terminal"]).all()
        return dataclasses.replace(mdp, rows_valid=valid, **self.shared)

    @functools.cached_property
    def outline(self) -> MDP:
        """For reading arguments: the names, the terminal states and the start, and only the shapes of the rest."""
        if isinstance(self.source, MDP):
            return self.source
        return dataclasses.replace(self.source.shapes, **(self.shared or {}))

    def starting_at(self, start: Any, argument: str) -> "Stages":
        if start is None:
            return self
        fields: Any = dict(
            zip(
                ("start", "start_valid"),
                as_start(start, self.outline.num_states, self.outline.state_names, argument),
            )
        )
        if isinstance(self.source, MDP):
            return Stages(dataclasses.replace(self.source, **fields))
        return Stages(self.source, (self.shared or {}) | fields)


@compiled
def _shared(source: Captured) -> dict[str, Any]:
    first = source(jnp.zeros((), _stage_type()))
    return {"terminal": first.terminal, "start": first.start, "start_valid": first.start_valid}


def explain(
    model: StagedModel,
    stages: Iterable[int],
    policy: Any = None,
    has_stages: bool = False,
    seed_axes: int = 0,
) -> None:
    """Builds these stages from concrete numbers, which raises the error that the traced ones could not."""
    if not callable(model):
        return
    for stage in stages:
        try:
            mdp = model(jnp.asarray(stage, _stage_type()))
            if not np.array_equal(mdp.terminal, model(jnp.zeros((), _stage_type())).terminal):
                raise ValueError("The terminal states differ from those of stage 0. They must stay the same.")
            if policy is not None:
                own = policy[(slice(None),) * seed_axes + (stage,)] if has_stages else policy
                check_each(functools.partial(as_policy, mdp), own, ("key",) * seed_axes)
        except ValueError as error:
            raise ValueError(f"At stage {stage}: {error}") from None


def policies_by_stage(
    model: StagedModel, stages: Stages, policy: Any, seeds: tuple[int, ...], num_steps: int | None
) -> Policies:
    """`as_policies`, for sampling. No episode may come to act in a state that has no action.

    Where the model changes, each stage gets a policy, and `valid` covers the model too.
    """
    first = stages.outline
    given = (read_policies if stages.change else as_policies)(first, policy, seeds, num_steps)
    if not stages.change and not may_lack_actions(first):
        return given
    count, axis = given.num_stages if num_steps is None else num_steps, given.seed_axes
    if not stages.change and given.num_stages is None:
        is_safe = _stays_safe(first, given.table, MAX_INT32 if count is None else count - 1, axis)
    elif count is None:
        raise ValueError("The model changes by stage, so pass a horizon, or a policy for each stage.")
    else:
        table, valid, is_safe = _check_stages(stages, given.table, count, axis, given.num_stages is not None)
        if not is_traced(valid) and not valid.all():
            explain(
                model,
                [int(np.argwhere(~np.asarray(valid))[0, 0])],
                given.table,
                given.num_stages is not None,
                axis,
            )
        given = Policies(table, valid.all(0) & given.valid, axis, count) if stages.change else given
    if not is_traced(is_safe) and not is_safe.all():
        raise ValueError(
            "From its start, this policy may reach a state that has no allowed action, which is worth -inf. Start "
            "only in states whose values are finite."
        )
    return given._replace(valid=given.valid & is_safe)


def _may_enter(mdp: MDP, policy: Array, states: Array) -> Array:
    """The states that have no action, and those from which the policy may move to one of `states`."""

    def look_ahead(_: Array) -> Array:
        return chain_of(mdp, policy).support().expect(states.astype(mdp.dtype)) > 0

    if mdp.storage.form == "simulator":
        return states
    return when(states.any(), look_ahead, states) | ~mdp.allowed.any(1)


@functools.partial(compiled, static_argnums=3)
def _stays_safe(mdp: MDP, table: Array, moves: int, axis: int) -> Array:
    def is_safe(policy: Array) -> Array:
        doomed = settle_within(lambda x: x | _may_enter(mdp, policy, x), ~mdp.allowed.any(1), moves)[0]
        return ~(doomed & (mdp.initial > 0)).any()

    mdp, table = lax.stop_gradient((mdp, table))
    return over_axes(is_safe, [range(axis)], axis)(table)


@functools.partial(compiled, static_argnums=(2, 3, 4))
def _check_stages(
    stages: Stages, table: Array, count: int, axis: int, has_stages: bool
) -> tuple[Array, Array, Array]:
    frozen = lax.stop_gradient(stages)

    def check(doomed: Array, stage: Array) -> tuple[Array, Any]:
        mdp = frozen.at(stage)
        own = lax.dynamic_index_in_dim(table, stage, axis, keepdims=False) if has_stages else table
        policy, valid = check_each(functools.partial(as_policy, mdp), own, ("key",) * axis)
        look_back = over_axes(functools.partial(_may_enter, mdp), [range(axis)] * 2, axis)
        return look_back(lax.stop_gradient(policy), doomed), (policy, valid & mdp.valid)

    nowhere = jnp.zeros((*table.shape[:axis], stages.outline.num_states), bool)
    doomed, found = lax.scan(check, nowhere, jnp.arange(count, dtype=jnp.int32), reverse=True)
    starts = jnp.expand_dims(frozen.at(0).initial > 0, range(axis))
    return jnp.moveaxis(found[0], 0, axis), found[1], ~(doomed & starts).any(-1)
