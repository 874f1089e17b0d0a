"""The rows of the GPU table. Each checks its answers, and returns its cells after the label."""

import functools
import importlib.util
import sys
from typing import NamedTuple

import jax
import numpy as np

import jaxmdp
from experiments.benchmarks import peers, textbook, workloads
from experiments.benchmarks.timing import duration, in_new_process, timed
from jaxmdp import problems


class Peer(NamedTuple):
    name: str
    seconds: float | None = None


def cells(timing, ours, peer, theirs=None):
    statistics = jax.local_devices()[0].memory_stats()
    memory = f"{statistics['peak_bytes_in_use'] / 1e6:,.0f} MB" if statistics else ""
    ratio = f"{peer.seconds / timing.warm:.3g}x" if peer.seconds else ""
    theirs = f"{peer.name}: {theirs or duration(peer.seconds)}" if peer.seconds else peer.name
    return ours, duration(timing.first), memory, theirs, ratio


def q_learning(budget, num_seeds, num_steps):
    store, keys = problems.retail_store(discount=0.95), jax.random.split(jax.random.key(0), num_seeds)
    tables, exact = textbook.Tables.of(store), jaxmdp.solve(store).q_values
    ours = timed(lambda: jaxmdp.q_learning(keys, store, num_steps), budget)
    peer = timed(lambda: textbook.q_learning(keys, tables, num_steps, False), budget)
    error, peer_error, at_start = (np.abs(q - exact).mean() for q in (ours.result.q_values, peer.result, 0))
    # The two draw different runs, so only their progress can agree.
    np.testing.assert_allclose(at_start - error, at_start - peer_error, rtol=0.2)
    np.testing.assert_array_equal(ours.result.visits.sum((1, 2)), num_steps)
    mine, theirs = (f"{num_seeds * num_steps / 1e6 / timing.warm:,.1f} M steps/s" for timing in (ours, peer))
    return cells(ours, f"{mine} ({ours.result.path})", Peer("textbook JAX", peer.warm), theirs)


def monte_carlo(budget, num_episodes):
    store, key = problems.retail_store(), jax.random.key(0)
    best, tables = jaxmdp.solve(store), textbook.Tables.of(store)
    ours = timed(lambda: jaxmdp.monte_carlo(key, store, best.policy, num_episodes, horizon=400), budget)
    peer = timed(lambda: textbook.monte_carlo(key, tables, best.policy, num_episodes, 400), budget)
    margin = 4 * ours.result.standard_error + ours.result.truncation_bound
    np.testing.assert_allclose([ours.result.mean, peer.result], best.values[15], atol=float(margin))
    mine, theirs = (f"{num_episodes * 400 / 1e9 / timing.warm:.3g} G steps/s" for timing in (ours, peer))
    return cells(ours, mine, Peer("textbook JAX", peer.warm), theirs)


def checked_solve(budget, mdp, tol):
    """Times a solve, and compares it with a tighter solution that one plain backup certifies."""
    timing = timed(lambda: jaxmdp.solve(mdp, tol=tol).values, budget)
    tight = jaxmdp.solve(mdp, tol=tol / 100, initial_values=timing.result).values
    doubt = abs(jaxmdp.bellman(mdp, tight).max(1) - tight).max() / (1 - mdp.discount)
    assert abs(timing.result - tight).max() + doubt <= 1.1 * tol, "The values miss the tolerance."
    return timing


def perishable(budget, shelf_life, lead_time, batch_sizes):
    jax.config.update("jax_enable_x64", True)
    timing = checked_solve(budget, workloads.perishable("lifo", shelf_life, lead_time), 1e-4)
    peer = Peer("mdpax is not installed" if batch_sizes else "")
    if batch_sizes and importlib.util.find_spec("mdpax"):
        settings = 0.99, 1e-4, "lifo", shelf_life, lead_time
        runs = [in_new_process(peers.mdpax_values, *settings, size) for size in batch_sizes]
        values, seconds = min(runs, key=lambda run: run[1])
        # Its span test leaves the values short by a constant.
        assert np.ptp(values - np.asarray(timing.result)) < 1e-3, "mdpax finds other values."
        peer = Peer("mdpax", seconds)
    return cells(timing, duration(timing.warm), peer)


def table(budget, build, num_states):
    jax.config.update("jax_enable_x64", True)
    timing = checked_solve(budget, build(num_states), 1e-6)
    return cells(timing, duration(timing.warm), Peer(""))


def stores(budget, count):
    jax.config.update("jax_enable_x64", True)
    models = workloads.stores(count)
    transitions, rewards = jax.vmap(lambda m: (m.transitions, m.rewards))(models)
    solve = jax.jit(jax.vmap(lambda m: jaxmdp.solve(m, tol=1e-6).values))
    timing, peer = timed(functools.partial(solve, models), budget), Peer("jaxdp is not installed")
    values = np.asarray(timing.result)
    backed_up = (np.asarray(rewards) + 0.99 * np.einsum("nsat,nt->nsa", transitions, values)).max(2)
    assert np.abs(backed_up - values).max() / 0.01 < 1e-6, "The values miss the tolerance."
    if importlib.util.find_spec("jaxdp"):
        convert, theirs = peers.jaxdp_solver(0.99)
        other = timed(
            functools.partial(jax.jit(jax.vmap(theirs)), jax.vmap(convert)(transitions, rewards)), budget
        )
        np.testing.assert_allclose(other.result, values, atol=1e-6)
        peer = Peer("jaxdp", other.warm)
    return cells(timing, duration(timing.warm), peer)


def learning_row(num_seeds, num_steps):
    return f"Q-learning, store, {num_seeds:,} seeds", q_learning, num_seeds, num_steps


def perishable_row(shelf_life, lead_time, *batch_sizes):
    label = f"Perishable stock, {11 ** (shelf_life + lead_time - 1):,} states"
    return label, perishable, shelf_life, lead_time, batch_sizes


def machine():
    device = jax.local_devices()[0]
    return device.platform, f"{device.device_kind}, JAX {jax.__version__}, Python {sys.version.split()[0]}"


def all_rows(small):
    """Each row's label, function and arguments. The small ones run the same code in seconds on a CPU."""
    episodes, num_stores, sparse, dense = (2000, 8, 200, 20) if small else (10**6, 65_536, 2 * 10**6, 10**4)
    learning = [(8, 5000)] if small else [(seeds, 20_000) for seeds in (64, 1024, 16_384, 65_536)]
    stocks = [(1, 1, 1024)] if small else [(3, 2, 16_384), (5, 2, 16_384, 65_536), (5, 3)]
    return [
        *(learning_row(*sizes) for sizes in learning),
        (f"Monte-Carlo, {episodes:,} episodes of 400 steps", monte_carlo, episodes),
        *(perishable_row(*sizes) for sizes in stocks),
        (f"{num_stores:,} stores under `vmap`", stores, num_stores),
        (f"Sparse, {sparse:,} x 10 x 10", table, workloads.random_sparse, sparse),
        (f"Dense, {dense:,} x 10", table, workloads.random_dense, dense),
    ]
