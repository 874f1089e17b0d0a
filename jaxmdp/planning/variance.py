"""The variance of a policy's return."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmdp.arrays import accurate_sum, is_traced, stand_in, take
from jaxmdp.models.graph import with_ends
from jaxmdp.models.mdp import MDP, require_model
from jaxmdp.planning.evaluate import evaluate
from jaxmdp.planning.solution import Solution


def return_variance(mdp: MDP, policy: Any, *, evaluation: str | None = None) -> Array:
    """The variance `[S]` of the discounted return from each state (Sobel, 1982).

    It is the value, at the squared discount, of each step's own variance. Outcomes pay their own rewards, so
    a model with rewards `[S, A]` has less variance than one with a reward for each outcome.

    Args:
        policy, evaluation: As in `evaluate`.

    >>> coin = jaxmdp.sparse([[[0, 0]]], [[[0.5, 0.5]]], [[[-1, 1]]], 0.5)
    >>> round(float(jaxmdp.return_variance(coin, [0])[0]), 4)
    1.3333
    """
    require_model(mdp)
    mdp = with_ends(mdp)
    mean = evaluate(mdp, policy, evaluation=evaluation)
    # A concrete discount stays so even under jit, which lets the solver compile one criterion.
    with contextlib.nullcontext() if is_traced(mdp.discount) else jax.core.eval_context():
        squared = mdp.with_complement(mdp.complement * (2 - mdp.complement))
    surprises = dataclasses.replace(squared.paying(_surprises(mdp, mean)), rows_valid=mean.converged)
    return evaluate(surprises, policy, evaluation=evaluation).values


@jax.jit
def _surprises(mdp: MDP, mean: Solution) -> Array:
    """The expected square of each step's temporal difference."""
    values = stand_in(mean.values, mean.converged, 0)

    def spread(successors: Array, chances: Array, rewards: Array) -> Array:
        returns = stand_in(rewards, chances > 0, 0) + mdp.discount * take(values, successors)
        return accurate_sum(chances * (returns - accurate_sum(chances * returns)[..., None]) ** 2)

    advantages = stand_in(mean.q_values - values[:, None], mdp.live & mean.converged, 0)
    return jnp.where(mdp.live, mdp.storage.map_rows(spread) + advantages**2, 0)
