"""The operations that the rewriting knows. Any other is left to JAX, and stays where it was written."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmdp._core import hardware
from jaxmdp.sampling.draws import KEY_TYPE

# What a warp of a GPU can do.
ARITHMETIC = {
    *("add", "sub", "mul", "div", "rem", "neg", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("select_n", "convert_element_type"),
}
ELEMENTWISE = ARITHMETIC | {
    *("abs", "sign", "floor", "ceil", "round", "clamp", "is_finite", "mulhi", "nextafter", "add_any"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "erf", "erf_inv"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "bitcast_convert_type"),
}
REARRANGING = {
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "slice", "split"),
    *("concatenate", "stack", "unstack", "iota", "random_wrap", "random_unwrap"),
}
FOLDS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
RUNNING = {"cumsum": lax.add, "cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min}
EXTREMES = {"argmax": lax.gt, "argmin": lax.lt}
ALONG_AXES = {*FOLDS, *RUNNING, *EXTREMES}
READS = {"gather", "dynamic_slice"}
COMBINING = {
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}
WRITES = {"scatter", "dynamic_update_slice", *COMBINING}
HASHING = {"random_split", "random_fold_in", "random_bits"}
_NAMES = ELEMENTWISE | REARRANGING | ALONG_AXES | READS | WRITES | HASHING | {"dot_general"}
# Those that the rules read, pass on, or may ignore. Any other must be unset.
_PARAMETERS = set(
    """axes axis reverse index_dtype shape dtype new_dtype weak_type new_sizes sizes dimension dimensions
    broadcast_dimensions permutation start_indices limit_indices strides y rounding_method impl bit_width precision
    preferred_element_type sharding out_sharding dimension_numbers slice_sizes mode fill_value indices_are_sorted
    unique_indices update_jaxpr""".split()  # noqa: SIM905
)
_UNSET = {"update_consts": (), "num_streams": 1}
NUMBER_TYPES = [np.dtype(code) for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]]


def is_hash(equation: Any) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "jaxmdp_threefry"


def is_small(*atoms: Any, width: int = hardware.UNROLLED_ENTRIES) -> bool:
    return all(getattr(atom.aval, "size", 0) <= width for atom in atoms)


def is_known(equation: Any) -> bool:
    """Whether the rules cover its primitive, its parameters and its types. It then always ends, and has no effect."""
    name, params = equation.primitive.name, equation.params
    if name not in _NAMES or any(params[key] != _UNSET.get(key) for key in params.keys() - _PARAMETERS):
        return False
    first, *_ = avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    takes_keys = name in REARRANGING or name.startswith("random_")
    if not all(x.size and (x.dtype in NUMBER_TYPES or (takes_keys and x.dtype == KEY_TYPE)) for x in avals):
        return False
    if name in READS | WRITES:
        # JAX converts an unsigned index in another way in each mode. `.at[].apply` is a scatter with a function.
        return (
            all(
                jnp.issubdtype(atom.aval.dtype, jnp.signedinteger)
                for atom in indices_of(equation, equation.invars)
            )
            and not getattr(params.get("dimension_numbers"), "operand_batching_dims", ())
            and not (name == "scatter" and params["update_jaxpr"] is not None)
            and params.get("mode") != lax.GatherScatterMode.ONE_HOT
        )
    if name == "dot_general":
        # JAX multiplies matrices better.
        return [x.ndim for x in avals] == [1, 1, 0] and avals[2].dtype != bool
    return name != "bitcast_convert_type" or first.shape == avals[1].shape


def indices_of(access: Any, operands: list[Any]) -> list[Any]:
    if access.primitive.name == "dynamic_update_slice":
        return operands[2:]
    return operands[1:] if access.primitive.name in READS else operands[1:2]
