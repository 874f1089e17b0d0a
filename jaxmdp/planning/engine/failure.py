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
from jaxmdp.models.ends import dead_starts, find_ends, swept_ends
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.ordered.deep import if_deep
from jaxmdp.planning.solution import Solution, SolveError, Status

T = TypeVar("T")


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
    Status.NEVER_ENDS: "{stuck} Pass terminal, or use a discount below 1, solve_finite_horizon or solve_average.",
    Status.UNBOUNDED: "A cycle gains reward at a discount of 1, or discounts above 1 outweigh the others, so the "
    "values are infinite. Use a discount below 1, solve_finite_horizon or solve_average.",
    Status.GAINS_DIFFER: "The gain differs between states, because some cannot reach others. Solve each "
    "closed set of states by itself, or use solve with a discount near 1.",
}
_UNCERTIFIED = (
    "In {dtype} no error bound can be certified, whatever the tol: episodes are too long, or a cycle's gains and "
    "losses cancel. Use a discount below 1 or solve_finite_horizon{or_float64}. With strict=False you get the "
    "values, which nothing vouches for."
)


def or_float64(dtype: np.dtype) -> str:
    """The end of a piece of advice, where a wider float type would help."""
    return ', or enable float64 with jax.config.update("jax_enable_x64", True)' if dtype == "float32" else ""


def raise_on_failure(solution: Solution, mdp: MDP, choice: Choice) -> None:
    status, stuck = Status(int(solution.status)), ""
    if status == Status.CONVERGED:
        return
    if status == Status.NEVER_ENDS:
        mdp, choice = lax.stop_gradient((mdp, choice))
        raise_on_dead_start(mdp, choice.policy)
        stuck = _why_it_never_ends(mdp, choice)
    bound = float(lax.stop_gradient(solution.error_bound))
    advice = _UNCERTIFIED if status == Status.PRECISION_LIMIT and bound == np.inf else _ADVICE[status]
    advice = advice.format(
        iterations=int(solution.iterations),
        bound=bound,
        dtype=solution.values.dtype,
        or_float64=or_float64(solution.values.dtype),
        stuck=stuck,
    )
    raise SolveError(f"The solve failed with {status.name}. {advice}")


def dead_start_advice(start: str, end: str) -> str:
    return (
        f"The solve failed with NEVER_ENDS. {start} is worth -inf, because it is, or cannot avoid, {end}. Without "
        "initial, every state is a start: say where episodes do start, with mdp.replace(initial=...), and the other "
        "states get their values. A terminal state is worth 0, so mark one only if an episode ends there at no cost."
    )


def raise_on_dead_start(mdp: MDP, policy: Array | None) -> None:
    """If a starting state cannot avoid one that has no action."""
    if (stuck := ~np.asarray(mdp.allowed).any(1)).any():
        dead = np.asarray(dead_starts(mdp, swept_ends(mdp, policy, False)))
        if dead.any():
            start, end = (label("state", int(x.argmax()), mdp.state_names) for x in (dead, stuck))
            raise SolveError(
                dead_start_advice(f"The starting {start}", f"a state with no allowed action, such as {end}")
            )


def _why_it_never_ends(mdp: MDP, choice: Choice) -> str:
    policy = choice.policy
    deep = if_deep(mdp, policy, True)
    ends = swept_ends(mdp, policy, True) if deep is None else find_ends(deep.graph, deep.kinds)
    dead, gains = np.asarray(dead_starts(mdp, ends)), np.asarray(ends.gains)
    stuck = next((x for x in (gains, dead, ends.dead, ends.idle) if x.any()), dead)
    state = label("state", int(stuck.argmax()), mdp.state_names)
    cause = (
        f"At a discount of 1, {'' if policy is None else 'under this policy '}{state} cannot be sure to end"
    )
    if gains.any():
        return f"{cause}, and a reward can recur there, so its total may be infinite or undefined."
    if choice.temperature is not None or not dead.any():
        return f"{cause}, which a temperature and return_variance ask of every state."
    if (np.asarray(ends.dead) | np.asarray(mdp.terminal)).all():
        return f"{cause}, and nor can any other, so all are worth -inf."
    return (
        f"{cause}, so it is worth -inf, and it is a starting state. If no episode starts there, say where they do "
        "with mdp.replace(initial=...), and the other states get their values. Should it be an end?"
    )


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
