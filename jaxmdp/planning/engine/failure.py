"""Making a failure loud: as an error where it can be, and as NaN values and derivatives elsewhere."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmdp._core.tracing import is_abstract, is_traced
from jaxmdp.models.checks import label
from jaxmdp.models.graph import can_end, with_ends
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.solution import Solution, SolveError, Status

T = TypeVar("T")


_USE_FLOAT64 = 'enable float64 with jax.config.update("jax_enable_x64", True)'
_ADVICE = {
    Status.ITERATION_LIMIT: "It stopped at the limit of {iterations:,} iterations, with an error bound of "
    "{bound:.3g}. Raise max_iterations or tol, or pass strict=False to get the last iterate.",
    Status.PRECISION_LIMIT: "In {dtype} the error bound cannot be brought under {bound:.3g} on this model. "
    "Pass a larger tol{or_float64}.",
    Status.NOT_FINITE: "The values overflowed {dtype}. Scale the rewards down{or_float64}.",
    Status.INVALID_MODEL: "The model was built from traced arrays that fail its checks. Build it from the "
    "same numbers outside jit, vmap and grad to see the state, the action and the cause.",
    Status.INVALID_ARGUMENT: "A traced policy, temperature, tol or starting point fails its checks. Pass the "
    "same numbers outside jit, vmap and grad to see the cause.",
    Status.NEVER_ENDS: "At a discount of 1 every state must be able to end, and {stuck} cannot. Pass terminal, "
    "or use a discount below 1, solve_finite_horizon or solve_average.",
    Status.UNBOUNDED: "A cycle gains reward at a discount of 1, or discounts above 1 outweigh the others, so the "
    "values are infinite. Use a discount below 1, solve_finite_horizon or solve_average.",
    Status.GAINS_DIFFER: "The gain differs between states, because some cannot reach others. Solve each "
    "closed set of states by itself, or use solve with a discount near 1.",
}


def raise_on_failure(solution: Solution, mdp: MDP, policy: Array | None) -> None:
    status, stuck = Status(int(solution.status)), ""
    if status == Status.CONVERGED:
        return
    if status == Status.NEVER_ENDS:
        mdp = with_ends(mdp)
        stuck = label("state", int(can_end(mdp, policy).argmin()), mdp.state_names)
    advice = _ADVICE[status].format(
        iterations=int(solution.iterations),
        bound=float(lax.stop_gradient(solution.error_bound)),
        dtype=solution.values.dtype,
        or_float64=f", or {_USE_FLOAT64}" if solution.values.dtype == "float32" else "",
        stuck=stuck if policy is None else f"under this policy {stuck}",
    )
    raise SolveError(f"The solve failed with {status.name}. {advice}")


def nan_unless(usable: Array, tree: T) -> T:
    """NaN values and NaN derivatives where not usable. A user who masks the element out loses nothing."""
    return jax.tree.map(lambda x: _nan_unless(usable, x), tree)


def policy_if(usable: Array, policy: Array) -> Array:
    """Where not usable, NaN for probabilities and -1 for actions."""
    return (
        nan_unless(usable, policy)
        if jnp.issubdtype(policy.dtype, jnp.floating)
        else jnp.where(usable, policy, -1)
    )


@jax.custom_jvp
def _nan_unless(usable: Array, x: Array) -> Array:
    return jnp.where(usable, x, jnp.nan)


@_nan_unless.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    usable, x = primals
    # An identity solve is the public way to give a linear map its own transpose.
    tangent = lax.custom_linear_solve(
        lambda t: t,
        tangents[1],
        solve=lambda _, t: jnp.where(usable, t, jnp.nan),
        transpose_solve=lambda _, t: jnp.where(usable | (t == 0), t, jnp.nan),
    )
    return _nan_unless(usable, x), tangent


def watch_derivatives(tree: T) -> T:
    """Raises where a derivative that is computed at once, as in plain `grad`, passes here with NaN in it."""
    if not is_traced(tree) or is_abstract(tree):
        return tree
    return jax.tree.map(lambda x: _watch.bind(x) if is_traced(x) else x, tree)


def _pass_on(x: Array) -> Array:
    return x


def _raise_on_nan(x: Array) -> Array:
    if np.isnan(x).any():
        raise SolveError(
            "The derivative of a solve is NaN. Either its linear solve overflowed or did not converge, which "
            'float64 or evaluation="direct" can mend, or it was handed NaN by the function around it.'
        )
    return x


def _identity(name: str, implementation: Callable[[Array], Array]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(implementation)
    primitive.def_abstract_eval(_pass_on)
    mlir.register_lowering(primitive, mlir.lower_fun(_pass_on, multiple_results=False))
    batching.defvectorized(primitive)
    return primitive


# Only a primitive can run Python on a cotangent and still allow forward mode.
_watch, _check = _identity("jaxmdp_watch", _pass_on), _identity("jaxmdp_check", _raise_on_nan)
ad.defjvp(_watch, lambda tangent, _: _check.bind(tangent))
ad.deflinear2(_check, lambda cotangent, _: [_check.bind(cotangent)])
