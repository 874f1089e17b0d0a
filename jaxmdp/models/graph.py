"""Which states can reach which: all that depends only on the transitions that are possible."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxmdp._core.batching import when
from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import MAX_INT32, take
from jaxmdp._core.tracing import is_abstract, is_traced
from jaxmdp.models.chain import average, chain_of
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import entering, expect
from jaxmdp.models.options import is_one

# A search takes a sweep for each step of the graph's depth, which is soon over up to this many states.
_SHALLOW_STATES, _SWEEPS_BETWEEN_LEAPS = 3000, 256


def settle_within(update: Callable[[Array], Array], start: Array, most: Array | int) -> tuple[Array, Array]:
    """Repeats `update` until it changes nothing, or `most` times. Also says whether the last one changed anything."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        new = update(carry[0])
        return new, (new != carry[0]).any(), carry[2] + 1

    first = start, jnp.bool_(True), jnp.int32(0)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < most), step, first)[:2]


def settle(update: Callable[[Array], Array], start: Array) -> Array:
    return settle_within(update, start, MAX_INT32)[0]


def taken_pairs(mdp: MDP, policy: Array | None) -> Array:
    if policy is None:
        return mdp.allowed
    actions = jnp.arange(mdp.num_actions, dtype=policy.dtype)
    return mdp.allowed & (policy > 0 if policy.ndim == 2 else policy[:, None] == actions[None])


def _furthest(mdp: MDP, policy: Array | None, keys: Array) -> Array:
    """For each state, the highest key among itself and its possible successors."""
    if policy is not None and policy.ndim == 1:
        found, taken = mdp.storage.restrict(policy).highest(keys)[0], ~mdp.terminal[:, None]
    else:
        found, taken = mdp.storage.highest(keys)[0], mdp.live & taken_pairs(mdp, policy)
    return jnp.maximum(keys, jnp.where(taken, found, keys[:, None]).max(1))


def can_reach(mdp: MDP, policy: Array | None, targets: Array) -> Array:
    """The states from which a policy may reach a target. Without one, those from which any policy may."""
    mdp, policy = lax.stop_gradient((mdp, policy))
    chain = None if policy is None else chain_of(mdp, policy).support()

    def extend(reached: Array) -> Array:
        if chain is None:
            return reached | entering(mdp, reached).any(1)
        return reached | (chain.expect(reached.astype(mdp.dtype)) > 0)

    if mdp.num_states <= _SHALLOW_STATES:
        return settle(extend, targets)

    def leap(reached: Array) -> Array:
        """Follows each state's furthest moves, up and down, by pointer doubling. That crosses a long chain at once."""
        states = jnp.arange(mdp.num_states, dtype=jnp.int32)
        jumps = jnp.abs(lax.map(functools.partial(_furthest, mdp, policy), jnp.stack([states, -states])))

        def double(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            reached, jumps = carry
            return reached | take(reached, jumps).any(0), jax.vmap(take)(jumps, jumps)

        return lax.fori_loop(0, mdp.num_states.bit_length(), double, (reached, jumps))[0]

    def search(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        reached, is_deep = settle_within(extend, carry[0], _SWEEPS_BETWEEN_LEAPS)
        return when(is_deep, leap, reached), is_deep

    return lax.while_loop(lambda carry: carry[1], search, (targets, jnp.bool_(True)))[0]


def recurrent_state(mdp: MDP, policy: Array) -> Array:
    """A state in one of the closed classes of a policy that never ends. Terminal states are passed over."""
    mdp, policy = lax.stop_gradient((mdp, policy))
    # Label each state with the highest that it can reach. The lowest label is a recurrent state.
    states = jnp.arange(mdp.num_states, dtype=jnp.int32)
    labels = settle(lambda labels: take(labels, _furthest(mdp, policy, labels)), states)
    return jnp.where(mdp.terminal, states[-1], labels).min()


def can_end(mdp: MDP, policy: Array | None) -> Array:
    """The states from which a policy, or without one any policy, may end. A discount below 1 counts as an end."""
    leaks = ending_pairs(mdp)
    taken = leaks.any(1) if policy is None else average(mdp, policy, leaks.astype(mdp.dtype)) > 0
    return can_reach(mdp, policy, taken)


def ending_pairs(mdp: MDP) -> Array:
    """The allowed pairs of terminal states, and those with a discount below 1."""
    return mdp.allowed & (mdp.terminal[:, None] | (mdp.complements > 0))


def ending_policy(mdp: MDP, preferred: Array) -> tuple[Array, Array]:
    """A policy that ends for certain if every state can end, and the states that can.

    It walks back from the terminal states, along the `preferred` pairs for as long as they lead anywhere.
    """

    def extend(carry: Any) -> Any:
        distance, leads_on, count, _ = carry
        enters = entering(mdp, distance < count) & (distance == unreached)[:, None]
        enters = jnp.where((enters & preferred).any(), enters & preferred, enters)
        return jnp.where(enters.any(1), count, distance), leads_on | enters, count + 1, enters.any()

    unreached = jnp.int32(mdp.num_states)
    ended = ending_pairs(mdp)
    ended = jnp.where((ended & preferred).any(1, keepdims=True), ended & preferred, ended)
    start = jnp.where(ended.any(1), 0, unreached), ended, jnp.int32(1), jnp.bool_(True)
    distance, leads_on, _, _ = lax.while_loop(lambda carry: carry[3], extend, start)
    # Of the actions that may lead on, the one that risks the least setback keeps episodes short.
    setback = jnp.where(leads_on, expect(mdp, distance.astype(mdp.dtype)), jnp.inf)
    return lax.argmin(setback, 1, jnp.int32), distance < unreached


def undiscounted(mdp: MDP) -> bool | None:
    """Whether a discount reaches 1. None if it is traced and the model may end, so that both need code."""
    numbers = mdp.discount, mdp.discount_remainder
    if mdp.discount_varies:
        if is_abstract((numbers, mdp.allowed, mdp.terminal)):
            return None
        known = [lax.stop_gradient(x) if is_traced(x) else x for x in numbers]
        discount, remainder, allowed, terminal = jax.device_get((*known, mdp.allowed, mdp.terminal))
        reaches = ((1 - discount) - remainder <= 0).reshape(len(terminal), -1)
        return bool((reaches & allowed & ~terminal[:, None]).any())
    if is_traced(numbers):
        numbers = lax.stop_gradient(numbers)
    return None if is_traced(numbers) and mdp.episodic else is_one(*numbers)


def with_loops_ended(mdp: MDP) -> MDP:
    """At a discount of 1, a state that only loops on itself for no reward counts as terminal."""
    if mdp.storage.form == "simulator":
        return mdp
    frozen = lax.stop_gradient(mdp)

    def add_loops(terminal: Array) -> Array:
        states = jnp.arange(mdp.num_states, dtype=jnp.int32)
        (moves,) = frozen.storage.support().expect_terms(Partial(_differs, frozen.rewards[0, 0]), states)
        return terminal | (idle & ((moves == 0) | ~mdp.allowed).all(1))

    idle = ~mdp.terminal & (frozen.rewards == 0).all(1) & (frozen.cancellation == 0)
    terminal = when((frozen.complement == 0) & idle.any(), add_loops, mdp.terminal)
    return dataclasses.replace(mdp, terminal=terminal, episodic=True)


def _differs(like: Array, successors: Array, states: Array) -> tuple[Array]:
    return ((successors != states).astype(like.dtype),)


@compiled
def _ends(mdp: MDP) -> dict[str, Any]:
    return {
        "terminal": with_loops_ended(mdp).terminal,
        "start": mdp.initial if mdp.start is None else mdp.start,
    }


def with_ends(mdp: MDP) -> MDP:
    """`with_loops_ended` outside `jit`. It leaves the discount concrete, and a discounted model as it is."""
    return mdp if undiscounted(mdp) is False else dataclasses.replace(mdp, episodic=True, **_ends(mdp))
