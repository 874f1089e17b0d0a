"""A head start for models with many ordered actions: policy iteration that searches only near the last policy.

It finds the best action wherever the Q-values of a state rise and then fall, as in most savings and stock models.
Elsewhere it gives a worse start, and the full backups that follow still certify the answer.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp._core.batching import select, when
from jaxmdp._core.compiling import compiled
from jaxmdp._core.indexing import pick, take
from jaxmdp.models.chain import average
from jaxmdp.models.graph import undiscounted
from jaxmdp.models.mdp import MDP
from jaxmdp.models.storage.afterstates import AfterstateStorage
from jaxmdp.planning.engine.centred import Centred
from jaxmdp.planning.engine.choice import Choice
from jaxmdp.planning.engine.controls import Controls, admit
from jaxmdp.planning.engine.loop import Iterate, Patience, new_tally, run
from jaxmdp.planning.engine.methods import PolicyStep
from jaxmdp.planning.linear.system import System

# With fewer actions or pairs, the full backups cost less than compiling this.
_MANY_ACTIONS, _MANY_PAIRS = 48, 2**19
# The evenly spaced actions that are tried too, and the most rounds.
_SPACED, _ROUNDS = 8, 100
# A search costs as much as a sweep over this many outcomes of each state, and at most the second number of sweeps.
_OUTCOMES_IN_A_SEARCH, _SWEEPS_IN_A_SEARCH = 2400, 16


def with_head_start(mdp: MDP, choice: Choice, controls: Controls) -> Controls:
    many = mdp.num_actions >= _MANY_ACTIONS and mdp.allowed.size >= _MANY_PAIRS
    if not (many and choice.is_greedy and isinstance(mdp.storage, AfterstateStorage)) or undiscounted(mdp):
        return controls
    return controls._replace(start=_head_start(mdp, controls))


@compiled
def _head_start(mdp: MDP, controls: Controls) -> Array:
    mdp, controls = lax.stop_gradient((mdp, controls))
    # A solve's lotteries for all pairs would be wasted here.
    admitted, _, controls = admit(mdp, Choice(), controls, undiscounted=False)
    mdp = dataclasses.replace(admitted, storage=mdp.storage)
    # Half of `tol` leaves the full backup some room.
    tol, horizon = None if controls.tol is None else controls.tol / 2, 1 / mdp.complement
    nearby = _Nearby.of(mdp, Choice(), tol, horizon, mdp.is_unpinned, True)
    start, limit = controls.start_or_zeros(mdp), jnp.minimum(controls.limit(_ROUNDS), _ROUNDS)
    patience = min(1 + _OUTCOMES_IN_A_SEARCH // mdp.storage.num_outcomes, _SWEEPS_IN_A_SEARCH)
    method = PolicyStep(partial=True, patience=patience)
    found = run(nearby, method, nearby.first(start), new_tally(mdp, 0), limit, Patience.of(mdp))[0]
    values = found.backed_up + mdp.largest_discount * found.gain * horizon
    return jnp.where(jnp.isfinite(values).all() & (limit > 0), values, start)


class _Nearby(Centred):
    """Its iterates hold no Q-values, and beside the policy, the longest move that led to it."""

    def first(self, values: Array) -> Iterate:
        mdp, policy = self.mdp, jnp.zeros(len(values), jnp.int32)
        stuck = ~(mdp.allowed[:, self._spaced].any(1)).all()
        policy = when(stuck, lambda _: mdp.allowed.argmax(1).astype(jnp.int32), policy)
        start = Iterate.start(mdp, self.choice, values)
        return start._replace(q=None, policy=(policy, jnp.int32(mdp.num_actions)))

    @property
    def _spaced(self) -> np.ndarray:
        return np.linspace(0, self.mdp.num_actions - 1, _SPACED).astype(np.int32)

    def after(self, iterate: Iterate, correction: Array) -> Iterate:
        values, size = self.centre(iterate.values + correction)
        policy, q = self._search(values, *iterate.policy)
        found = self.measure(iterate, values, size, self.choice.values(self.mdp, q[:, None]), 0.0)
        return found._replace(policy=(policy, jnp.abs(policy - iterate.policy[0]).max()))

    def system(self, iterate: Iterate) -> System:
        return System.of(self.mdp, iterate.policy[0], self.unpinned)

    def _search(self, values: Array, policy: Array, reach: Array) -> tuple[Array, Array]:
        mdp = self.mdp
        assert isinstance(mdp.storage, AfterstateStorage)
        later, rows = mdp.storage.shocks.expect(values), mdp.storage

        def worth(actions: Array) -> Array:
            lottery = rows.restrict(actions).lottery
            discount = average(mdp, actions, mdp.discounts) if mdp.discount_varies else mdp.discount
            q = pick(mdp.rewards, actions) + discount * lottery.mean(take(later, lottery.afterstates))[:, 0]
            return jnp.where(pick(mdp.allowed, actions), q, -jnp.inf)

        def attempt(best: tuple[Array, Array], actions: Array) -> tuple[Array, Array]:
            q = worth(actions)
            return select(q > best[1], (actions, q), best)

        def step(best: tuple[Array, Array], stride: Array) -> tuple[Array, Array]:
            up, down = jnp.minimum(best[0] + stride, mdp.num_actions - 1), jnp.maximum(best[0] - stride, 0)
            return attempt(attempt(best, up), down)

        def jump(best: tuple[Array, Array], action: Any) -> tuple[tuple[Array, Array], None]:
            return attempt(best, jnp.full_like(policy, action)), None

        # The stride halves from the last round's longest move.
        start = (
            lax.scan(jump, (policy, worth(policy)), self._spaced)[0],
            jnp.clip(reach, 1, mdp.num_actions // _SPACED),
        )
        return lax.while_loop(
            lambda c: c[1] > 0, lambda c: (step(*c), (c[1] + (c[1] > 1).astype(jnp.int32)) // 2), start
        )[0]
