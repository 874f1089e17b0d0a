"""A model that may change from stage to stage. One stage is built at a time, inside the loop that uses it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.capture import Captured, capture, scalar
from jaxmdp._core.compiling import compiled
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.tracing import is_traced
from jaxmdp.models.mdp import MDP, require_model, require_steps
from jaxmdp.models.options import as_start
from jaxmdp.models.policies import Policies, as_policies, as_policy, check_each, read_policies

# A model, or a function from the stage, a traced integer from 0, to that stage's model.
StagedModel: TypeAlias = MDP | Callable[[Array], MDP]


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

        source = capture(build, "The function of the stage", scalar(jnp.int32))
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
        mdp = self.source(jnp.int32(stage))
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
    first = source(jnp.int32(0))
    return {"terminal": first.terminal, "start": first.start, "start_valid": first.start_valid}


def explain(
    model: StagedModel, stages: Iterable[int], check: Callable[[MDP, int], object] | None = None
) -> None:
    """Builds these stages from concrete numbers, which raises the error that the traced ones could not."""
    if not callable(model):
        return
    for stage in stages:
        try:
            mdp = model(jnp.int32(stage))
            if not np.array_equal(mdp.terminal, model(jnp.int32(0)).terminal):
                raise ValueError("The terminal states differ from those of stage 0. They must stay the same.")
            if check is not None:
                check(mdp, stage)
        except ValueError as error:
            raise ValueError(f"At stage {stage}: {error}") from None


def policies_by_stage(
    model: StagedModel, stages: Stages, policy: Any, seeds: tuple[int, ...] = (), num_steps: int | None = None
) -> Policies:
    """`as_policies`. Where the model changes, each stage gets a policy, and `valid` covers the model too."""
    if isinstance(stages.source, MDP):
        return as_policies(stages.source, policy, seeds, num_steps)
    given = read_policies(stages.outline, policy, seeds, num_steps)
    count, axis = given.num_stages if num_steps is None else num_steps, given.seed_axes
    if count is None:
        raise ValueError("The model changes by stage, so pass a horizon, or a policy for each stage.")
    table, valid = _check_stages(stages, given.table, count, axis, given.num_stages is not None)
    if not is_traced(valid) and not valid.all():

        def check(mdp: MDP, stage: int) -> None:
            own = given.table if given.num_stages is None else given.table[(slice(None),) * axis + (stage,)]
            check_each(functools.partial(as_policy, mdp), own, ("key",) * axis)

        explain(model, [int(np.argwhere(~np.asarray(valid))[0, 0])], check)
    return Policies(table, valid.all(0) & given.valid, axis, count)


@functools.partial(compiled, static_argnums=(2, 3, 4))
def _check_stages(
    stages: Stages, table: Array, count: int, axis: int, has_stages: bool
) -> tuple[Array, Array]:
    def check(stage: Array) -> tuple[Array, Array]:
        mdp = lax.stop_gradient(stages).at(stage)
        own = lax.dynamic_index_in_dim(table, stage, axis, keepdims=False) if has_stages else table
        policy, valid = check_each(functools.partial(as_policy, mdp), own, ("key",) * axis)
        return policy, valid & mdp.valid

    policies, valid = lax.map(check, jnp.arange(count, dtype=jnp.int32))
    return jnp.moveaxis(policies, 0, axis), valid
