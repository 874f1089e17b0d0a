"""The Markov chain of one policy."""

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxmdp._core.indexing import pick, take
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.reductions import row_sum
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

    def expect(self, values: Array) -> Array:
        return self._average(self.storage.expect(values))

    def expect_change(self, values: Array) -> Array:
        states = jnp.arange(len(values), dtype=jnp.int32)
        return self._average(
            *self.storage.expect_terms(Partial(lambda v, t, s: (take(v, t) - take(v, s),), values), states)
        )

    def _average(self, expected: Array) -> Array:
        return expected[:, 0] if self.weights is None else row_sum(self.weights * expected)

    def spread(self, mass: Array) -> Array:
        """The transpose of `expect`: where the mass in each state is one step later."""
        return self.storage.spread(mass[:, None] * (1 if self.weights is None else self.weights), mass)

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


def chain_of(mdp: MDP, policy: Array) -> Chain:
    """The Markov chain of a checked policy."""
    if policy.ndim == 2:
        return Chain(mdp.storage, jnp.where(mdp.live, policy, 0))
    weights = pick(mdp.live, policy)[:, None].astype(mdp.dtype) if mdp.episodic else None
    return Chain(mdp.storage.restrict(policy), weights)
