import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from tests.support import KEY

plot = jaxmdp.plot
ROBOT, GRID = jaxmdp.problems.transport_robot(), jaxmdp.problems.gridworld(["S.", "#G"])


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_values_and_policies_by_name():
    _, ax = plt.subplots()
    assert plot.values(ROBOT, np.arange(6), ax=ax) is ax
    assert [label.get_text() for label in ax.get_xticklabels()] == list(ROBOT.state_names)
    assert_array_equal(plot.policy(ROBOT, [2, 0, 0, 1, 1, 3]).lines[0].get_ydata(), [2, 0, 0, 1, 1, 3])
    assert plot.policy(ROBOT, np.full((6, 4), 0.25)).images[0].get_array().shape == (4, 6)
    assert_array_equal(
        plot.policy(ROBOT, [2, 0, 0, 1, 1, 3], shape=(2, 3)).images[0].get_array(), [[2, 0, 0], [1, 1, 3]]
    )


def test_a_grid():
    arrows = plot.policy(GRID, [1, 2, 0, 0], shape=(2, 2)).collections[0]
    assert_array_equal([arrows.X, arrows.Y, arrows.U, arrows.V], [[0, 1], [0, 0], [1, 0], [0, 1]])
    assert plot.values(GRID, np.ones(4), shape=(2, 2)).images[0].get_array().count() == 2
    path = jaxmdp.simulate(KEY, GRID, [1, 2, 0, 0], 2)
    assert_array_equal(
        plot.trajectory(GRID, path, shape=(2, 2)).lines[0].get_xydata(), [[0, 0], [1, 0], [1, 1]]
    )
    assert_array_equal(plot.trajectory(GRID, path).lines[0].get_ydata(), [0, 1, 3])


def test_convergence():
    solution = jaxmdp.value_iteration(ROBOT, history=3)
    assert_allclose(
        plot.convergence(solution).lines[0].get_ydata(), 37.748939 * 0.95 ** np.arange(3), rtol=1e-5
    )


def test_bands():
    ax = plot.bands([1, 2], np.arange(11)[:, None] * [1, 2])
    assert_array_equal(ax.lines[0].get_ydata(), [5, 10])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {1, 2, 9, 18}
