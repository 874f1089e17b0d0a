"""What the total and the average reward share: with no discount, a search is sure of nothing, so it gives up soon."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmdp._core.batching import select
from jaxmdp._core.floats import unit_roundoff
from jaxmdp.models.mdp import MDP
from jaxmdp.planning.criteria.discounted import Criterion
from jaxmdp.planning.engine.loop import Patience
from jaxmdp.planning.engine.methods import Method, Sweeps

# The share by which a search must lower its spread, and the steps that it has for that. A margin turn has fewer.
_GAIN, _STEPS, _MARGIN_STEPS = 0.1, 8, 2


class Undiscounted(Criterion):
    def damping(self, mdp: MDP) -> Array:
        """Any less, and a linear solve would be all rounding."""
        return jnp.where(mdp.complement > 0, 0, max(200 * unit_roundoff(mdp.dtype), 1e-9)).astype(mdp.dtype)

    def has_rare_exits(self, mdp: MDP) -> bool:
        return True

    def patience(self, mdp: MDP, method: Method, usual: Patience, is_plain: Any, is_margin: Any) -> Patience:
        steps = usual.steps if isinstance(method, Sweeps) else _STEPS
        hasty = _GAIN, jnp.where(is_margin, _MARGIN_STEPS, steps).astype(jnp.int32)
        gain, steps = select(is_plain & (mdp.complement == 0), hasty, (usual.gain, usual.steps))
        return usual._replace(gain=gain, steps=steps)
