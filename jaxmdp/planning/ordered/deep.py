"""Telling a deep model from one that sweeps serve well, and listing its graph."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.compiling import compiled
from jaxmdp._core.hardware import on_cpu
from jaxmdp._core.tracing import is_traced
from jaxmdp.models.ends import Kinds, Swept, pair_kinds
from jaxmdp.models.graph import settle_within
from jaxmdp.models.listing import Listing, as_table
from jaxmdp.models.mdp import MDP, with_storage
from jaxmdp.planning.engine.choice import as_probabilities

# Up to this size, a compiled solve is over before the host has listed the graph.
_SMALL = 3000
# A model is deep if a search backwards from a few of its states is still going after this many sweeps.
_DEPTH, _SEEDS = 16, 4
# At a discount this far below 1, news fades before it has travelled far.
_SHORT_SIGHTED = 0.02


class Deep(NamedTuple):
    """A concrete model, with its graph and the kinds of its pairs on the host."""

    mdp: MDP
    policy: Array | None
    graph: Listing
    kinds: Kinds


def if_deep(mdp: MDP, policy: Array | None, undiscounted: bool) -> Deep | None:
    """None unless the model is large, deep, sound, on a CPU, and can list its outcomes. Its numbers must be known."""
    if mdp.num_states <= _SMALL or not on_cpu() or not (undiscounted or mdp.episodic):
        return None
    if is_traced((mdp, policy)):
        mdp, policy = lax.stop_gradient((mdp, policy))
    if not undiscounted and 1 - np.max(mdp.discount) > _SHORT_SIGHTED:
        return None
    storage = as_table(mdp.storage)
    if storage is None:
        return None
    mdp = with_storage(mdp, storage)
    is_deep, factors, kinds = _survey(mdp, policy, _DEPTH)
    if not is_deep:
        return None
    graph = Listing.of(storage, np.asarray(factors), policy is not None)
    return Deep(mdp, policy, graph, Kinds(*map(np.asarray, kinds)))


@compiled
def _survey(mdp: MDP, policy: Array | None, depth: Array) -> tuple[Array, Array, Kinds]:
    graph, kinds = Swept(mdp, policy), pair_kinds(mdp, policy)
    # The ends would be poor seeds: a risk of failure in each step puts every state next to one.
    live = mdp.live.any(1)
    counts = jnp.cumsum(live, dtype=jnp.int32)
    spacing = counts[-1] // _SEEDS + 1
    seeds = live & (counts % spacing == spacing // 2)

    is_deep = settle_within(lambda reached: reached | graph.entering(reached).any(1), seeds, depth)[1]
    factors = jnp.where(mdp.live, mdp.discounts * (1 if policy is None else as_probabilities(mdp, policy)), 0)
    return is_deep & live.any() & mdp.valid & (mdp.complements >= 0).all(), factors, kinds
