"""Telling traced numbers from concrete ones, and steering derivatives."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

T = TypeVar("T")

with jax.core.eval_context():
    _EAGER = core.get_opaque_trace_state()


def is_traced(tree: Any) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(tree))))


def is_abstract(tree: Any) -> bool:
    """Whether its numbers are unknown, as under `jit` or `vmap`. Under plain `grad` they are traced, but known."""
    traced = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    return bool(traced) and is_traced(lax.stop_gradient(traced))


def is_tracing() -> bool:
    """Whether a compiled call that is made now will be traced, even if its arguments are concrete."""
    return core.get_opaque_trace_state() != _EAGER


def are_known(arguments: object) -> bool:
    """Whether a call with these arguments runs at once, as under plain `grad`, so that Python sees its results."""
    return not is_tracing() or not (is_traced(jax.device_put(0)) or is_abstract(arguments))


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """For a trace that is kept. One that is made under `jax.set_mesh` could run under that mesh alone."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


@jax.custom_jvp
def stand_in(x: Array, usable: Array, substitute: Any) -> Array:
    """`x` where usable, else a harmless number.

    Unlike `where` it lets derivatives through, so a failure's NaN still reaches the input at fault.
    """
    return jnp.where(usable, x, substitute)


stand_in.defjvps(lambda tangent, result, *_: jnp.broadcast_to(tangent, result.shape), None, None)


def is_moving(tangent: Any) -> bool:
    """Whether a leaf is being differentiated, inside a `custom_jvp` rule with symbolic zeros."""
    return not isinstance(tangent, jax.custom_derivatives.SymbolicZero) and tangent.dtype != jax.dtypes.float0


def partial_jvp(function: Callable[[T], Any], primal: T, tangent: T) -> Any:
    """The tangent of `function(primal)` inside a `custom_jvp` rule with symbolic zeros.

    Leaves that are not being differentiated stay constants, and cost nothing.
    """
    leaves, structure = jax.tree.flatten(primal)
    moving = {position: leaf for position, leaf in enumerate(jax.tree.leaves(tangent)) if is_moving(leaf)}

    def of_moving(values: dict[int, Array]) -> Any:
        return function(jax.tree.unflatten(structure, [values.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({position: leaves[position] for position in moving},), (moving,))[1]
