"""The one loop: a method corrects the values, and a backup measures how far they still are from the solution."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import when
from jaxmdp._core.floats import unit_roundoff
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.linear.choose import Evaluation
from jaxmdp.planning.linear.system import System

_MAX_DEFAULT_ITERATIONS = 10**7


class Iterate(NamedTuple):
    """Values, and what one backup of them shows. The last fields come from the compensated backup alone."""

    values: Array
    q: Array  # [S, A], right up to a constant in each state
    backed_up: Array  # what the choice makes of `q`
    gain: Array  # the part of the residual that all states share
    residual: Array  # the rest, which a method works on
    spread: Array  # its size
    target: Array  # the spread that is small enough
    rounding: Array  # bounds the error of `backed_up`, overall or in each state
    stopped: Array  # whether going on is useless
    policy: Any = None  # if the backup keeps it
    cautious: Any = False  # set by the loop: whether shortcuts have failed, and must stop
    remainder: Any = None  # what rounding took from `values`
    errors: Any = None  # [S, A]: bounds the error of `q`
    same_policy: Any = False  # as the iterate before
    setbacks: Any = None  # steps that kept this policy and gained too little
    reluctance: Any = None  # [S]: how many tolerances an action must gain to be taken
    fault: Any = None  # a `Status`
    pending: Any = None  # whether the values still wait for their first backup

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


class Progress(NamedTuple):
    iterate: Iterate
    iterations: Array
    memory: Any  # the method's own
    best_spread: Array
    idle: Array  # the steps since `best_spread` fell


class Method(Protocol):
    """Hashable, because it is a static argument."""

    @property
    def evaluation(self) -> Evaluation:
        """How linear systems are solved, those of the derivatives too."""

    def init(self, mdp: MDP) -> Any:
        """The first memory."""

    def step(self, backup: Backup, progress: Progress, limit: Array) -> tuple[Array, Array | int, Any]:
        """A correction, the iterations that it counts as, and the next memory. It never passes `limit` in all."""


def run(backup: Backup, method: Method, first: Iterate, done: Array | int, limit: Array) -> Progress:
    """Iterates from `first`, which counts as `done` iterations.

    Rough evaluations can cycle, so when they stop gaining, strict policy iteration takes over for good. If that
    stops gaining too, rounding is to blame.
    """
    # Good news travels one state an iteration, so a large model may rightly go long without a gain.
    mdp = backup.mdp
    patience, endurance = 8 + mdp.num_states // 32, min(200 + 4 * mdp.num_states, _MAX_DEFAULT_ITERATIONS)

    def goes_on(progress: Progress) -> Array:
        iterate = progress.iterate
        open_ = (
            ~iterate.settled & ~iterate.stopped & jnp.isfinite(iterate.spread) & (progress.iterations < limit)
        )
        return open_ if iterate.pending is None else open_ | iterate.pending

    def step(progress: Progress) -> Progress:
        iterate = progress.iterate

        def correct(_: Any) -> tuple[Array, Array, Any]:
            correction, iterations, memory = method.step(backup, progress, limit)
            return correction, progress.iterations + iterations, memory

        unchanged = jnp.zeros_like(iterate.values), progress.iterations, progress.memory
        correction, iterations, memory = when(iterate.pending is None or ~iterate.pending, correct, unchanged)
        new = backup.after(iterate, correction)
        gained = new.spread < progress.best_spread * (1 - mdp.complement / 2)
        best, idle = (
            jnp.where(gained, new.spread, progress.best_spread),
            jnp.where(gained, 0, progress.idle + 1),
        )
        new = new._replace(
            cautious=iterate.cautious | (idle > patience), stopped=new.stopped | (idle > endurance)
        )
        return Progress(new, iterations, memory, best, idle)

    start = Progress(first, jnp.int32(done), method.init(mdp), jnp.full((), jnp.inf, mdp.dtype), jnp.int32(0))
    with jax.named_scope("jaxmdp.iterations"):
        return lax.while_loop(goes_on, step, start)


def default_max_iterations(mdp: MDP) -> Array:
    """Twice what value iteration needs, at its worst, to reach the rounding level."""
    needed = -jnp.log(unit_roundoff(mdp.dtype) * mdp.complement) / mdp.complement
    return jnp.minimum(100 + 2 * needed, _MAX_DEFAULT_ITERATIONS).astype(jnp.int32)
