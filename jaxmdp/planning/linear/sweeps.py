"""Plain sweeps."""

from jaxmdp.planning.linear.system import Attempt, Goal, System


def sweep(system: System, attempt: Attempt, goal: Goal) -> Attempt:
    """Sums `b + apply(b) + ...`. The terms shrink with their own rounding, so this never stalls."""

    def add_term(system: System, attempt: Attempt) -> Attempt:
        return attempt._replace(
            solution=attempt.solution + attempt.residual,
            residual=system.apply(attempt.residual),
            sweeps=attempt.sweeps + 1,
        )

    return system.repeat(
        add_term, attempt, goal.max_sweeps - attempt.sweeps, lambda a: goal.is_met(system, a)
    )
