"""Deep and slowly mixing models: `python -m experiments.benchmarks.deep [FOLDER]`.

The folder, which MODELS can also name, holds models of the Quantitative Verification Benchmark Set
(github.com/ahartmanns/qcomp, CC-BY 4.0). Each is its PRISM file and an `.npz` of its tables, with the published answer
in `meta`. Storm runs if stormpy is installed. Every answer is checked.
"""

import importlib.util
import json
import math
import os
import statistics
import sys
from pathlib import Path

import jax
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

import jaxmdp
from experiments.benchmarks import workloads
from experiments.benchmarks.timing import duration, header, in_new_process, once, row, timed

# Storm's sound mode stops at this relative error.
PRECISION = 1e-6
STORM_SECONDS = 20
ARRIVAL, SERVICES, SERVICE_COSTS = 0.3, np.array([0.25, 0.35, 0.5, 0.7]), np.array([0, 2, 8, 25])


def load(path):
    """The model, and a function that solves it to a `tol` and gives the answer and its bound."""
    tables = dict(np.load(path))
    meta, starts, first = json.loads(str(tables["meta"])), tables["state_starts"], int(tables["initial"])
    states, sign = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), -1 if meta["minimise"] else 1
    rows = tables["probabilities"], tables["successors"], tables["row_starts"]
    mdp = jaxmdp.from_quantecon(
        sign * tables["rewards"],
        sparse.csr_array(rows, (len(states), len(starts) - 1)),
        1,
        states,
        np.arange(len(states)) - starts[states],
        terminal=tables["goal"] | tables["avoid"],
        initial=first,
    )

    def answer(tol):
        if meta["property"].startswith("P"):
            found = jaxmdp.reach_probability(mdp, tables["goal"], minimise=meta["minimise"], tol=tol)
            return np.asarray(found.values)[first], np.asarray(found.error_bounds)[first]
        found = jaxmdp.solve(mdp, tol=tol)
        return sign * np.asarray(found.values)[first], np.asarray(found.error_bounds)[first]

    return mdp, meta, answer


def storm(folder, meta):
    """Its answer and its time, without building the model."""
    import stormpy

    source = next(folder.glob(Path(meta["source"].split()[-1]).stem + ".p*m"))
    program = stormpy.parse_prism_program(str(source))
    properties = stormpy.parse_properties(meta["property"], program)
    program, properties = stormpy.instantiate_constants(program, meta["constants"], properties)
    model, sound = stormpy.build_model(program, properties), stormpy.environments.sound()
    timing = timed(lambda: stormpy.model_checking(model, properties[0], environment=sound))
    return float(timing.result[model.initial_states[0]]), timing.warm


def model_checking(folder):
    header("Model", "States", "jaxmdp", "First call", "Without `tol`", "Storm, sound", "Ratio")
    ratios, has_storm = {}, importlib.util.find_spec("stormpy") is not None
    for path in sorted(folder.glob("*.npz")):
        mdp, meta, answer = load(path)
        exact = meta["answer"]
        try:
            ours, tight = (timed(lambda tol=tol, f=answer: f(tol)) for tol in (PRECISION * exact, None))
            for value, bound in (ours.result, tight.result):
                assert abs(value - exact) <= bound + 1e-15 * exact <= 1.001 * PRECISION * exact, path
            cells = map(duration, (ours.warm, ours.first, tight.warm))
        except jaxmdp.SolveError:
            ours, cells = None, ("refused", "", "")
        peer = in_new_process(storm, folder, meta, timeout=STORM_SECONDS) if has_storm else None
        assert peer is None or abs(peer[0] / exact - 1) < 2 * PRECISION, path
        if peer and ours:
            ratios[path.stem] = peer[1] / ours.warm, mdp.num_states
        theirs = duration(peer[1]) if peer else "stopped" if has_storm else "not installed"
        row(
            path.stem,
            f"{mdp.num_states:,}",
            *cells,
            theirs,
            f"{peer[1] / ours.warm:.2f}x" if peer and ours else "",
        )
    if ratios:
        every, large = ([x for x, size in ratios.values() if size > least] for least in (0, 10_000))
        print(f"\nThe geometric mean of the ratios is {statistics.geometric_mean(every):.2f}x", end="")
        print(f", and {statistics.geometric_mean(large):.2f}x above 10,000 states." if large else ".")


def service_rates(size=4001):
    """A queue whose server may work faster at a price. Each waiting job costs 1 a step."""
    lengths = np.arange(size)
    successors = np.clip(lengths[:, None, None] + [1, -1, 0], 0, size - 1).repeat(len(SERVICES), 1)
    chances = np.stack([ARRIVAL + 0 * SERVICES, SERVICES, np.maximum(1 - ARRIVAL - SERVICES, 0)], 1)
    return successors, np.broadcast_to(chances, successors.shape), -(lengths[:, None] + SERVICE_COSTS + 0.0)


def scipy_policy_iteration(successors, chances, rewards):
    """The gain. It takes the place of state 0's bias among the unknowns."""
    size, states = len(rewards), np.arange(len(rewards))
    policy = np.full(size, rewards.shape[1] - 1)
    while True:
        places = np.repeat(states, 3), successors[states, policy].ravel()
        matrix = sparse.eye_array(size) - sparse.csc_array(
            (chances[states, policy].ravel(), places), (size, size)
        )
        bias = linalg.spsolve(
            sparse.hstack([np.ones((size, 1)), matrix[:, 1:]], "csc"), rewards[states, policy]
        )
        gain, bias[0] = bias[0], 0
        q = rewards + (chances * bias[successors]).sum(2)
        better = np.where(q.max(1) > q[states, policy] + 1e-9, q.argmax(1), policy)
        if (better == policy).all():
            return gain
        policy = better


def queue():
    jax.config.update("jax_enable_x64", True)
    tables = service_rates()
    mdp = jaxmdp.sparse(*tables, 1)
    ours, theirs = timed(lambda: jaxmdp.solve_average(mdp)), timed(lambda: scipy_policy_iteration(*tables))
    assert abs(ours.result.gain - theirs.result) <= ours.result.error_bound + 1e-7 < 1e-4
    return ours.warm, ours.first, theirs.warm


def maze(size=1000):
    jax.config.update("jax_enable_x64", True)
    mdp = workloads.maze(size)
    ours = timed(lambda: jaxmdp.solve(mdp, tol=1e-4))
    moves = workloads.as_tables(mdp)[0].tocoo()
    back = sparse.csr_array((moves.data, (moves.col, moves.row // 4)), (mdp.num_states,) * 2)
    steps = csgraph.dijkstra(back, indices=mdp.num_states - 1, unweighted=True)
    exact = np.where(mdp.terminal, 0, np.expm1(steps * math.log(0.9999)) / 1e-4)
    assert np.abs(ours.result.values - exact).max() <= ours.result.error_bound + 1e-8
    return ours.warm, ours.first, None


def cliff():
    mdp = jaxmdp.problems.cliff_walking()
    solution, first = once(lambda: jaxmdp.solve(mdp))
    assert solution.values[36] == -13
    return timed(lambda: jaxmdp.solve(mdp), 0.2).warm, first, None


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if folder := next(iter(sys.argv[1:]), os.environ.get("MODELS")):
        if not any(Path(folder).glob("*.npz")):
            sys.exit(f"{folder} holds no .npz file.")
        model_checking(Path(folder))
    header("Workload", "jaxmdp", "First call", "SciPy policy iteration", "Ratio")
    for title, workload in {
        "Service rates, 4,001 states, average cost": queue,
        "Maze, 1,000 x 1,000, discount 0.9999": maze,
        "Cliff walking, discount 1, float32": cliff,
    }.items():
        warm, first, peer = in_new_process(workload)
        row(
            title,
            duration(warm),
            duration(first),
            *((duration(peer), f"{peer / warm:.2f}x") if peer else ("", "")),
        )
