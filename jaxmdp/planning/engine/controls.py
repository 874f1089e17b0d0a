"""A solver's options: checked at once where they are concrete, and inside the compiled call where they are not."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp._core.inputs import as_count, as_number
from jaxmdp._core.tracing import is_traced, stand_in
from jaxmdp.models.graph import undiscounted
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import prepare_for_planning
from jaxmdp.planning.bellman import as_values
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.outcome import Solved, first_of
from jaxmdp.planning.solution import Status


class Controls(NamedTuple):
    """The arguments that the answer does not depend on."""

    start: Array | None = None
    tol: Any = None
    max_iterations: Any = None
    valid: Any = ()  # a pytree of flags, one for each check of traced input
    done: Any = 0  # the iterations that the start counts as
    solved: Solved | None = None  # the answer, if it was found in order
    refusal: Any = None  # set by `admit`: the status that the input earns before any work

    @classmethod
    def of(
        cls,
        mdp: MDP,
        initial_values: Any,
        tol: Any,
        max_iterations: Any,
        valid: Any = (),
        done: int = 0,
    ) -> "Controls":
        start: Array | None = None
        if initial_values is not None:
            # An earlier solution at a discount of 1 may hold -inf for its dead ends.
            minus_inf = math.inf if undiscounted(mdp) is False else 0
            start, start_valid = as_values(mdp, initial_values, "initial_values", minus_inf)
            valid = valid, start_valid
        if tol is not None:
            tol = as_number(tol, "tol", lambda x: x > 0, "positive")
        if max_iterations is not None and not is_traced(max_iterations):
            max_iterations = as_count(max_iterations, "max_iterations")
        return cls(start, tol, max_iterations, valid, done)

    def start_or_zeros(self, mdp: MDP) -> Array:
        return jnp.zeros(mdp.num_states, mdp.dtype) if self.start is None else self.start

    def limit(self, default: Array | int) -> Array:
        """The most iterations: none for a solve that is refused."""
        limit = jnp.asarray(default if self.max_iterations is None else self.max_iterations).astype(jnp.int32)
        return jnp.where(self.refusal == Status.CONVERGED, limit, 0)


def _is_positive(number: Any) -> Any:
    return (number > 0) & (number < math.inf)


def as_temperature(temperature: Any) -> Any:
    if temperature is None:
        return None
    return as_number(temperature, "temperature", _is_positive, "positive and finite, or None")


def admit(
    mdp: MDP, choice: Choice, controls: Controls, undiscounted: bool | None = None
) -> tuple[MDP, Choice, Controls]:
    """Sets the refusal, and puts stand-ins in place of bad numbers so that the arithmetic stays finite.

    With `undiscounted` False, a traced discount that turns out to be 1 is refused.
    """
    valid, tol = jnp.array(jax.tree.leaves(controls.valid), bool).all(), controls.tol
    if tol is not None:
        valid, tol = valid & (tol > 0), jnp.asarray(tol, mdp.dtype)
    if controls.max_iterations is not None:
        valid &= controls.max_iterations >= 1
    if choice.temperature is not None:
        # In continuous time, entropy is earned at a rate, like the rewards.
        temperature = jnp.asarray(choice.temperature, mdp.dtype) * (
            1 if mdp.clock is None else mdp.clock.step_time
        )
        valid &= _is_positive(temperature)
        choice = Choice(choice.policy, stand_in(temperature, _is_positive(temperature), 1))
    solvable = (mdp.complement > 0) | (undiscounted is not False)
    has_actions = mdp.allowed.any(1).all()
    refusal = first_of(
        (~mdp.valid, Status.INVALID_MODEL),
        (~valid, Status.INVALID_ARGUMENT),
        (~(solvable & has_actions), Status.NEVER_ENDS),
    )
    mdp = dataclasses.replace(
        prepare_for_planning(mdp), discount=stand_in(mdp.discount, mdp.valid & solvable, 0.5)
    )
    return mdp, choice, controls._replace(tol=tol, refusal=refusal, done=jnp.int32(controls.done))
