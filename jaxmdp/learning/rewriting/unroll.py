"""Evaluating a jaxpr with its small arrays taken apart into scalars, and the writes to its tables put off.

It computes what the jaxpr does. What it has no rule for, it leaves to JAX. It drops custom derivatives, so its
result must not be differentiated.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxmdp._core.jaxprs import apply_equation, literal_value, needed, scan_counts
from jaxmdp.learning.rewriting import entries, indexing, keys
from jaxmdp.learning.rewriting.entries import Entries, each, entries_of
from jaxmdp.learning.rewriting.tables import Carried, Table, listed, merged
from jaxmdp.sampling.draws import as_key

_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}
_IDENTITIES = {"stop_gradient", "copy", "random_clone"}
# Each read is compared with every write before it, so a long list costs more than it saves.
_MOST_WRITES = 64


def _is_key(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def is_hash(equation: Any) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "threefry"


def _scalar(x: Any) -> Table:
    return Table(entries_of([x]))


@dataclasses.dataclass(frozen=True)
class Unroller:
    """`width` is the most entries of a small array. `zero` is a -0.0 that the compiler cannot see, or None.

    A CPU merges a product and a sum into one rounding wherever both land in one kernel, which depends on the
    number of seeds. Adding that zero first gives every product a rounding of its own.
    """

    width: int
    zero: Any = None

    def step(self, jaxpr: Any, inputs: Sequence[Any], carried: range) -> list[Any]:
        """The results of a loop's body. The first ones replace the `carried` inputs, as `Writes` if they can."""
        tables = [x if isinstance(x, Table) else self.table(x) for x in inputs]
        results = self.run(jaxpr, tables)
        bases = [tables[i].base for i in carried] + [None] * (len(results) - len(carried))
        return [
            listed(result) if result.base is base and result.is_in_memory else self.array(result, atom.aval)
            for result, base, atom in zip(results, bases, jaxpr.outvars)
        ]

    def run(self, jaxpr: Any, inputs: Sequence[Table]) -> list[Table]:
        constants = map(self.table, getattr(jaxpr, "consts", ()))
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def value(atom: Any) -> Table:
            return self.table(literal_value(atom)) if isinstance(atom, core.Literal) else known[atom]

        for equation in needed(jaxpr, look_inside=False)[0]:
            operands = list(map(value, equation.invars))
            results = self._rewritten(equation, operands)
            if results is None:
                arrays = (self.array(x, atom.aval) for x, atom in zip(operands, equation.invars))
                results = [self.table(self._rounded(equation, x)) for x in apply_equation(equation, *arrays)]
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(value, jaxpr.outvars))

    def table(self, x: Any) -> Table:
        x = x if hasattr(x, "dtype") else np.asarray(x, jnp.result_type(x))
        if x.shape or _is_key(x):
            return Table(x)
        return _scalar(x[()] if isinstance(x, np.ndarray) else x)

    def array(self, table: Table, aval: Any) -> Any:
        if table.is_in_memory:
            return table.array

        def stacked(items: Any) -> Any:
            return jnp.stack(list(items)).reshape(aval.shape) if aval.shape else next(iter(items))

        if _is_key(aval):
            first, second = map(stacked, zip(*table.entries.flat))
            return as_key((first, second))
        return stacked(table.entries.flat)

    def _entries(self, table: Table) -> Entries:
        if table.is_in_memory and _is_key(table.base):
            words = Table(jax.random.key_data(table.array)).entries
            return entries_of(map(tuple, words.reshape(-1, 2)), table.shape)
        return table.entries

    def _is_small(self, *atoms: Any) -> bool:
        return all(
            0 < getattr(atom.aval, "size", 0) <= self.width
            and (not _is_key(atom.aval) or keys.is_known_key(atom.aval.dtype))
            for atom in atoms
        )

    def _rounded(self, equation: Any, x: Any) -> Any:
        return self._own_rounding(x) if equation.primitive.name in ("mul", "square", "integer_pow") else x

    def _own_rounding(self, x: Any) -> Any:
        if self.zero is None or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return lax.add(x, entries.convert(self.zero, x.dtype))

    def _rewritten(self, equation: Any, operands: list[Table]) -> list[Table] | None:
        """The equation's results, or None to leave it to JAX."""
        name, params = equation.primitive.name, equation.params
        if is_hash(equation) or equation.effects or not equation.outvars:
            return None
        if name in _CALLS:
            (inner,) = (x for x in params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
            return self.run(inner, operands)
        if name == "scan":
            return self._scan(equation, operands)
        if name == "cond":
            return self._branches(equation, operands)
        source: Any = equation.invars[0].aval if operands else None
        result = equation.outvars[0].aval
        if name in _IDENTITIES or (name == "convert_element_type" and source.dtype == result.dtype):
            return operands
        if name == "reshape" and params["dimensions"] is None and not self._is_small(*equation.invars):
            return [Table(operands[0].array.reshape(result.shape))]
        if name == "select_n" and (chosen := self._version(*operands)):
            return [chosen]
        if name in indexing.READS | indexing.WRITES:
            return self._indexed(equation, operands)
        if not self._is_small(*equation.invars):
            return None
        if self._is_small(*equation.outvars):
            return self._on_entries(equation, operands)
        if name in ("random_bits", "random_split") and source.size == 1 and result.size:
            return [Table(keys.many_from_one(name, self._entries(operands[0]).item(), result))]
        if name == "broadcast_in_dim" and source.size == 1 and not _is_key(source):
            filler = operands[0].entries.item()
            return [Table(lax.broadcast(filler, result.shape), filler=filler)]
        return None

    def _on_entries(self, equation: Any, operands: list[Table]) -> list[Table] | None:
        name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        arrays = map(self._entries, operands)
        if name in entries.REARRANGING:
            return list(map(Table, entries.rearranged(name, params, list(arrays), result)))
        if name in entries.ALONG_AXES:
            return [Table(entries.along_axes(name, params, next(arrays), result))]
        if name in keys.ON_KEYS:
            return [Table(keys.on_entries(name, list(arrays), result))]
        if name == "convert_element_type":
            return [Table(each(lambda x: entries.convert(x, result.dtype), *arrays))]
        if name == "dot_general":
            return self._product(equation, *arrays)
        changes_width = name == "bitcast_convert_type" and equation.invars[0].aval.shape != result.shape
        if name not in entries.ELEMENTWISE or changes_width or _is_key(result):
            return None
        return [
            Table(each(lambda *xs: self._rounded(equation, equation.primitive.bind(*xs, **params)), *arrays))
        ]

    def _product(self, equation: Any, first: Entries, second: Entries) -> list[Table] | None:
        """Of two vectors. JAX multiplies matrices better."""
        result = equation.outvars[0].aval
        if first.ndim != 1 or second.ndim != 1 or result.shape or result.dtype == bool:
            return None
        terms = [lax.mul(*(entries.convert(x, result.dtype) for x in pair)) for pair in zip(first, second)]
        return [_scalar(entries.in_pairs(lax.add, list(map(self._own_rounding, terms))))]

    def _indexed(self, equation: Any, operands: list[Table]) -> list[Table] | None:
        table, result = operands[0], equation.outvars[0]
        usable = self._is_small(*equation.invars[1:]) and result.aval.size and not _is_key(result.aval)
        if not usable or not indexing.is_plain(equation):
            return None
        others = [x.entries for x in operands[1:]]
        if equation.primitive.name in indexing.WRITES:
            return [indexing.write(equation, table, others)] if len(table.writes) < _MOST_WRITES else None
        wide = not self._is_small(result)
        found = indexing.read(equation, table, others, wide) if table.is_in_memory or not wide else None
        return None if found is None else [found if isinstance(found, Table) else Table(found)]

    def _version(self, condition: Table, *cases: Table) -> Table | None:
        """A choice between two versions of one table, such as `where(done, q.at[s, a].set(0), q)`."""
        if len(cases) != 2 or cases[0].base is not cases[1].base or not cases[0].is_in_memory:
            return None
        flags = [condition.filler] if condition.is_in_memory else list(condition.entries.flat)
        if flags[0] is None or flags[0].dtype != bool or any(flag is not flags[0] for flag in flags):
            return None
        return merged(flags[0], cases[1], cases[0])

    def _branches(self, equation: Any, operands: list[Table]) -> list[Table] | None:
        """Takes every branch and chooses among their results, if none does much."""
        branches = equation.params["branches"]
        if equation.params.keys() != {"branches"} or not all(self._is_light(x.jaxpr) for x in branches):
            return None
        index, results = operands[0].entries.item(), self.run(branches[0], operands[1:])
        for number, branch in enumerate(branches[1:], 1):
            taken = lax.eq(index, np.int32(number))
            cases = zip(self.run(branch, operands[1:]), results, equation.outvars)
            results = [self._select(taken, *case) for case in cases]
        return results

    def _select(self, condition: Any, if_true: Table, if_false: Table, atom: Any) -> Table:
        if chosen := self._version(_scalar(condition), if_false, if_true):
            return chosen
        if self._is_small(atom) and not _is_key(atom.aval):
            return Table(each(functools.partial(lax.select, condition), if_true.entries, if_false.entries))
        return Table(jnp.where(condition, *(self.array(x, atom.aval) for x in (if_true, if_false))))

    def _is_light(self, jaxpr: Any) -> bool:
        def is_light(equation: Any) -> bool:
            name = equation.primitive.name
            if name in _CALLS or name == "cond":
                return all(map(self._is_light, core.jaxprs_in_params(equation.params)))
            if name in indexing.READS:
                return self._is_small(*equation.outvars)
            atoms = equation.invars[1:] if name in indexing.WRITES else [*equation.invars, *equation.outvars]
            return name not in ("scan", "while") and self._is_small(*atoms)

        return all(map(is_light, jaxpr.eqns))

    def _scan(self, equation: Any, operands: list[Table]) -> list[Table]:
        """A loop inside the step, such as Dyna's planning, puts off its writes in the same way."""
        params, (num_shared, num_carried) = equation.params, scan_counts(equation)
        # A table that the loop only reads keeps its writes put off. To make them here would copy it.
        shared, carried = operands[:num_shared], range(num_shared, num_shared + num_carried)
        arrays = [
            self.array(x, atom.aval) for x, atom in zip(operands[num_shared:], equation.invars[num_shared:])
        ]

        def step(*inputs: Any) -> list[Any]:
            # Fresh tables, so that none remembers a value from inside this trace.
            return self.step(params["jaxpr"], [*map(dataclasses.replace, shared), *inputs], carried)

        avals = [atom.aval for atom in params["jaxpr"].jaxpr.invars[num_shared:]]
        body, shapes = jax.make_jaxpr(step, return_shape=True)(*avals)

        def turn(carry: Carried, inputs: list[Any]) -> tuple[Carried, list[Any]]:
            settled = carry.settled()
            flat = jax.core.eval_jaxpr(body.jaxpr, body.consts, *settled, *inputs)
            results = jax.tree.unflatten(jax.tree.structure(shapes), flat)
            return Carried.after(settled, results[:num_carried]), results[num_carried:]

        start = Carried.of(arrays[:num_carried], shapes[:num_carried])
        options = {key: params[key] for key in ("length", "reverse")}
        end, stacked = lax.scan(turn, start, arrays[num_carried:], **options)
        return list(map(self.table, [*end.settled(), *stacked]))
