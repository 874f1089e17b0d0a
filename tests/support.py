"""Random problems that can be built in every storage form."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

import jaxmdp
from tests import reference

KEY = jax.random.key(0)


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def in_float64():
    return jax.config.jax_enable_x64


def tolerance(single=1e-4, double=1e-10):
    return double if in_float64() else single


class Problem(NamedTuple):
    successors: np.ndarray  # [S, A, K]
    probabilities: np.ndarray
    rewards: np.ndarray  # [S, A, K]
    discount: float
    allowed: np.ndarray
    terminal: np.ndarray

    @property
    def table(self):
        chances = self.probabilities / self.probabilities.sum(-1, keepdims=True)
        transitions = np.einsum("sak,sakt->sat", chances, np.eye(len(chances))[self.successors])
        return reference.table(transitions, (chances * self.rewards).sum(-1), *self[3:])

    def build(self, form, **options):
        options = {"discount": self.discount, "allowed": self.allowed, "terminal": self.terminal} | options
        if form == "sparse":
            return jaxmdp.sparse(*self[:3], **options)
        if form == "dense":
            # Each outcome of a row has its own successor.
            places = np.eye(len(self.successors))[self.successors]
            return jaxmdp.dense(*((x[..., None] * places).sum(2) for x in self[1:3]), **options)
        tables = self[:3]
        if form == "streamed":
            # One more event, of probability 0, gives this form compiled code of its own.
            tables = [
                (np if isinstance(x, np.ndarray) else jnp).pad(x, [(0, 0), (0, 0), (0, 1)]) for x in tables
            ]
        return jaxmdp.from_events(
            lambda tables, *place: (tables[0][place], tables[2][place]),
            lambda tables, *pair: tables[1][pair],
            tables,
            num_states=len(self.allowed),
            num_actions=self.allowed.shape[1],
            **options,
        )


def random_problem(seed=0, *, shape=(29, 3, 4), discount=0.9, scale=1.0, forbidden=0.25, terminal=0.1):
    rng = np.random.default_rng(seed)
    num_states, num_actions, count = shape
    successors = rng.random((num_states, num_actions, num_states)).argsort(-1)[..., :count]
    allowed = rng.random(shape[:2]) >= forbidden
    allowed[np.arange(num_states), rng.integers(num_actions, size=num_states)] = True
    ends = np.isin(np.arange(num_states), rng.choice(num_states, round(terminal * num_states), replace=False))
    rewards = scale * rng.uniform(-0.5, 1, shape)
    return Problem(successors, rng.dirichlet(np.ones(count), shape[:2]), rewards, discount, allowed, ends)


def random_policy(problem, seed=0, *, stochastic):
    weights = np.random.default_rng(seed).uniform(0.1, 1, problem.allowed.shape) * problem.allowed
    return weights / weights.sum(1, keepdims=True) if stochastic else weights.argmax(1)


def ring(num_states, discount):
    """One action, s -> s - 1, and a reward of 1 in state 0."""
    states = np.arange(num_states)
    successors = ((states - 1) % num_states)[:, None, None]
    return jaxmdp.sparse(successors, np.ones(successors.shape), (states == 0)[:, None], discount)


def load_case(name):
    return json.loads((Path(__file__).parent / "cases" / f"pitfall_{name}.json").read_text())


def case_model(case, **changes):
    arguments = {"transitions": case["P"], "rewards": case["R"], "discount": case["discount"] or 1}
    return jaxmdp.dense(
        **arguments | {"allowed": case.get("available"), "terminal": case.get("terminal")} | changes
    )


def element(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def stack(*trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def assert_within_bound(solution, exact):
    error = np.abs(np.asarray(solution.values, float) - exact).max()
    assert error <= solution.error_bound + 4e-16 * np.abs(exact).max()


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)
