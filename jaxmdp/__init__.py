"""Finite Markov decision processes in JAX."""

from jaxmdp import problems
from jaxmdp.models.dense import dense
from jaxmdp.models.events import from_events
from jaxmdp.models.mdp import MDP
from jaxmdp.models.sparse import sparse
from jaxmdp.planning.bellman import bellman
from jaxmdp.planning.evaluate import evaluate
from jaxmdp.planning.policy_iteration import policy_iteration
from jaxmdp.planning.solution import Solution, SolveError, Status
from jaxmdp.planning.solve import solve
from jaxmdp.planning.value_iteration import value_iteration
from jaxmdp.sampling.monte_carlo import Estimate, monte_carlo
from jaxmdp.sampling.simulate import Trajectory, simulate
