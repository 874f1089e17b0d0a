"""A user's own agent beside the same algorithm in a textbook loop and in Numba, and few seeds, in float32."""

import functools

import jax
import numpy as np

import jaxmdp
from experiments.benchmarks import numba_loop, textbook
from experiments.benchmarks.textbook import EPSILON, GAIN_STEP_SIZE, STEP_SIZE, differential_q_learning
from experiments.benchmarks.timing import duration, header, row, timed
from jaxmdp import problems

KEY = jax.random.key(0)


def rate(timing, num_seeds, num_steps):
    return f"{num_seeds * num_steps / 1e6 / timing.warm:.3g}"


def own_agent(name, mdp, num_seeds, num_steps):
    keys, tables = jax.random.split(KEY, num_seeds), textbook.Tables.of(mdp)
    agent, host = differential_q_learning(mdp.num_states, mdp.num_actions), jax.device_get(tables)

    def run(keys, mdp):
        return jaxmdp.run_agent(keys, mdp, agent, num_steps).total_reward

    numbers = host.successors, host.probabilities.cumsum(-1), host.rewards, host.initial.argmax(), num_steps
    plain, *others = timings = [
        timed(lambda: run(keys, mdp)),
        timed(functools.partial(jax.jit(run), keys, mdp)),
        timed(lambda: textbook.run_agent(keys, tables, agent, num_steps)),
        timed(lambda: numba_loop.differential(num_seeds, *numbers, EPSILON, STEP_SIZE, GAIN_STEP_SIZE)),
    ]
    # All four must earn the same, on average.
    for other in others:
        assert abs(other.result.mean() - plain.result.mean()) < plain.result.std() / 2
    rates = (rate(timing, num_seeds, num_steps) for timing in timings)
    row(name, *rates, *(f"{peer.warm / plain.warm:.1f}x" for peer in others[1:]), duration(plain.first))


def by_seeds(name, mdp, num_seeds):
    keys, tables = jax.random.split(KEY, num_seeds), textbook.Tables.of(mdp)
    num_steps = max(2**20 // num_seeds, 4096)
    run, exact = functools.partial(jaxmdp.q_learning, num_steps=num_steps), jaxmdp.solve(mdp).q_values
    plain, jitted = timed(lambda: run(keys, mdp), 0.5), timed(functools.partial(jax.jit(run), keys, mdp), 0.5)
    # One key gives a plain scan, with no `vmap`.
    peer = timed(
        lambda: textbook.q_learning(keys[0] if num_seeds == 1 else keys, tables, num_steps, False), 0.5
    )
    assert np.abs(plain.result.q_values - exact).mean() < 2 * np.abs(peer.result - exact).mean()
    rates = (rate(timing, num_seeds, num_steps) for timing in (plain, jitted, peer))
    row(name, f"{num_seeds:,}", *rates, f"{peer.warm / plain.warm:.1f}x", duration(plain.first))


if __name__ == "__main__":
    store = problems.retail_store(discount=0.95)
    header(
        "Differential Q-learning",
        "Plain",
        "`jit`",
        "Textbook",
        "Numba",
        "Over textbook",
        "Over Numba",
        "First",
    )
    own_agent("Store, 256 seeds", store, 256, 20_000)
    for size in (100, 100_000):
        own_agent(f"{size:,} states, 16 seeds", problems.garnet(KEY, num_states=size), 16, 500_000)
    header("Q-learning", "Seeds", "Plain", "`jit`", "Textbook", "Over textbook", "First")
    for count in (1, 8, 32, 64, 1024):
        by_seeds("Store", store, count)
    for size in (33, 10_000):
        by_seeds(f"{size:,} states", problems.garnet(KEY, num_states=size), 1)
