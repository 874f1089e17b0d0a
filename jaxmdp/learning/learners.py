"""The learners. Each is an update rule on the one loop."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxmdp.learning import rules
from jaxmdp.learning.exploration import behaviour
from jaxmdp.learning.result import Learned
from jaxmdp.learning.rules import Rule, Transition, built_in
from jaxmdp.learning.run import Options, run_learner
from jaxmdp.learning.synchronous import SynchronousLearner
from jaxmdp.models.mdp import MDP, require_model


def q_learning(
    keys: Any,
    mdp: MDP,
    num_steps: int,
    *,
    step_size: Any = None,
    exploration: Any = None,
    initial_q_values: Any = 0.0,
    episode_limit: Any = None,
    average: bool = False,
    record: Callable[[Array], Any] | None = None,
    record_every: int | None = None,
    record_at: Any = None,
    progress: bool = False,
    path: str = "auto",
) -> Learned:
    """Learns Q* from sampled transitions: `Q(s, a) += step_size * (r + discount * max Q(s', .) - Q(s, a))`.

    Args:
        keys: One random key or an array of them, for one run each. A result's `state` continues that run.
        step_size: A number, or a function of the pair's earlier visits. By default `rescaled_linear`.
        exploration: An epsilon (by default 0.5), a schedule of the step count, `boltzmann(temperature)` or
            `behaviour(policy)`. Greedy ties break at random.
        initial_q_values: A number or `[S, A]`.
        episode_limit: Restarts from `mdp.initial` after this many steps. Unlike a terminal state, which also
            restarts, it keeps the next state's value in the target.
        average: Reports a running average of each pair's values, which weighs the n-th like `n**3`.
        record: A function of the Q-values that returns any pytree, such as `q_error(mdp)`.
        record_every, record_at: When to record: after every so many steps, or after each of the listed
            numbers of steps, such as `log_spaced(num_steps)`. By default at 100 even points.
        progress: Shows a progress bar, in a plain call.
        path: "auto" takes the GPU kernel where it can run and passes a check against the scan. "scan" runs
            everywhere. "kernel" raises where "auto" would take the scan.

    Raises:
        SolveError: If a run's numbers stop being finite. Under `jit` or `vmap`, that seed's results are NaN.

    Examples:
        >>> robot = jaxmdp.problems.transport_robot()
        >>> learned = jaxmdp.q_learning(jax.random.split(jax.random.key(0), 2), robot, 20_000)
        >>> learned.policy.tolist()
        [[2, 0, 0, 1, 1, 3], [2, 0, 0, 1, 1, 3]]
    """
    options = Options(
        step_size,
        exploration,
        initial_q_values,
        episode_limit,
        average,
        record,
        record_every,
        record_at,
        progress,
        path,
    )
    return run_learner(keys, mdp, num_steps, built_in(rules.q_learning_target, mdp), options)


def double_q_learning(keys: Any, mdp: MDP, num_steps: int, **options: Any) -> Learned:
    """Keeps two tables. Each step updates one, towards the other's value of its own best next action.

    It acts on their mean, and reports that. The options are those of `q_learning`.
    """
    return run_learner(keys, mdp, num_steps, built_in(rules.double_q_target, mdp), Options.of(options))


def sarsa(keys: Any, mdp: MDP, num_steps: int, **options: Any) -> Learned:
    """Learns towards `r + discount * Q(s', a')`, where `a'` is the action that it takes next.

    That is the value of its own exploration, so by default epsilon fades. The options are those of `q_learning`.
    """
    return run_learner(keys, mdp, num_steps, built_in(rules.sarsa_target, mdp), Options.of(options))


def expected_sarsa(keys: Any, mdp: MDP, num_steps: int, **options: Any) -> Learned:
    """Like `sarsa`, with the mean over the next action in place of a sample of it."""
    return run_learner(keys, mdp, num_steps, built_in(rules.expected_sarsa_target, mdp), Options.of(options))


def learn(
    keys: Any, mdp: MDP, num_steps: int, *, rule: Callable[[Transition], Any], **options: Any
) -> Learned:
    """Runs an update rule of your own. The other options are those of `q_learning`.

    Args:
        rule: Maps a `Transition` to the target that `Q(state, action)` moves towards.

    Examples:
        >>> def soft_target(t):
        ...     return t.reward + t.discount * 0.1 * jax.nn.logsumexp(t.next_q_values / 0.1)
        >>> robot = jaxmdp.problems.transport_robot()
        >>> jaxmdp.learn(jax.random.key(0), robot, 20_000, rule=soft_target).policy.tolist()
        [2, 0, 0, 1, 1, 3]
    """
    require_model(mdp)
    return run_learner(keys, mdp, num_steps, Rule.of(rule, mdp.num_actions, mdp.dtype), Options.of(options))


def td_evaluation(
    keys: Any, mdp: MDP, policy: Any, num_steps: int, *, initial_values: Any = 0.0, **options: Any
) -> Learned:
    """Learns a policy's values by TD(0): `V(s) += step_size * (r + discount * V(s') - V(s))`.

    The answer is in `values`, and `record` is given those. A state that the policy never visits keeps its
    initial value. The options are those of `q_learning`, without `exploration`.
    """
    settings = Options.of(options, exploration=behaviour(policy), initial_q_values=initial_values)
    return run_learner(keys, mdp, num_steps, built_in(rules.q_learning_target, mdp, by_state=True), settings)


def synchronous_q_learning(keys: Any, mdp: MDP, num_steps: int, **options: Any) -> Learned:
    """Q-learning in which each step samples every allowed pair once, and updates them all together.

    It follows no trajectory, so it collects no reward. The options are those of `q_learning`, without
    `exploration` and `episode_limit`.
    """
    settings = Options.of(options, exploration=0.0, episode_limit=None)
    rule = built_in(rules.q_learning_target, mdp, best_only=True)
    return run_learner(keys, mdp, num_steps, rule, settings, SynchronousLearner)
