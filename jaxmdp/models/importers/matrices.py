"""SciPy's sparse matrices, and the arguments of pymdptoolbox and QuantEcon."""

import typing
from collections.abc import Mapping
from typing import Any, Protocol, Unpack

import numpy as np

from jaxmdp._core.inputs import as_array, require_shape
from jaxmdp._core.tracing import is_traced
from jaxmdp._core.types import Matrices, ModelOptions, Numbers, Scalar
from jaxmdp.models.checks import label
from jaxmdp.models.dense import dense
from jaxmdp.models.importers.outcomes import Outcomes, host_indices, with_end_state
from jaxmdp.models.labels import Axis, as_label, by_label, is_pandas
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import as_allowed, as_terminal, model_axes, read_labels
from jaxmdp.models.ragged import BYTES_TO_BUILD, from_outcomes, require_pairs

# A model this large, with this many times the pairs that it uses, is built only on request.
_WASTEFUL_BYTES, _WASTEFUL_RATIO = 2**30, 16


class DiscreteDP(Protocol):
    """QuantEcon's model."""

    R: np.ndarray
    Q: Matrices
    beta: float
    s_indices: np.ndarray | None
    a_indices: np.ndarray | None


def from_scipy(
    transitions: Matrices, rewards: Matrices, discount: Scalar, **options: Unpack[ModelOptions]
) -> MDP:
    """A sparse model from SciPy sparse matrices, in any format.

    Args:
        transitions: A list or a dict with an `[S, S]` matrix for each action, or one `[S * A, S]` matrix whose row
            `state * A + action` is that pair's.
        rewards: `[S, A]`, or `[S * A]`, or matrices like `transitions` with a reward for each outcome.
        options: Those of `dense`.

    Examples:
        >>> import scipy.sparse
        >>> jaxmdp.from_scipy([scipy.sparse.eye(3), np.full((3, 3), 1 / 3)], np.ones((3, 2)), 0.9)
        MDP(sparse, 3 states, 2 actions, discount 0.9, float32)
    """
    return _from_matrices(*_in_order(transitions, rewards, options), discount)


def _from_matrices(transitions: Any, rewards: Any, options: Any, discount: Scalar) -> MDP:
    matrix = _by_pair(transitions, "transitions").tocoo()
    shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
    by_outcome = _holds_sparse(rewards) or np.ndim(rewards) == 3
    if by_outcome and not (_is_sparse(rewards) and rewards.shape == shape):
        paid = _by_pair(rewards, "rewards")
        require_shape(paid, "rewards", {"that of transitions, by pair": matrix.shape})
        rewards = paid[matrix.row, matrix.col]
    else:
        rewards = as_array(rewards.toarray() if by_outcome else rewards, "rewards")
        require_shape(rewards, "rewards", {"[S, A]": shape, "[S * A]": matrix.shape[:1]})
        rewards = rewards.reshape(shape)
    return from_outcomes(matrix.row, matrix.col, matrix.data, rewards, shape, discount, **options)


def from_mdptoolbox(
    transitions: Matrices, reward: Matrices, discount: Scalar, **options: Unpack[ModelOptions]
) -> MDP:
    """A model from the arguments of pymdptoolbox's solvers.

    Args:
        transitions: `[A, S, S]`, or a sequence or a dict of A matrices, dense or sparse.
        reward: `[S]`, `[S, A]`, or like `transitions`. If rewards `[S]` pay for being in a state that `terminal`
            lists, that state pays once and leads to one more state, which is terminal.
        options: Those of `dense`.

    Examples:
        >>> jaxmdp.from_mdptoolbox(np.full((3, 2, 2), 0.5), [1, 2], 0.9)
        MDP(dense, 2 states, 3 actions, discount 0.9, float32)
    """
    return _from_toolbox(*_in_order(transitions, reward, options), discount)


def _from_toolbox(transitions: Any, reward: Any, options: Any, discount: Scalar) -> MDP:
    if not _holds_sparse(reward) and np.ndim(reward) == 1:
        by_state = as_array(reward, "reward")
        reward = by_state[:, None].repeat(len(transitions), 1)
        terminal = as_terminal(
            options.get("terminal"), len(reward), model_axes(reward.shape, options)[0].names
        )
        if terminal is not None and is_traced((by_state, terminal)):
            raise ValueError(
                "A terminal state may have a reward of its own, which traced rewards [S] do not show. Pass "
                "rewards [S, A], of which a terminal state earns none."
            )
        if terminal is not None and np.asarray(by_state)[np.asarray(terminal)].any():
            return _with_terminal_rewards(
                transitions, np.asarray(by_state), np.asarray(terminal), discount, options
            )
    if _holds_sparse(transitions) or _holds_sparse(reward):
        return from_scipy(list(transitions), reward, discount, **options)
    return dense(transitions, reward, discount, layout="action,state,next", **options)


def _with_terminal_rewards(
    transitions: Any, rewards: np.ndarray, last: np.ndarray, discount: Any, options: dict[str, Any]
) -> MDP:
    """The states marked in `last` pay their own reward, and then the episode ends."""
    matrix, shape = _by_pair(list(transitions), "transitions").tocoo(), (len(rewards), len(transitions))
    require_shape(rewards, "reward", {"[S]": matrix.shape[1:]})
    exits, kept = np.flatnonzero(last.repeat(shape[1])), ~last[matrix.row // shape[1]]
    pairs = np.append(matrix.row[kept], exits)
    successors, probabilities = (
        np.append(x[kept], np.ones(len(exits), int)) for x in (matrix.col, matrix.data)
    )
    if options.get("allowed") is not None:
        options["allowed"] = as_allowed(options["allowed"], shape) | last[:, None]
    if options.get("initial") is None and not last.all():
        options["initial"] = ~last / np.sum(~last)
    outcomes = Outcomes(pairs, successors, probabilities, np.append(rewards, 0)[:, None].repeat(shape[1], 1))
    return with_end_state(outcomes, last[pairs // shape[1]], shape, discount, **options | {"terminal": None})


def from_quantecon(
    R: Numbers | DiscreteDP,
    Q: Matrices | None = None,
    beta: Scalar | None = None,
    s_indices: Numbers | None = None,
    a_indices: Numbers | None = None,
    *,
    renumber_actions: bool | None = None,
    **options: Unpack[ModelOptions],
) -> MDP:
    """A model from a QuantEcon `DiscreteDP`, or from its arguments in either formulation.

    A reward of `-inf`, and a pair that `s_indices` and `a_indices` leave out, is forbidden. A model's
    `state_values` and `action_values` become the names, if they are distinct and the actions keep their numbers.

    Args:
        renumber_actions: Numbers each state's actions from 0, in the order of `a_indices`. A model takes memory
            for every state and every action index, so this suits actions that are the next state's index. By
            default the indices are kept, unless most of a gigabyte would go unused, which is an error.
        options: Those of `dense`.

    Examples:
        >>> jaxmdp.from_quantecon([5, 10, -1], [[0.5, 0.5], [0, 1], [0, 1]], 0.95, [0, 0, 1], [0, 1, 0])
        MDP(sparse, 2 states, 2 actions, discount 0.95, 1 forbidden, float32)
    """
    if Q is None:
        model = typing.cast(DiscreteDP, R)
        arguments = model.R, model.Q, model.beta if beta is None else beta, model.s_indices, model.a_indices
        names: Any = {"state_names": _as_labels(getattr(model, "state_values", None))}
        if not renumber_actions:
            names["action_names"] = _as_labels(getattr(model, "action_values", None))
        return from_quantecon(*arguments, renumber_actions=renumber_actions, **names | options)
    table: Any = Q
    if not _is_sparse(table) and np.ndim(table) == 3:
        if s_indices is not None or a_indices is not None or renumber_actions:
            raise ValueError(
                "Q has shape [S, A, S], so it takes no s_indices, a_indices or renumber_actions."
            )
        named: Any = {"rewards": R, "discount": beta, **options}
        return dense(table, **named)
    if s_indices is None or a_indices is None:
        raise ValueError("Q has a row for each pair, so pass s_indices and a_indices.")
    matrix, given = _as_matrix(Q).tocoo(), np.asarray(as_array(R, "R"), float)
    states, actions = (
        host_indices(s_indices, "s_indices", matrix.shape[1]),
        host_indices(a_indices, "a_indices"),
    )
    for name, column in (("R", given), ("s_indices", states), ("a_indices", actions)):
        require_shape(column, name, {"[rows of Q]": matrix.shape[:1]})
    ranks = _ranks(states, actions)
    actions = ranks if renumber_actions else actions
    shape = matrix.shape[1], int(actions.max()) + 1
    advice = "Pass renumber_actions=True to number each state's actions from 0."
    needed = BYTES_TO_BUILD * shape[0] * shape[1]
    if (
        renumber_actions is None
        and needed > _WASTEFUL_BYTES
        and shape[1] > _WASTEFUL_RATIO * (ranks.max() + 1)
    ):
        raise MemoryError(
            f"These {len(states):,} pairs use {shape[1]:,} action indices, so the model needs about "
            f"{needed / 1e9:,.1f} GB. {advice} Or pass False to keep the indices."
        )
    require_pairs(shape, advice)
    rewards = np.full(shape, -np.inf)
    rewards[states, actions] = given
    pairs = states * shape[1] + actions
    return from_outcomes(pairs[matrix.row], matrix.col, matrix.data, rewards, shape, beta, **options)


def _as_labels(values: Any) -> list[str] | None:
    """QuantEcon's values may be rows, and may repeat. Names may not, so those are left out."""
    if values is None:
        return None
    labels = [str(tuple(x) if isinstance(x, list) else x) for x in np.asarray(values).tolist()]
    return labels if len(set(labels)) == len(labels) else None


def _ranks(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Each pair's place among the actions of its state."""
    order = np.argsort(states * (actions.max() + 1) + actions, kind="stable")
    states, actions = states[order], actions[order]
    repeats = (np.diff(states) == 0) & (np.diff(actions) == 0)
    if repeats.any():
        place = repeats.argmax()
        raise ValueError(f"state {states[place]}, action {actions[place]} is listed more than once.")
    counts, ranks = np.bincount(states), np.empty_like(order)
    ranks[order] = np.arange(len(order)) - (np.cumsum(counts) - counts)[states]
    return ranks


def _in_order(transitions: Any, rewards: Any, options: Any) -> tuple[Any, Any, Any]:
    """The arguments without dicts and pandas objects. Their labels name the actions and the states, if nothing does."""
    transitions, rewards = (list(x) if _is_sequence(x) else x for x in (transitions, rewards))
    if _is_sparse(transitions):
        shape = transitions.shape[-1], transitions.shape[0] // transitions.shape[-1]
    else:
        first = next(iter(transitions.values() if isinstance(transitions, Mapping) else transitions), ())
        shape = (np.shape(first) or (0,))[0], len(transitions)
        if options.get("state_names") is None and is_pandas(first):
            options["state_names"] = _as_text(first.index)
        if options.get("action_names") is None and isinstance(transitions, Mapping):
            options["action_names"] = _as_text(transitions)
    states, actions = model_axes(shape, options)

    def matrices(given: Any, name: str) -> Any:
        if isinstance(given, Mapping):
            keys = by_label(dict(zip(given, range(len(given)))), name, actions, missing=-1).tolist()
            if -1 in keys:
                raise ValueError(
                    f"{name} has no matrix for {label('action', keys.index(-1), actions.names)}."
                )
            given = [list(given.values())[place] for place in keys]
        return [by_label(x, name, states, states, missing=0) for x in given] if _is_sequence(given) else given

    entries = rewards.values() if isinstance(rewards, Mapping) else rewards if _is_sequence(rewards) else ()
    if np.ndim(next(iter(entries), 0)) == 2:
        rewards = matrices(rewards, "rewards")
    elif is_pandas(rewards) and rewards.index.nlevels == 1 and len(rewards) > states.size:
        rewards = by_label(rewards, "rewards", Axis("pair", states.size * actions.size, None))
    else:
        rewards = by_label(rewards, "rewards", states, actions)
    options |= {"state_names": states.names, "action_names": actions.names}
    return matrices(transitions, "transitions"), rewards, read_labels(options, shape)


def _as_text(labels: Any) -> list[Any] | None:
    return list(labels) if any(isinstance(as_label(x), str) for x in labels) else None


def _is_sparse(value: Any) -> bool:
    return hasattr(value, "tocoo")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind == "O")


def _holds_sparse(value: Any) -> bool:
    return any(map(_is_sparse, value)) if _is_sequence(value) else _is_sparse(value)


def _as_matrix(value: Any) -> Any:
    # Importing it takes longer than importing the whole package.
    from scipy import sparse

    return sparse.csr_array(value if _is_sparse(value) else np.asarray(value))


def _by_pair(matrices: Any, name: str) -> Any:
    """One matrix whose row `state * A + action` is that pair's."""
    from scipy import sparse

    if _is_sparse(matrices):
        if matrices.ndim != 2 or matrices.shape[0] % matrices.shape[1]:
            raise ValueError(f"One matrix of {name} must have shape [S * A, S], not {matrices.shape}.")
        return _as_matrix(matrices)
    each = list(map(_as_matrix, matrices))
    size = each[0].shape[-1]
    for action, matrix in enumerate(each):
        require_shape(matrix, f"{name}[{action}]", {"[S, S]": (size, size)})
    return sparse.vstack(each, "csr")[np.arange(len(each) * size).reshape(len(each), size).T.ravel()]
