"""One seeded generator of hard models: mixed scales, slow mixing, rare moves, closed classes and ties."""

import contextlib
from typing import NamedTuple
from unittest import mock

import numpy as np

import jaxmdp
from jaxmdp.models.storage import events as event_storage

ACTIONS, OUTCOMES = 3, 3


class Setting(NamedTuple):
    """What decides the compiled code. Each state has `copies` of itself, which leaves the answers as they are."""

    form: str  # dense, sparse, ragged, afterstates, or events that are tabulated, streamed or shared
    states: int
    float64: bool
    episodic: bool
    copies: int = 1
    varying: bool = False  # whether each pair has its own discount


class Model(NamedTuple):
    successors: np.ndarray  # [S, A, K]
    chances: np.ndarray
    rewards: np.ndarray  # [S, A]
    discount: float
    allowed: np.ndarray
    terminal: np.ndarray
    policy: np.ndarray  # probabilities. At a discount of 1 it ends
    traits: str
    complements: np.ndarray | None = (
        None  # [S, A]: 1 - each pair's discount, of which `discount` is the largest
    )


def _transitions(rng, kind, size):
    shape, states = (size, ACTIONS, OUTCOMES), np.arange(size)[:, None, None]
    chances = rng.dirichlet(np.ones(OUTCOMES), shape[:2])
    if kind == "random":
        return rng.integers(size, size=shape), chances
    if kind == "walk":
        return np.clip(states + rng.integers(-1, 2, shape), 0, size - 1), chances
    if kind == "classes":
        width = -(-size // rng.integers(2, 5))
        return np.minimum(states // width * width + rng.integers(width, size=shape), size - 1), chances
    if kind == "cycles":
        return np.broadcast_to(
            (states + rng.integers(-1, 3, (size, ACTIONS, 1))) % size, shape
        ).copy(), chances
    if kind == "lake":
        # A move on a grid slips to either side. The holes are the terminal states, or the targets to avoid.
        width = int(np.ceil(size**0.5))
        rows, columns = np.divmod(states, width)
        turns = np.exp(0.5j * np.pi * (np.arange(ACTIONS)[:, None] + np.array([0, 1, -1]))).round()
        cells = np.clip(rows + turns.imag, 0, None) * width + np.clip(columns + turns.real, 0, width - 1)
        slip = rng.choice([0.01, 0.1, 1 / 3])
        return np.where(cells < size, cells, states).astype(int), np.full(shape, [1 - 2 * slip, slip, slip])
    if kind == "long walk":
        # Each pair has a drift of its own, so the walk falls into wells that it leaves only rarely.
        steps = np.broadcast_to(np.clip(states + np.array([-1, 0, 1]), 0, size - 1), shape).copy()
        return steps, rng.dirichlet(np.full(OUTCOMES, 20), shape[:2])
    # A birth-death chain that drifts to one end, or to both.
    drift = rng.uniform(0, min(0.3, 4 / size)) * np.where(
        (states[..., 0] < size // 2) | (kind == "queue"), -1, 1
    )
    up = 0.45 + drift + rng.uniform(-0.02, 0.02, shape[:2])
    steps = np.broadcast_to(np.clip(states + np.array([-1, 0, 1]), 0, size - 1), shape).copy()
    return steps, np.stack([0.9 - up, np.full_like(up, 0.1), up], -1)


def _rewards(rng, kind, size):
    rewards = rng.normal(size=(size, ACTIONS))
    if kind == "ties":
        return rng.choice([-1.0, 0, 0, 1], rewards.shape)
    if kind == "one prize":
        return np.where(np.arange(size)[:, None] == rng.integers(size), rewards, 0)
    if kind == "steep":
        return -(np.linspace(1e-5, 3, size)[:, None] ** -2) * (1 + rewards**2)
    if kind == "scales":
        return rewards * 10 ** rng.uniform(-6, 6, (size, 1))
    return (rewards + rng.choice([0, 100])) * 10 ** rng.uniform(-6, 6)


def draw(seed, setting):
    rng, size = np.random.default_rng(seed), setting.states
    traits = [
        rng.choice(["random", "walk", "classes", "cycles", "queue", "wells", "lake", "long walk"]),
        rng.choice(["one size", "ties", "one prize", "steep", "scales"]),
    ]
    (successors, chances), rewards = _transitions(rng, traits[0], size), _rewards(rng, traits[1], size)
    discount = rng.choice([0.5, 0.9, 0.99, 0.999, 0.9999, *[1.0] * 3 * setting.episodic])
    if rng.random() < 0.3:
        traits.append("rare moves")
        rare = rng.random(rewards.shape) < (1 if setting.form == "shared" else 0.3)
        chances[rare, 0], successors[rare, 0] = (
            10 ** rng.uniform(-10, -4),
            rng.integers(size, size=rare.sum()),
        )
    if rng.random() < 0.3:
        traits.append("penalty")
        state = rng.integers(1, size)
        rewards[state] = -(10.0 ** rng.integers(6, 13))
        if rng.random() < 0.5:
            successors[successors == state] = state - 1
            successors[state] = state
    if setting.form == "shared":
        chances[:] = chances[0, 0]

    allowed, terminal = rng.random(rewards.shape) < 0.85, np.zeros(size, bool)
    allowed[:, 0] = True
    if setting.episodic:
        terminal[[0, rng.integers(size)]] = True
    if discount == 1:
        # Action 0 can always step towards state 0, and only a state that ends at once pays, so no cycle gains.
        successors[:, 0, 1] = np.maximum(np.arange(size) - 1, 0) // rng.integers(1, 4)
        rewards, successors[1] = -np.abs(rewards), 0
        rewards[1] *= -1
    policy = rng.uniform(0.1, 1, rewards.shape) * allowed
    chances /= chances.sum(-1, keepdims=True)
    policy /= policy.sum(1, keepdims=True)
    complements = None
    if setting.varying:
        # Powers of 2, so that the discounts are exact. At a discount of 1, most pairs keep it.
        complements = 2.0 ** np.floor(
            np.log2(np.minimum((1 - discount) * 10 ** rng.uniform(0.4, 2, rewards.shape), 1) + 2.0**-20)
        )
        complements *= (discount < 1) | (rng.random(rewards.shape) < 0.2)
    return Model(
        successors,
        chances,
        rewards,
        float(discount),
        allowed,
        terminal,
        policy,
        ", ".join(traits),
        complements,
    )


def copied(table, setting):
    return np.concatenate([table] * setting.copies)


def build(model, setting, seed=0):
    successors, chances, rewards, allowed, terminal = (
        copied(x, setting) for x in (*model[:3], model.allowed, model.terminal)
    )
    size = len(rewards)
    successors = successors + setting.states * np.random.default_rng(seed).integers(
        setting.copies, size=chances.shape
    )
    options = {
        "discount": 1 - copied(model.complements, setting) if setting.varying else model.discount,
        "allowed": allowed,
        "terminal": terminal if setting.episodic else None,
    }
    if setting.form == "sparse":
        return jaxmdp.sparse(successors, chances, rewards, **options)
    if setting.form in ("dense", "afterstates"):
        transitions = np.zeros((size, ACTIONS, size))
        np.add.at(transitions, (*np.indices(chances.shape)[:2], successors), chances)
        if setting.form == "dense":
            return jaxmdp.dense(transitions, rewards, **options)
        # Each pair has an afterstate of its own.
        return jaxmdp.from_afterstates(
            lambda rewards, state, action: (state * ACTIONS + action, rewards[state, action]),
            transitions.reshape(-1, size),
            rewards,
            num_states=size,
            num_actions=ACTIONS,
            **options,
        )
    if setting.form == "ragged":
        # One row lists its outcomes so many times that it is kept apart.
        successors, chances, times = successors.tolist(), chances.tolist(), 2**13 // size + 8
        successors[2][0], chances[2][0] = successors[2][0] * times, [x / times for x in chances[2][0]] * times
        return jaxmdp.sparse(successors, chances, rewards, **options)
    if setting.form != "tabulated":
        # More events, of probability 0, make a row long enough to stream.
        successors, chances = (np.pad(x, [(0, 0), (0, 0), (0, 4)]) for x in (successors, chances))
    return jaxmdp.from_events(
        lambda tables, state, action, event: (tables[0][state, action, event], tables[2][state, action]),
        chances[0, 0] if setting.form == "shared" else lambda tables, *pair: tables[1][pair],
        (successors.astype(np.int32), chances, rewards),
        num_states=size,
        num_actions=ACTIONS,
        **options,
    )


def small_limits(setting):
    """Makes a small event model take the path of one that is too large to tabulate."""
    if setting.form not in ("streamed", "shared"):
        return contextlib.nullcontext()
    return mock.patch.multiple(event_storage, _MAX_TABLE=0, _MAX_KEPT=6 * setting.states * setting.copies)
