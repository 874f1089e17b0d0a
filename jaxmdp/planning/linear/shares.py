"""Where a chain spends its time."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import repeat, when
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.tracing import stand_in
from jaxmdp.planning.linear.choose import Evaluation, is_direct, solve_system
from jaxmdp.planning.linear.refinement import Accuracy, solve_accurately
from jaxmdp.planning.linear.system import Goal, System

# A deflated solve leaves the rounding of the total in the anchor. This many steps spread it out.
_SMOOTHING_STEPS = 4
_MOST_ANCHOR_SWEEPS = 2000


def visits(
    system: System, source: Array, max_sweeps: Array, evaluation: Evaluation, periodic: bool = False
) -> Array:
    """Solves the transposed system to each state's own rounding, down to visits that are negligible twice over."""
    accuracy = Accuracy(unit_roundoff(source.dtype) ** 3, True, max_sweeps)
    found = solve_accurately(system.transpose, source, accuracy, evaluation, periodic)
    return stand_in(found, ~(found < 0), 0)


def long_run_shares(
    system: System, initial: Array, max_sweeps: Array, evaluation: Evaluation
) -> tuple[Array, Array | None]:
    """At a discount of 1: the stationary distribution and a state that it often visits, or, if the chain ends,
    the visits from `initial`."""
    iterative = not is_direct(len(initial), evaluation)
    if iterative:
        frozen = dataclasses.replace(lax.stop_gradient(system), lazy=True, transposed=True)
        # Only roughly, and in vain if the chain is slow: any anchor is right, and a common one is accurate.
        most = 100 + min(len(initial), _MOST_ANCHOR_SWEEPS)
        goal = Goal(0.01, jnp.where(system.deflated, jnp.minimum(max_sweeps, most), 0))
        rough = solve_system(frozen.rough, jnp.full_like(initial, 0.5 / len(initial)), goal, "iterative")
        system = dataclasses.replace(system, anchor=rough.solution.argmax().astype(jnp.int32))
    source = jnp.where(system.deflated, jnp.zeros_like(initial).at[system.anchor_state].set(1), initial)
    shares = visits(system, source, max_sweeps, evaluation, periodic=True)
    if iterative:
        shares = when(system.deflated, lambda x: repeat(system.chain.spread, x, _SMOOTHING_STEPS), shares)
    return shares, system.anchor
