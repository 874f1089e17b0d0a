"""The Bellman backup."""

from typing import Any

import jax.numpy as jnp
import numpy as np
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


def as_values(mdp: MDP, values: Any, argument: str, minus_inf: float = np.inf) -> tuple[Array, Array]:
    """Values `[S]` that are 0 in terminal states, and whether they were valid.

    They must be finite, unless `minus_inf` is given, as what to read -inf as.
    """
    values = as_floats(by_label(values, argument, Axis("state", mdp.num_states, mdp.state_names)), argument)
    require_shape(values, argument, {"[S]": (mdp.num_states,), "[]": ()})
    return _check_values(mdp.names, values, mdp.terminal, np.array(minus_inf, mdp.dtype))


@checked
def _check_values(given: Array, terminal: Array, minus_inf: Array) -> tuple[Array, list[Fault]]:
    values = jnp.where(terminal, 0, given.astype(minus_inf.dtype))
    lowest = (values == -jnp.inf) & (minus_inf < jnp.inf)
    sound = jnp.isfinite(values) | lowest
    faults = [Fault(~sound, "The value given for {state} is {0}.", (values,))]
    return stand_in(jnp.where(lowest, minus_inf, values), sound, 0), faults
