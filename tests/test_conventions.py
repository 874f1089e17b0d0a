"""JAX's own debugging settings, and saving with Orbax. Strict promotion is on in every test."""

import jax
import numpy as np
import orbax.checkpoint as orbax
import pytest

import jaxmdp
from tests.support import KEY, random_policy, random_problem

ROBOT, CLIFF = jaxmdp.problems.transport_robot(), jaxmdp.problems.cliff_walking()


def test_valid_input_passes_debug_nans():
    problem = random_problem()
    mdp, policy = problem.build("sparse"), random_policy(problem, stochastic=True)
    with jax.debug_nans(True):
        assert jaxmdp.solve(problem.build("sparse")).converged
        assert jaxmdp.solve(CLIFF).converged
        assert jaxmdp.value_iteration(ROBOT, history=1000).converged
        assert jaxmdp.occupancy(mdp, policy).sum() > 0
        assert jax.grad(lambda x: jaxmdp.solve(mdp.replace(rewards=x * mdp.rewards)).values.sum())(1.0) > 0


@pytest.mark.parametrize("build", [lambda: ROBOT, lambda: CLIFF, lambda: jaxmdp.solve(ROBOT)])
def test_orbax_saves_and_restores(build, tmp_path):
    saved = [build(), jaxmdp.simulate(KEY, ROBOT, [0] * 6, 3)]
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "all", saved)
        checkpointer.wait_until_finished()
        jax.tree.map(np.testing.assert_array_equal, checkpointer.restore(tmp_path / "all", saved), saved)
