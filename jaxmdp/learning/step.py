"""One seed's learning step. The scan and the GPU kernel both run this function."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.floats import kahan_add
from jaxmdp._core.indexing import take
from jaxmdp._core.pytrees import pytree
from jaxmdp.learning.exploration import Exploration
from jaxmdp.learning.rounding import add_unbiased
from jaxmdp.learning.rules import Rule, Transition
from jaxmdp.learning.schedules import Schedule, value_at
from jaxmdp.learning.unroll import unrolled
from jaxmdp.sampling.draws import threefry
from jaxmdp.sampling.environment import Environment

# The averaged iterate weighs a pair's n-th value like n**this, so that it forgets the start.
_AVERAGE_POWER = 3


class Agent(NamedTuple):
    """What one seed carries from step to step. A table has a row for each state of each Q-table."""

    q: Array  # -inf where forbidden
    visits: Array
    average: Array | None
    state: Array
    action: Array
    episode_steps: Array  # between calls, it also notes the options: see resuming.py
    collected: Array
    collected_remainder: Array


class Noise(NamedTuple):
    transition: Array
    exploration: Any  # what `Exploration.draw` returns
    restart: Array  # the state in which a new episode would start
    table: Array


@pytree
class Learner:
    """What all seeds share."""

    env: Environment
    discount: Array
    rule: Rule
    step_size: Schedule
    exploration: Exploration
    episode_limit: Array | None

    def noise(self, key: tuple[Array, Array], step: Array, seed: Any = 0) -> Noise:
        """Step number `step` ends by choosing the action of the step after it. `seed` is the key's index."""
        transition, action = threefry(key, step, jnp.int32(0))
        restart, coin = threefry(key, step, jnp.int32(1))
        drawn = self.exploration.draw(action, step + 1, seed, self.discount.dtype)
        return Noise(transition, drawn, self.env.start(restart), (coin >> 31).astype(jnp.int32))

    def begin(self, key: tuple[Array, Array], q: Array, seed: Array) -> tuple[Array, Array]:
        """The first state and action."""
        noise = self.noise(key, jnp.int32(-1), seed)
        state = noise.restart
        return state, self.exploration.act(noise.exploration, state, self.acting_row(q, state))

    def estimate(self, agent: Agent) -> Array:
        """What the user sees: Q-values `[S, A]`, or values `[S]`."""
        q = agent.q if agent.average is None else agent.average
        if self.rule.num_tables == 2:
            return (q[: len(q) // 2] + q[len(q) // 2 :]) * 0.5
        return q[:, 0] if self.rule.learns_state_values else q

    def act(self, q: Array, state: Array, drawn: Any) -> Array:
        return unrolled(self.exploration.act)(drawn, state, self.acting_row(q, state))

    def step(self, agent: Agent, noise: Noise) -> Agent:
        # XLA updates a table in place only if each read of it feeds the update or comes after it.
        q, state, action = agent.q, agent.state, agent.action
        next_state, reward = self.env.step(noise.transition, state, action)
        ended = self.env.is_terminal(next_state)

        own: Any = 0
        other: Any = 0
        if self.rule.num_tables == 2:
            own, other = noise.table * (len(q) // 2), (1 - noise.table) * (len(q) // 2)
        # A table of state values has one column for all actions.
        place = own + state, action if q.shape[1] > 1 else jnp.int32(0)
        acting_row = self.acting_row(q, next_state)
        transition = Transition(
            state=state,
            action=action,
            reward=reward,
            next_state=next_state,
            discount=jnp.where(ended, 0, self.discount),
            q_value=take(q, place),
            next_q_values=take(q, own + next_state),
            next_probabilities=self.exploration.probabilities(noise.exploration, next_state, acting_row),
            next_action=self.act(q, next_state, noise.exploration),
            other_q_values=take(q, other + next_state),
        )
        visits = agent.visits.at[place].add(1, mode="promise_in_bounds", wrap_negative_indices=False)
        count = take(visits, place)
        q = _put(q, place, self.updated(transition, count, noise.transition))
        average = agent.average
        if average is not None:
            average = _put(
                average, place, averaged(take(average, place), take(q, place), count, noise.transition)
            )

        episode_steps, restart = agent.episode_steps, ended
        if self.episode_limit is not None:
            restart |= episode_steps + 1 >= self.episode_limit
            episode_steps = jnp.where(restart, 0, episode_steps + 1)
        restarts = self.episode_limit is not None or self.env.terminal is not None
        state = jnp.where(restart, noise.restart, next_state) if restarts else next_state
        action = transition.next_action
        if not self.rule.commits_to_next_action:
            action = self.act(q, state, noise.exploration)
        elif restarts:
            action = jnp.where(restart, self.act(q, state, noise.exploration), action)
        collected = kahan_add(agent.collected, agent.collected_remainder, reward)
        return Agent(q, visits, average, state, action, episode_steps, *collected)

    def updated(self, transition: Transition, count: Array, bits: Array) -> Array:
        """The new Q-value on a pair's visit number `count`, from 1."""
        rate = value_at(self.step_size, count - 1, self.discount.dtype)
        error = unrolled(self.rule.target)(transition) - transition.q_value
        return add_unbiased(transition.q_value, rate * error, bits)

    def acting_row(self, q: Array, state: Array) -> Array:
        row = take(q, state)
        return row if self.rule.num_tables == 1 else (row + take(q, state + len(q) // 2)) * 0.5


def averaged(average: Array, value: Array, count: Array, bits: Array) -> Array:
    weight = (_AVERAGE_POWER + 1) / (count.astype(value.dtype) + _AVERAGE_POWER)
    return add_unbiased(average, (value - average) * weight, bits)


def _put(table: Array, place: tuple[Array, Array], value: Array) -> Array:
    return table.at[place].set(value, mode="promise_in_bounds", wrap_negative_indices=False)
