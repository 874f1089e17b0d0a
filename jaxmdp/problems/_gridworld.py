"""A walk on a grid that is drawn as text."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxmdp
from jaxmdp._core.types import Scalar

_WALL, _START, _CLIFF, _FLOOR = "#", "S", "C", ". "


def gridworld(
    text: str | Iterable[str],
    *,
    slip: Scalar | None = None,
    step_reward: Scalar = -1.0,
    goals: Mapping[str, Any] | None = None,
    cliff_reward: Scalar = -100.0,
    discount: Scalar = 0.99,
) -> "jaxmdp.MDP":
    """Moves up, right, down and left. A move into a wall or off the map stays where it is.

    The state is `width * row + column`. Walls are states too, terminal and never reached, so results reshape
    to the map.

    Args:
        text: The map, as one string or a list of rows: `#` is a wall, `.` or a space is floor, `S` is a start
            (without one, any floor is), and `C` is a cliff, which sends the walker back to the first start.
        slip: The chance of moving sideways instead, half to each side. None never slips.
        step_reward: For every move, apart from one off the cliff, which earns `cliff_reward`.
        goals: The other characters, each with the extra reward for entering it. They end the episode. By
            default `{"G": 0}`.

    Examples:
        >>> maze = jaxmdp.problems.gridworld(["S#G", "..."], discount=0.5)
        >>> [maze.action_names[action] for action in jaxmdp.solve(maze).policy[3:]]
        ['right', 'right', 'up']
    """
    goals = {"G": 0.0} if goals is None else dict(goals)
    cells = _read(text, _WALL + _START + _CLIFF + _FLOOR + "".join(goals))
    height, width = cells.shape
    grid, cells = jaxmdp.Fields(row=height, column=width), cells.ravel()
    terminal = np.isin(cells, [_WALL, *goals])
    starts = cells == _START if _START in cells else ~terminal & (cells != _CLIFF)
    if not starts.any():
        raise ValueError("The map has no floor to start on.")
    params = {
        "wall": cells == _WALL,
        "cliff": cells == _CLIFF,
        "bonus": sum(
            (reward * (1.0 * (cells == mark)) for mark, reward in goals.items()), np.zeros(len(cells))
        ),
        "restart": np.int32(starts.argmax()),
    }

    def step(params: dict[str, Array], state: Array, action: Array, event: Array) -> tuple[Array, Array]:
        # Event 0 goes ahead, 1 turns right and 2 turns left.
        heading = (action + event + (event == 2)) % 4
        row, column = grid.unpack(state)
        row = jnp.clip(row + (heading == 2) - (heading == 0), 0, height - 1)
        column = jnp.clip(column + (heading == 1) - (heading == 3), 0, width - 1)
        target = grid.index(row, column)
        target = jnp.where(params["wall"][target], state, target)
        falls = params["cliff"][target]
        reward = jnp.where(falls, cliff_reward, step_reward + params["bonus"][target])
        return jnp.where(falls, params["restart"], target), reward

    return jaxmdp.from_events(
        step,
        [1.0] if slip is None else [1 - slip, slip / 2, slip / 2],
        params,
        num_states=grid.size,
        num_actions=4,
        discount=discount,
        terminal=terminal,
        initial=starts / starts.sum(),
        action_names=("up", "right", "down", "left"),
    )


def _read(text: str | Iterable[str], known: str) -> np.ndarray:
    rows = (
        textwrap.dedent(text).strip("\n").splitlines() if isinstance(text, str) else list(map("".join, text))
    )
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"Row {number} of the map has {len(row)} cells, and row 0 has {len(rows[0])}.")
        if unknown := set(row) - set(known):
            raise ValueError(
                f"Row {number} of the map has {min(unknown)!r}. If that is a goal, list it in goals."
            )
    if not rows or not rows[0]:
        raise ValueError("The map is empty.")
    return np.array(rows).view("U1").reshape(len(rows), -1)
