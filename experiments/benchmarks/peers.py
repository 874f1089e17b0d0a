"""The other libraries. Each function solves one workload at one setting, and returns its values and its time."""

import contextlib
import io

import numpy as np
from scipy import sparse

from experiments.benchmarks.timing import once, timed

_LIMIT = 10**6


def _fastest(call):
    """Repeats a call only if it is quick."""
    result, seconds = once(call)
    return (result, seconds) if seconds > 5 else (result, timed(call, 1).warm)


def quantecon(transitions, rewards, discount, tol, method, count=None):
    """`count` is the sweeps of "mpi", or the most iterations of "pi", which may cycle among ties."""
    from quantecon.markov import DiscreteDP

    def build(transitions, rewards):
        if not sparse.issparse(transitions):
            return DiscreteDP(rewards, transitions.reshape(*rewards.shape, -1), discount)
        return DiscreteDP(rewards.ravel(), transitions, discount, *np.indices(rewards.shape).reshape(2, -1))

    model = build(transitions, rewards)
    # Compiles its Numba code.
    model.bellman_operator(np.zeros(len(rewards)), sigma=np.zeros(len(rewards), int))
    options = {"k": count, "max_iter": _LIMIT} if method == "mpi" else {"max_iter": count or _LIMIT}
    return _fastest(lambda: model.solve(method, epsilon=2 * tol, **options).v)


def mdpsolver(transitions, rewards, discount, tol, algorithm, sweeps=100):
    import mdpsolver

    rows, num_actions = sparse.lil_matrix(transitions), rewards.shape[1]
    lists = {"tranMatProbs": rows.data, "tranMatColumns": rows.rows}
    lists = {name: table.reshape(-1, num_actions).tolist() for name, table in lists.items()}
    times = []
    # A second solve of one model would start from the first one's answer.
    while len(times) < 3 and sum(times) < 3:
        model = mdpsolver.model()
        model.mdp(discount=discount, rewards=rewards.tolist(), **lists)
        times.append(once(lambda model=model: model.solve(algorithm, tol, parIterLim=sweeps))[1])
    return np.array(model.getValueVector()), min(times)


def pymdptoolbox(transitions, rewards, discount, tol):
    from mdptoolbox.mdp import PolicyIteration

    by_action = np.ascontiguousarray(transitions.reshape(*rewards.shape, -1).swapaxes(0, 1))
    solver = PolicyIteration(by_action, rewards, discount)
    seconds = once(solver.run)[1]
    return np.array(solver.V), seconds


def mdpax_values(discount, tol, issue, shelf_life, lead_time, batch_size):
    from mdpax.problems.perishable_inventory.de_moor_single_product import DeMoorSingleProductPerishable
    from mdpax.solvers.value_iteration import ValueIteration

    problem = DeMoorSingleProductPerishable(
        max_useful_life=shelf_life, lead_time=lead_time, issue_policy=issue
    )
    with contextlib.redirect_stderr(io.StringIO()):
        solver = ValueIteration(
            problem, gamma=discount, epsilon=2 * tol, max_batch_size=batch_size, verbose=0
        )
        # The first sweep compiles.
        solver.solve(1)
        values, seconds = once(lambda: solver.solve(_LIMIT).values)
    return np.asarray(values), seconds


def mdpax(transitions, rewards, discount, tol, issue, batch_size):
    values, seconds = mdpax_values(discount, tol, issue, 3, 2, batch_size)
    # Its span test leaves the values short by a constant, which this adds.
    backed_up = (rewards + discount * (transitions @ values).reshape(rewards.shape)).max(1)
    change = backed_up - values
    return backed_up + discount / (1 - discount) * (change.max() + change.min()) / 2, seconds


def jaxdp_solver(discount):
    """Policy iteration on one model, from transitions `[S, A, S]` and rewards `[S, A]`."""
    import chex
    import jax
    import jax.numpy as jnp
    from jaxdp.mapping import greedy_map
    from jaxdp.mdp import MDP
    from jaxdp.planning import PolicyIteration

    chex.disable_asserts()
    method = PolicyIteration(gamma=discount)

    def convert(transitions, rewards):
        size = len(rewards)
        paid = jnp.broadcast_to(rewards.T[..., None], (rewards.shape[1], size, size))
        return MDP(
            transition=transitions.transpose(1, 2, 0),
            reward=paid,
            initial=jnp.full(size, 1 / size),
            terminal=jnp.zeros(size),
        )

    def solve(mdp):
        def improve(carry):
            new = method.update(mdp, carry[0])
            return new, jnp.abs(new.v_val - carry[0].v_val).max() > 1e-9

        first = method.init(mdp, greedy_map.v(mdp, jnp.zeros(mdp.state_size), discount))
        return jax.lax.while_loop(lambda carry: carry[1], improve, (first, True))[0].v_val

    return convert, solve


def jaxdp(transitions, rewards, discount, tol):
    import jax

    convert, solve = jaxdp_solver(discount)
    mdp = jax.jit(convert)(transitions.reshape(*rewards.shape, -1), rewards)
    solve = jax.jit(solve)
    timing = timed(lambda: solve(mdp))
    return np.asarray(timing.result), timing.warm
