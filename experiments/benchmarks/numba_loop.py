"""Q-learning and differential Q-learning, as a researcher would write them with Numba."""

import numba
import numpy as np


@numba.njit(inline="always")
def choose(row, epsilon):
    draw = np.random.random()
    return int(draw / epsilon * len(row)) if draw < epsilon else row.argmax()


@numba.njit(inline="always")
def draw_outcome(cumulative):
    draw, outcome = np.random.random(), 0
    while outcome < len(cumulative) - 1 and cumulative[outcome] < draw:
        outcome += 1
    return outcome


@numba.njit(inline="always")
def largest(row):
    best = row[0]
    for other in range(1, len(row)):
        best = max(best, row[other])
    return best


@numba.njit(parallel=True, fastmath=True)
def q_learning(num_seeds, successors, cumulative, rewards, discount, start, num_steps):
    num_states, num_actions, _ = successors.shape
    tables = np.zeros((num_seeds, num_states, num_actions), np.float32)
    for seed in numba.prange(num_seeds):
        np.random.seed(seed)
        q, visits, state = tables[seed], np.zeros((num_states, num_actions), np.int32), start
        for _ in range(num_steps):
            action = choose(q[state], 0.5)
            outcome = draw_outcome(cumulative[state, action])
            next_state = successors[state, action, outcome]
            error = rewards[state, action, outcome] + discount * largest(q[next_state]) - q[state, action]
            q[state, action] += error / (1 + (1 - discount) * visits[state, action])
            visits[state, action] += 1
            state = next_state
    return tables


@numba.njit(parallel=True, fastmath=True)
def differential(num_seeds, successors, cumulative, rewards, start, num_steps, epsilon, rate, gain_rate):
    """Each run's total reward."""
    totals = np.zeros(num_seeds)
    for seed in numba.prange(num_seeds):
        np.random.seed(seed)
        q, gain, total, state = np.zeros(successors.shape[:2], np.float32), 0.0, 0.0, start
        for _ in range(num_steps):
            action = choose(q[state], epsilon)
            outcome = draw_outcome(cumulative[state, action])
            next_state, reward = successors[state, action, outcome], rewards[state, action, outcome]
            error = reward - gain + largest(q[next_state]) - q[state, action]
            q[state, action] += rate * error
            gain, total, state = gain + gain_rate * error, total + reward, next_state
        totals[seed] = total
    return totals
