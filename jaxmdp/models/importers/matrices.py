"""SciPy's sparse matrices, and the arguments of pymdptoolbox and QuantEcon."""

from typing import Any

import numpy as np

from jaxmdp.inputs import as_array, require_shape
from jaxmdp.models.dense import dense
from jaxmdp.models.importers.outcomes import host_indices
from jaxmdp.models.mdp import MDP
from jaxmdp.models.ragged import from_outcomes


def from_scipy(transitions: Any, rewards: Any, discount: Any, **options: Any) -> MDP:
    """A sparse model from SciPy sparse matrices, in any format.

    Args:
        transitions: A list with an `[S, S]` matrix for each action, or one `[S * A, S]` matrix whose row
            `state * A + action` is that pair's.
        rewards: `[S, A]`, or `[S * A]`, or matrices like `transitions` with a reward for each outcome.
        options: Those of `dense`.

    Examples:
        >>> import scipy.sparse
        >>> jaxmdp.from_scipy([scipy.sparse.eye(3), np.full((3, 3), 1 / 3)], np.ones((3, 2)), 0.9)
        MDP(sparse, 3 states, 2 actions, discount 0.9, float32)
    """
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


def from_mdptoolbox(transitions: Any, reward: Any, discount: Any, **options: Any) -> MDP:
    """A model from the arguments of pymdptoolbox's solvers.

    Args:
        transitions: `[A, S, S]`, or any sequence of A matrices, dense or sparse.
        reward: `[S]`, `[S, A]`, or like `transitions`.
        options: Those of `dense`.

    Examples:
        >>> jaxmdp.from_mdptoolbox(np.full((3, 2, 2), 0.5), [1, 2], 0.9)
        MDP(dense, 2 states, 3 actions, discount 0.9, float32)
    """
    transitions, reward = (list(x) if _is_sequence(x) else x for x in (transitions, reward))
    if not _holds_sparse(reward) and np.ndim(reward) == 1:
        reward = as_array(reward, "reward")[:, None].repeat(len(transitions), 1)
    if _holds_sparse(transitions) or _holds_sparse(reward):
        return from_scipy(list(transitions), reward, discount, **options)
    return dense(transitions, reward, discount, layout="action,state,next", **options)


def from_quantecon(
    R: Any, Q: Any = None, beta: Any = None, s_indices: Any = None, a_indices: Any = None, **options: Any
) -> MDP:
    """A model from a QuantEcon `DiscreteDP`, or from its arguments in either formulation.

    A reward of `-inf`, and a pair that `s_indices` and `a_indices` leave out, is forbidden.

    Args:
        options: Those of `dense`.

    Examples:
        >>> jaxmdp.from_quantecon([5, 10, -1], [[0.5, 0.5], [0, 1], [0, 1]], 0.95, [0, 0, 1], [0, 1, 0])
        MDP(sparse, 2 states, 2 actions, discount 0.95, 1 forbidden, float32)
    """
    if Q is None:
        return from_quantecon(R.R, R.Q, R.beta if beta is None else beta, R.s_indices, R.a_indices, **options)
    if not _is_sparse(Q) and np.ndim(Q) == 3:
        return dense(Q, R, beta, **options)
    if s_indices is None or a_indices is None:
        raise ValueError("Q has a row for each pair, so pass s_indices and a_indices.")
    matrix, given = _as_matrix(Q).tocoo(), np.asarray(as_array(R, "R"), float)
    states, actions = (
        host_indices(s_indices, "s_indices", matrix.shape[1]),
        host_indices(a_indices, "a_indices"),
    )
    for name, column in (("R", given), ("s_indices", states), ("a_indices", actions)):
        require_shape(column, name, {"[rows of Q]": matrix.shape[:1]})
    shape = matrix.shape[1], int(actions.max()) + 1
    pairs = states * shape[1] + actions
    if (repeats := np.bincount(pairs)).max() > 1:
        raise ValueError(
            "state {}, action {} is listed more than once.".format(*divmod(repeats.argmax(), shape[1]))
        )
    rewards = np.full(shape, -np.inf)
    rewards[states, actions] = given
    return from_outcomes(pairs[matrix.row], matrix.col, matrix.data, rewards, shape, beta, **options)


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
