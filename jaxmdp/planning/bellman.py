"""The Bellman backup."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.compiling import compiled
from jaxmdp._core.inputs import as_floats, require_shape
from jaxmdp._core.tracing import stand_in
from jaxmdp._core.types import Labelled
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.labels import Axis, by_label
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.operators import discounted


def bellman(mdp: MDP, values: Labelled) -> Array:
    """One backup: `Q(s, a) = r(s, a) + discount * E[values(next)]`, as `[S, A]`.

    Forbidden actions get `-inf`. Terminal states count as 0, whatever `values` holds there.

    Examples:
        >>> jaxmdp.bellman(jaxmdp.problems.transport_robot(), [0, 0, 0, 0, 0, 10])[4].tolist()
        [0.0, 9.5, 0.0, 0.0]
    """
    require_model(mdp)
    return _bellman(mdp, *as_values(mdp, values, "values"))


@compiled
def _bellman(mdp: MDP, values: Array, valid: Array) -> Array:
    return backup(mdp, values) * jnp.where(mdp.valid & valid, 1, jnp.nan)


def mask_forbidden(mdp: MDP, table: Array) -> Array:
    return jnp.where(mdp.allowed, table, -jnp.inf)


def backup(mdp: MDP, values: Array) -> Array:
    return mask_forbidden(mdp, mdp.rewards + discounted(mdp, values))


def as_values(mdp: MDP, values: Any, argument: str, dead_ends: bool = False) -> tuple[Array, Array]:
    """Finite values `[S]` that are 0 in terminal states, and whether they were valid.

    With `dead_ends`, -inf is read as 0.
    """
    values = as_floats(by_label(values, argument, Axis("state", mdp.num_states, mdp.state_names)), argument)
    require_shape(values, argument, {"[S]": (mdp.num_states,), "[]": ()})
    if dead_ends:
        values = jnp.where(values == -jnp.inf, 0, values)
    return _check_values(mdp.names, values, mdp.terminal, mdp.discount)


@checked
def _check_values(given: Array, terminal: Array, like: Array) -> tuple[Array, list[Fault]]:
    values = jnp.where(terminal, 0, given.astype(like.dtype))
    finite = jnp.isfinite(values)
    return stand_in(values, finite, 0), [Fault(~finite, "The value given for {state} is {0}.", (values,))]
