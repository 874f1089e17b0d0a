"""Structured models as an economist writes them in JAX, with the expectation taken once for each afterstate."""

import jax.numpy as jnp
from jax import lax


def iterate(backup, follow, values, discount, tol):
    """Modified policy iteration that stops on the span. `backup` gives Q-values, and `follow(policy)` a sweep."""
    scale = discount / (1 - discount)

    def improve(carry):
        old = carry[0]
        q = backup(old)
        new, sweep = q.max(-1), follow(q.argmax(-1))
        low, high = (new - old).min(), (new - old).max()
        done = scale * (high - low) < 2 * tol

        def evaluate(inner):
            swept = sweep(inner[0])
            return swept, jnp.ptp(swept - inner[0])

        swept = lax.while_loop(
            lambda inner: ~done & (inner[1] > (high - low) / 20), evaluate, (new, high - low)
        )[0]
        return jnp.where(done, new + scale * (low + high) / 2, swept), done

    return lax.while_loop(lambda carry: ~carry[1], improve, (values, False))[0]


def choose_next(reward, matrix, size, discount, tol):
    """The action is the next value of the first field. `reward(action)` broadcasts over `[size, shocks, ...]`."""

    def backup(values):
        return reward(jnp.arange(size)[None, None]) + discount * (matrix @ values.T)[None]

    def follow(policy):
        earned = reward(policy[..., None])[..., 0]
        return lambda values: earned + discount * jnp.take_along_axis(values @ matrix.T, policy, 0)

    return iterate(backup, follow, jnp.zeros((size, len(matrix))), discount, tol).ravel()


def utility(consumption):
    return jnp.where(consumption > 0, -1 / consumption, -jnp.inf)
