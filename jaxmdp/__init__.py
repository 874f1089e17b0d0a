"""Finite Markov decision processes in JAX."""

from jaxmdp import problems
from jaxmdp.learning.exploration import behaviour, boltzmann
from jaxmdp.learning.learners import (
    double_q_learning,
    expected_sarsa,
    learn,
    q_learning,
    sarsa,
    synchronous_q_learning,
    td_evaluation,
)
from jaxmdp.learning.recording import log_spaced, policy_loss, q_error
from jaxmdp.learning.result import Learned, LearningState
from jaxmdp.learning.rules import Transition
from jaxmdp.learning.schedules import polynomial, rescaled_linear
from jaxmdp.learning.sweeps import sweep
from jaxmdp.models.dense import dense
from jaxmdp.models.events import from_events
from jaxmdp.models.fields import Fields
from jaxmdp.models.mdp import MDP
from jaxmdp.models.simulator import from_simulator
from jaxmdp.models.sparse import sparse
from jaxmdp.planning.bellman import bellman
from jaxmdp.planning.evaluate import evaluate
from jaxmdp.planning.occupancy import occupancy
from jaxmdp.planning.policy_iteration import policy_iteration
from jaxmdp.planning.solution import Solution, SolveError, Status
from jaxmdp.planning.solve import solve
from jaxmdp.planning.value_iteration import value_iteration
from jaxmdp.sampling.monte_carlo import Estimate, monte_carlo
from jaxmdp.sampling.simulate import Trajectory, simulate

__all__ = [
    "Estimate",
    "Fields",
    "Learned",
    "LearningState",
    "MDP",
    "Solution",
    "SolveError",
    "Status",
    "Trajectory",
    "Transition",
    "behaviour",
    "bellman",
    "boltzmann",
    "dense",
    "double_q_learning",
    "evaluate",
    "expected_sarsa",
    "from_events",
    "from_simulator",
    "learn",
    "log_spaced",
    "monte_carlo",
    "occupancy",
    "policy_iteration",
    "policy_loss",
    "polynomial",
    "problems",
    "q_error",
    "q_learning",
    "rescaled_linear",
    "sarsa",
    "simulate",
    "solve",
    "sparse",
    "sweep",
    "synchronous_q_learning",
    "td_evaluation",
    "value_iteration",
]
