"""Derivatives through a run. They take the step as it was written, in loops that reverse mode can go back through."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.tracing import partial_jvp
from jaxmdp.learning.loop import Plan, Run, advance, advance_block, over_seeds
from jaxmdp.learning.process import Carry, Process
from jaxmdp.learning.stepping import Seeds, step_until
from jaxmdp.models.categorical import refuse_derivative


def without_derivative(x: Any) -> Any:
    """Marks a number that can change an action."""
    if not isinstance(x, jax.core.Tracer) or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    advice = (
        "Use finite differences over many seeds, or actions that ignore what is learnt: exploration=1.0, "
        "behaviour(policy), a log or synchronous_q_learning, with one table."
    )
    return refuse_derivative(x, "anything that moves the values on which an agent acts", advice)


def advance_differentiably(plan: Plan, run: Run, count: int, path: str, sharding: Any) -> Run:
    """`advance` over the whole call."""
    due = np.asarray(plan.due)

    @jax.custom_jvp
    def _whole(process: Process, record: Any, run: Run) -> Run:
        return advance(
            Plan(process, record, due), run, np.int32(0), np.int32(count), path=path, sharding=sharding
        )

    def as_written(arguments: tuple[Process, Any, Run]) -> Run:
        process, record, run = arguments
        if run.seeds.carry.episodes is not None:
            return _by_episode(Plan(process, record, due), run, np.int32(count), sharding)
        span = math.isqrt(count) + 1
        stops = np.union1d(np.append(np.arange(span, count, span), count), due).astype(np.int32)
        return _by_step(Plan(process, record, due), run, stops, span, sharding)

    _whole.defjvp(
        lambda xs, tangents: (_whole(*xs), partial_jvp(as_written, xs, tangents)), symbolic_zeros=True
    )
    return _whole(plan.process, plan.record, run)


@functools.partial(compiled, static_argnums=(3, 4))
def _by_step(plan: Plan, run: Run, stops: Array, span: int, sharding: Any) -> Run:
    """Reverse mode keeps the carry at each of the stops, and within one stretch at each of its `span` steps.

    Both are about the square root of the steps. Every record is due at a stop.
    """

    def one_seed(shared: tuple[Plan, Array], run: Run) -> Run:
        (plan, stops), seeds = shared, run.seeds

        @jax.checkpoint
        def stretch(carry: Carry, inputs: tuple[Array, Array]) -> tuple[Carry, Any]:
            length, is_due = inputs

            @functools.partial(jax.checkpoint, prevent_cse=False)
            def turn(carry: Carry, index: Array) -> tuple[Carry, None]:
                def step(carry: Carry) -> Carry:
                    return plan.process.step(carry, seeds.clock(carry.steps))._replace(steps=carry.steps + 1)

                return lax.cond(index < length, step, lambda carry: carry, carry), None

            carry = lax.scan(turn, carry, jnp.arange(span, dtype=jnp.int32))[0]
            blank = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), run.records)
            return carry, lax.cond(is_due, plan.observe, lambda _: blank, carry)

        inputs = jnp.diff(stops, prepend=jnp.int32(0)), jnp.isin(stops, plan.due)
        carry, seen = lax.scan(stretch, seeds.carry, inputs)
        return Run(
            seeds._replace(carry=carry), jax.tree.map(lambda x: x[jnp.searchsorted(stops, plan.due)], seen)
        )

    return over_seeds(jax.vmap(one_seed, (None, 0)), (plan, stops), run, len(run.shape), sharding)


@functools.partial(compiled, static_argnums=3)
def _by_episode(plan: Plan, run: Run, count: Array, sharding: Any) -> Run:
    """Forward mode only, since the number of steps is not known beforehand."""

    def take_episodes(process: Process, seeds: Seeds, _: Array, stop: Array) -> Seeds:
        def step(seeds: Seeds) -> Seeds:
            return seeds._replace(
                carry=step_until((process, stop), seeds.carry, seeds.clock(seeds.carry.steps))
            )

        goes_on = jax.vmap(lambda carry: process.goes_on(carry, stop))
        return lax.while_loop(lambda seeds: goes_on(seeds.carry).any(), jax.vmap(step), seeds)

    block = functools.partial(advance_block, take_episodes)
    return over_seeds(block, (plan, jnp.int32(0), count), run, len(run.shape), sharding)
