"""Evaluating an inlined jaxpr with the rows that it only inspects as scalars, and the writes to its tables put off."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmdp._core import hardware
from jaxmdp._core.jaxprs import (
    apply_equation,
    interpret,
    literal_value,
    needed,
    reached,
    scan_counts,
    variables,
)
from jaxmdp.learning.rewriting import entries, indexing
from jaxmdp.learning.rewriting.entries import Entries, each, entries_of
from jaxmdp.learning.rewriting.inlining import inlined
from jaxmdp.learning.rewriting.operations import (
    ALONG_AXES,
    HASHING,
    READS,
    REARRANGING,
    WRITES,
    indices_of,
    is_known,
    is_small,
)
from jaxmdp.learning.rewriting.tables import Carried, Table, listed, merged
from jaxmdp.sampling.draws import as_key, is_typed_key

# How an operation is rewritten: entry by entry, as one slice of a table, or not at all.
Way = Literal["entries", "slice"] | None
# Their last bits depend on the order of their terms, which XLA would choose by the number of seeds.
_SUMS = {"reduce_sum", "reduce_prod", "cumsum", "cumprod", "dot_general"}
# A scan reads and writes up to this many places one by one. A step that would come apart into more scalar
# operations than the second number takes apart nothing wider than the first.
_FEW_PLACES, _MOST_OPERATIONS = 4, 1500


def _ways(jaxpr: Any, needed_whole: Sequence[Any], width: int, places: int) -> dict[int, Way]:
    """By each equation's id. It pays to take apart an array that ends as a few numbers, and no other."""
    whole, ways = set(variables(needed_whole)), dict[int, Way]()
    for equation in reversed(needed(jaxpr, look_inside=False)[0]):
        name, operands, results = equation.primitive.name, equation.invars, equation.outvars
        way: Way = None
        arrays, is_needed_whole = operands, any(x in whole and getattr(x.aval, "shape", ()) for x in results)
        if not is_known(equation) or name in HASHING:
            pass
        elif name in READS:
            count = indexing.num_slices(equation)
            if not is_needed_whole and is_small(*results, width=width) and count <= places:
                # Each entry that is read from scalars is a choice among them all.
                way, arrays = "entries", operands[: results[0].aval.size > 1]
            elif count == 1:
                way, arrays = "slice", operands[:1]
        elif name in WRITES:
            update = operands[1 if name == "dynamic_update_slice" else 2]
            if update.aval.size <= places:
                way, arrays = "entries", operands[:is_needed_whole]
            elif indexing.writes_rows(equation):
                way, arrays = "slice", [operands[0], update]
        elif is_small(*operands, *results, width=width) and (name in _SUMS or not is_needed_whole):
            way, arrays = "entries", []
        ways[id(equation)] = way
        whole.update(variables(arrays))
    return ways


def _ways_in_a_scan(jaxpr: Any, carried: range) -> dict[int, Way]:
    # Arrays that do not wait for the step before, such as noise, are made for many steps at once.
    waiting = reached(jaxpr, [i in carried for i in range(len(jaxpr.invars))])
    computing = [x for x in jaxpr.eqns if x.primitive.name not in REARRANGING]
    early = [x for equation in computing for x in equation.outvars if x not in waiting]
    whole = [*jaxpr.outvars, *(x for x in early if not is_small(x, width=_FEW_PLACES))]
    ways = _ways(jaxpr, whole, hardware.UNROLLED_ENTRIES, _FEW_PLACES)
    apart = [x for x in computing if ways.get(id(x)) and x.primitive.name not in READS | WRITES]
    count = sum(max(atom.aval.size for atom in (*x.invars, *x.outvars)) for x in apart)
    return ways if count <= _MOST_OPERATIONS else _ways(jaxpr, whole, _FEW_PLACES, _FEW_PLACES)


def _table(x: Any) -> Table:
    x = x if hasattr(x, "dtype") else np.asarray(x, jnp.result_type(x))
    if x.shape or is_typed_key(x):
        return Table(x)
    return Table(entries_of([x[()] if isinstance(x, np.ndarray) else x]))


def _array(table: Table) -> Any:
    if table.is_in_memory:
        return table.array

    def stacked(items: Any) -> Any:
        return jnp.stack(list(items)).reshape(table.shape) if table.shape else next(iter(items))

    if isinstance(table.entries.flat[0], tuple):
        first, second = map(stacked, zip(*table.entries.flat))
        return as_key((first, second))
    return stacked(table.entries.flat)


def _entries(table: Table) -> Entries:
    if is_typed_key(table.base):
        words = Table(jax.random.key_data(table.array)).entries
        return entries_of(map(tuple, words.reshape(-1, 2)), table.shape)
    return table.entries


def _accessed(equation: Any, way: Way, operands: list[Table]) -> Table:
    name, table, indices = (
        equation.primitive.name,
        operands[0],
        [x.entries for x in indices_of(equation, operands)],
    )
    table = Table(_array(table)) if way == "slice" and not table.is_in_memory else table
    if name in READS:
        return Table((indexing.read_slice if way == "slice" else indexing.read)(equation, table, indices))
    update = operands[1 if name == "dynamic_update_slice" else 2]
    if way == "slice":
        return indexing.write_rows(equation, table, indices, _array(update))
    return indexing.write(equation, table, indices, update.entries)


def _version(condition: Table, if_false: Table, if_true: Table) -> Table | None:
    """A choice between two versions of one table, such as `where(done, q.at[s, a].set(0), q)`."""
    if (
        if_true.base is not if_false.base
        or not if_true.is_in_memory
        or if_true.is_settled
        or if_false.is_settled
    ):
        return None
    flag = condition.filler if condition.shape else condition.entries.item()
    return merged(flag, if_true, if_false) if flag is not None and flag.dtype == bool else None


@dataclasses.dataclass(frozen=True)
class Unroller:
    """The kernel has scalars alone, so for it all is taken apart that can be.

    `zero` is a -0.0 that the compiler cannot see, or None. A CPU merges a product and a sum into one rounding
    wherever both land in one kernel, which depends on the number of seeds. Adding that zero first gives every
    product a rounding of its own.
    """

    for_kernel: bool
    zero: Any = None

    def step(self, closed: Any, inputs: Sequence[Any], carried: range) -> list[Any]:
        """The results of a loop's body. The first ones replace the `carried` inputs, as `Writes` if they can."""
        jaxpr, width = getattr(closed, "jaxpr", closed), hardware.UNROLLED_ENTRIES
        ways = (
            _ways(jaxpr, jaxpr.outvars, width, width) if self.for_kernel else _ways_in_a_scan(jaxpr, carried)
        )

        def rule(equation: Any, operands: list[Table]) -> list[Table]:
            if not (way := ways[id(equation)]):
                return self._on_arrays(equation, operands)
            if equation.primitive.name in READS | WRITES:
                return [_accessed(equation, way, operands)]
            return list(map(Table, self._on_entries(equation, list(map(_entries, operands)))))

        tables = [x if isinstance(x, Table) else _table(x) for x in inputs]
        results = interpret(closed, tables, rule, lambda atom: _table(literal_value(atom)), _table)
        bases = [tables[i].base for i in carried] + [None] * (len(jaxpr.outvars) - len(carried))
        return [
            listed(x) if x.base is base and x.is_in_memory and not x.is_settled else _array(x)
            for x, base in zip(results, bases)
        ]

    def _rounded(self, name: str, x: Any) -> Any:
        is_product = name in ("mul", "square", "integer_pow") and jnp.issubdtype(x.dtype, jnp.floating)
        return lax.add(x, entries.convert(self.zero, x.dtype)) if is_product and self.zero is not None else x

    def _on_entries(self, equation: Any, arrays: list[Entries]) -> list[Entries]:
        name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name in REARRANGING:
            return entries.rearranged(name, params, arrays, result)
        if name in ALONG_AXES:
            return [entries.along_axes(name, params, arrays[0], result)]
        convert = functools.partial(entries.convert, dtype=result.dtype)
        if name == "convert_element_type":
            return [each(convert, *arrays)]
        if name == "dot_general":
            terms = [self._rounded("mul", lax.mul(convert(x), convert(y))) for x, y in zip(*arrays)]
            return [entries_of([entries.in_pairs(lax.add, terms)])]
        return [each(lambda *xs: self._rounded(name, equation.primitive.bind(*xs, **params)), *arrays)]

    def _on_arrays(self, equation: Any, operands: list[Table]) -> list[Table]:
        name = equation.primitive.name
        if name == "scan":
            return self._scan(equation, operands)
        if name == "reshape" and hasattr(operands[0].base, "read"):
            return [Table(operands[0].array.reshape(equation.outvars[0].aval.shape))]
        if name == "select_n" and len(operands) == 3 and (chosen := _version(*operands)):
            return [chosen]
        results = [self._rounded(name, x) for x in apply_equation(equation, *map(_array, operands))]
        if (
            name == "broadcast_in_dim"
            and results[0].shape
            and not (operands[0].shape or operands[0].is_in_memory)
        ):
            return [Table(results[0], filler=operands[0].entries.item())]
        return list(map(_table, results))

    def _scan(self, equation: Any, operands: list[Table]) -> list[Table]:
        """A loop inside the step, such as Dyna's planning, puts off its writes in the same way."""
        params, (num_shared, num_carried) = equation.params, scan_counts(equation)
        # A table that the loop only reads keeps its writes put off. To make them here would copy it.
        shared, arrays = operands[:num_shared], list(map(_array, operands[num_shared:]))
        written = inlined(params["jaxpr"])

        def step(*inputs: Any) -> list[Any]:
            # Fresh tables, so that none remembers a value from inside this trace.
            tables = [Table(x.array) if x.is_settled else dataclasses.replace(x) for x in shared]
            return self.step(written, [*tables, *inputs], range(num_shared, num_shared + num_carried))

        body, shapes = jax.make_jaxpr(step, return_shape=True)(*written.in_avals[num_shared:])

        def turn(carry: Carried, inputs: list[Any]) -> tuple[Carried, list[Any]]:
            settled = carry.settled()
            flat = jax.core.eval_jaxpr(body.jaxpr, body.consts, *settled, *inputs)
            results = jax.tree.unflatten(jax.tree.structure(shapes), flat)
            return Carried.after(settled, results[:num_carried]), results[num_carried:]

        start = Carried.of(list(map(jnp.asarray, arrays[:num_carried])), shapes[:num_carried])
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        end, stacked = lax.scan(turn, start, arrays[num_carried:], **options)
        return list(map(_table, [*end.settled(), *stacked]))
