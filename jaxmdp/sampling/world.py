"""A model and a policy, prepared for drawing from."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp.arrays import is_traced, take
from jaxmdp.models.categorical import Categorical, categorical
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import as_start
from jaxmdp.models.storage import Sampler


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class World:
    sampler: Sampler
    starts: Categorical | Array  # or the one starting state
    terminal: Array | None

    @classmethod
    def of(cls, mdp: MDP) -> "World":
        one_state = mdp.start is not None and mdp.start.ndim == 0
        starts = jnp.asarray(mdp.start) if one_state else categorical(mdp.initial)
        return cls(mdp.storage.sampler(), starts, mdp.terminal if mdp.episodic else None)

    def start(self, bits: Array) -> Array:
        return self.starts.draw(bits) if isinstance(self.starts, Categorical) else self.starts

    def is_terminal(self, state: Array) -> Array:
        return jnp.bool_(False) if self.terminal is None else take(self.terminal, state)

    def step(self, bits: Array, state: Array, action: Array) -> tuple[Array, Array]:
        """One transition. An episode that has ended stays where it is, and earns nothing."""
        next_state, reward = self.sampler.draw(bits, state, action)
        if self.terminal is None:
            return next_state, reward
        ended = self.is_terminal(state)
        return jnp.where(ended, state, next_state), jnp.where(ended, 0, reward)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Actor:
    policy: Categorical | Array

    @classmethod
    def of(cls, policy: Array) -> "Actor":
        return cls(policy if policy.ndim == 1 else categorical(policy))

    def act(self, bits: Array, state: Array) -> Array:
        return (
            self.policy.draw(bits, state)
            if isinstance(self.policy, Categorical)
            else take(self.policy, state)
        )


def require_sound_simulator(mdp: MDP, rewards: Array) -> None:
    """Every other model was checked when it was built."""
    if mdp.storage.form == "simulator" and not is_traced(rewards) and not jnp.isfinite(rewards).all():
        raise ValueError(
            "The simulator returned a next state that is out of range, or a reward that is not finite."
        )


def starting_at(mdp: MDP, start: object) -> MDP:
    if start is None:
        return mdp
    start, valid = as_start(start, mdp.num_states, mdp.state_names, "start")
    return dataclasses.replace(mdp, start=start, start_valid=valid)
