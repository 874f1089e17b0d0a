"""Average-cost and finite-horizon jobs, in float64. The hand code uses only the structure that the library is given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import stats

import jaxmdp
from experiments.benchmarks.jobs.planning import _crra, _relative_value_iteration


def _backward_induction(q_values, last, horizon):
    def back(values, stage):
        q = q_values(stage, values)
        return q.max(-1), (q.max(-1), q.argmax(-1))

    return lax.scan(back, last, jnp.arange(horizon), reverse=True)[1]


def routing():
    """Arrivals are sent to one of three queues of unequal speed, or turned away."""
    fields, rates = jaxmdp.Fields(a=25, b=25, c=25), np.array([0.45, 0.25, 0.18, 0.12])
    lengths = np.stack(fields.unpack(np.arange(fields.size)), -1)
    moves = np.concatenate([np.eye(4, 3, dtype=int)[:, None], np.tile(-np.eye(3, dtype=int), (4, 1, 1))], 1)
    successors = jnp.array(np.clip(lengths[:, None, None] + moves, 0, 24) @ [625, 25, 1], jnp.int32)
    chances = jnp.broadcast_to(rates, successors.shape)
    rewards = jnp.array(-lengths.sum(1)[:, None] - 20.0 * (np.arange(4) == 3))

    @jax.jit
    def hand(successors, chances, rewards):
        return _relative_value_iteration(
            lambda v: (rewards + (chances * v[successors]).sum(2)).max(1), fields.size, 1e-5
        )

    return (
        lambda: hand(successors, chances, rewards),
        lambda: jaxmdp.solve_average(jaxmdp.sparse(successors, chances, rewards, 1), tol=1e-5).gain,
    )


def reorder_point():
    """Stock with backlogs and a fixed cost for each order, whose best policy is of the (s, S) kind."""
    size, levels = 400, jnp.arange(400) - 100
    matrix = stats.poisson.pmf(np.arange(size)[:, None] - np.arange(size), 20)
    matrix[:, 0] += 1 - matrix.sum(1)
    matrix = jnp.array(np.maximum(matrix, 0))
    holding = matrix @ jnp.maximum(levels, -9.0 * levels)

    def choose(fixed, stock, target):
        return target, jnp.where(target < stock, -jnp.inf, -holding[target] - fixed * (target > stock))

    @jax.jit
    def hand(fixed):
        rewards = choose(fixed, *jnp.ogrid[:size, :size])[1]
        return _relative_value_iteration(lambda v: (rewards + matrix @ v).max(1), size, 1e-6)

    def ours():
        mdp = jaxmdp.from_afterstates(choose, matrix, 200.0, num_states=size, num_actions=size, discount=1)
        return jaxmdp.solve_average(mdp, tol=1e-6).gain

    return lambda: hand(200.0), ours


def maintenance():
    """A machine wears by gamma steps, and may be left, repaired by a third, or replaced."""
    wear = np.arange(600)
    kept = stats.gamma.pdf(wear - wear[:, None], 2, scale=6)
    kept[:, -1] += 1 - kept.sum(1)
    transitions = jnp.array(np.stack([kept, kept[2 * wear // 3], kept[0 * wear]], 1))
    rewards = jnp.array(-((wear[:, None] / 100) ** 2) - np.array([0, 12, 40]))

    @jax.jit
    def hand(transitions, rewards):
        return _relative_value_iteration(lambda v: (rewards + transitions @ v).max(1), len(wear), 1e-6)

    return (
        lambda: hand(transitions, rewards),
        lambda: jaxmdp.solve_average(jaxmdp.dense(transitions, rewards, 1), tol=1e-6).gain,
    )


def retirement():
    """Saving for 65 years, with a wage that rises, falls and stops."""
    assets, (logs, matrix) = 40 * jnp.linspace(0, 1, 300) ** 2, jaxmdp.problems.rouwenhorst(7, 0.9, 0.15)

    def utility(age, held, luck, saved):
        wage = jnp.where(age < 45, jnp.exp(logs[luck] + 0.04 * age - 0.0007 * age**2), 0.6)
        return _crra(1.03 * assets[held] + wage - assets[saved])

    @jax.jit
    def hand(last):
        def q_values(age, values):
            return utility(age, *jnp.ogrid[:300, :7, :300]) + 0.97 * matrix @ values.T

        return _backward_induction(q_values, last, 65)

    def choose(age, state, saved):
        return 7 * saved + state % 7, utility(age, state // 7, state % 7, saved)

    def at(age):
        return jaxmdp.from_afterstates(
            choose, (300, matrix), 1.0 * age, num_states=2100, num_actions=300, discount=0.97
        )

    return (
        lambda: hand(jnp.zeros((300, 7)))[0][0],
        lambda: jaxmdp.solve_finite_horizon(at, 65, keep_q_values=False).values[0],
    )


def markdowns():
    """Pricing 1,000 units over 90 days, in which demand fades."""
    prices, demands = jnp.linspace(20, 100, 17), jnp.arange(40)

    def chances(day, stock, price):
        return jax.nn.softmax(
            jax.scipy.stats.poisson.logpmf(demands, 40 * jnp.exp(-prices[price] / 40 - day / 150))
        )

    def step(day, stock, price, demand):
        return jnp.maximum(stock - demand, 0), prices[price] * jnp.minimum(stock, demand)

    @jax.jit
    def hand(last):
        def q_values(day, values):
            left, earned = step(day, *jnp.ogrid[:1001, :17, :40])
            return (jax.vmap(chances, (None, None, 0))(day, 0, jnp.arange(17)) * (earned + values[left])).sum(
                -1
            )

        return _backward_induction(q_values, last, 90)

    def at(day):
        return jaxmdp.from_events(step, chances, 1.0 * day, num_states=1001, num_actions=17, discount=1)

    return (
        lambda: hand(jnp.zeros(1001))[0][0],
        lambda: jaxmdp.solve_finite_horizon(at, 90, keep_q_values=False).values[0],
    )


def patrol():
    """200 moves on a random graph of 20,000 places."""
    rng, shape = np.random.default_rng(0), (20_000, 5, 6)
    successors, chances = (
        jnp.array(rng.integers(20_000, size=shape), jnp.int32),
        jnp.array(rng.dirichlet(np.ones(6), shape[:2])),
    )
    rewards = jnp.array(rng.random(shape[:2]))

    @jax.jit
    def hand(successors, chances, rewards):
        return _backward_induction(
            lambda _, v: rewards + (chances * v[successors]).sum(2), jnp.zeros(20_000), 200
        )

    def ours():
        mdp = jaxmdp.sparse(successors, chances, rewards, 1)
        return jaxmdp.solve_finite_horizon(mdp, 200, keep_q_values=False).values[0]

    return lambda: hand(successors, chances, rewards)[0][0], ours
