"""The linear system behind policy evaluation and every derivative.

`v = b + discount * P v` is badly conditioned in the constant direction. So where no terminal state pins the
values, the solvers can work on the deflated system `z = b + discount * (P z - z[anchor])`, whose speed and accuracy
depend on how well the chain mixes and not on the discount. Then `v = z + discount * z[anchor] / (1 - discount)`.
Deflation passes each state's rounding to all the others, so values of very different sizes go without it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.indexing import take
from jaxmdp._core.pytrees import pytree, static
from jaxmdp._core.reductions import magnitude
from jaxmdp.models.chain import Chain, average, chain_of
from jaxmdp.models.mdp import MDP

T = TypeVar("T")

# The most probability that a sweep or a backup may leave out.
MOST_SKIPPED = 1e-4


@pytree
class System:
    """`z = b + apply(z)`, or its transpose."""

    chain: Chain
    discount: Array  # 1 if it varies, because the chain's weights then hold it
    complement: Array  # 1 - the largest discount, to full precision
    deflated: Array | bool
    anchor: Array | None = None  # by default the last state
    complements: Array | None = None  # [S], if the discount varies
    transposed: bool = static(default=False)
    # Staying put half the time halves `z - apply(z)`, and lets sweeps converge on a periodic chain.
    lazy: bool = static(default=False)
    # Whether a factorisation must stay accurate where states are left only rarely. None if it never must.
    careful: Array | None = None
    # Whether a careful system may be deflated, which takes a second factorisation.
    has_gain: bool = static(default=False)
    # Whether a solve that would factorise a band stops instead. That saves compiling the factorisation.
    skips_band: bool = static(default=False)

    @classmethod
    def of(cls, mdp: MDP, policy: Array, deflated: Array | bool) -> "System":
        if not mdp.discount_varies:
            return cls(chain_of(mdp, policy), mdp.discount, mdp.complement, deflated, mdp.anchor)
        chain, complements = chain_of(mdp, policy, mdp.discounts), average(mdp, policy, mdp.complements)
        return cls(chain, jnp.ones((), mdp.dtype), mdp.complement, False, None, complements)

    def damped(self, exit_chance: Array) -> "System":
        """With a further chance to leave in each step, which makes the system regular even if the chain never ends."""
        return dataclasses.replace(
            self,
            discount=self.discount * (1 - exit_chance),
            complement=self.complement + exit_chance,
            complements=None if self.complements is None else self.complements + exit_chance,
        )

    @property
    def exits(self) -> Array:
        """The chance of leaving the system, in each state that is not terminal."""
        return self.complement if self.complements is None else self.complements

    @property
    def transpose(self) -> "System":
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def anchor_state(self) -> Array | int:
        return -1 if self.anchor is None else self.anchor

    def drift(self, z: Array) -> Array:
        """What `apply` leaves out of each step. Over 1 - discount, it turns a solution into values."""
        if self.deflated is False:
            return jnp.zeros((), z.dtype)
        return jnp.where(self.deflated, self.discount, 0) * (
            z[-1] if self.anchor is None else take(z, self.anchor)
        )

    def apply(self, z: Array, deflation_sign: int = -1) -> Array:
        """With a `deflation_sign` of 1 and `abs(z)`, it adds up the sizes of the terms instead."""
        if self.transposed:
            drift = deflation_sign * jnp.where(self.deflated, self.discount * z.sum(), 0)
            moved = (self.discount * self.chain.spread(z)).at[self.anchor_state].add(drift)
        else:
            moved = self.discount * self.chain.expect(z) + deflation_sign * self.drift(z)
        return (z + moved) / 2 if self.lazy else moved

    def skipping(self, mass: Array | float) -> "System":
        return dataclasses.replace(self, chain=Chain(self.chain.storage.skipping(mass), self.chain.weights))

    @property
    def rough(self) -> "System":
        """Close enough to steer by: it may skip a hundredth of the probability that the discount takes."""
        return self.skipping(jnp.minimum(self.complement / 100, MOST_SKIPPED))

    def on_shortest(self, function: Callable[["System"], T]) -> T:
        """`function` of this system, on the shortest form of the chain that will do."""
        index, storages = self.chain.storage.shortened()
        systems = (dataclasses.replace(self, chain=Chain(x, self.chain.weights)) for x in storages)
        return lax.switch(index, [functools.partial(function, system) for system in systems])

    def size(self, z: Array) -> Array:
        """The norm that a step of the chain cannot increase."""
        return jnp.abs(z).sum() if self.transposed else magnitude(z)


class Attempt(NamedTuple):
    """An approximate solution, the residual that it leaves, and the work that it took."""

    solution: Array
    residual: Array
    sweeps: Array
    factorised: Array | bool = False

    def finished(self, correction: Array) -> "Attempt":
        return Attempt(self.solution + correction, jnp.zeros_like(correction), self.sweeps + 1, True)


class Goal(NamedTuple):
    """When an iterative solve may stop."""

    residual: Array | float
    max_sweeps: Array | int
    # From this many sweeps on, the looser residual will do.
    patience: Array | int = 0
    loose_residual: Array | float = 0.0
    # Whether sweeps have proved slow on a system like this one.
    is_slow: Array | bool = False

    def is_met(self, system: System, attempt: Attempt) -> Array:
        loose = jnp.where(attempt.sweeps >= self.patience, self.loose_residual, 0)
        # Written so that NaN counts as met, and stops the loop.
        return ~(system.size(attempt.residual) > jnp.maximum(self.residual, loose))

    def is_open(self, system: System, attempt: Attempt) -> Array:
        return ~self.is_met(system, attempt) & (attempt.sweeps < self.max_sweeps)

    def within(self, sweeps: Array | int) -> "Goal":
        return self._replace(max_sweeps=jnp.minimum(self.max_sweeps, sweeps))
