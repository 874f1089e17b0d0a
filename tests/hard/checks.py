"""Every function that returns a number, against the exact answer, state by state.

A check raises AssertionError if an answer is wrong, and SolveError if a model that has an answer was refused.
It returns `SKIPPED` if it does not apply to the model.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp
from jaxmdp.models.operators import with_rewards
from tests.hard import models
from tests.hard.exact import Chain, Exact

# Plain iteration errs by a few roundings in each step. An answer may err by this many, and a bound by the second.
ROUNDINGS, BOUND_ROUNDINGS = 200, 20_000
SKIPPED = object()
# A refusal is wrong if this many plain sweeps find the answer.
SWEEPS = 20_000


class Case:
    def __init__(self, seed, setting):
        self.seed, self.setting, self.model = seed, setting, models.draw(seed, setting)
        self.exact, self.mdp = Exact(self.model), models.build(self.model, setting, seed)
        self.policy, self.roundoff = self.copied(self.model.policy), np.finfo(self.mdp.dtype).eps / 2
        self.negligible = 1e-200 if setting.float64 else 1e-22

    def copied(self, table):
        return models.copied(table, self.setting)

    def own(self, table):
        """The rows of the first copy."""
        return np.asarray(table)[: self.setting.states]

    def merged(self, table):
        return np.asarray(table, float).reshape(self.setting.copies, -1, *table.shape[1:]).sum(0)

    @functools.cached_property
    def optimum(self):
        return self.exact.optimum(np.zeros(self.setting.states, int))

    @functools.cached_property
    def best_gaining_policy(self):
        """At a discount this near 1, the best policy has the best gain from every state."""
        patient = Exact(self.model._replace(discount=1 - np.longdouble(2.0**-45)))
        return patient.optimum(np.zeros(self.setting.states, int))[1]

    @functools.cached_property
    def chain(self):
        return self.exact.chain(self.model.policy)

    def plain_error(self, chain, sizes):
        """What one rounding in each step adds up to, for rewards of these sizes."""
        return self.roundoff * chain.solve(chain.solve(sizes))

    def assert_close(self, found, exact, allowed, what):
        error, allowed = np.abs(np.asarray(found, float) - exact), allowed + self.negligible
        worst = np.unravel_index(
            np.argmax(~(error <= allowed) * (1 + np.nan_to_num(error / allowed))), error.shape
        )
        assert (error <= allowed).all(), (
            f"{what} at {list(map(int, worst))}: {np.asarray(found)[worst]} for {float(exact[worst])}, "
            f"allowed {float(np.broadcast_to(allowed, error.shape)[worst]):.3g}"
        )

    def assert_solved(self, solution, values, chain, sizes):
        bounds, plain = np.asarray(solution.error_bounds, float), self.plain_error(chain, sizes)
        if "ties" in self.model.traits:
            # A state also meets the rounding of the actions that tie with its own, whose rewards are of size 1.
            plain = plain + self.plain_error(chain, np.ones(len(plain))).max()
        assert solution.error_bound == bounds.max()
        self.assert_close(solution.values, self.copied(values), bounds, "outside its bound")
        self.assert_close(solution.values, self.copied(values), ROUNDINGS * self.copied(plain), "inaccurate")
        if not np.isfinite(bounds).all():
            raise jaxmdp.SolveError("No upper bound was certified.")
        # A bound must also cover the actions that are nearly as good, and what those lead to.
        reach = plain.max() * (self.model.traits.count("ties") + self.model.traits.count("one prize") > 0)
        # Values of one size may share a bound, which takes no account of early ends.
        horizon = 1 / (1 - self.model.discount) if self.model.discount < 1 else 0
        reach = reach + self.roundoff * horizon * chain.solve(sizes)
        self.assert_close(bounds, 0 * bounds, BOUND_ROUNDINGS * self.copied(plain + reach), "loose bound")


def optimal(solver, case):
    solution, (values, policy, chain) = solver(case.mdp), case.optimum
    if not solution.converged:
        raise jaxmdp.SolveError(jaxmdp.Status(int(solution.status)).name)
    if case.setting.copies == 1:
        taken = np.asarray(solution.policy)
        earned = case.exact.chain(taken).solve(case.exact.earned(taken))
        case.assert_close(
            solution.values, earned, np.asarray(solution.error_bounds), "not the policy's value"
        )
        # Two rare moves in a row can hide a gain even from extended precision.
        values = np.maximum(values, earned)
    case.assert_solved(solution, values, chain, case.exact.earned(policy, np.abs(case.exact.rewards)))


_solve_under_jit = jax.jit(jaxmdp.solve)


def under_jit(case):
    """The whole model is traced, so the solve cannot tell which criterion it has until it runs."""
    optimal(_solve_under_jit, case)
    plain, traced = jaxmdp.solve(case.mdp).error_bound, _solve_under_jit(case.mdp).error_bound
    assert traced <= 30 * plain + case.negligible, f"a bound of {traced} for {plain} in a plain call"


def with_tol(case):
    values = case.optimum[0]
    tol = 0.01 * float(np.abs(values).max()) + 1e-15
    solution = jaxmdp.solve(case.mdp, tol=tol)
    assert solution.error_bound <= tol * (1 + 1e-6)
    if case.setting.copies == 1:
        taken = np.asarray(solution.policy)
        earned = case.exact.chain(taken).solve(case.exact.earned(taken))
        case.assert_close(
            solution.values, earned, np.asarray(solution.error_bounds), "not the policy's value"
        )
        values = np.maximum(values, earned)
    case.assert_close(
        solution.values, case.copied(values), np.asarray(solution.error_bounds), "outside its bound"
    )


def swept(case, rewards, discount, ends, policy=None, lazy=False):
    """Plain sweeps in the model's float type. It gives the last values, and the last change."""
    dtype = case.mdp.dtype
    table = case.exact.table.astype(dtype) * ~ends[:, None, None]
    rewards, discount, values = (
        rewards.astype(dtype),
        np.asarray(discount, dtype),
        np.zeros(len(table), dtype),
    )
    for _ in range(SWEEPS):
        q = rewards + discount * (table @ values)
        new = (
            np.where(case.model.allowed, q, -np.inf).max(1)
            if policy is None
            else (q * policy).sum(1).astype(dtype)
        )
        change = new - values
        values = values + change / 2 - change[0] / 2 if lazy else new
    return values, change


def sweeps_find(name, case):
    """Whether plain sweeps get three digits of what this check was refused."""
    model, exact = case.model, case.exact
    if name == "reach":
        targets = np.arange(case.setting.states) % 11 == 3
        paid = np.where(targets[:, None], 0, exact.table @ targets)
        for sign, policy in ((1, model.policy), (1, None), (-1, None)):
            found = sign * swept(case, sign * paid, 1, targets, policy)[0]
            if np.abs(found + targets - exact.best_chance(targets, sign, policy)).max() > 1e-3:
                return False
        return True
    if "average" in name:
        policy = model.policy if name == "given_average" else None
        change = swept(case, exact.rewards, 1, model.terminal, policy, lazy=True)[1]
        policy = case.best_gaining_policy if policy is None else policy
        gains = exact.long_run_shares(policy) @ exact.earned(policy)
        return (np.abs(change[:, None] - gains) <= 1e-3 * np.abs(gains)).all()
    if name not in ("under_jit", "with_tol") and not name.endswith(("solve", "iteration")):
        return False
    found = swept(case, exact.rewards, exact.discounts, model.terminal)[0]
    return (np.abs(found - case.optimum[0]) <= 1e-3 * np.abs(case.optimum[0])).all()


def evaluate(case):
    exact, policy = case.exact, case.model.policy
    values, sizes = case.chain.solve(exact.earned(policy)), exact.earned(policy, np.abs(exact.rewards))
    case.assert_solved(jaxmdp.evaluate(case.mdp, case.policy), values, case.chain, sizes)


def reach(case):
    """Each answer is its own policy's chance, and the given policy's lies between the least and the most."""
    if case.setting.copies > 1:
        return SKIPPED
    targets = np.arange(case.setting.states) % 11 == 3
    given = case.exact.chance_to_reach(case.model.policy, targets)
    for sign, options in ((0, {"policy": case.policy}), (1, {}), (-1, {"minimise": True})):
        found = jaxmdp.reach_probability(case.mdp, targets, **options)
        own = case.exact.chance_to_reach(np.asarray(found.policy), targets) if sign else given
        bounds = np.asarray(found.error_bounds, float) + 1e-18 * own
        case.assert_close(found.values, own, bounds, f"outside its bound, with {list(options)}")
        assert (sign * (given - own) <= 2 * bounds + case.negligible).all(), "another policy does better"
        assert bounds.max() <= 0.1
    return None


def soft(case):
    if case.model.discount == 1:
        return SKIPPED
    temperature = np.abs(case.model.rewards).mean(1).min() + 0.01
    values, policy, chain = case.exact.optimum(case.model.policy, temperature)
    sizes = case.exact.earned(policy, np.abs(case.exact.rewards) + temperature)
    case.assert_solved(jaxmdp.solve(case.mdp, temperature=temperature), values, chain, sizes)


def finite_horizon(case):
    solution, rows = jaxmdp.solve_finite_horizon(case.mdp, 20), [np.zeros(case.setting.states)]
    for _ in range(20):
        rows.insert(0, case.exact.backup(rows[0]).max(1))
    exact = case.copied(np.array(rows).T).T
    case.assert_close(solution.values, exact, np.asarray(solution.error_bounds), "outside its bound")
    sizes = np.abs(case.exact.rewards) + case.exact.table @ np.abs(rows[1])
    q, found = case.exact.backup(rows[1]), case.own(jaxmdp.bellman(case.mdp, exact[1].astype(float)))
    live = case.model.allowed
    case.assert_close(found[live], q[live], ROUNDINGS * case.roundoff * sizes[live], "one backup")


def given_stages(case):
    """`evaluate_finite_horizon` and `distributions`, on a model that is a function of the stage."""
    policies, exact, policy = np.array([case.policy] * 10), case.exact, case.model.policy
    values = sizes = np.zeros(case.setting.states)
    shares, matrix = (
        ~case.model.terminal / (~case.model.terminal).sum(),
        exact.matrix(policy) + np.diag(case.model.terminal),
    )
    for _ in policies:
        values, sizes = (
            exact.earned(policy, r) + case.chain.matrix @ x * case.chain.discount
            for r, x in ((exact.rewards, values), (np.abs(exact.rewards), sizes))
        )
        shares = shares @ matrix
    solution = jaxmdp.evaluate_finite_horizon(lambda _: case.mdp, policies)
    case.assert_close(
        solution.values[0], case.copied(values), np.asarray(solution.error_bounds[0]), "outside its bound"
    )
    case.assert_close(case.own(solution.values[0]), values, ROUNDINGS * case.roundoff * sizes, "inaccurate")
    found = case.merged(jaxmdp.distributions(lambda _: case.mdp, policies)[-1])
    case.assert_close(found, shares, ROUNDINGS * case.roundoff * shares, "distribution")


def given_average(case):
    shares = case.exact.long_run_shares(case.model.policy)
    if case.setting.episodic or len(shares) > 1:
        return SKIPPED
    solution = jaxmdp.evaluate_average(case.mdp, case.policy)
    gain = shares @ case.exact.earned(case.model.policy)
    case.assert_close(solution.gain[None], gain, float(solution.error_bound), "outside its bound")


def rates(case):
    """With rates in proportion to the chances, a model in continuous time has the same values."""
    model, speed = case.model, 2.0 ** (case.seed % 20 - 10)
    if case.setting != case.setting._replace(form="sparse", copies=1, varying=False):
        return SKIPPED
    options = {"allowed": model.allowed, "terminal": model.terminal if case.setting.episodic else None}
    tables = model.successors, speed * model.discount * model.chances, speed * model.rewards
    optimal(lambda _: jaxmdp.solve(jaxmdp.from_rates(*tables, speed * (1 - model.discount), **options)), case)


def average(case):
    if case.setting.copies > 1 or case.setting.episodic or case.setting.varying:
        return SKIPPED
    best = case.best_gaining_policy
    shares = case.exact.long_run_shares(best)
    gains, sizes = shares @ case.exact.earned(best), shares @ np.abs(case.exact.earned(best))
    solution = jaxmdp.solve_average(case.mdp, strict=False)
    if solution.status == jaxmdp.Status.GAINS_DIFFER:
        assert np.ptp(gains) > 0, "the gains do not differ"
        return
    if not solution.converged:
        raise jaxmdp.SolveError(jaxmdp.Status(int(solution.status)).name)
    taken, gain, bound = np.asarray(solution.policy), float(solution.gain), float(solution.error_bound)
    own = case.exact.long_run_shares(taken) @ case.exact.earned(taken)
    case.assert_close(np.full(len(own), gain), own, bound, "not the policy's gain")
    assert gains.max() <= gain + bound + 1e-17 * sizes.max(), "a policy gains more"


def occupancy(case):
    start = ~case.model.terminal / (~case.model.terminal).sum()
    visits = case.chain.solve(start, True)
    allowed = ROUNDINGS * case.roundoff * (case.chain.solve(visits, True) + case.roundoff * visits.sum())
    found = case.merged(jaxmdp.occupancy(case.mdp, case.policy)).sum(1)
    case.assert_close(
        found, visits * ~case.model.terminal, np.minimum(allowed, 0.03 * visits.sum()), "visits"
    )


def stationary(case):
    shares = case.exact.long_run_shares(case.model.policy)
    if case.setting.episodic or len(shares) > 1:
        return SKIPPED
    found = case.merged(jaxmdp.stationary_distribution(case.mdp, case.policy))
    # Elimination is right relative to each share. Iteration is certified relative to their sum.
    size = case.setting.states * case.setting.copies
    scale = shares[0] if size <= 128 else 100 if size <= 3000 else 0.01 / ROUNDINGS / case.roundoff
    case.assert_close(found, shares[0], ROUNDINGS * case.roundoff * scale, "share")


def variance(case):
    if case.setting.varying:
        return SKIPPED
    exact, policy, discount = case.exact, case.model.policy, case.model.discount
    values = case.chain.solve(exact.earned(policy))
    surprise = exact.rewards[..., None] + discount * values - values[:, None, None]
    squared = Chain(case.chain.matrix, np.longdouble(discount) ** 2)
    own = exact.earned(policy, (exact.table * surprise**2).sum(2))
    # A surprise is as uncertain as the values on both sides of it.
    doubt = ROUNDINGS * case.plain_error(case.chain, exact.earned(policy, np.abs(exact.rewards)))
    doubt = doubt + doubt[:, None, None]
    allowed = exact.earned(policy, (exact.table * doubt * (2 * np.abs(surprise) + doubt)).sum(2))
    allowed = squared.solve(allowed) + ROUNDINGS * case.plain_error(squared, own)
    expected = squared.solve(own)
    if expected.max() > 1e34:
        return SKIPPED
    found = jaxmdp.return_variance(case.mdp, case.policy)
    case.assert_close(case.own(found), expected, allowed, "variance")


@jax.jit
def _slopes(mdp, policy, weights):
    """The values are linear in the rewards. Both modes differentiate them along the rewards themselves."""

    def values(scales):
        return jaxmdp.evaluate(with_rewards(mdp, scales[:, None] * mdp.rewards), policy).values

    found, linear = jax.linearize(values, jnp.ones_like(weights))
    return found, linear(jnp.ones_like(weights)), jax.linear_transpose(linear, weights)(weights)[0]


def derivatives(case):
    exact, policy = case.exact, case.model.policy
    weights = np.arange(len(case.policy)) == case.setting.states - 1
    values, forward, backward = _slopes(case.mdp, case.policy, weights.astype(case.mdp.dtype))
    if np.isnan([values, forward, backward]).any():
        raise jaxmdp.SolveError("NaN")
    earned, sizes = exact.earned(policy), exact.earned(policy, np.abs(exact.rewards))
    allowed = ROUNDINGS * case.plain_error(case.chain, sizes)
    # The solve works at the size of the largest entry, so it underflows relative to that.
    allowed += np.finfo(case.mdp.dtype).tiny / case.roundoff * case.chain.solve(0 * sizes + sizes.max())
    case.assert_close(case.own(forward), case.chain.solve(earned), allowed, "forward")
    visits = case.chain.solve(case.own(weights), True)
    case.assert_close(case.merged(backward), visits * earned, allowed[-1], "backward")


def constrained(case):
    if case.model.discount == 1 or case.setting.copies > 1:
        return SKIPPED
    exact, rng = case.exact, np.random.default_rng(case.seed)
    costs = rng.random(exact.rewards.shape) * 10.0 ** rng.choice([0, 0, 0, -6, 6], exact.rewards.shape)
    costs *= ~case.model.terminal[:, None]
    start = ~case.model.terminal / (~case.model.terminal).sum()
    limit = float(start @ case.chain.solve(exact.earned(case.model.policy, costs)))
    found = jaxmdp.solve_constrained(case.mdp, costs, limit)
    policy = np.asarray(found.policy)
    visits = exact.chain(policy).solve(start, True)
    assert visits @ exact.earned(policy, costs) <= limit * (1 + 1e-3), "over the limit"
    slack = 1e-3 * visits @ exact.earned(policy, np.abs(exact.rewards)) + case.negligible
    assert abs(visits @ exact.earned(policy) - float(found.value)) <= slack, "not the policy's value"
    priced = Exact(case.model._replace(rewards=case.model.rewards - float(found.multipliers) * costs))
    ceiling = start @ priced.optimum(np.zeros(len(start), int))[0] + float(found.multipliers) * limit
    assert ceiling <= float(found.value) + float(found.error_bound) + 1e-9 * slack, "outside its bound"


CHECKS = {
    **{
        solver.__name__: functools.partial(optimal, solver)
        for solver in (
            jaxmdp.solve,
            jaxmdp.value_iteration,
            jaxmdp.policy_iteration,
            jaxmdp.modified_policy_iteration,
        )
    },
    **{
        check.__name__: check
        for check in (
            under_jit,
            with_tol,
            evaluate,
            reach,
            soft,
            finite_horizon,
            given_stages,
            rates,
            average,
            given_average,
            occupancy,
            stationary,
            variance,
            derivatives,
            constrained,
        )
    },
}


def run(setting, seeds, names):
    """Yields each check's name, its verdict ("right", "refused" or "wrong") and, unless it was right, the details."""
    with jax.enable_x64(setting.float64), models.small_limits(setting):
        for seed in seeds:
            case = Case(seed, setting)
            label = f"{setting}, seed {seed} ({case.model.traits}, discount {case.model.discount})"
            for name in names:
                try:
                    if CHECKS[name](case) is not SKIPPED:
                        yield name, "right", ""
                except (AssertionError, jaxmdp.SolveError) as error:
                    is_wrong = isinstance(error, AssertionError) or sweeps_find(name, case)
                    yield name, "wrong" if is_wrong else "refused", f"{label}: {error}"
