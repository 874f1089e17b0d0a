"""The Markov chain of one policy."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxmdp._core.indexing import pick, take
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.reductions import accurate_sum, row_sum
from jaxmdp.models.mdp import MDP
from jaxmdp.models.storage.base import Storage


@pytree
class Chain:
    """The transitions under one policy. A terminal state's row is zero."""

    storage: Storage
    weights: Array | None  # [S, A] of the storage; None for one action of weight 1

    @property
    def num_actions(self) -> int:
        return 1 if self.weights is None else self.weights.shape[1]

    @property
    def width(self) -> int:
        """The outcomes that `expect` reads for each state."""
        return self.num_actions * self.storage.num_outcomes

    def has_ended(self, num_states: int) -> Array:
        """The states whose rows are zero."""
        return jnp.zeros(num_states, bool) if self.weights is None else ~self.weights.any(1)

    def expect(self, values: Array) -> Array:
        return self._average(self.storage.expect(values))

    def expect_term(self, term: Callable[[Array, Array, Array], Array], values: Array) -> Array:
        """The expectation of `term(values, successors, states)`, which is a difference or a distance."""
        states = jnp.arange(len(values), dtype=jnp.int32)
        return self._average(*self.storage.expect_terms(Partial(lambda *xs: (term(*xs),), values), states))

    def expect_change(self, values: Array) -> Array:
        return self.expect_term(lambda v, successors, states: take(v, successors) - take(v, states), values)

    def _average(self, expected: Array) -> Array:
        return expected[:, 0] if self.weights is None else row_sum(self.weights * expected)

    def spread(self, mass: Array) -> Array:
        """The transpose of `expect`: where the mass in each state is one step later."""
        return self.storage.spread(mass[:, None] * (1 if self.weights is None else self.weights), mass)

    def support(self) -> "Chain":
        """As `Storage.support`."""
        return Chain(self.storage.support(), None if self.weights is None else jnp.sign(self.weights))

    def jumps(self) -> tuple[Array, Array]:
        """In a chain of width 1, each state's successor and its weight."""
        successors, chances = self.storage.map_rows(
            lambda successors, chances, _: (successors[..., 0], chances[..., 0])
        )
        return successors[:, 0], (chances if self.weights is None else chances * self.weights)[:, 0]

    def matrix(self) -> Array:
        if self.weights is None:
            return self.storage.matrix()[:, 0]
        return self.storage.mixture(self.weights)


def chain_of(mdp: MDP, policy: Array, factors: Array | None = None) -> Chain:
    """The Markov chain of a checked policy. `factors` scale the rows, and are 0 in those that do not count."""
    if policy.ndim == 2:
        return Chain(mdp.storage, jnp.where(mdp.live, policy if factors is None else policy * factors, 0))
    weights = (~mdp.terminal).astype(mdp.dtype) if mdp.episodic else None
    weights = weights if factors is None else average(mdp, policy, factors)
    return Chain(mdp.storage.restrict(policy), None if weights is None else weights[:, None])


def average(mdp: MDP, policy: Array, table: Array) -> Array:
    """Each state's entry under a policy, of a table that broadcasts to `[S, A]`."""
    table = jnp.broadcast_to(table, mdp.allowed.shape)
    if policy.ndim == 1:
        return pick(table, policy)
    return accurate_sum(policy * jnp.where(mdp.allowed, table, 0))
