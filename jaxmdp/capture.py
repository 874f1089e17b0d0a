"""User functions as pytrees: the code is static, and every number it captures is a leaf.

Keeping the function itself as a static field would recompile for each new closure, and would go on
answering with the old value of a global that the function reads.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmdp.arrays import is_traced
from jaxmdp.pytrees import pytree, static


@dataclasses.dataclass(frozen=True)
class _Code:
    """A jaxpr without constants, equal to any other that computes the same thing."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    fingerprint: Hashable = dataclasses.field(repr=False)
    outputs: Any


@pytree
class Captured:
    constants: tuple[Any, ...]
    code: _Code = static()

    def __call__(self, *arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(self.code.jaxpr, (), *self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.code.outputs, results)

    @property
    def output_bytes(self) -> int:
        return sum(atom.aval.size * atom.aval.dtype.itemsize for atom in self.code.jaxpr.outvars)

    def reads(self, position: int) -> bool:
        """Whether the code touches the leaf of its arguments at this position."""
        jaxpr = self.code.jaxpr
        argument = jaxpr.invars[len(self.constants) + position]
        operands = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
        return any(atom is argument for atom in operands)


def literal_value(atom: Any) -> np.ndarray:
    return np.array(atom.val, atom.aval.dtype)


def scalar(dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)


def capture(function: Callable[..., Any], name: str, *examples: Any) -> Captured:
    """Traces `function` now, on arguments shaped like `examples`."""
    try:
        # A new lambda each time defeats JAX's cache of traces, which would hold stale globals.
        closed, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*examples)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{name} is traced by JAX, so it cannot use Python's if, min, max, int or float on its "
            "arguments, or index a list or numpy array with them. Use jnp.where, jnp.minimum, "
            "jnp.maximum and jnp.asarray(table)[index]."
        ) from error

    variables = list(closed.jaxpr.constvars)
    constants = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]

    def lift(atom: Any) -> Any:
        # Integers stay in the code: they are sizes and radices, and dividing by a constant is far faster.
        if not isinstance(atom, core.Literal) or not jnp.issubdtype(literal_value(atom).dtype, jnp.floating):
            return atom
        variables.append(core.Var(atom.aval.update(weak_type=False)))
        constants.append(literal_value(atom))
        return variables[-1]

    equations = [equation.replace(invars=list(map(lift, equation.invars))) for equation in closed.jaxpr.eqns]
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
    return Captured(tuple(constants), _Code(jaxpr, (_fingerprint(jaxpr), hash(structure)), structure))


def _fingerprint(item: Any) -> Hashable:
    """Equal only for equal code. What cannot be compared by value is compared by identity."""
    if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
        jaxpr = getattr(item, "jaxpr", item)
        numbering: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return _fingerprint(literal_value(atom))
            return numbering.setdefault(atom, len(numbering)), atom.aval.shape, atom.aval.dtype

        return (
            _fingerprint(getattr(item, "consts", ())),
            tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
            tuple(
                (
                    e.primitive,
                    tuple(map(name, [*e.invars, *e.outvars])),
                    _fingerprint(sorted(e.params.items())),
                )
                for e in jaxpr.eqns
            ),
            tuple(map(name, jaxpr.outvars)),
        )
    if isinstance(item, tuple | list):
        return tuple(map(_fingerprint, item))
    if isinstance(item, np.ndarray | jax.Array) and not is_traced(item):
        return item.shape, item.dtype, np.asarray(item).tobytes()
    return item if isinstance(item, Hashable) else object()
