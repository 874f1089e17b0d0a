"""One seed's step, split by how often each part must be computed."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.jaxprs import literal_value
from jaxmdp._core.xla import computed_once
from jaxmdp.learning.rewriting.entries import ARITHMETIC, ELEMENTWISE, REARRANGING
from jaxmdp.learning.rewriting.unroll import Unroller, is_hash

# What an equation depends on: the numbers that all steps share, the step's number and key, or the carry.
_SHARED, _CLOCK, _CARRY = range(3)
# A larger array is computed where it is used, since a chunk would hold one for each step and seed.
_MOST_AHEAD = 256
_CHEAP = (ARITHMETIC - {"div", "rem"}) | REARRANGING
_PLAIN = ELEMENTWISE | REARRANGING | {"dynamic_slice"}
_IN_PLACE = {"reshape", "dynamic_update_slice", "scan"}
_NATIVE_TYPES = [np.dtype(code) for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`step(shared, carry, clock)` as three jaxprs.

    `once` gives the constants. `ahead` gives a step's noise, which is all that the clock alone decides, so a whole
    chunk of it can be drawn in one vectorised pass. `in_turn` is the rest, which must wait for the step before.
    """

    once: Any
    ahead: Any
    in_turn: Any
    literals: list[Any]
    results: list[Any]  # for each leaf of the carry, the shape of its new value or of its `Writes`
    width: int

    @classmethod
    def of(
        cls, step: Callable[[Any, Any, Any], Any], shared: Any, carry: Any, clock: Any, width: int
    ) -> "Program":
        """Only the shapes of the arguments count."""
        written = jax.make_jaxpr(step)(shared, carry, clock)
        first, count = len(jax.tree.leaves(shared)), len(jax.tree.leaves(carry))

        def rewrite(zero: Array, *inputs: Array) -> list[Any]:
            return Unroller(width, zero if on_cpu() else None).step(
                written, inputs, range(first, first + count)
            )

        closed, results = jax.make_jaxpr(rewrite, return_shape=True)(np.float32(0), *written.in_avals)
        jaxpr = _without_repeats(closed.jaxpr)
        given = [*jaxpr.constvars, *jaxpr.invars[: first + 1]]
        carried, ticking = jaxpr.invars[first + 1 :][:count], jaxpr.invars[first + 1 + count :]
        levels = (
            dict.fromkeys(given, _SHARED) | dict.fromkeys(ticking, _CLOCK) | dict.fromkeys(carried, _CARRY)
        )
        constants, early = set(given), set(ticking)
        for equation in jaxpr.eqns:
            level = max((levels[atom] for atom in _variables(equation.invars)), default=_SHARED)
            is_large = any(getattr(atom.aval, "size", 0) > _MOST_AHEAD for atom in equation.outvars)
            level = _CARRY if equation.effects or (level == _CLOCK and is_large) else level
            levels.update(dict.fromkeys(equation.outvars, level))
            # A view of a table, or an array that is cheap to make, is best left beside what reads it.
            is_cheap = equation.primitive.name in _CHEAP
            if level == _SHARED and not (is_cheap and any(atom.aval.shape for atom in equation.outvars)):
                constants.update(equation.outvars)
            elif level == _CLOCK and not is_cheap:
                early.update(equation.outvars)

        late, read_late = _part(jaxpr, jaxpr.outvars, constants | early, effects=True)
        noise = [atom for atom in read_late if atom in early]
        drawn, read_early = _part(jaxpr, noise, constants)
        kept = [atom for atom in read_late | read_early if atom in constants]
        return cls(
            _jaxpr(jaxpr, given, _part(jaxpr, kept, set())[0], kept),
            _jaxpr(jaxpr, [*kept, *ticking], drawn, noise),
            _jaxpr(jaxpr, [*kept, *carried, *noise], late, jaxpr.outvars),
            list(closed.consts),
            results,
            width,
        )

    def constants(self, shared: Any) -> list[Array]:
        # XLA must not know the zero. Under the user's `jit` it may know the others, and would round differently.
        inputs = [np.float32(-0.0), *jax.tree.leaves(shared)]
        numbers = {i: x for i, x in enumerate(inputs) if not jnp.ndim(x) and jnp.result_type(x).kind == "f"}
        numbers = computed_once(lambda: numbers, jax.tree.map(jnp.ones_like, numbers))
        inputs = [numbers.get(i, x) for i, x in enumerate(inputs)]
        return jax.core.eval_jaxpr(self.once, (), *self.literals, *inputs)

    def noise(self, constants: list[Array], clock: Any) -> list[Array]:
        return jax.core.eval_jaxpr(self.ahead, (), *constants, *jax.tree.leaves(clock))

    def step(self, constants: list[Array], arrays: list[Array], noise: list[Array]) -> list[Any]:
        """For each of the carry's arrays, its new value or its `Writes`."""
        return self.as_results(jax.core.eval_jaxpr(self.in_turn, (), *constants, *arrays, *noise))

    def as_results(self, flat: Sequence[Any]) -> list[Any]:
        return jax.tree.unflatten(jax.tree.structure(self.results), flat)

    @property
    def noise_size(self) -> int:
        return sum(atom.aval.size for atom in self.ahead.outvars)

    @functools.cached_property
    def is_scalar(self) -> bool:
        """Whether it only reads, writes and computes on single numbers, as a native loop can."""

        def is_scalar(equation: Any) -> bool:
            name = equation.primitive.name
            size = max((atom.aval.size for atom in equation.outvars), default=1)
            if name in ELEMENTWISE or is_hash(equation):
                return size == 1
            return name in _IN_PLACE or (name in REARRANGING | {"dynamic_slice"} and size <= self.width)

        arrays = [atom.aval for atom in self.in_turn.invars]
        plain = all(x.size and x.dtype in _NATIVE_TYPES for x in arrays)
        return plain and all(map(is_scalar, _equations(self.in_turn)))

    @functools.cached_property
    def branches(self) -> bool:
        """Whether it has a costly branch. Side by side, every seed would take that in every step."""
        return any(equation.primitive.name == "cond" for equation in self.in_turn.eqns)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _without_repeats(jaxpr: Any) -> Any:
    """Computes each thing once. `act` and `update` often read the same row, and hash the same key."""
    firsts: dict[Hashable, Any] = {}
    renamed: dict[Any, Any] = {}

    def rename(atoms: Sequence[Any]) -> list[Any]:
        return [renamed.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]

    equations = []
    for equation in jaxpr.eqns:
        operands, is_plain = rename(equation.invars), equation.primitive.name in _PLAIN or is_hash(equation)
        inputs = (
            x if isinstance(x, core.Var) else (x.aval.dtype, literal_value(x).tobytes()) for x in operands
        )
        name = (equation.primitive, *inputs, *equation.params.items()) if is_plain else object()
        if (first := firsts.setdefault(name, equation)) is equation:
            equations.append(equation.replace(invars=operands))
        else:
            renamed.update(zip(equation.outvars, first.outvars))
    return jaxpr.replace(eqns=equations, outvars=rename(jaxpr.outvars))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name == "scan":
            yield from _equations(equation.params["jaxpr"].jaxpr)


def _part(
    jaxpr: Any, outputs: Sequence[Any], known: set[Any], effects: bool = False
) -> tuple[list[Any], dict[Any, None]]:
    """The equations that lead from what is known to the outputs, and the variables that they read, in order."""
    read, equations = dict.fromkeys(_variables(outputs)), []
    for equation in reversed(jaxpr.eqns):
        if (effects and equation.effects) or any(x in read and x not in known for x in equation.outvars):
            equations.append(equation)
            read.update(dict.fromkeys(_variables(equation.invars)))
    return equations[::-1], read


def _jaxpr(whole: Any, inputs: list[Any], equations: list[Any], outputs: Sequence[Any]) -> Any:
    effects = {effect for equation in equations for effect in equation.effects}
    return core.Jaxpr([], inputs, outputs, equations, effects, whole.debug_info.with_unknown_names())
