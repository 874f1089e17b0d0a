"""Rewards that are noisy when sampled, in a model that can still be solved."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmdp._core.capture import Captured, capture, scalar
from jaxmdp._core.indexing import lookup
from jaxmdp._core.inputs import as_floats, require_shape
from jaxmdp._core.pytrees import pytree
from jaxmdp._core.types import Labelled
from jaxmdp.models.categorical import refuse_derivative
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.labels import axes, by_label
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.sampling.draws import KEY_TYPE, as_key, scramble

Sample = Callable[[Array, Array, Array, Array], ArrayLike]


@pytree
class RewardNoise:
    source: Captured | Array  # the user's function, or standard deviations: [], [S] or [S, A]

    def added(self, bits: Array, state: Array, action: Array, reward: Array) -> Array:
        """`bits` drew the transition. Its hash is independent of that draw, and of those of a simulator's key."""

        @jnp.vectorize
        def sample(bits: Array, state: Array, action: Array, reward: Array) -> Array:
            key, source = as_key((bits, scramble(bits))), self.source
            if isinstance(source, Captured):
                # A function may draw from a few values with chances that depend on its numbers.
                source, reward = jax.tree.map(lambda x: refuse_derivative(x, _SUBJECT), (source, reward))
                return source(key, state, action, reward)
            deviation = lookup(source, *(state, action)[: source.ndim]) if source.ndim else source
            return reward + deviation * jax.random.normal(key, (), reward.dtype)

        return sample(bits, state, action, reward)


_SUBJECT = "a reward or a number that a function for the noise reads"


def with_reward_noise(mdp: MDP, noise: Labelled | Sample | None) -> MDP:
    """The same model, whose sampled rewards are noisy. Their means stay, so solvers give the same answers.

    Args:
        noise: The standard deviation of normal noise, as a number, `[S]` or `[S, A]`. Or a function
            `noise(key, state, action, reward)` that draws the reward to pay, whose mean must be `reward`. None
            removes the noise.

    Examples:
        >>> bandit = jaxmdp.dense([[[1], [1]]], [[0.3, 0.6]], 0)
        >>> coins = jaxmdp.with_reward_noise(bandit, lambda key, s, a, mean: jax.random.bernoulli(key, mean))
        >>> set(jaxmdp.simulate(jax.random.key(0), coins, [1], 50).rewards.tolist())
        {0.0, 1.0}
        >>> jaxmdp.solve(coins).policy.tolist()
        [1]
    """
    require_model(mdp)
    if noise is None:
        return dataclasses.replace(mdp, reward_noise=None)
    if callable(noise):
        return dataclasses.replace(mdp, reward_noise=RewardNoise(_captured(noise, mdp)))
    shape = mdp.allowed.shape
    deviations = as_floats(by_label(noise, "noise", *axes(shape, *mdp.names), missing=0), "noise")
    require_shape(deviations, "noise", {"[]": (), "[S]": shape[:1], "[S, A]": shape})
    return dataclasses.replace(mdp, reward_noise=RewardNoise(_check(mdp.names, deviations)[0]))


def _captured(noise: Sample, mdp: MDP) -> Captured:
    def sample(*arguments: Array) -> Array:
        reward = jnp.asarray(noise(*arguments), mdp.dtype)
        if reward.shape != ():
            raise ValueError(f"noise must return one reward, not shape {reward.shape}.")
        return reward

    return capture(sample, "noise", *map(scalar, (KEY_TYPE, jnp.int32, jnp.int32, mdp.dtype)))


@checked
def _check(deviations: Array) -> tuple[Array, list[Fault]]:
    """A traced one that is bad makes its rewards NaN."""
    sound = (deviations >= 0) & (deviations < jnp.inf)
    place = ["", " of {state}", " of {state}, {action}"][deviations.ndim]
    message = f"The noise{place} is {{0}}, but a standard deviation must be finite and at least 0."
    return deviations * jnp.where(sound, 1, jnp.nan), [Fault(~sound, message, (deviations,))]
