"""Models in continuous time, made discrete by uniformisation.

A clock ticks at the largest total rate. At each tick a jump happens with chance `rate / clock rate`, and otherwise
the state stays. That process is the same as the one that was given.
"""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.floats import float_type
from jaxmdp._core.inputs import as_floats, as_indices, as_number, require_shape
from jaxmdp._core.reductions import accurate_sum
from jaxmdp._core.tracing import is_traced
from jaxmdp._core.types import Labelled, Labels, Layout, Numbers, Scalar, Start, States
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.mdp import MDP, Clock, Roundings, rebuild
from jaxmdp.models.operators import with_complement
from jaxmdp.models.options import DEFAULT_LAYOUT, arrange, as_table, is_factor, read_labels
from jaxmdp.models.rows import summarise
from jaxmdp.models.storage.padded import SparseStorage

# What dividing by the clock's rates adds to the roundings of a probability, and of a reward or the discount.
_ROUNDINGS = 4


def from_rates(
    successors: Numbers,
    rates: Numbers,
    reward_rates: Labelled,
    discount_rate: Scalar,
    *,
    layout: Layout = "state,action,next",
    allowed: Labelled | None = None,
    terminal: States = None,
    initial: Start = None,
    state_names: Labels = None,
    action_names: Labels = None,
) -> MDP:
    """A model in continuous time. Values, gains and occupancies come back in its own units of time.

    Args:
        successors: The states that each pair can jump to, `[S, A, K]` in the default layout.
        rates: Of those jumps, in the same shape. Pad short rows with a rate of 0.
        reward_rates: `[S, A]`, for each unit of time. A lump sum at a jump adds that sum times the jump's rate.
        discount_rate: A reward at time t counts `exp(-discount_rate * t)`. At 0, `solve` finds the total reward.

    The other arguments are those of `dense`.

    Examples:
        >>> machine = jaxmdp.from_rates([[[1]], [[0]]], [[[0.5]], [[2]]], [[10], [0]], 0.1)
        >>> round(float(jaxmdp.solve_average(machine).gain), 4)
        8.0
    """
    given = as_indices(as_table(successors, "successors", 2 * (4 + float_type().itemsize)), "successors")
    table, rates = arrange(given, "successors", layout), as_floats(rates, "rates")
    require_shape(rates, "rates", {"that of successors": given.shape})
    shape = table.shape[:2]
    options: Any = {"rewards": reward_rates, "allowed": allowed, "terminal": terminal, "initial": initial}
    options = read_labels(options | {"state_names": state_names, "action_names": action_names}, shape)
    reward_rates = as_floats(options.pop("rewards"), "reward_rates")
    require_shape(reward_rates, "reward_rates", {"[S, A]": shape})
    discount_rate = as_number(discount_rate, "discount_rate", is_factor, "finite and at least 0")
    tables = {"successors": table, "rates": arrange(rates, "rates", layout), "reward_rates": reward_rates}

    ends = not is_traced(discount_rate) and discount_rate == 0
    mdp = build_model(_read_rows, (tables, discount_rate), shape, 1.0 if ends else 0.0, **options)
    changes: Any = {"roundings": Roundings(*(count + _ROUNDINGS for count in mdp.roundings))}
    with contextlib.nullcontext() if is_traced(mdp.clock) else jax.core.eval_context():
        return dataclasses.replace(mdp, **changes, **({} if ends else _discount(mdp)))


@rebuild.register
def _(clock: Clock, /, **arguments: Any) -> MDP:
    layout = arguments.get("layout", DEFAULT_LAYOUT)
    # Each layout is its own inverse, so this puts what is kept in the layout of what is passed.
    kept: Any = {name: arrange(x, name, layout) if x.ndim == 3 else x for name, x in clock.tables.items()}
    del arguments["discount"]
    return from_rates(**kept | {"discount_rate": clock.discount_rate} | arguments)


@compiled
def _discount(mdp: MDP) -> dict[str, Array]:
    assert mdp.clock is not None
    discounted = with_complement(mdp, mdp.clock.discount_rate * mdp.clock.step_time)
    return {"discount": discounted.discount, "discount_remainder": discounted.discount_remainder}


@checked
def _read_rows(given: tuple[dict[str, Array], Array], masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    tables, discount_rate = given
    successors, rates, reward_rates = tables["successors"], tables["rates"], tables["reward_rates"]
    allowed, terminal = masks.resolve(reward_rates)
    live, sound, totals = allowed & ~terminal[:, None], is_factor(rates), accurate_sum(rates)
    # No result depends on the clock's rate, so it needs no derivative.
    fastest = lax.stop_gradient(jnp.where(live & sound.all(-1), totals, 0).max())
    clock = Clock(jnp.where(fastest > 0, fastest, 1), jnp.asarray(discount_rate, rates.dtype), tables)

    staying = lax.broadcasted_iota(successors.dtype, (*live.shape, 1), 0)
    successors, rewards = jnp.concatenate([successors, staying], -1), reward_rates * clock.step_time
    chances = jnp.concatenate([rates, (clock.rate - totals)[..., None]], -1) / clock.rate
    chances, summary = summarise(successors, chances, rewards, len(live))
    fields, faults = assemble(SparseStorage.of(successors, chances, rewards), summary, masks)
    message = (
        "A rate of {state}, {action} is {0}. List only the jumps, whose rates are finite and at least 0."
    )
    unsound = Fault(live & ~sound.all(-1), message, (jnp.where(sound, 0, rates).sum(-1),))
    return fields | {"clock": clock}, [unsound, *faults]
