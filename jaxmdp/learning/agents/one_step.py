"""The learners that move one value a step, towards the target of an update rule."""

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.indexing import take
from jaxmdp._core.pytrees import pytree
from jaxmdp.learning.agent import Experience
from jaxmdp.learning.agents.tabular import Learner, Tables, spare_bits
from jaxmdp.learning.rules import Rule, Transition


@pytree
class OneStep(Learner):
    rule: Rule

    chooses_ahead = property(lambda self: self.rule.commits_to_next_action)  # type: ignore[assignment]
    is_on_policy = property(lambda self: self.rule.is_on_policy)  # type: ignore[assignment]
    learns_state_values = property(lambda self: self.rule.learns_state_values)  # type: ignore[assignment]
    num_tables = property(lambda self: self.rule.num_tables)  # type: ignore[assignment]
    # A second table is read at the first one's greedy action.
    target_jumps = property(lambda self: self.num_tables == 2)  # type: ignore[assignment]

    def learn(self, memory: Tables, key: Array, experience: Experience) -> Tables:
        q, next_state, bits = memory.q, experience.next_state, spare_bits(key)
        state, own, other = experience.state, next_state, next_state
        if self.num_tables == 2:
            offset = (bits >> 31).astype(jnp.int32) * (len(q) // 2)
            state, own, other = state + offset, own + offset, other + (len(q) // 2 - offset)
        place, row = self.place(state, experience.action), self.acting_row(memory, next_state)
        transition = Transition(
            state=experience.state,
            action=experience.action,
            reward=experience.reward,
            next_state=next_state,
            discount=experience.discount,
            q_value=take(q, place),
            next_q_values=take(q, own),
            next_probabilities=self.exploration.probabilities(self.drawn(memory, key), next_state, row),
            next_action=experience.next_action,
            other_q_values=take(q, other),
        )
        return self.visit(memory, place, self.rule.target(transition), bits)
