"""The long-run reward for each step.

Every state's best gain lies between the least and the greatest entry of `Tv - v`, whatever `v` is. Each
iteration corrects `v` by solving a discounted model whose rewards are the advantages under `v`. That is an
implicit step of value iteration, so it converges on periodic models, and no policy makes it singular.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp._core.batching import when
from jaxmdp._core.floats import unit_roundoff
from jaxmdp._core.reductions import magnitude
from jaxmdp._core.xla import maxima
from jaxmdp.models.chain import average
from jaxmdp.models.graph import can_reach
from jaxmdp.models.mdp import MDP
from jaxmdp.models.operators import reward_error, with_complement, with_rewards
from jaxmdp.planning.engine.centred import ROUND_UP, Centred
from jaxmdp.planning.engine.certificate import Setup, solve_and_certify
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.compensated import Criterion
from jaxmdp.planning.engine.controls import Controls
from jaxmdp.planning.engine.loop import Backup, Iterate, Progress, run
from jaxmdp.planning.engine.methods import PolicyStep, shaped_rewards
from jaxmdp.planning.engine.outcome import LOOSE_BOUND, Outcome, decide, first_of, judge
from jaxmdp.planning.linear import gth
from jaxmdp.planning.linear.direct import SOMETIMES_DIRECT
from jaxmdp.planning.linear.system import System, is_unpinned
from jaxmdp.planning.solution import Status

_DEFAULT_ITERATIONS, _INNER_ITERATIONS = 1000, 10_000
# One minus the discount of the first correction. It falls tenfold after each that gains too little.
_FIRST_COMPLEMENT = 1e-4
# A correction is solved until it leaves this share of the spread.
_INNER_REDUCTION = 1e-4
# Not a fault by itself, but the cause if the solve then stalls.
_GAINS_MAY_DIFFER = -1


class _Average(Criterion):
    has_gain = True
    reduction = 1.0

    def fault(self, mdp: MDP, choice: Choice, old: Iterate, new: Iterate) -> Array:
        def look_for_classes(fault: Array) -> Array:
            doubt = new.rounding + reward_error(mdp)
            least, most = new.backed_up - doubt, new.backed_up + doubt
            above, below = maxima(least, -most)
            high, low = least > above / 2 - below / 2, most < above / 2 - below / 2

            def gains_differ(exits_up: Array, exits_down: Array) -> Array:
                """Whether some states can never leave the low residuals, while the policy stays among the high."""
                escapes, falls = (
                    can_reach(mdp, choice.policy, exits_up),
                    can_reach(mdp, new.policy, exits_down),
                )
                return (low & ~escapes).any() & (high & ~falls).any()

            # The second test passes over the states whose rounding hides which side they are on.
            certain, likely = jax.vmap(gains_differ)(jnp.stack([~low, high]), jnp.stack([~high, low]))
            return first_of((certain, Status.GAINS_DIFFER), (likely, _GAINS_MAY_DIFFER), (True, fault))

        return when(~old.pending & (new.spread > old.spread / 10), look_for_classes, old.fault)


@dataclasses.dataclass(frozen=True)
class ImplicitStep:
    """Its memory is the last spread, and one minus the discount of the last correction."""

    evaluation = None

    def init(self, mdp: MDP) -> tuple[Array, Array]:
        return jnp.full((), jnp.inf, mdp.dtype), jnp.full((), _FIRST_COMPLEMENT, mdp.dtype)

    def step(
        self, backup: Backup, progress: Progress, limit: Array
    ) -> tuple[Array, int, tuple[Array, Array]]:
        mdp, iterate, (last_spread, complement) = backup.mdp, progress.iterate, progress.memory
        roundoff, can_eliminate = unit_roundoff(mdp.dtype), mdp.num_states <= SOMETIMES_DIRECT
        # Any nearer to 1, and a discounted solve would be all rounding. Elimination can go much further.
        least = max(200 * roundoff, 1e-9)
        lower = jnp.maximum(complement / 10, 1e4 * roundoff**2 if can_eliminate else least)
        # Short of elimination a lower one costs nothing, so three digits are asked for.
        wanted = jnp.where(lower < least, 10, 1000).astype(mdp.dtype)
        complement = jnp.where(iterate.spread > last_spread / wanted, lower, complement)
        stuck = can_eliminate and complement < least
        shaped = with_complement(mdp, jnp.maximum(complement, least))
        rewards = shaped_rewards(iterate) if backup.choice.is_greedy else iterate.residual[:, None]
        shaped = with_rewards(shaped, jnp.where(mdp.live, rewards, 0))
        tol = jnp.maximum(iterate.spread * _INNER_REDUCTION, iterate.target / 2) / shaped.complement
        inner = Centred.of(shaped, backup.choice, tol)
        found = run(
            inner,
            PolicyStep(partial=True),
            inner.first(None),
            0,
            jnp.where(stuck, 0, jnp.int32(_INNER_ITERATIONS)),
        )

        def evaluate_exactly(_: Array) -> Array:
            system = System.of(with_complement(mdp, complement), iterate.policy, is_unpinned(mdp))
            return gth.solve(dataclasses.replace(system, complement=complement), iterate.residual)

        correction = when(stuck, evaluate_exactly, found.iterate.backed_up)
        return correction, 1, (iterate.spread, complement)


def search(mdp: MDP, choice: Choice, controls: Controls) -> Outcome:
    tol, roundoff, rewards = controls.tol, unit_roundoff(mdp.dtype), jnp.abs(mdp.rewards)
    # Where nothing is earned, the residual has no rounding to stop at.
    floor = roundoff**2 * jnp.where(rewards > 0, rewards, rewards.max()).min()
    # The bound pays for the residual, and for an action that is nearly as good.
    floor = floor if tol is None else jnp.maximum(floor, tol / 4)

    def worth_tightening(found: Iterate, excess: Array) -> Array:
        return found.settled & (excess.max() > (LOOSE_BOUND * jnp.abs(found.gain) if tol is None else tol))

    first = Setup(controls.start_or_zeros(mdp), None, floor, 0, controls.limit(_DEFAULT_ITERATIONS))
    certified = solve_and_certify(
        mdp, choice, _Average(), ImplicitStep(), first, worth_tightening=worth_tightening
    )
    found, iterations, *_ = certified.progress
    bound = ROUND_UP * jnp.maximum(certified.excess.max(), 0) + roundoff * jnp.abs(found.gain)
    bias = (found.values - found.values[0]) + (found.remainder - found.remainder[0])
    # Rewards that cancel can leave a gain near 0, whose bound is then their rounding.
    cancelled = 10_000 * roundoff * magnitude(average(mdp, found.policy, rewards) + mdp.cancellation)
    size = jnp.maximum(jnp.abs(found.gain), cancelled)
    size = jnp.where(jnp.isfinite(bound), size, jnp.inf)
    status = judge(bound, size, tol, found.settled, found.stopped)
    differ = (found.fault == Status.GAINS_DIFFER) | ((found.fault == _GAINS_MAY_DIFFER) & found.stopped)
    return Outcome(
        values=bias,
        q=found.q - found.gain + bias[:, None],
        offset=found.gain,
        decision=decide(choice, found.q, found.policy),
        bounds=jnp.full_like(bias, bound),
        status=first_of((differ, Status.GAINS_DIFFER), (True, status)),
        iterations=iterations,
        by_state=jnp.bool_(False),
    )
