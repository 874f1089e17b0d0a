"""What the loop runs: one seed's step, from its carry and its clock. An agent acts in a model, or reads a log."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.batching import select
from jaxmdp._core.floats import kahan_add
from jaxmdp._core.indexing import MAX_INT32, lookup
from jaxmdp._core.pytrees import pytree, static
from jaxmdp.learning.agent import Experience, LoopAgent
from jaxmdp.sampling.draws import Words, as_key, threefry
from jaxmdp.sampling.environment import Environment

# Without a limit, an episode counts as endless after this many steps for each pair, and no fewer than the second.
_STEPS_FOR_A_PAIR, _FEWEST_STEPS = 100, 100_000


class Clock(NamedTuple):
    """A step's noise depends on this alone, so batching, recording and resuming do not change a run."""

    key: Words
    step: Array
    seed: Array  # the run's place among the keys


class Episodes(NamedTuple):
    """Those of this call."""

    finished: Array  # -1 during one that an earlier call began
    reward: Array
    reward_remainder: Array
    returns: Array
    lengths: Array


class Carry(NamedTuple):
    """What one seed carries from step to step. `action` has been chosen in `state`, and is yet to be taken."""

    memory: Any
    steps: Array
    state: Array
    action: Array
    episode_steps: Array
    collected: Array
    collected_remainder: Array
    episodes: Episodes | None


@pytree
class Process:
    """What all seeds share."""

    agent: LoopAgent
    env: Environment
    discount: Array  # [], [S] or [S, A]
    episode_limit: Array | None
    forbidden: Array | None  # [S, A], or False if none is. None trusts the agent
    shape: tuple[int, int] = static()

    def first_memory(self, clock: Clock) -> Any:
        return self.agent.init(as_key(threefry(clock.key, -1, 2)), clock.seed)

    def begin(self, clock: Clock, num_episodes: int | None) -> Carry:
        """The step before the first, which only chooses a state and an action."""
        memory, (_, restart, _, key) = self.first_memory(clock), _draws(clock.key, jnp.int32(-1))
        state, zero, none = self.env.start(restart), jnp.zeros((), self.discount.dtype), jnp.int32(0)
        episodes = None
        if num_episodes is not None:
            # An array of no entries cannot be indexed.
            size = max(num_episodes, 1)
            episodes = Episodes(none, zero, zero, jnp.zeros(size, zero.dtype), jnp.zeros(size, jnp.int32))
        return Carry(memory, none, state, self.agent.act(memory, key, state), none, zero, zero, episodes)

    def step(self, carry: Carry, clock: Clock) -> Carry:
        bits, restart, update_key, act_key = _draws(clock.key, clock.step)
        state, action = carry.state, carry.action
        if self.forbidden is not None:
            action = self._in_range(action)
        next_state, reward = self.env.step(bits, state, action)
        terminated, truncated = self.env.is_terminal(next_state), jnp.bool_(False)
        if self.episode_limit is not None:
            truncated = ~terminated & (carry.episode_steps + 1 >= self.episode_limit)
        discount = self.discount_after(state, action, terminated)
        experience = Experience(
            state, action, reward, next_state, discount, terminated, truncated, clock.step, jnp.int32(-1)
        )
        memory = self.agent.update(carry.memory, update_key, experience)

        after, stops = carry, terminated | truncated
        if self.episode_limit is not None or self.env.terminal is not None:
            next_state = jnp.where(stops, self.env.start(restart), next_state)
            after = after._replace(episode_steps=jnp.where(stops, 0, carry.episode_steps + 1))
        if carry.episodes is not None:
            after = after._replace(steps=carry.steps + 1, episodes=_tally(carry, reward, stops))
        place = next_state, self.agent.act(memory, act_key, next_state)
        if self.forbidden is not None:
            # A bad action stays in the carry with its state, so that the end of the run can name them.
            place = select(self.acts_well(carry), place, (carry.state, carry.action))
        return collecting(after, reward)._replace(memory=memory, state=place[0], action=place[1])

    def discount_after(self, state: Array, action: Array, terminated: Array) -> Array:
        place = (state, action)[: self.discount.ndim]
        return jnp.where(terminated, 0, lookup(self.discount, *place) if place else self.discount)

    def acts_well(self, carry: Carry) -> Array:
        if self.forbidden is None:
            return jnp.bool_(True)
        action = self._in_range(carry.action)
        forbidden = lookup(self.forbidden, carry.state, action) if self.forbidden.ndim else self.forbidden
        return (action == carry.action) & ~forbidden

    @property
    def longest_episode(self) -> int:
        if self.episode_limit is not None:
            return MAX_INT32
        return min(max(_STEPS_FOR_A_PAIR * self.shape[0] * self.shape[1], _FEWEST_STEPS), MAX_INT32)

    def goes_on(self, carry: Carry, num_episodes: Array) -> Array:
        """Whether a run that counts episodes has more to do, and has not failed."""
        assert carry.episodes is not None
        in_time = (carry.episode_steps < self.longest_episode) & (carry.steps < MAX_INT32)
        return (carry.episodes.finished < num_episodes) & in_time & self.acts_well(carry)

    def _in_range(self, action: Array) -> Array:
        return jnp.minimum(jnp.maximum(action, 0), self.shape[1] - 1)


def collecting(carry: Carry, reward: Array) -> Carry:
    collected, remainder = kahan_add(carry.collected, carry.collected_remainder, reward)
    return carry._replace(collected=collected, collected_remainder=remainder)


def update_key(clock: Clock) -> Array:
    return _draws(clock.key, clock.step)[2]


def _draws(key: Words, step: Array) -> tuple[Array, Array, Array, Array]:
    """The words of the transition and of a restart, and the keys of `update` and of the `act` that follows it.

    The two keys differ, so `jax.random` makes them independent. They share their first word, from which the
    built-in learners choose actions. Saved runs go on with these numbers, so they must not change.
    """
    transition, choice = threefry(key, step, 0)
    restart, spare = threefry(key, step, 1)
    return transition, restart, as_key((choice, spare)), as_key((choice, ~spare))


def _tally(carry: Carry, reward: Array, stops: Array) -> Episodes:
    """Each step writes its episode's totals so far, so the last one leaves the whole."""
    assert carry.episodes is not None
    finished, total, remainder, returns, lengths = carry.episodes
    total, remainder = kahan_add(total, remainder, reward)
    options: Any = {"mode": "clip", "wrap_negative_indices": False}
    return Episodes(
        finished + stops.astype(jnp.int32),
        jnp.where(stops, 0, total),
        jnp.where(stops, 0, remainder),
        returns.at[finished].set(total, **options),
        lengths.at[finished].set(carry.episode_steps + 1, **options),
    )
