"""The linear system behind policy evaluation and every derivative.

`v = b + discount * P v` is badly conditioned in one direction only, the constant one. So without terminal
states the solvers work on `z = b + discount * (P z - z[-1])`, whose speed and accuracy depend on how well the
chain mixes and not on the discount. Then `v = z + discount * z[-1] / (1 - discount)`.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxmdp.arrays import magnitude
from jaxmdp.models.mdp import MDP, Chain
from jaxmdp.pytrees import pytree, static

MOST_SKIPPED = 1e-4


def floats_freely(mdp: MDP) -> Array | bool:
    """Whether adding a constant to the values adds a constant to their backup. A terminal state pins them."""
    return ~mdp.terminal.any() if mdp.episodic else True


@pytree
class System:
    """`z = b + apply(z)`, or its transpose."""

    chain: Chain
    discount: Array
    deflated: Array | bool
    transposed: bool = static(default=False)
    # Staying put half the time halves `z - apply(z)`, and lets sweeps converge on a periodic chain.
    lazy: bool = static(default=False)

    @classmethod
    def of(cls, mdp: MDP, policy: Array) -> "System":
        return cls(mdp.follow(policy), mdp.discount, floats_freely(mdp))

    @property
    def transpose(self) -> "System":
        return dataclasses.replace(self, transposed=not self.transposed)

    def drift(self, z: Array) -> Array:
        """What `apply` leaves out of each step. Over 1 - discount, it turns a solution into values."""
        return jnp.where(self.deflated, self.discount * z[-1], 0)

    def apply(self, z: Array) -> Array:
        if self.transposed:
            moved = (self.discount * self.chain.spread(z)).at[-1].add(-self.drift(z.sum(keepdims=True)))
        else:
            moved = self.discount * self.chain.expect(z) - self.drift(z)
        return (z + moved) / 2 if self.lazy else moved

    def coarsened(self, mass: Array | float) -> "System":
        return dataclasses.replace(self, chain=Chain(self.chain.storage.coarsened(mass), self.chain.weights))

    @property
    def rough(self) -> "System":
        """Close enough to steer by: it may skip a hundredth of the probability that the discount takes."""
        return self.coarsened(jnp.minimum((1 - self.discount) / 100, MOST_SKIPPED))

    def size(self, z: Array) -> Array:
        """The norm that a step of the chain cannot increase."""
        return jnp.abs(z).sum() if self.transposed else magnitude(z)

    def matrix(self) -> Array:
        """The matrix of `z - apply(z)`."""
        transitions = self.chain.matrix()
        last_column = self.deflated & (jnp.arange(len(transitions)) == len(transitions) - 1)
        matrix = jnp.eye(len(transitions), dtype=transitions.dtype) - self.discount * (
            transitions - last_column
        )
        return (matrix.T if self.transposed else matrix) / (2 if self.lazy else 1)
