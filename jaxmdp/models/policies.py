"""Checking a policy against a model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.arrays import is_traced, pick
from jaxmdp.inputs import as_array, as_floats, as_indices, require_shape
from jaxmdp.models.checks import Fault, checked, is_index
from jaxmdp.models.labels import axes, by_label, is_labelled, resolve_names, resolve_numbers
from jaxmdp.models.mdp import MDP
from jaxmdp.models.rows import normalise, safe_indices


def read_policy(mdp: MDP, policy: Any, argument: str) -> Any:
    """An array, from names and labels too. A state that the labels leave out gets no valid action."""
    if not is_labelled(policy):
        return as_array(resolve_names(policy, mdp.action_names, argument), argument)
    states, actions = axes(mdp.allowed.shape, *mdp.names)
    cells = by_label(policy, argument, states, actions, missing=0 if _is_table(policy) else np.nan)
    resolved = resolve_names(cells, actions.names, argument)
    table = np.array(as_array(resolved, argument), float)
    if table.ndim == 1 and resolved is cells and actions.names:
        given = ~np.isnan(table)
        table[given] = resolve_numbers(table[given].tolist(), actions, argument)
    return table


def _is_table(policy: Any) -> bool:
    return getattr(policy, "ndim", 1) == 2 or getattr(getattr(policy, "index", None), "nlevels", 1) == 2


def as_policy(mdp: MDP, policy: Any, argument: str = "policy") -> tuple[Array, Array]:
    """Actions `[S]` or normalised probabilities `[S, A]` that are safe to use, and whether they were valid."""
    policy = read_policy(mdp, policy, argument)
    shapes = {"[S] for actions": (mdp.num_states,), "[S, A] for probabilities": mdp.allowed.shape}
    require_shape(policy, argument, shapes)
    if policy.ndim == 1:
        return _check_actions(mdp.names, as_indices(policy, argument), mdp.allowed, mdp.terminal)
    return _check_probabilities(mdp.names, as_floats(policy, argument), mdp.allowed, mdp.terminal)


def as_stage_policy(mdp: MDP, policy: Any) -> tuple[Array, Array, int | None]:
    """Like `as_policy`, but it also takes one policy for each stage, and then says how many there are."""
    policy = read_policy(mdp, policy, "policy")
    lists_actions = policy.ndim == 2 and policy.shape[1] == mdp.num_states and policy.dtype.kind in "iu"
    ambiguous: Any = False
    if lists_actions and policy.shape == mdp.allowed.shape:
        ambiguous = ((policy == 0) | (policy == 1)).all() & (policy.sum(1) == 1).all()
        if not is_traced(ambiguous) and ambiguous:
            raise ValueError(
                "This policy could be probabilities [S, A] or actions [H, S]. Pass probabilities as floats: "
                "[S, A], or [H, S, A] for one policy at each stage."
            )
    if not (lists_actions or policy.ndim == 3):
        return *as_policy(mdp, policy), None
    checked_policy, valid = jax.vmap(lambda stage: as_policy(mdp, stage))(policy)
    if not is_traced(valid) and not valid.all():
        stage = int(valid.argmin())
        try:
            as_policy(mdp, policy[stage])
        except ValueError as error:
            raise ValueError(f"At stage {stage}: {error}") from None
    return checked_policy, valid.all() & jnp.logical_not(ambiguous), len(policy)


@checked
def _check_actions(given: Array, allowed: Array, terminal: Array) -> tuple[Array, list[Fault]]:
    num_actions = allowed.shape[1]
    actions = safe_indices(given, num_actions)
    exists = is_index(given, num_actions)
    usable = exists & pick(allowed, actions)
    chosen = actions[:, None] == jnp.arange(num_actions)
    out_of_range = f"The policy takes action {{0}} in {{state}}, but the actions are 0 to {num_actions - 1}."
    faults = [
        Fault(~terminal & ~exists, out_of_range, (given,)),
        Fault(
            (~terminal & ~usable)[:, None] & chosen,
            "The policy takes {action} in {state}, where it is forbidden.",
        ),
    ]
    return jnp.where(usable, actions, allowed.argmax(1).astype(jnp.int32)), faults


@checked
def _check_probabilities(given: Array, allowed: Array, terminal: Array) -> tuple[Array, list[Fault]]:
    policy, mass = normalise(jnp.where(allowed, given, 0))
    forbidden = "The policy gives probability {0} to {action} in {state}, where it is forbidden."
    faults = [
        Fault(~terminal[:, None] & ~allowed & (given != 0), forbidden, (given,)),
        *mass.faults(~terminal, "The policy's probabilities in {state}"),
    ]
    uniform = allowed / allowed.sum(1, keepdims=True).astype(policy.dtype)
    return jnp.where((terminal & ~mass.proper)[:, None], uniform, policy), faults
