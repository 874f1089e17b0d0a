"""The importers on a million outcomes."""

import numpy as np
import pandas as pd
from scipy import sparse

import jaxmdp
from experiments.benchmarks.timing import duration, header, row, timed

S, A, K = 50_000, 4, 5

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    states, actions, _ = np.indices((S, A, K)).reshape(3, -1)
    successors, chances, rewards = (
        rng.integers(S, size=S * A * K),
        np.full(S * A * K, 1 / K),
        rng.random((S, A)),
    )
    paid, values = rewards[states, actions], rng.random(S)
    matrix = sparse.csr_array((chances, (states * A + actions, successors)))
    by_action = [matrix[action::A] for action in range(A)]
    frame = pd.DataFrame(
        {"state": states, "action": actions, "next_state": successors, "probability": chances, "reward": paid}
    )
    names = np.array([f"s{state:05}" for state in range(S)])
    named = frame.assign(state=names[states], next_state=names[successors])
    outcomes = list(zip(chances.tolist(), successors.tolist(), paid.tolist(), [False] * len(paid)))
    table = {s: {a: outcomes[(s * A + a) * K : (s * A + a + 1) * K] for a in range(A)} for s in range(S)}
    calls = {
        "`from_scipy`": lambda: jaxmdp.from_scipy(matrix, rewards, 0.9),
        "`from_mdptoolbox`": lambda: jaxmdp.from_mdptoolbox(by_action, rewards, 0.9),
        "`from_quantecon`": lambda: jaxmdp.from_quantecon(
            rewards.ravel(), matrix, 0.9, states[::K], actions[::K]
        ),
        "`from_gymnasium`": lambda: jaxmdp.from_gymnasium(table, 0.9),
        "`from_table`, integers": lambda: jaxmdp.from_table(frame, 0.9),
        "`from_table`, names": lambda: jaxmdp.from_table(named, 0.9),
        "`from_transitions`": lambda: jaxmdp.from_transitions(states, actions, paid, successors, 0.9),
    }
    header("A million outcomes", "Warm", "First call")
    for name, call in calls.items():
        timing = timed(call)
        np.testing.assert_allclose(
            jaxmdp.bellman(timing.result, values), rewards + 0.9 * (matrix @ values).reshape(S, A), rtol=1e-5
        )
        row(name, duration(timing.warm), duration(timing.first))
