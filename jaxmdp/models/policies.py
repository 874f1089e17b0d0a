"""Checking a policy against a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp._core.indexing import pick
from jaxmdp._core.inputs import as_array, as_floats, as_indices, require_shape
from jaxmdp._core.tracing import is_traced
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


class Policies(NamedTuple):
    """Checked policies. The seeds' axes lead `table` and `valid`, if each seed has its own. Stages come next."""

    table: Array
    valid: Array
    seed_axes: int
    num_stages: int | None


def as_policies(
    mdp: MDP, policy: Any, seeds: tuple[int, ...] = (), num_steps: int | None = None, *, staged: bool = True
) -> Policies:
    """Like `as_policy`, with leading axes for the keys, of shape `seeds`, and then for the stages."""
    given = read_policies(mdp, policy, seeds, num_steps, staged=staged)
    names = ("key",) * given.seed_axes + ("stage",) * (given.num_stages is not None)
    table, valid = check_each(lambda one: as_policy(mdp, one), given.table, names)
    valid = valid if given.num_stages is None else valid.all(-1)
    return given._replace(table=table, valid=valid & given.valid if is_traced(given.valid) else valid)


def read_policies(
    mdp: MDP, policy: Any, seeds: tuple[int, ...], num_steps: int | None, *, staged: bool = True
) -> Policies:
    """Finds what each axis means, and checks nothing else.

    Of the keys' axes and the stages', one may have length 1, and is then shared. That settles which is meant when
    there are as many stages as keys, and enough of them for `num_steps`.
    """
    policy = read_policy(mdp, policy, "policy")

    def fits(axes: tuple[int, ...]) -> bool:
        return axes in ((), seeds) or (staged and axes[:-1] in ((), seeds, (1,) * len(seeds)))

    shape, integral = policy.shape, policy.dtype.kind in "iu" or policy.ndim == 1
    lists_actions = integral and shape[-1:] == (mdp.num_states,) and fits(shape[:-1])
    lists_chances = shape[-2:] == mdp.allowed.shape and fits(shape[:-2])
    if not (lists_actions or lists_chances):
        raise ValueError(
            f"policy must have shape [S] = ({mdp.num_states},) for actions, which are integers, or [S, A] = "
            f"{mdp.allowed.shape} for probabilities, not {shape}. It may be led by the keys' shape, {seeds}"
            + (", and by an axis of stages." if staged else ".")
        )
    either: Any = np.False_
    if lists_actions and lists_chances:
        either = ((policy == 0) | (policy == 1)).all() & (policy.sum(-1) == 1).all()
        if not is_traced(either) and either:
            raise ValueError(
                "This policy could be probabilities [S, A], or actions for each stage or key. Pass "
                "probabilities as floats, and such actions as probabilities too, with jax.nn.one_hot."
            )

    axes = shape[: -1 if lists_actions else -2]
    if staged and axes == seeds and len(axes) == 1 and num_steps is not None and axes[0] >= max(num_steps, 2):
        raise ValueError(
            f"These {axes[0]:,} policies could be one for each key, or one for each stage. Pass "
            "policy[:, None] for the first, or policy[None] for the second."
        )
    names: tuple[str, ...] = ("key",) * len(axes)
    if axes not in ((), seeds):
        if axes[:-1] != seeds:
            policy, names = policy.reshape(shape[len(axes) - 1 :]), ("stage",)
        elif seeds and axes[-1] == 1:
            policy, names = policy.squeeze(len(seeds)), names[:-1]
        else:
            names = (*names[:-1], "stage")
    num_stages = axes[-1] if "stage" in names else None
    if num_stages is not None and num_steps is not None and num_steps > num_stages:
        raise ValueError(f"The policy has {num_stages:,} stages, too few for {num_steps:,} steps.")
    return Policies(policy, ~either, names.count("key"), num_stages)


def check_each(check: Callable[[Any], tuple[Any, Array]], policies: Any, axes: tuple[str, ...]) -> Any:
    """Maps a check over leading axes with these names. An error says which policy is at fault."""
    if not axes:
        return check(policies)
    result, valid = jax.vmap(lambda part: check_each(check, part, axes[1:]))(policies)
    if not is_traced(valid) and not valid.all():
        first = int(np.argwhere(~np.asarray(valid))[0, 0])
        try:
            check_each(check, policies[first], axes[1:])
        except ValueError as error:
            raise ValueError(f"At {axes[0]} {first}: {error}") from None
    return result, valid


@checked
def _check_actions(given: Array, allowed: Array, terminal: Array) -> tuple[Array, list[Fault]]:
    num_actions, terminal = allowed.shape[1], terminal | ~allowed.any(1)
    actions = safe_indices(given, num_actions)
    exists = is_index(given, num_actions)
    usable = exists & pick(allowed, actions)
    chosen = actions[:, None] == jnp.arange(num_actions, dtype=jnp.int32)[None]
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
    # In a state that has no action, as in a terminal one, any policy will do.
    stuck = ~allowed.any(1)
    allowed, terminal = allowed | stuck[:, None], terminal | stuck
    policy, mass = normalise(jnp.where(allowed, given, 0))
    forbidden = "The policy gives probability {0} to {action} in {state}, where it is forbidden."
    faults = [
        Fault(~terminal[:, None] & ~allowed & (given != 0), forbidden, (given,)),
        *mass.faults(~terminal, "The policy's probabilities in {state}"),
    ]
    uniform = allowed.astype(policy.dtype) / allowed.sum(1, keepdims=True).astype(policy.dtype)
    return jnp.where((terminal & ~mass.proper)[:, None], uniform, policy), faults
