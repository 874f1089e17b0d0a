"""Q-learning as a researcher would write it with Numba."""

import numba
import numpy as np


@numba.njit(parallel=True, fastmath=True)
def q_learning(num_seeds, successors, cumulative, rewards, discount, start, num_steps):
    num_states, num_actions, num_outcomes = successors.shape
    tables = np.zeros((num_seeds, num_states, num_actions), np.float32)
    for seed in numba.prange(num_seeds):
        np.random.seed(seed)
        q, visits, state = tables[seed], np.zeros((num_states, num_actions), np.int32), start
        for _ in range(num_steps):
            draw = np.random.random()
            action = int(2 * draw * num_actions) if draw < 0.5 else q[state].argmax()
            draw, outcome = np.random.random(), 0
            while outcome < num_outcomes - 1 and cumulative[state, action, outcome] < draw:
                outcome += 1
            next_state = successors[state, action, outcome]
            best = q[next_state, 0]
            for other in range(1, num_actions):
                best = max(best, q[next_state, other])
            error = rewards[state, action, outcome] + discount * best - q[state, action]
            q[state, action] += error / (1 + (1 - discount) * visits[state, action])
            visits[state, action] += 1
            state = next_state
    return tables
