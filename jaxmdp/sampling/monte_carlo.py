"""A policy's value, estimated from sampled episodes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import is_traced, kahan_add, magnitude, on_cpu, pick
from jaxmdp.inputs import as_count
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.models.policies import as_policy
from jaxmdp.sampling.draws import as_key_data, stream, threefry
from jaxmdp.sampling.world import Actor, World, require_sound_simulator, starting_at

# Episodes that run side by side: a CPU wants them in its cache, and a GPU wants to be full.
_CPU_BATCH, _GPU_BATCH = 2**13, 2**20
# Steps whose rewards are added up before they join the total.
_BLOCK = 16
_LONGEST_HORIZON = 2**30


class Estimate(NamedTuple):
    """Each field has the shape of the key, and is NaN if a traced model or policy is invalid.

    Attributes:
        mean: The average discounted return.
        standard_error: Of that average.
        truncation_bound: The most that the steps past the horizon could add to the exact value.
        horizon: The steps in an episode.
    """

    mean: Array
    standard_error: Array
    truncation_bound: Array
    horizon: Array


def monte_carlo(
    key: Any, mdp: MDP, policy: Any, num_episodes: int, *, start: Any = None, horizon: int | None = None
) -> Estimate:
    """Estimates a policy's value at the start. Memory does not grow with the episodes or the horizon.

    Args:
        key: One random key, or an array of them for independent estimates.
        policy: Actions `[S]` or probabilities `[S, A]`.
        start: A state or a distribution. By default `mdp.initial`.
        horizon: By default long enough that `discount**horizon` is under 1e-4, and under
            `0.01 / sqrt(num_episodes)`, which keeps the truncation well below the sampling error.

    >>> store = jaxmdp.problems.retail_store()
    >>> estimate = jaxmdp.monte_carlo(jax.random.key(0), store, jaxmdp.solve(store).policy, 10_000)
    >>> bool(abs(estimate.mean - 62.0986) < 4 * estimate.standard_error)
    True
    """
    require_model(mdp)
    key_data, num_episodes = as_key_data(key, "key"), as_count(num_episodes, "num_episodes")
    if horizon is not None:
        horizon = as_count(horizon, "horizon")
    elif not is_traced(mdp.discount) and float(mdp.discount) + float(mdp.discount_remainder) > 1 - 1e-7:
        raise ValueError("The discount is 1, or too near it to choose a horizon from. Pass horizon.")
    elif is_traced(mdp) and not is_traced(mdp.discount):
        # Reverse mode needs a loop of known length.
        with jax.core.eval_context():
            horizon = int(_needed_steps(mdp, num_episodes))
    estimate = _estimate(key_data, starting_at(mdp, start), *as_policy(mdp, policy), num_episodes, horizon)
    require_sound_simulator(mdp, estimate.mean)
    return estimate


def _log_discount(mdp: MDP) -> Array:
    # From the complement, which holds the discount's rounding remainder. The floor makes 0**0 equal 1.
    return jnp.maximum(jnp.log1p(-mdp.complement), -1e3)


def _needed_steps(mdp: MDP, num_episodes: int) -> Array:
    return jnp.ceil(jnp.log(min(1e-4, 0.01 / num_episodes**0.5)) / lax.stop_gradient(_log_discount(mdp)))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _estimate(
    key_data: Array, mdp: MDP, policy: Array, valid: Array, num_episodes: int, given: int | None
) -> Estimate:
    world, actor = World.of(mdp), Actor.of(policy)
    valid &= mdp.valid
    log_discount = _log_discount(mdp)
    horizon: Any = given
    if given is None:
        needed = _needed_steps(mdp, num_episodes)
        valid &= (needed > 0) & (needed <= _LONGEST_HORIZON)
        horizon = jnp.where(valid, needed, 0).astype(jnp.int32)

    num_batches = -(-num_episodes // (_CPU_BATCH if on_cpu() else _GPU_BATCH))
    batch_size = -(-num_episodes // num_batches)

    @functools.partial(jnp.vectorize, signature="(k)->(),()")
    def moments(key_data: Array) -> tuple[Array, Array]:
        key = stream(key_data)

        def add_batch(index: Array, so_far: _Moments) -> _Moments:
            episodes = index.astype(jnp.uint32) * batch_size + jnp.arange(batch_size, dtype=jnp.uint32)
            returns = _returns(key, episodes, world, actor, log_discount, horizon)
            return so_far.add(returns, episodes < num_episodes)

        total = lax.fori_loop(0, num_batches, add_batch, _Moments(*jnp.zeros(4, mdp.dtype)))
        variance = total.squares / (num_episodes - 1) if num_episodes > 1 else jnp.inf
        return total.mean + total.mean_remainder, jnp.sqrt(lax.stop_gradient(variance) / num_episodes)

    mean, standard_error = moments(key_data)
    earned = pick(mdp.rewards, policy) if policy.ndim == 1 else (policy * mdp.rewards).sum(1)
    tail = jnp.where(earned.any(), magnitude(earned) * jnp.exp(horizon * log_discount) / mdp.complement, 0)
    # A simulator's rewards are unknown.
    tail = jnp.where(jnp.isnan(tail), jnp.inf, tail)
    spoil = jnp.where(valid, jnp.ones_like(mean), jnp.nan)
    return Estimate(
        mean * spoil, standard_error * spoil, tail * spoil, jnp.full(mean.shape, horizon, jnp.int32)
    )


class _Moments(NamedTuple):
    episodes: Array
    mean: Array
    mean_remainder: Array
    squares: Array  # of the distances from the mean

    def add(self, returns: Array, counted: Array) -> "_Moments":
        size = counted.sum().astype(returns.dtype)
        # Measured from one of the returns, equal returns have no spread at all.
        distances = jnp.where(counted, returns - returns[0], 0)
        centre = distances.sum() / jnp.maximum(size, 1)
        shift, share = (returns[0] - self.mean) + centre, size / (self.episodes + size)
        within = jnp.where(counted, (distances - centre) ** 2, 0).sum()
        squares = self.squares + within + shift**2 * self.episodes * share
        return _Moments(
            self.episodes + size, *kahan_add(self.mean, self.mean_remainder, shift * share), squares
        )


def _returns(
    key: tuple[Array, Array], episodes: Array, world: World, actor: Actor, log_discount: Array, horizon: Any
) -> Array:
    # A deterministic policy needs no word of its own, so each pair of words serves two steps.
    deterministic = isinstance(actor.policy, jax.Array)
    zeros = jnp.zeros(len(episodes), log_discount.dtype)

    def advance(carry: tuple[Array, Array], inputs: tuple[Array, Array, Array]) -> tuple[Any, None]:
        (states, earned), (weight, transition_bits, action_bits) = carry, inputs
        actions = jax.vmap(actor.act)(action_bits, states)
        states, rewards = jax.vmap(world.step)(transition_bits, states, actions)
        return (states, earned + weight * rewards), None

    def run_block(block: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        states, total, remainder = carry
        steps = block * _BLOCK + jnp.arange(_BLOCK, dtype=jnp.int32)
        weights = jnp.where(steps < horizon, jnp.exp(steps * log_discount), 0)
        words = threefry(key, (steps[::2] if deterministic else steps)[:, None], episodes)
        if deterministic:
            words = (jnp.concatenate(words),) * 2
        (states, earned), _ = lax.scan(advance, (states, zeros), (weights, *words), unroll=not on_cpu())
        return states, *kahan_add(total, remainder, earned)

    def run_block_if_needed(block: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return lax.cond(world.is_terminal(carry[0]).all(), lambda _, c: c, run_block, block, carry)

    starts = jax.vmap(world.start)(threefry(key, jnp.int32(-1), episodes)[0])
    body = run_block if world.terminal is None else run_block_if_needed
    return lax.fori_loop(0, -(-horizon // _BLOCK), body, (starts, zeros, zeros))[1]
