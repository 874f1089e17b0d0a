"""Every kind of call on models that nothing was tuned to, beside the obvious JAX code, in float32.

The models have odd sizes, forbidden actions, terminal states and stochastic policies. Name functions as
arguments to run only those. `--ratios` times only the call under `jit` and the obvious code.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp
from experiments.benchmarks.obvious import (
    DISCOUNT,
    EPSILON,
    HORIZON,
    PLANNING_STEPS,
    STEP_SIZE,
    TOL,
    TRACE_DECAY,
    Obvious,
)
from experiments.benchmarks.timing import compiled_megabytes, duration, header, row, timed

BATCH, LEARNING_STEPS, ROUNDS = 4, 1000, 5
KEYS = jax.random.split(jax.random.key(0), 37)
# The form, then the states, actions and outcomes. In the last form, each pair has its own probabilities.
MODELS = [
    ("dense", 37, 500, 37),
    ("dense", 1013, 2, 1013),
    ("sparse", 211, 500, 3),
    ("sparse", 50_021, 2, 19),
    ("events", 41, 7, 9),
    ("events", 30_011, 3, 53),
    ("varying events", 30_011, 3, 53),
    ("afterstates", 97 * 31, 61, 31),
]


def values_of(solver, **options):
    return lambda m, p: solver(m, tol=TOL, **options).values


def simulated(m, p):
    return (jaxmdp.simulate(KEYS, m, p, 1000, start=1).rewards @ DISCOUNT ** jnp.arange(1000)).mean()


def patience(num_states):
    return DISCOUNT - 0.01 * (np.arange(num_states) % 7)


def finite_sum(x):
    return jnp.where(jnp.isfinite(x), x, 0).sum()


def in_own_loop(m, p):
    env = jaxmdp.environment(m)

    def step(state, key):
        choose, move = jax.random.split(key)
        return env.step(move, state, jax.random.categorical(choose, jnp.log(p[state])))[:2]

    rewards = jax.vmap(lambda key: jax.lax.scan(step, 1, jax.random.split(key, 1000))[1])(KEYS)
    return (rewards @ DISCOUNT ** jnp.arange(1000)).mean()


def targets(num_states):
    return np.arange(num_states) % 17 == 5


def learner(name, **options):
    """Both sides report how far a step moved the table, on average."""
    keys = KEYS[:7]

    def ours(m, p):
        run = functools.partial(getattr(jaxmdp, name), keys, m.replace(initial=1), step_size=STEP_SIZE)
        if name == "td_evaluation":
            return moved(run(p, LEARNING_STEPS).values)
        return moved(run(LEARNING_STEPS, exploration=EPSILON, **options).q_values)

    def moved(tables):
        return finite_sum(tables) / (len(keys) * LEARNING_STEPS * STEP_SIZE)

    return ours, lambda o: moved(o.learn(keys, LEARNING_STEPS, name)), 0.3 if options else 0.05


def synchronous(m, p):
    return jaxmdp.synchronous_q_learning(KEYS[0], m, ROUNDS, step_size=STEP_SIZE).values.mean()


LEARNERS = {
    name: learner(name)
    for name in ("q_learning", "double_q_learning", "sarsa", "expected_sarsa", "td_evaluation")
}
LEARNERS["sarsa_lambda"] = learner("sarsa_lambda", trace_decay=TRACE_DECAY)
LEARNERS["dyna_q"] = learner("dyna_q", planning_steps=PLANNING_STEPS)
LEARNERS["synchronous_q_learning"] = (
    synchronous,
    lambda o: o.learn_synchronously(KEYS[0], ROUNDS).max(1).mean(),
    TOL,
)
# Ours, the obvious code, and how far their answers may differ.
FUNCTIONS = {
    "solve": (values_of(jaxmdp.solve), Obvious.solve, 2 * TOL),
    "value_iteration": (values_of(jaxmdp.value_iteration), Obvious.solve, 2 * TOL),
    "policy_iteration": (values_of(jaxmdp.policy_iteration), Obvious.solve, 2 * TOL),
    "modified_policy_iteration": (values_of(jaxmdp.modified_policy_iteration), Obvious.solve, 2 * TOL),
    "temperature": (values_of(jaxmdp.solve, temperature=0.1), Obvious.soft, 2 * TOL),
    "total reward": (
        lambda m, p: jaxmdp.solve(m.replace(discount=1), tol=TOL).values,
        lambda o: o.solve(1),
        2 * TOL,
    ),
    "solve_average": (lambda m, p: jaxmdp.solve_average(m, tol=TOL / 20).values, Obvious.average, 2 * TOL),
    "solve_finite_horizon": (
        lambda m, p: jaxmdp.solve_finite_horizon(m, HORIZON).values[0],
        lambda o: o.finite()[0],
        1e-3,
    ),
    "a discount for each state": (
        lambda m, p: jaxmdp.solve(m.replace(discount=patience(m.num_states)), tol=TOL).values,
        lambda o: o.solve(patience(len(o.zeros))[:, None]),
        2 * TOL,
    ),
    "a model by stage": (
        lambda m, p: jaxmdp.solve_finite_horizon(
            lambda t: m.replace(discount=1 - t / 100), HORIZON, keep_q_values=False
        ).values[0],
        Obvious.by_stage,
        1e-3,
    ),
    "reach_probability": (
        lambda m, p: jaxmdp.reach_probability(m, targets(m.num_states), tol=TOL).values,
        lambda o: o.reach(targets(len(o.zeros))),
        2 * TOL,
    ),
    "evaluate_average": (
        lambda m, p: jaxmdp.evaluate_average(m, p, tol=TOL / 20).values,
        lambda o: o.evaluate(discount=1),
        2 * TOL,
    ),
    "evaluate_finite_horizon": (
        lambda m, p: jaxmdp.evaluate_finite_horizon(m, jnp.stack([p] * HORIZON), keep_q_values=False).values[
            0
        ],
        Obvious.finite_policy,
        1e-3,
    ),
    "distributions": (lambda m, p: jaxmdp.distributions(m, p, HORIZON)[-1], Obvious.distribution, 1e-5),
    "evaluate": (lambda m, p: jaxmdp.evaluate(m, p, tol=TOL).values, Obvious.evaluate, 2 * TOL),
    "occupancy": (lambda m, p: (jaxmdp.occupancy(m, p) * m.rewards).sum(), Obvious.occupancy, 2 * TOL),
    "stationary_distribution": (
        lambda m, p: jaxmdp.stationary_distribution(m, p) * m.num_states,
        Obvious.stationary,
        TOL,
    ),
    "return_variance": (jaxmdp.return_variance, Obvious.variance, 2 * TOL),
    "bellman": (lambda m, p: jaxmdp.bellman(m, m.rewards[:, 0]), lambda o: o.bellman(o.rewards[:, 0]), 1e-4),
    "simulate": (simulated, lambda o: o.returns(KEYS, 1000).mean(), 2),
    "environment": (in_own_loop, lambda o: o.returns(KEYS, 1000).mean(), 2),
    "monte_carlo": (
        lambda m, p: jaxmdp.monte_carlo(KEYS[0], m, p, 1001, start=1, horizon=100).mean,
        lambda o: o.returns(jax.random.split(KEYS[0], 1001), 100).mean(),
        0.5,
    ),
} | LEARNERS


@functools.cache
def problem(form, num_states, num_actions, num_outcomes):
    """The model, and the tables that `Obvious` takes."""
    rng, shape = np.random.default_rng(0), (num_states, num_actions, num_outcomes)
    allowed, terminal = rng.random(shape[:2]) < 0.7, np.arange(num_states) % 13 == 0
    allowed[:, 0] = True
    rewards = -rng.random(shape[:2], np.float32)
    chances = np.float32(rng.dirichlet(np.ones(num_outcomes), shape[:2]))
    options = {"discount": DISCOUNT, "allowed": allowed, "terminal": terminal}
    if form == "dense":
        successors, mdp = None, jaxmdp.dense(chances, rewards, **options)
    elif form == "sparse":
        successors = rng.integers(num_states, size=shape)
        mdp = jaxmdp.sparse(successors, chances, rewards, **options)
    elif form == "afterstates":
        size, matrix = num_states // num_outcomes, chances[:num_outcomes, 0]

        def choose(rewards, state, action):
            return (state // num_outcomes + 3 * action) % size * num_outcomes + state % num_outcomes, rewards[
                state, action
            ]

        mdp = jaxmdp.from_afterstates(
            choose, (size, matrix), rewards, num_states=num_states, num_actions=num_actions, **options
        )
        kept, shock = np.divmod(choose(rewards, *np.indices(shape[:2]))[0], num_outcomes)
        successors, chances = kept[..., None] * num_outcomes + np.arange(num_outcomes), matrix[shock]
    else:

        def step(rewards, state, action, event):
            return (7 * state + 31 * action + 101 * event) % num_states, rewards[state, action]

        kinds = jnp.asarray(chances[: 1 if form == "events" else 5, 0])
        given = kinds[0] if form == "events" else lambda _, state, action: kinds[(state + action) % 5]
        mdp = jaxmdp.from_events(
            step, given, rewards, num_states=num_states, num_actions=num_actions, **options
        )
        successors, chances = (
            step(rewards, *np.indices(shape))[0],
            kinds[np.indices(shape[:2]).sum(0) % len(kinds)],
        )
    return mdp, jax.device_put((successors, chances, rewards, allowed, terminal))


def repriced(mdp, scale):
    if mdp.storage.form == "events":
        return mdp.replace(params=scale * mdp.storage.dynamics.params)
    if mdp.storage.form == "afterstates":
        return mdp.replace(params=scale * mdp.storage.decisions.params)
    return mdp.replace(rewards=scale * mdp.rewards)


def label(model):
    return "{} {} x {} x {}".format(*model)


def measure(name, model, in_full):
    """Prints a row, and returns the obvious code's time over ours."""
    (mdp, tables), (ours, obvious, tolerance) = problem(*model), FUNCTIONS[name]
    policy, quickly = Obvious(*tables).policy, functools.partial(timed, budget=0.1)

    def scaled(scale, mdp, policy):
        result = ours(repriced(mdp, scale), policy)
        return finite_sum(result) / result.size

    # A concrete discount, as a user's own function would have.
    def compiled(function, *first):
        call = jax.jit(lambda m, p, *xs: function(*xs, m.replace(discount=DISCOUNT), p))
        return quickly(lambda: call(mdp, policy, *first))

    jitted = compiled(ours)
    peer = quickly(functools.partial(jax.jit(lambda tables: obvious(Obvious(*tables))), tables))
    np.testing.assert_allclose(jitted.result, peer.result, rtol=0, atol=tolerance)
    ratio = peer.warm / jitted.warm
    if not in_full:
        row(
            name,
            label(model),
            duration(jitted.first),
            "",
            duration(jitted.warm),
            *[""] * 3,
            duration(peer.warm),
            f"{ratio:.1f}x",
        )
        return ratio
    plain = quickly(lambda: ours(mdp, policy))
    mapped = compiled(jax.vmap(scaled, (0, None, None)), jnp.ones(BATCH))
    np.testing.assert_allclose(jitted.result, plain.result, rtol=1e-3, atol=TOL)
    np.testing.assert_allclose(
        mapped.result, finite_sum(plain.result) / plain.result.size, rtol=1e-3, atol=TOL
    )
    times = [*map(duration, (plain.first, plain.warm, jitted.warm, mapped.warm)), "refused"]
    # A learner whose actions follow its Q-values has no derivative.
    if name not in LEARNERS or name in ("td_evaluation", "synchronous_q_learning"):
        slope = compiled(jax.grad(scaled), 1.0)
        assert np.isfinite(slope.result)
        times[-1] = duration(slope.warm)
    memory = compiled_megabytes(ours, mdp, policy)
    row(name, label(model), *times, f"{memory:.1f}", duration(peer.warm), f"{ratio:.1f}x")
    return ratio


def constrained(model):
    """It runs on the host, and has no counterpart in JAX. The limit is on the use of action 0."""
    mdp = problem(*model)[0]
    costs = np.broadcast_to(np.arange(mdp.num_actions) == 0, mdp.allowed.shape)
    free, least = (jaxmdp.solve(m).policy for m in (mdp, mdp.replace(rewards=-jnp.float32(costs))))
    limit = np.mean([jaxmdp.occupancy(mdp, policy)[:, 0].sum() for policy in (free, least)])
    timing = timed(lambda: jaxmdp.solve_constrained(mdp, costs, limit), 0.2)
    assert timing.result.costs <= limit + 1e-3 and timing.result.error_bound < TOL
    row("solve_constrained", label(model), duration(timing.first), duration(timing.warm), *[""] * 6)


if __name__ == "__main__":
    in_full, ratios = "--ratios" not in sys.argv, {}
    names = [name for name in sys.argv[1:] if name != "--ratios"] or [
        *FUNCTIONS,
        *["solve_constrained"] * in_full,
    ]
    header(
        "Function",
        "Model",
        "First",
        "Plain",
        "`jit`",
        f"`vmap` of {BATCH}",
        "Derivative",
        "MB",
        "Obvious",
        "Ratio",
    )
    for name in names:
        if name == "solve_constrained":
            for model in MODELS:
                constrained(model)
        else:
            ratios[name] = [measure(name, model, in_full) for model in MODELS]
        # XLA crashes when compiled code has used up the process's memory maps.
        jax.clear_caches()
    header("Function", *map(label, MODELS))
    for name, found in ratios.items():
        row(f"`{name}`", *(f"{ratio:.2g}" if ratio < 100 else f"{ratio:.0f}" for ratio in found))
