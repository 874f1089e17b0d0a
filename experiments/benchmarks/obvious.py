"""A model as plain tables, and each algorithm as it would first be written in JAX: no checks, and no bound."""

import jax
import jax.numpy as jnp

DISCOUNT, TOL, HORIZON, STEP_SIZE, EPSILON = 0.95, 1e-2, 30, 0.1, 0.5
TRACE_DECAY, PLANNING_STEPS = 0.8, 5


class Obvious:
    def __init__(self, successors, chances, rewards, allowed, terminal):
        self.successors, self.chances, self.rewards = successors, chances, rewards * ~terminal[:, None]
        self.allowed, self.terminal, self.zeros = allowed, terminal, jnp.zeros(len(rewards))
        self.policy, self.initial = allowed / allowed.sum(1, keepdims=True), ~terminal / (~terminal).sum()

    def expect(self, v):
        expected = (
            self.chances @ v if self.successors is None else (self.chances * v[self.successors]).sum(-1)
        )
        return expected * ~self.terminal[:, None]

    def spread(self, mass):
        return jax.linear_transpose(self.expect, self.zeros)(mass[:, None] * self.policy)[0]

    def bellman(self, v, discount=DISCOUNT):
        return jnp.where(self.allowed, self.rewards + discount * self.expect(v), -jnp.inf)

    def repeat(self, update, tol=TOL):
        def step(carry):
            new = update(carry[0])
            return new, jnp.abs(new - carry[0]).max()

        return jax.lax.while_loop(lambda c: c[1] > tol * (1 - DISCOUNT), step, (self.zeros, jnp.inf))[0]

    def solve(self, discount=DISCOUNT):
        return self.repeat(lambda v: self.bellman(v, discount).max(1))

    def average(self):
        return self.repeat(lambda v: (new := self.bellman(v, 1).max(1)) - new[0])

    def reach(self, targets):
        def update(v):
            return jnp.where(targets, 1, jnp.where(self.allowed, self.expect(v), 0).max(1))

        return self.repeat(update)

    def soft(self):
        return self.repeat(lambda v: 0.1 * jax.nn.logsumexp(self.bellman(v) / 0.1, 1) * ~self.terminal)

    def evaluate(self, rewards=None, discount=DISCOUNT, tol=TOL):
        rewards = self.rewards if rewards is None else rewards
        return self.repeat(lambda v: (self.policy * (rewards + discount * self.expect(v))).sum(1), tol)

    def variance(self):
        mean = self.evaluate(tol=TOL / 100)
        squares = self.rewards * (self.rewards + 2 * DISCOUNT * self.expect(mean))
        return self.evaluate(squares, DISCOUNT**2) - mean**2

    def visits(self, discount):
        return (
            self.repeat(lambda d: self.initial + discount * self.spread(d), 1e-3 / len(self.zeros))
            * ~self.terminal
        )

    def occupancy(self):
        return (self.visits(DISCOUNT)[:, None] * self.policy * self.rewards).sum()

    def stationary(self):
        visits = self.visits(1)
        return visits / visits.mean()

    def finite(self):
        def stage(v, _):
            q = self.bellman(v)
            return q.max(1), (q, q.argmax(1))

        return jax.lax.scan(stage, self.zeros, length=HORIZON)

    def by_stage(self):
        def stage(v, t):
            q = self.bellman(v, 1 - t / 100)
            return q.max(1), q.argmax(1)

        return jax.lax.scan(stage, self.zeros, jnp.arange(HORIZON), reverse=True)[0]

    def finite_policy(self):
        def stage(v, policy):
            return (policy * (self.rewards + DISCOUNT * self.expect(v))).sum(1), None

        return jax.lax.scan(stage, self.zeros, jnp.stack([self.policy] * HORIZON))[0]

    def distribution(self):
        return jax.lax.fori_loop(
            0, HORIZON, lambda _, mass: self.spread(mass) + mass * self.terminal, self.initial
        )

    def move(self, key, state, action):
        outcome = jax.random.categorical(key, jnp.log(self.chances[state, action]))
        return outcome if self.successors is None else self.successors[state, action, outcome]

    def returns(self, keys, steps):
        def step(state, key):
            choose, move = jax.random.split(key)
            action = jax.random.categorical(choose, jnp.log(self.policy[state]))
            return jnp.where(self.terminal[state], state, self.move(move, state, action)), self.rewards[
                state, action
            ]

        rewards = jax.vmap(lambda key: jax.lax.scan(step, 1, jax.random.split(key, steps))[1])(keys)
        return rewards @ DISCOUNT ** jnp.arange(steps)

    def learn(self, keys, steps, rule):
        """Each episode starts in state 1."""

        def chances(q, state):
            if rule == "td_evaluation":
                return self.policy[state]
            best = q[:, state].sum(0) == q[:, state].sum(0).max()
            return EPSILON * self.policy[state] + (1 - EPSILON) * best / best.sum()

        def step(carry, key):
            q, extra, state, action = carry
            move, choose, restart, coin = jax.random.split(key, 4)
            moved, own = self.move(move, state, action), jax.random.randint(coin, (), 0, len(q))
            row, following = q[own, moved], jax.random.categorical(choose, jnp.log(chances(q, moved)))
            ahead = {
                "sarsa": lambda: row[following],
                "sarsa_lambda": lambda: row[following],
                "expected_sarsa": lambda: chances(q, moved) @ jnp.nan_to_num(row, neginf=0),
                "double_q_learning": lambda: q[1 - own, moved, row.argmax()],
            }.get(rule, row.max)()
            place = own, state, action * (rule != "td_evaluation")
            error, ended = self.rewards[state, action] + DISCOUNT * ahead - q[place], self.terminal[moved]
            if rule == "sarsa_lambda":
                traces = extra.at[place].add(1)
                q, extra = q + STEP_SIZE * error * traces, DISCOUNT * TRACE_DECAY * traces * ~ended
            else:
                q = q.at[place].add(STEP_SIZE * error)
            if rule == "dyna_q":
                q, extra = self.plan(q, extra, coin, state, action, moved)
            first = jax.random.categorical(restart, jnp.log(chances(q, 1)))
            return (q, extra, jnp.where(ended, 1, moved), jnp.where(ended, first, following)), None

        table = self.zeros[:, None] if rule == "td_evaluation" else jnp.where(self.allowed, 0.0, -jnp.inf)
        q = jnp.stack([table] * (1 + (rule == "double_q_learning")))
        model = jnp.full(table.shape, -1), jnp.zeros((table.size, 2), int), 0
        start = q, {"sarsa_lambda": jnp.zeros_like(q), "dyna_q": model}.get(rule), 1, 0
        return jax.vmap(lambda key: jax.lax.scan(step, start, jax.random.split(key, steps))[0][0].mean(0))(
            keys
        )

    def plan(self, q, model, key, state, action, moved):
        """Dyna's model holds each pair's last successor, and lists the pairs that were tried."""
        last, tried, count = model
        tried, count = tried.at[count].set(jnp.stack([state, action])), count + (last[state, action] < 0)
        last = last.at[state, action].set(moved)

        def back_up(q, index):
            s, a = tried[index]
            target = self.rewards[s, a] + DISCOUNT * q[0, last[s, a]].max()
            return q.at[0, s, a].add(STEP_SIZE * (target - q[0, s, a])), None

        return jax.lax.scan(back_up, q, jax.random.randint(key, (PLANNING_STEPS,), 0, count))[0], (
            last,
            tried,
            count,
        )

    def learn_synchronously(self, key, steps):
        def step(q, key):
            target = (
                self.rewards
                + DISCOUNT * q.max(1)[self.move(key, *jnp.indices(q.shape))] * ~self.terminal[:, None]
            )
            return jnp.where(self.allowed, q + STEP_SIZE * (target - q), q), None

        return jax.lax.scan(step, jnp.where(self.allowed, 0.0, -jnp.inf), jax.random.split(key, steps))[0]
