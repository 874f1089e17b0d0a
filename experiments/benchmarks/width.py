"""Every kind of call on models that nothing was tuned to, beside the obvious JAX code, in float32.

The models have odd sizes, forbidden actions, terminal states and stochastic policies. Name functions as
arguments to run only those.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp
from experiments.benchmarks.timing import compiled_megabytes, duration, header, row, timed

DISCOUNT, TOL, HORIZON, BATCH = 0.95, 1e-2, 30, 4
KEYS = jax.random.split(jax.random.key(0), 37)
# The form, then the states, actions and outcomes.
MODELS = [
    ("dense", 37, 500, 37),
    ("dense", 1013, 2, 1013),
    ("sparse", 211, 500, 3),
    ("sparse", 50_021, 2, 19),
    ("events", 41, 7, 9),
    ("events", 30_011, 3, 53),
]


class Obvious:
    """A model as plain tables, and each algorithm as it would first be written."""

    def __init__(self, successors, chances, rewards, allowed, terminal):
        self.successors, self.chances, self.rewards = successors, chances, rewards
        self.allowed, self.terminal, self.zeros = allowed, terminal, jnp.zeros(len(rewards))
        self.policy = allowed / allowed.sum(1, keepdims=True)

    def expect(self, v):
        expected = (
            self.chances @ v if self.successors is None else (self.chances * v[self.successors]).sum(-1)
        )
        return expected * ~self.terminal[:, None]

    def bellman(self, v):
        return jnp.where(
            self.allowed, self.rewards * ~self.terminal[:, None] + DISCOUNT * self.expect(v), -jnp.inf
        )

    def repeat(self, update, tol=TOL):
        def step(carry):
            new = update(carry[0])
            return new, jnp.abs(new - carry[0]).max()

        return jax.lax.while_loop(lambda c: c[1] > tol * (1 - DISCOUNT), step, (self.zeros, jnp.inf))[0]

    def solve(self):
        return self.repeat(lambda v: self.bellman(v).max(1))

    def soft(self):
        return self.repeat(lambda v: 0.1 * jax.nn.logsumexp(self.bellman(v) / 0.1, 1) * ~self.terminal)

    def evaluate(self):
        return self.repeat(lambda v: (self.policy * jnp.where(self.allowed, self.bellman(v), 0)).sum(1))

    def occupancy(self):
        back = jax.linear_transpose(self.expect, self.zeros)
        start = ~self.terminal / (~self.terminal).sum()
        visits = self.repeat(
            lambda d: start + DISCOUNT * back(d[:, None] * self.policy)[0], 1e-3 / len(start)
        )
        return (visits[:, None] * self.policy * self.rewards * ~self.terminal[:, None]).sum()

    def finite(self):
        return jax.lax.scan(
            lambda v, _: ((q := self.bellman(v)).max(1), (q, q.argmax(1))), self.zeros, length=HORIZON
        )

    def returns(self, keys, steps):
        def step(state, key):
            choose, move = jax.random.split(key)
            action = jax.random.categorical(choose, jnp.log(self.policy[state]))
            outcome = jax.random.categorical(move, jnp.log(self.chances[state, action]))
            moved = outcome if self.successors is None else self.successors[state, action, outcome]
            return jnp.where(self.terminal[state], state, moved), self.rewards[
                state, action
            ] * ~self.terminal[state]

        return jax.vmap(lambda key: jax.lax.scan(step, 1, jax.random.split(key, steps))[1])(
            keys
        ) @ DISCOUNT ** jnp.arange(steps)


def values_of(solver, **options):
    return lambda m, p: solver(m, tol=TOL, **options).values


def simulated(m, p):
    return (jaxmdp.simulate(KEYS, m, p, 1000, start=1).rewards @ DISCOUNT ** jnp.arange(1000)).mean()


# Ours, the obvious code, and how far their answers may differ.
FUNCTIONS = {
    "solve": (values_of(jaxmdp.solve), Obvious.solve, 2 * TOL),
    "value_iteration": (values_of(jaxmdp.value_iteration), Obvious.solve, 2 * TOL),
    "policy_iteration": (values_of(jaxmdp.policy_iteration), Obvious.solve, 2 * TOL),
    "modified_policy_iteration": (values_of(jaxmdp.modified_policy_iteration), Obvious.solve, 2 * TOL),
    "temperature": (values_of(jaxmdp.solve, temperature=0.1), Obvious.soft, 2 * TOL),
    "evaluate": (lambda m, p: jaxmdp.evaluate(m, p, tol=TOL).values, Obvious.evaluate, 2 * TOL),
    "occupancy": (lambda m, p: (jaxmdp.occupancy(m, p) * m.rewards).sum(), Obvious.occupancy, 2 * TOL),
    "bellman": (
        lambda m, p: jaxmdp.bellman(m, m.rewards[:, 0]),
        lambda o: o.bellman(o.rewards[:, 0] * ~o.terminal),
        1e-4,
    ),
    "solve_finite_horizon": (
        lambda m, p: jaxmdp.solve_finite_horizon(m, HORIZON).values[0],
        lambda o: o.finite()[0],
        1e-3,
    ),
    "simulate": (simulated, lambda o: o.returns(KEYS, 1000).mean(), 2),
    "monte_carlo": (
        lambda m, p: jaxmdp.monte_carlo(KEYS[0], m, p, 1001, start=1, horizon=100).mean,
        lambda o: o.returns(jax.random.split(KEYS[0], 1001), 100).mean(),
        0.5,
    ),
}
# The obvious loops above have no counterpart for these. Each is checked against an identity.
ALONE = {
    "total reward": (
        lambda m, p: jaxmdp.solve(m.replace(discount=1)).values,
        lambda m, p, v: jaxmdp.bellman(m.replace(discount=1), v).max(1) - v,
    ),
    "solve_average": (
        lambda m, p: jaxmdp.solve_average(m).values,
        lambda m, p, v: jaxmdp.bellman(m.replace(discount=1), v - v[0]).max(1) - v,
    ),
    "stationary_distribution": (jaxmdp.stationary_distribution, lambda m, p, shares: shares.sum() - 1),
    "return_variance": (
        jaxmdp.return_variance,
        lambda m, p, variances: variances * (m.terminal | (variances < 0)),
    ),
}


def problem(form, num_states, num_actions, num_outcomes):
    """A function of the rewards that builds the model, and the tables that `Obvious` takes."""
    rng, shape = np.random.default_rng(0), (num_states, num_actions, num_outcomes)
    allowed, terminal = rng.random(shape[:2]) < 0.7, np.arange(num_states) % 13 == 0
    allowed[:, 0] = True
    rewards, chances = (
        -rng.random(shape[:2], np.float32),
        np.float32(rng.dirichlet(np.ones(num_outcomes), shape[:2])),
    )
    options = {"discount": DISCOUNT, "allowed": allowed, "terminal": terminal}
    if form == "dense":
        successors, mdp = None, jaxmdp.dense(chances, rewards, **options)
    elif form == "sparse":
        successors = rng.integers(num_states, size=shape)
        mdp = jaxmdp.sparse(successors, chances, rewards, **options)
    else:

        def step(rewards, state, action, event):
            return (7 * state + 31 * action + 101 * event) % num_states, rewards[state, action]

        successors, chances = step(rewards, *np.indices(shape))[0], np.broadcast_to(chances[0, 0], shape)
        mdp = jaxmdp.from_events(
            step, chances[0, 0], rewards, num_states=num_states, num_actions=num_actions, **options
        )
    return mdp, jax.device_put((successors, chances, rewards, allowed, terminal))


def repriced(mdp, scale):
    if mdp.storage.form == "events":
        return mdp.replace(params=scale * mdp.storage.dynamics.params)
    return mdp.replace(rewards=scale * mdp.rewards)


def measure(name, model):
    mdp, tables = problem(*model)
    policy, ours = Obvious(*tables).policy, (FUNCTIONS | ALONE)[name][0]
    quickly = functools.partial(timed, budget=0.1)

    def scaled(scale, mdp, policy):
        result = ours(repriced(mdp, scale), policy)
        return jnp.where(jnp.isfinite(result), result, 0).mean()

    # A concrete discount, as a user's own function would have.
    def compiled(function):
        return jax.jit(lambda *xs: function(*xs[:-2], xs[-2].replace(discount=DISCOUNT), xs[-1]))

    plain, jitted = (
        quickly(lambda: ours(mdp, policy)),
        quickly(functools.partial(compiled(ours), mdp, policy)),
    )
    mapped = quickly(
        functools.partial(compiled(jax.vmap(scaled, (0, None, None))), jnp.ones(BATCH), mdp, policy)
    )
    slope = quickly(functools.partial(compiled(jax.value_and_grad(scaled)), 1.0, mdp, policy))
    np.testing.assert_allclose(jitted.result, plain.result, rtol=1e-3, atol=TOL)
    np.testing.assert_allclose(mapped.result, slope.result[0], rtol=1e-3, atol=TOL)
    assert np.isfinite(slope.result[1])
    if name in ALONE:
        assert np.abs(ALONE[name][1](mdp, policy, plain.result)).max() < TOL
        beside = "", ""
    else:
        _, obvious, tolerance = FUNCTIONS[name]
        peer = quickly(functools.partial(jax.jit(lambda tables: obvious(Obvious(*tables))), tables))
        np.testing.assert_allclose(plain.result, peer.result, rtol=0, atol=tolerance)
        beside = duration(peer.warm), f"{peer.warm / jitted.warm:.1f}x"
    times = map(duration, (plain.first, plain.warm, jitted.warm, mapped.warm, slope.warm))
    row(
        name,
        "{} {} x {} x {}".format(*model),
        *times,
        f"{compiled_megabytes(ours, mdp, policy):.1f}",
        *beside,
    )


if __name__ == "__main__":
    header(
        "Function",
        "Model",
        "First",
        "Plain",
        "`jit`",
        f"`vmap` of {BATCH}",
        "`grad`",
        "MB",
        "Obvious",
        "Ratio",
    )
    for name in sys.argv[1:] or FUNCTIONS | ALONE:
        for model in MODELS:
            measure(name, model)
