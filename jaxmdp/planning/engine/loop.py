"""The one loop: a backup measures how far the values are from the solution, and a step corrects them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.floats import unit_roundoff
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.linear.system import System

_MAX_DEFAULT_ITERATIONS = 10**7


class Iterate(NamedTuple):
    """Values, and what one backup of them shows."""

    values: Array
    q: Any  # [S, A], right up to a constant in each state. The loop never reads it, so XLA drops it if unwanted
    policy: Any  # to evaluate next, unless the choice has its own
    backed_up: Array  # what the choice makes of `q`
    gain: Array  # the part of the residual that all states share
    residual: Array  # the rest, which a step works on
    spread: Array  # its size
    target: Array  # the spread that is small enough
    rounding: Array  # bounds the error of a plain backup
    stopped: Array  # whether going on is useless
    same_policy: Array  # as the iterate before
    cautious: Array  # whether rough evaluations have stopped helping
    pending: Array  # whether the values still wait for their first backup
    fine: Any = None  # what the compensated backup keeps besides

    @classmethod
    def start(cls, mdp: MDP, choice: Choice, values: Array) -> "Iterate":
        """A placeholder, which the loop backs up before its first step. So the backup is compiled only once."""
        zero, zeros, no = jnp.zeros((), mdp.dtype), jnp.zeros_like(values), jnp.bool_(False)
        table, policy = jnp.zeros(mdp.allowed.shape, mdp.dtype), None
        if choice.policy is None:
            policy = jnp.zeros(mdp.num_states, jnp.int32) if choice.is_greedy else table
        return cls(values, table, policy, zeros, zero, zeros, zero + jnp.inf, zero, zero, no, no, no, ~no)

    @property
    def settled(self) -> Array:
        return self.spread <= self.target


class Backup(Protocol):
    @property
    def mdp(self) -> MDP: ...

    @property
    def choice(self) -> Choice: ...

    def system(self, iterate: Iterate) -> System:
        """The linear system of the iterate's policy."""

    def after(self, iterate: Iterate, correction: Array) -> Iterate:
        """The next iterate. Where the values are unpinned, a correction need be right only up to a constant."""


class Tally(NamedTuple):
    """What the steps keep."""

    iterations: Array
    last_spread: Array
    is_slow: Array  # whether sweeps have given way to a factorisation
    history: Array | None


class Patience(NamedTuple):
    """The loop stops after `steps` in which the spread has not fallen by the share `gain`."""

    gain: Any
    steps: Any
    stops_if_slow: bool = False  # whether it also stops once sweeps have proved slow

    @classmethod
    def of(cls, mdp: MDP) -> "Patience":
        """A backup moves information by one state, so a large model may rightly go long without a gain."""
        return cls(mdp.complement / 2, min(200 + 4 * mdp.num_states, _MAX_DEFAULT_ITERATIONS))


# A correction and the next tally, whose iterations never pass the limit that it is given.
Step = Callable[[Backup, Iterate, Tally, Array], tuple[Array, Tally]]


def run(
    backup: Backup, step: Step, first: Iterate, tally: Tally, limit: Array, patience: Patience
) -> tuple[Iterate, Tally]:
    """Rough evaluations can cycle, so when they stop gaining, strict policy iteration takes over for good."""

    def goes_on(carry: tuple[Iterate, Tally, Array, Array]) -> Array:
        iterate, tally = carry[:2]
        is_open = ~iterate.settled & ~iterate.stopped & jnp.isfinite(iterate.spread)
        is_open = is_open & ~tally.is_slow if patience.stops_if_slow else is_open
        return iterate.pending | (is_open & (tally.iterations < limit))

    def advance(carry: tuple[Iterate, Tally, Array, Array]) -> tuple[Iterate, Tally, Array, Array]:
        old, tally, best, idle = carry
        unchanged = jnp.zeros_like(old.values), tally
        correction, tally = when(~old.pending, lambda _: step(backup, old, tally, limit), unchanged)
        new = backup.after(old, correction)
        gained = new.spread < best * (1 - patience.gain)
        best, idle = lax.select(gained, new.spread, best), lax.select(gained, jnp.int32(0), idle + 1)
        new = new._replace(
            cautious=old.cautious | (idle > 8 + backup.mdp.num_states // 32),
            stopped=new.stopped | (idle > patience.steps),
            pending=jnp.bool_(False),
        )
        return new, tally, best, idle

    with jax.named_scope("jaxmdp.iterations"):
        return lax.while_loop(goes_on, advance, (first, tally, tally.last_spread, jnp.int32(0)))[:2]


def new_tally(mdp: MDP, iterations: Any, history: int = 0, is_slow: Any = False) -> Tally:
    rows = jnp.full((history, mdp.num_states), jnp.nan, mdp.dtype) if history else None
    return Tally(jnp.int32(iterations), jnp.full((), jnp.inf, mdp.dtype), jnp.bool_(is_slow), rows)


def default_max_iterations(mdp: MDP) -> Array:
    """Twice what value iteration needs, at its worst, to reach the rounding level."""
    complement = mdp.complement
    needed = -jnp.log(unit_roundoff(mdp.dtype) * complement) / complement
    return jnp.minimum(100 + 2 * needed, _MAX_DEFAULT_ITERATIONS).astype(jnp.int32)
