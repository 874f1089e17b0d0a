"""What the forms share that compute their rows from a user's function: the derivative of their rewards."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.tracing import is_moving, partial_jvp
from jaxmdp.models.storage.base import Storage
from jaxmdp.models.storage.pairs import live_stand_in

_ROUNDED = (
    "This derivative would miss a change of state: the number reaches an integer successor only through rounding "
    "or a comparison. Give from_afterstates the lottery that jaxmdp.between returns, or let the number move the "
    "probabilities of neighbouring states. To hold the successor fixed, compute it from jax.lax.stop_gradient(number)."
)


class ComputedStorage(Storage):
    live: Array  # [S, A]

    @abc.abstractmethod
    def computed_rewards(self) -> Array: ...

    @abc.abstractmethod
    def rounds(self, moving: Any) -> bool:
        """Whether a successor depends on a moving leaf that no probability follows. `moving` has a flag for each."""

    def link_rewards(self, rewards: Array) -> Array:
        return _differentiable_rewards(lax.stop_gradient(rewards), self)


def borrowing_for_derivatives(function: Callable[..., Any], storage: ComputedStorage, *arguments: Any) -> Any:
    """`function(borrow, storage, *arguments)`, which must give finite numbers for any pair.

    Only a derivative pays for `live_stand_in`. It ties the action to the state, so nothing is computed once for many.
    """

    @jax.custom_jvp
    def direct(given: Any) -> Any:
        return function(lambda *pair: pair, *given)

    def rule(primals: Any, tangents: Any) -> Any:
        return direct(*primals), partial_jvp(
            lambda x: function(live_stand_in(x[0].live), *x), *primals, *tangents
        )

    direct.defjvp(rule, symbolic_zeros=True)
    return direct((storage, *arguments))


@jax.custom_jvp
def _differentiable_rewards(rewards: Array, storage: ComputedStorage) -> Array:
    """Only a derivative pays for a second pass, which leaves out the pairs that the first found forbidden."""
    return rewards


def _rewards_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    rewards, storage = primals
    if storage.rounds(jax.tree.map(is_moving, tangents[1])):
        raise TypeError(_ROUNDED)
    tangent = partial_jvp(type(storage).computed_rewards, storage, tangents[1])
    return _differentiable_rewards(rewards, storage), jnp.where(storage.live, tangent, 0)


_differentiable_rewards.defjvp(_rewards_jvp, symbolic_zeros=True)
