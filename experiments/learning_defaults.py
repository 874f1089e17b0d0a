"""The default step size and exploration against the alternatives, on five problems at three discounts."""

import jax
import numpy as np

import jaxmdp
from jaxmdp import problems

keys = jax.random.split(jax.random.key(0), 32)
PROBLEMS = {
    "store": (problems.retail_store(), 10**6),
    "robot": (problems.transport_robot(), 10**5),
    "garnet": (problems.garnet(keys[0], num_states=30), 10**6),
    "forest": (problems.forest(num_states=5), 10**5),
    "grid": (problems.gridworld(["....G", ".#.#.", "....."], slip=0.2), 10**5),
}
SETTINGS = {
    "defaults": {},
    "epsilon 0.1": {"exploration": 0.1},
    "epsilon 1": {"exploration": 1.0},
    "step size 0.1": {"step_size": 0.1},
    "1 / (1 + n)": {"step_size": jaxmdp.polynomial(1)},
    "(1 + n)^-0.6": {"step_size": jaxmdp.polynomial(0.6)},
    "(1 + n)^-0.6, averaged": {"step_size": jaxmdp.polynomial(0.6), "average": True},
    "defaults, averaged": {"average": True},
}

errors = {}
for name, (problem, steps) in PROBLEMS.items():
    for discount in (0.9, 0.95, 0.99):
        mdp = problem.replace(discount=discount)
        error = jax.vmap(jaxmdp.q_error(mdp))
        runs = (jaxmdp.q_learning(keys, mdp, steps, **options) for options in SETTINGS.values())
        errors[name, discount] = np.array([np.median(error(run.q_values)) for run in runs])
        # As a share of the values' size, so that the problems can be compared.
        if discount == 0.95:
            print(f"{name}: {errors[name, discount][0]:.3g} with the defaults after {steps:,} steps")
        errors[name, discount] /= np.abs(jaxmdp.solve(mdp).values).max()

shares = np.array(list(errors.values()))
print("\n| Setting | Median error | Worst error | Worst case |\n|---|---|---|---|")
for setting, column in zip(SETTINGS, shares.T):
    print(f"| {setting} | {np.median(column):.2%} | {column.max():.1%} | {list(errors)[column.argmax()]} |")
