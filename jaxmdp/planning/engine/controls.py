"""A solver's options: checked at once where they are concrete, and inside the compiled call where they are not."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.inputs import as_count, as_floats, as_number, require_shape
from jaxmdp._core.tracing import is_traced, stand_in
from jaxmdp.models.graph import undiscounted
from jaxmdp.models.labels import Axis, by_label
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


def as_temperature(temperature: Any, mdp: MDP, horizon: int | None = None) -> Any:
    """One number or `[S]`. With a horizon it is one number, `[H]` or `[H, S]`."""
    if temperature is None:
        return None
    expected, states = "positive and finite, or None", Axis("state", mdp.num_states, mdp.state_names)
    if isinstance(temperature, numbers.Real):
        return as_number(temperature, "temperature", _is_positive, expected)
    given = as_floats(by_label(temperature, "temperature", states), "temperature")
    shapes: dict[str, tuple[int, ...]] = {"[]": (), "[S]": (states.size,)}
    if horizon is not None:
        shapes |= {
            "[H]": (horizon,),
            "[H, S]": (horizon, states.size),
            "[H, 1]": (horizon, 1),
            "[1, S]": (1, states.size),
        }
        if given.shape == (horizon,) == (states.size,) and horizon > 1:
            raise ValueError(
                f"These {horizon:,} temperatures could be one for each stage, or one for each state. Pass "
                "temperature[:, None] for the first, or temperature[None] for the second."
            )
    require_shape(given, "temperature", shapes)
    if not is_traced(given) and not (is_sound := _is_positive(np.asarray(given))).all():
        raise ValueError(f"temperature must be {expected}, not {np.asarray(given)[~is_sound][0]}.")
    if horizon is None or not given.ndim or given.shape == (horizon,):
        return given
    return jnp.broadcast_to(given.reshape(-1, given.shape[-1]), (horizon, states.size))


def judged(mdp: MDP, choice: Choice, controls: Controls) -> tuple[MDP, Choice, Controls]:
    """Sets the refusal that bad input earns, and puts stand-ins in its place so that the arithmetic stays finite."""
    valid, tol = jnp.array(jax.tree.leaves(controls.valid), bool).all(), controls.tol
    if tol is not None:
        valid, tol = valid & (tol > 0), jnp.asarray(tol, mdp.dtype)
    if controls.max_iterations is not None:
        valid &= controls.max_iterations >= 1
    if choice.temperature is not None:
        # In continuous time, entropy is earned at a rate, like the rewards.
        step_time = 1 if mdp.clock is None else mdp.clock.step_time
        temperature = jnp.asarray(choice.temperature, mdp.dtype) * step_time
        valid &= _is_positive(temperature).all()
        choice = Choice(choice.policy, stand_in(temperature, _is_positive(temperature), 1))
    refusal = first_of((~mdp.valid, Status.INVALID_MODEL), (~valid, Status.INVALID_ARGUMENT))
    # Tied to the check of the rows, a backup would have to wait for it.
    mdp = dataclasses.replace(mdp, discount=stand_in(mdp.discount, mdp.has_sound_discount, 0.5))
    return mdp, choice, controls._replace(tol=tol, refusal=refusal, done=jnp.int32(controls.done))


def admit(
    mdp: MDP, choice: Choice, controls: Controls, undiscounted: bool | None = None
) -> tuple[MDP, Choice, Controls]:
    """`judged`, for a solve without end. It also refuses a state that has no action.

    With `undiscounted` False, a traced discount that turns out to be 1 is refused too.
    """
    mdp, choice, controls = judged(prepare_for_planning(mdp), choice, controls)
    solvable = mdp.allowed.any(1).all()
    if undiscounted is False:
        solvable &= mdp.complement > 0
        mdp = dataclasses.replace(mdp, discount=stand_in(mdp.discount, solvable, 0.5))
    refusal = first_of(
        (controls.refusal != Status.CONVERGED, controls.refusal), (~solvable, Status.NEVER_ENDS)
    )
    return mdp, choice, controls._replace(refusal=refusal)
