"""Learning from a log: step t gives the agent the log's row t, and the agent never acts."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.batching import select
from jaxmdp._core.indexing import lookup, take
from jaxmdp._core.inputs import as_flags, as_floats, as_indices, require_shape
from jaxmdp._core.pytrees import pytree
from jaxmdp.learning.agent import Experience
from jaxmdp.learning.process import Carry, Clock, Process, collecting, update_key
from jaxmdp.models.checks import Fault, checked, is_index
from jaxmdp.models.mdp import MDP
from jaxmdp.sampling.simulate import Trajectory


@pytree
class Replay(Process):
    log: Trajectory  # each column is [1 or seeds, rows]

    def step(self, carry: Carry, clock: Clock) -> Carry:
        num_logs, length = self.log.states.shape
        own, index = clock.seed if num_logs > 1 else jnp.int32(0), lax.rem(clock.step, jnp.int32(length))
        row, following = (
            Trajectory(*(take(column, (own, i)) for column in self.log))
            for i in (index, jnp.minimum(index + 1, length - 1))
        )
        terminated = row.done | self.env.is_terminal(row.next_states)
        goes_on = ~terminated & (index + 1 < length) & (following.states == row.next_states)
        experience = Experience(
            *(row.states, row.actions, row.rewards, row.next_states),
            discount=self.discount_after(row.states, row.actions, terminated),
            terminated=terminated,
            truncated=~terminated & ~goes_on,
            step=clock.step,
            next_action=jnp.where(goes_on, following.actions, -1),
        )
        memory = self.agent.update(carry.memory, update_key(clock), experience)
        after = collecting(carry, row.rewards)._replace(memory=memory)
        # `simulate` fills the rest of a trajectory with rows that stay in its terminal state.
        return after if self.env.terminal is None else select(self.env.is_terminal(row.states), carry, after)

    def acts_well(self, carry: Carry) -> Array:
        return jnp.bool_(True)


def as_log(log: Any, mdp: MDP, seeds: tuple[int, ...]) -> tuple[Trajectory, Array]:
    """The columns that `Replay` takes, and whether they are valid."""
    if not isinstance(log, Trajectory):
        raise TypeError(
            f"log must be a jaxmdp.Trajectory(states, actions, rewards, done, next_states), not {type(log).__name__}."
        )
    readers = as_indices, as_indices, as_floats, as_flags, as_indices
    columns = [read(column, f"log.{name}") for read, column, name in zip(readers, log, log._fields)]
    shape = columns[0].shape
    if not shape or shape[:-1] not in ((), seeds):
        raise ValueError(
            f"A log has shape [rows], or one for each key with the keys' shape {seeds} in front, not {shape}. To "
            "replay several trajectories in turn, pass jax.tree.map(jnp.ravel, log)."
        )
    for name, column in zip(log._fields, columns):
        require_shape(column, f"log.{name}", {"that of log.states": shape})
    if not math.prod(shape):
        raise ValueError("The log is empty.")
    return _check((None, None), Trajectory(*columns), mdp.allowed, mdp.terminal)


@checked
def _check(log: Trajectory, allowed: Array, terminal: Array) -> tuple[Trajectory, list[Fault]]:
    log, (num_states, num_actions) = Trajectory(*(x.reshape(-1, x.shape[-1]) for x in log)), allowed.shape
    rows = jnp.indices(log.states.shape, jnp.int32)[1]
    # What follows the end of an episode does not count, and may be blank.
    log = log._replace(next_states=jnp.where(log.done & ~(log.next_states >= 0), 0, log.next_states))
    indices, faults = {}, []
    for name, size in (("states", num_states), ("actions", num_actions), ("next_states", num_states)):
        column = getattr(log, name)
        known = is_index(column, size)
        indices[name] = jnp.where(known, column, 0).astype(jnp.int32)
        message = f"Row {{0}} of log.{name} is {{1}}, but it must be a whole number from 0 to {size - 1}."
        faults.append(Fault(~known, message, (rows, column)))
    log = log._replace(**indices)
    forbidden = ~lookup(allowed, log.states, log.actions) & ~take(terminal, log.states)
    details = rows, log.states, log.actions, log.rewards
    return log, [
        *faults,
        Fault(
            forbidden, "Row {0} of the log takes action {2} in state {1}, which the model forbids.", details
        ),
        Fault(~jnp.isfinite(log.rewards), "Row {0} of log.rewards is {3}.", details),
        Fault(
            take(terminal, log.states) & (log.rewards != 0),
            "Row {0} of the log earns {3} in state {1}, which is terminal and so earns nothing.",
            details,
        ),
    ]
