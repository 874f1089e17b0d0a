"""Plain sweeps."""

from jaxmdp._core.batching import repeat
from jaxmdp.planning.linear.system import Attempt, Goal, System


def sweep(system: System, attempt: Attempt, goal: Goal) -> Attempt:
    """Sums `b + apply(b) + ...`. The terms shrink with their own rounding, so this never stalls."""

    def add_terms(system: System) -> Attempt:
        def add_term(last: Attempt) -> Attempt:
            return last._replace(
                solution=last.solution + last.residual,
                residual=system.apply(last.residual),
                sweeps=last.sweeps + 1,
            )

        return repeat(add_term, attempt, goal.max_sweeps - attempt.sweeps, lambda x: goal.is_met(system, x))

    return system.on_shortest(add_terms)
