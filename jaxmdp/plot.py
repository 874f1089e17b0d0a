"""Figures of results. Each function draws on a matplotlib `Axes`, a new one by default, and returns it.

It needs the extra `plot`. Other keyword arguments go to matplotlib.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

import jaxmdp
from jaxmdp._core.types import Labelled, Numbers, Policy

__all__ = ["bands", "convergence", "policy", "trajectory", "values"]

# In rows and columns.
_MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_MOST_LABELS = 30


def values(
    mdp: jaxmdp.MDP,
    values: Labelled,
    *,
    shape: tuple[int, int] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Values `[S]` against the state, or as a map if the states form a grid of this `shape`."""
    ax, heights = _axes(ax), np.asarray(values)
    if shape is not None:
        image = ax.imshow(np.ma.masked_array(heights, np.asarray(mdp.terminal)).reshape(shape), **style)
        ax.figure.colorbar(image, ax=ax, label="value")
        return ax
    ax.plot(heights, **_styled({"marker": "o" if len(heights) <= _MOST_LABELS else ""}, style))
    _label(ax.xaxis, "state", mdp.state_names)
    ax.set_ylabel("value")
    return ax


def policy(
    mdp: jaxmdp.MDP,
    policy: Policy,
    *,
    shape: tuple[int, int] | None = None,
    moves: Numbers | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Actions `[S]` or probabilities `[S, A]` against the state, or on a grid of this `shape`.

    On a grid, actions are arrows if they are named up, right, down and left, or if `moves` gives each one's
    `(rows, columns)`. Otherwise each cell has the colour of its likeliest action.
    """
    ax, chosen = _axes(ax), np.asarray(policy)
    chances = chosen if chosen.ndim == 2 else chosen[:, None] == np.arange(mdp.num_actions)
    chances = chances * ~np.asarray(mdp.terminal)[:, None]
    actions = np.ma.masked_array(chances.argmax(1), ~chances.any(1))
    if moves is None and mdp.action_names and all(name.lower() in _MOVES for name in mdp.action_names):
        moves = [_MOVES[name.lower()] for name in mdp.action_names]
    if shape is None:
        if chosen.ndim == 1:
            ax.plot(
                actions,
                **_styled(
                    {"drawstyle": "steps-mid", "marker": "o" if len(actions) <= _MOST_LABELS else ""}, style
                ),
            )
        else:
            ax.figure.colorbar(
                ax.imshow(chances.T, origin="lower", aspect="auto", **style), ax=ax, label="probability"
            )
        _label(ax.xaxis, "state", mdp.state_names)
        _label(ax.yaxis, "action", mdp.action_names)
    elif moves is None:
        colours = {
            "cmap": plt.get_cmap("viridis", mdp.num_actions),
            "vmin": -0.5,
            "vmax": mdp.num_actions - 0.5,
        }
        bar = ax.figure.colorbar(ax.imshow(actions.reshape(shape), **_styled(colours, style)), ax=ax)
        _label(bar.ax.yaxis, "action", mdp.action_names)
    else:
        states, taken = np.nonzero(chances)
        rows, columns = np.unravel_index(states, shape)
        down, right = (np.asarray(moves)[taken] * chances[states, taken, None]).T
        arrows = {"angles": "xy", "scale_units": "xy", "scale": 1.6 if chosen.ndim == 1 else 2.1}
        ax.quiver(
            columns,
            rows,
            right,
            down,
            **_styled(arrows | {"pivot": "middle" if chosen.ndim == 1 else "tail"}, style),
        )
        ax.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5), aspect="equal")
    return ax


def trajectory(
    mdp: jaxmdp.MDP,
    trajectory: jaxmdp.Trajectory,
    *,
    shape: tuple[int, int] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The states of one or more trajectories against the step, or as paths on a grid of this `shape`."""
    ax = _axes(ax)
    visited = np.concatenate([trajectory.states[..., :1], trajectory.next_states], -1)
    visited = visited.reshape(-1, visited.shape[-1]).T
    if shape is not None:
        ax.plot(*np.unravel_index(visited, shape)[::-1], **style)
        ax.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5), aspect="equal")
        return ax
    ax.plot(visited, **_styled({"drawstyle": "steps-post"}, style))
    ax.set_xlabel("step")
    _label(ax.yaxis, "state", mdp.state_names)
    return ax


def convergence(
    solution: jaxmdp.Solution, *, exact: Numbers | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """The largest distance of each row of `solution.history` from `exact`, by default `solution.values`."""
    if solution.history is None:
        raise ValueError("This solution has no history. Solve with history=n.")
    ax = _axes(ax)
    errors = np.abs(
        np.asarray(solution.history) - np.asarray(solution.values if exact is None else exact)
    ).max(1)
    ax.semilogy(np.ma.masked_equal(errors, 0), **style)
    _label(ax.xaxis, "iteration", None)
    ax.set_ylabel("largest error")
    return ax


def bands(
    steps: Numbers,
    curves: Numbers,
    *,
    quantiles: tuple[float, float] = (0.1, 0.9),
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The median of `curves`, `[*seeds, len(steps)]`, inside the band between two quantiles over the seeds."""
    steps, curves = np.asarray(steps), np.asarray(curves)
    if curves.shape[-1:] != np.shape(steps):
        raise ValueError(
            f"curves must end in an axis like steps, {np.shape(steps)}, not have shape {curves.shape}."
        )
    ax = _axes(ax)
    low, median, high = np.quantile(curves.reshape(-1, len(steps)), [quantiles[0], 0.5, quantiles[1]], axis=0)
    (line,) = ax.plot(steps, median, **style)
    ax.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_xlabel("steps")
    return ax


def _styled(defaults: dict[str, Any], style: dict[str, Any]) -> dict[str, Any]:
    return defaults | style


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _label(axis: Any, title: str, names: tuple[str, ...] | None) -> None:
    axis.set_label_text(title)
    if names and len(names) <= _MOST_LABELS:
        axis.set_ticks(range(len(names)), names)
    else:
        axis.set_major_locator(MaxNLocator(integer=True))
