"""The algorithms as a textbook gives them, in float64 numpy. Nothing here comes from jaxmdp."""

import itertools
from typing import NamedTuple

import numpy as np


class Table(NamedTuple):
    transitions: np.ndarray  # [S, A, S]
    rewards: np.ndarray  # [S, A]
    discount: float
    allowed: np.ndarray
    terminal: np.ndarray

    @property
    def live(self):
        return self.allowed & ~self.terminal[:, None]


def table(transitions, rewards, discount, allowed=None, terminal=None):
    transitions, rewards = np.array(transitions, float), np.array(rewards, float)
    allowed = np.ones(rewards.shape, bool) if allowed is None else np.array(allowed, bool)
    terminal = np.zeros(len(rewards), bool) if terminal is None else np.array(terminal, bool)
    live = allowed & ~terminal[:, None]
    transitions[~live], rewards[~live] = 0, 0
    transitions[live] /= transitions[live].sum(-1, keepdims=True)
    return Table(transitions, rewards, discount, allowed, terminal)


def bellman(m, values):
    q = m.rewards + m.discount * m.transitions @ np.where(m.terminal, 0, values)
    return np.where(m.allowed, q, -np.inf)


def probabilities(m, policy):
    policy = np.asarray(policy)
    if policy.ndim == 1:
        return np.eye(m.rewards.shape[1])[policy]
    return policy.astype(float) / policy.sum(1, keepdims=True, dtype=float)


def chain(m, policy):
    weights = probabilities(m, policy)
    return np.einsum("sa,sat->st", weights, m.transitions), (weights * m.rewards).sum(1)


def evaluate(m, policy, temperature=0.0):
    transitions, rewards = chain(m, policy)
    weights = probabilities(m, policy)
    entropy = -(weights * np.log(np.where(weights > 0, weights, 1))).sum(1)
    rewards = rewards + temperature * entropy * ~m.terminal
    matrix = np.eye(len(rewards)) - m.discount * transitions
    values = np.linalg.solve(matrix, rewards)
    # One refinement in extended precision, so that the reference is tighter than the bounds that it judges.
    wide = transitions.astype(np.longdouble)
    wide /= np.where(m.terminal, 1, wide.sum(1))[:, None]
    return values + np.linalg.solve(matrix, (rewards + m.discount * (wide @ values) - values).astype(float))


def softmax(q, temperature):
    weights = np.exp((q - q.max(1, keepdims=True)) / temperature)
    return weights / weights.sum(1, keepdims=True)


def policy_iterates(m, policy, count, temperature=0.0):
    iterates = []
    for _ in range(count):
        iterates.append(evaluate(m, policy, temperature))
        q = bellman(m, iterates[-1])
        policy = softmax(q, temperature) if temperature else q.argmax(1)
    return np.array(iterates)


def solve(m, temperature=0.0):
    return policy_iterates(m, m.allowed.argmax(1), 40, temperature)[-1]


def sweeps(m, values, count):
    iterates = [np.where(m.terminal, 0, values)]
    while len(iterates) < count:
        iterates.append(bellman(m, iterates[-1]).max(1))
    return np.array(iterates)


def occupancy(m, policy, initial):
    transitions, _ = chain(m, policy)
    visits = np.linalg.solve(np.eye(len(initial)) - m.discount * transitions.T, initial)
    return visits[:, None] * probabilities(m, policy) * m.live


def backward_induction(m, horizon, final, temperature=0.0):
    values = [np.where(m.terminal, 0, final)]
    for _ in range(horizon):
        q = bellman(m, values[0])
        best = temperature * np.logaddexp.reduce(q / temperature, 1) if temperature else q.max(1)
        values.insert(0, np.where(m.terminal, 0, best))
    return np.array(values)


def every_policy(m):
    return map(np.array, itertools.product(*map(np.flatnonzero, m.allowed)))


def ends(m, policy):
    steps = np.linalg.matrix_power((chain(m, policy)[0] > 0) + np.eye(len(m.terminal)), len(m.terminal))
    return (steps @ m.terminal > 0).all()


def long_run_matrix(m, policy):
    """The limit of the lazy chain's powers. A terminal state stays."""
    matrix = (chain(m, policy)[0] + np.diag(1.0 + m.terminal)) / 2
    for _ in range(60):
        matrix = matrix @ matrix
        matrix /= matrix.sum(1, keepdims=True)
    return matrix


def gains(m, policy):
    return long_run_matrix(m, policy) @ chain(m, policy)[1]


def return_variance(m, policy, outcome_rewards):
    """From the second moment. `outcome_rewards` is `[S, A, S]`."""
    values, chances = evaluate(m, policy), probabilities(m, policy)[..., None] * m.transitions
    once = (chances * outcome_rewards * (outcome_rewards + 2 * m.discount * values)).sum((1, 2))
    return np.linalg.solve(np.eye(len(values)) - m.discount**2 * chances.sum(1), once) - values**2


def epsilon_greedy(row, epsilon):
    allowed, best = np.isfinite(row), row == row.max()
    return epsilon * allowed / allowed.sum() + (1 - epsilon) * best / best.sum()


def learning_target(rule, reward, discount, row, *, next_action=None, epsilon=None, other_row=None):
    if rule == "sarsa":
        return reward + discount * row[next_action]
    if rule == "expected_sarsa":
        return reward + discount * epsilon_greedy(row, epsilon) @ np.where(np.isfinite(row), row, 0)
    if rule == "double_q_learning":
        return reward + discount * other_row[row.argmax()]
    return reward + discount * row.max()


def derivative(function, x, step=1e-4):
    """Fourth-order central differences, with the new axis last."""
    x = np.asarray(x, float)
    columns = [
        (8 * (function(x + d) - function(x - d)) - (function(x + 2 * d) - function(x - 2 * d))) / (12 * step)
        for d in step * np.eye(len(x))
    ]
    return np.stack(columns, -1)
