"""Where an episode stops earning at a discount of 1: in a closed class that earns nothing, or in a dead end."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.compiling import compiled
from jaxmdp._core.tracing import is_traced
from jaxmdp.models.graph import can_end, ending_pairs, settle, taken_pairs, with_loops_ended
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import entering, prepare_for_planning, reward_error

# Flags for states `[S]` or pairs `[S, A]`, in the arrays that the graph works on.
Mask = Any


class Graph(Protocol):
    """The possible moves. Under a policy, each state has one pair, which makes all the policy's moves."""

    def having(self, pairs: Mask) -> Mask:
        """The states that have one of these pairs."""

    def entering(self, states: Mask) -> Mask:
        """The pairs that may move to one of these states."""

    def reaching(self, pairs: Mask, targets: Mask) -> Mask:
        """The states from which these pairs may lead to a target."""

    def staying(self, pairs: Mask) -> Mask:
        """Those of the pairs that lead only to states which have one too, and so on for ever."""

    def closed(self, pairs: Mask, exits: Mask) -> Mask:
        """The states of the classes that these pairs never leave, and that hold none of the `exits`."""

    def settle(self, update: Callable[[Mask], Mask], start: Mask) -> Mask:
        """Repeats `update` until it changes nothing."""


def pairs_entering(mdp: MDP, states: Array) -> Array:
    """What follows a discount of 0 does not count."""
    return entering(mdp, states) & (mdp.discounts > 0)


@dataclasses.dataclass(frozen=True)
class Swept:
    """The `Graph` of any model, traced or not. A search takes a sweep for each step of its depth."""

    mdp: MDP
    policy: Array | None

    def having(self, pairs: Array) -> Array:
        return pairs.any(1)

    def entering(self, states: Array) -> Array:
        pairs = pairs_entering(self.mdp, states) & taken_pairs(self.mdp, self.policy)
        return pairs if self.policy is None else pairs.any(1, keepdims=True)

    def reaching(self, pairs: Array, targets: Array) -> Array:
        return settle(lambda reached: reached | (pairs & self.entering(reached)).any(1), targets)

    def staying(self, pairs: Array) -> Array:
        return settle(lambda pairs: pairs & ~self.entering(~pairs.any(1)), pairs)

    def closed(self, pairs: Array, exits: Array) -> Array:
        mdp = self.mdp
        moves = pairs & taken_pairs(mdp, self.policy) & mdp.live
        states = jnp.arange(mdp.num_states, dtype=jnp.int32)

        def highest_in_reach(labels: Array) -> Array:
            return settle(
                lambda x: jnp.maximum(x, jnp.where(moves, mdp.storage.highest(x)[0], x[:, None]).max(1)),
                labels,
            )

        # Label each state with the highest that it can reach, and then with the lowest label that it can reach. Only
        # the highest state of a closed class gets its own number back.
        labels = lax.fori_loop(0, 2, lambda _, x: -highest_in_reach(x), jnp.where(exits, len(states), states))

        def onwards(reached: Array) -> Array:
            mass = (moves & reached[:, None]).astype(mdp.dtype)
            return reached | (mdp.storage.support().spread(mass, mass[:, 0]) > 0)

        return settle(onwards, labels == states)

    def settle(self, update: Callable[[Array], Array], start: Array) -> Array:
        return settle(update, start)


class Kinds(NamedTuple):
    """Flags for the pairs of a `Graph`."""

    allowed: Mask
    ending: Mask
    free: Mask  # it earns exactly nothing
    gaining: Mask  # it may earn something, or raise what follows


def pair_kinds(mdp: MDP, policy: Array | None) -> Kinds:
    taken, doubt = taken_pairs(mdp, policy), reward_error(mdp)[:, None]
    paid, gaining = (mdp.rewards != 0) | (doubt > 0), (mdp.rewards + doubt > 0) | (mdp.complements < 0)
    tables = [taken & x for x in (taken, ending_pairs(mdp), paid, gaining)]
    allowed, ending, paid, gaining = (x if policy is None else x.any(1, keepdims=True) for x in tables)
    return Kinds(allowed, ending, allowed & ~paid, gaining)


class Ends(NamedTuple):
    idle: Mask  # [S]: states of closed classes that can stay there for nothing
    dead: Mask  # [S]: states from which every policy risks a cost for ever
    kept: Mask  # the pairs that avoid the dead states, and in the idle ones those that stay for nothing
    gains: Mask  # [S]: dead or closed states to which a positive reward can recur. With one, the rest is void


def find_ends(graph: Graph, kinds: Kinds) -> Ends:
    def surely_taking(goals: Mask, pairs: Mask) -> Mask:
        """Those of the pairs with which a policy takes a goal for certain, again and again if it does not end."""
        return graph.settle(
            lambda pairs: graph.staying(pairs & graph.reaching(pairs, graph.having(pairs & goals))[:, None]),
            pairs,
        )

    waiting = graph.staying(kinds.free)
    safe = surely_taking(kinds.ending | waiting, kinds.allowed)
    # A dead state has no safe pair, so it is a class by itself.
    closed = graph.closed(safe, graph.having(safe & kinds.ending))
    idle = closed & graph.having(waiting)
    gains = graph.having(kinds.gaining & surely_taking(kinds.gaining, kinds.allowed & closed[:, None]))
    return Ends(idle, ~graph.having(safe), safe & (waiting | ~idle[:, None]), gains)


@functools.partial(compiled, static_argnums=2)
def swept_ends(mdp: MDP, policy: Array | None, must_end: bool) -> Ends:
    """Without `must_end`, only a state that has no action starts a dead end. A model with none costs little."""
    mdp, policy = lax.stop_gradient((mdp, policy))
    mdp = with_loops_ended(prepare_for_planning(mdp)) if must_end else mdp
    graph, kinds, nowhere = Swept(mdp, policy), pair_kinds(mdp, policy), jnp.zeros(mdp.num_states, bool)
    plain = Ends(nowhere, nowhere, kinds.allowed, nowhere)
    if must_end:
        return when(
            ~can_end(mdp, policy).all() | ~mdp.allowed.any(1).all(), lambda _: find_ends(graph, kinds), plain
        )
    kept = when(~mdp.allowed.any(1).all(), graph.staying, kinds.allowed)
    return plain._replace(dead=~graph.having(kept), kept=kept)


def may_lack_actions(mdp: MDP) -> bool:
    return is_traced(mdp.allowed) or not np.asarray(mdp.allowed).any(-1).all()


def are_starts(mdp: MDP) -> Array | bool:
    """Without `initial`, every state is one."""
    return mdp.start is None or mdp.initial > 0


def dead_starts(mdp: MDP, ends: Ends) -> Array:
    return ends.dead & are_starts(mdp)
