"""User functions as pytrees: the code is static, and every number it captures is a leaf.

Keeping the function itself as a static field would recompile for each new closure, and would go on
answering with the old value of a global that the function reads.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmdp._core.compiling import retracing
from jaxmdp._core.jaxprs import (
    fingerprint,
    holds_numbers,
    is_float_literal,
    may_be_stale,
    needed,
    run_with_floats_as_arrays,
)
from jaxmdp._core.jaxprs import literal_value as literal_value
from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.tracing import without_mesh


@dataclasses.dataclass(frozen=True)
class _Code:
    """A jaxpr without constants, equal to any other that computes the same thing."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    fingerprint: Hashable = dataclasses.field(repr=False)
    outputs: Any

    @functools.cached_property
    def variables_read(self) -> set[Any]:
        return needed(self.jaxpr)[1]


@pytree
class Captured:
    constants: tuple[Any, ...]
    code: _Code = static()

    def __call__(self, *arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(self.code.jaxpr, (), *self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.code.outputs, results)

    @property
    def shapes(self) -> Any:
        """The result, with only the shape and the type of each leaf."""
        leaves = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in self.code.jaxpr.outvars]
        return jax.tree.unflatten(self.code.outputs, leaves)

    def reads(self, position: int) -> bool:
        """Whether the result depends on the leaf of its arguments at this position."""
        return self.code.jaxpr.invars[len(self.constants) + position] in self.code.variables_read

    def movers(self, output: int, *arguments: Any) -> set[int]:
        """The flagged leaves that a leaf of the result depends on, other than through `stop_gradient`.

        It and its first `arguments` hold a flag in place of each leaf.
        """
        jaxpr, flags = self.code.jaxpr, jax.tree.leaves((self.constants, arguments))
        read = needed(jaxpr, [i == output for i in range(len(jaxpr.outvars))], skip="stop_gradient")[1]
        return {i for i, flag in enumerate(flags) if flag and jaxpr.invars[i] in read}


def scalar(dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)


def capture(function: Callable[..., Any], name: str, *examples: Any) -> Captured:
    """Traces `function` now, on arguments shaped like `examples`."""
    closed, shapes = _trace(function, name, examples)
    if may_be_stale(closed.jaxpr):
        with retracing():
            closed, shapes = _trace(function, name, examples)
    if any(map(holds_numbers, closed.jaxpr.eqns)):
        with without_mesh():
            closed = jax.make_jaxpr(functools.partial(run_with_floats_as_arrays, closed))(*closed.in_avals)

    equations, used = needed(closed.jaxpr, look_inside=False)
    kept = [pair for pair in zip(closed.jaxpr.constvars, closed.consts) if pair[0] in used]
    variables = [variable for variable, _ in kept]
    constants = [c if isinstance(c, jax.Array) else np.array(c) for _, c in kept]

    def lift(atom: Any) -> Any:
        # Integers stay in the code: they are sizes and radices, and dividing by a constant is far faster.
        if not is_float_literal(atom):
            return atom
        variables.append(core.Var(atom.aval.update(weak_type=False)))
        constants.append(literal_value(atom))
        return variables[-1]

    equations = [equation.replace(invars=list(map(lift, equation.invars))) for equation in equations]
    outputs = list(map(lift, closed.jaxpr.outvars))
    jaxpr = core.Jaxpr(
        [],
        [*variables, *closed.jaxpr.invars],
        outputs,
        equations,
        closed.jaxpr.effects,
        closed.jaxpr.debug_info.with_unknown_names(),
    )
    structure = jax.tree.structure(shapes)
    # Only the hash tells apart the structures of two dataclasses with as many fields.
    return Captured(tuple(constants), _Code(jaxpr, (fingerprint(jaxpr), hash(structure)), structure))


def _trace(function: Callable[..., Any], name: str, examples: tuple[Any, ...]) -> tuple[Any, Any]:
    try:
        # A new lambda each time defeats JAX's cache of traces, which would hold stale globals. Mixing
        # indices with floats is what these functions are for, so strict promotion does not reach into them.
        with jax.numpy_dtype_promotion("standard"), without_mesh():
            return jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*examples)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{name} is traced by JAX, so it cannot use Python's if, min, max, int or float on its "
            "arguments, or index a list or numpy array with them. Use jnp.where, jnp.minimum, "
            "jnp.maximum and jnp.asarray(table)[index]."
        ) from error
