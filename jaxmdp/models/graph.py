"""Which states can reach which: all that depends only on the transitions that are possible."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxmdp._core.batching import when
from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import take
from jaxmdp._core.tracing import is_traced
from jaxmdp.models.chain import chain_of
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import expect
from jaxmdp.models.options import is_one


def settle(update: Callable[[Array], Array], start: Array) -> Array:
    """Repeats `update` until it changes nothing."""

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        new = update(carry[0])
        return new, (new != carry[0]).any()

    return lax.while_loop(lambda carry: carry[1], step, (start, jnp.bool_(True)))[0]


def can_reach(mdp: MDP, policy: Array | None, targets: Array) -> Array:
    """The states from which a policy may reach a target. Without one, those from which any policy may."""
    mdp, policy = lax.stop_gradient((mdp, policy))
    chances = (lambda x: expect(mdp, x).max(1)) if policy is None else chain_of(mdp, policy).expect
    return settle(lambda reached: reached | (chances(reached.astype(mdp.dtype)) > 0), targets)


def highest_successor(mdp: MDP, labels: Array) -> Array:
    """`[S, A]`: the highest label among the possible successors."""

    def highest(labels: Array, successors: Array, chances: Array, _: Array) -> Array:
        return jnp.where(chances > 0, take(labels, successors), labels.min()).max(-1)

    return mdp.storage.map_rows(Partial(highest, labels))


def ending_policy(mdp: MDP, preferred: Array) -> tuple[Array, Array]:
    """A policy that ends for certain if every state can end, and the states that can.

    It walks back from the terminal states, along the `preferred` pairs for as long as they lead anywhere.
    """

    def extend(carry: Any) -> Any:
        distance, leads_on, count, _ = carry
        enters = (expect(mdp, (distance < count).astype(mdp.dtype)) > 0) & (distance == unreached)[:, None]
        enters = jnp.where((enters & preferred).any(), enters & preferred, enters)
        return jnp.where(enters.any(1), count, distance), leads_on | enters, count + 1, enters.any()

    unreached = jnp.int32(mdp.num_states)
    ended = mdp.terminal[:, None] & mdp.allowed
    start = jnp.where(mdp.terminal, 0, unreached), ended, jnp.int32(1), jnp.bool_(True)
    distance, leads_on, _, _ = lax.while_loop(lambda carry: carry[3], extend, start)
    # Of the actions that may lead on, the one that risks the least setback keeps episodes short.
    setback = jnp.where(leads_on, expect(mdp, distance.astype(mdp.dtype)), jnp.inf)
    return lax.argmin(setback, 1, jnp.int32), distance < unreached


def undiscounted(mdp: MDP) -> bool | None:
    """Whether the discount is 1. None if it is traced and the model may end, so that both need code."""
    numbers = mdp.discount, mdp.discount_remainder
    if is_traced(numbers):
        numbers = lax.stop_gradient(numbers)
    return None if is_traced(numbers) and mdp.episodic else is_one(*numbers)


def with_loops_ended(mdp: MDP) -> MDP:
    """At a discount of 1, a state that only loops on itself for no reward counts as terminal."""
    if mdp.storage.form == "simulator":
        return mdp
    frozen = lax.stop_gradient(mdp)

    def only_successor(successors: Array, chances: Array, rewards: Array) -> Array:
        highest = jnp.where(chances > 0, successors, -1).max(-1)
        alone = ((chances == 0) | ((successors == highest[..., None]) & (rewards == 0))).all(-1)
        return jnp.where(alone, highest, -1)

    def add_loops(terminal: Array) -> Array:
        loops = (
            frozen.storage.map_rows(only_successor) == jnp.arange(mdp.num_states, dtype=jnp.int32)[:, None]
        )
        return terminal | (loops | ~mdp.allowed).all(1)

    idle = ~mdp.terminal & (frozen.rewards == 0).all(1)
    terminal = when((frozen.complement == 0) & idle.any(), add_loops, mdp.terminal)
    return dataclasses.replace(mdp, terminal=terminal, episodic=True)


@compiled
def _ends(mdp: MDP) -> dict[str, Any]:
    return {
        "terminal": with_loops_ended(mdp).terminal,
        "start": mdp.initial if mdp.start is None else mdp.start,
    }


def with_ends(mdp: MDP) -> MDP:
    """`with_loops_ended` outside `jit`. It leaves the discount concrete, and a discounted model as it is."""
    return mdp if undiscounted(mdp) is False else dataclasses.replace(mdp, episodic=True, **_ends(mdp))
