"""Sweeps, and if that is slow, Anderson acceleration over blocks of sweeps.

Closed classes and short periods make a few slow modes, which a block leaves almost alone. The mix of the last
blocks that best cancels the residual is taken only if it halves it, so nothing gets slower.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmdp._core.floats import contract
from jaxmdp.planning.linear.direct import gauss_jordan
from jaxmdp.planning.linear.sweeps import sweep
from jaxmdp.planning.linear.system import Attempt, Goal, System

# A block of 12 sweeps turns the periods 2, 3, 4 and 6 into one slow mode.
BLOCK, _LONGEST_BLOCK, _DEPTH = 12, 192, 3

# The attempt, each earlier block's step and its effect on the residual, and the length of the next block.
_Carry = tuple[Attempt, list[tuple[Array, Array]], Array]


def accelerate(system: System, attempt: Attempt, goal: Goal) -> Attempt:
    def block(carry: _Carry) -> _Carry:
        before, earlier, length = carry
        length = jnp.minimum(length, goal.max_sweeps - before.sweeps).astype(jnp.int32)
        # At size 1, no square underflows.
        size = system.size(before.residual)
        b = before.residual / size

        def one_sweep(system: System, z: Array) -> Array:
            return b + system.apply(z)

        step = system.repeat(one_sweep, b, length - 1)
        left = one_sweep(system, step) - step
        blocks = [(step, b - left), *earlier]
        effects = jnp.stack([*(effect for _, effect in blocks), left])
        products = contract("is,js->ij", effects[:-1], effects)
        # The ridge keeps nearly parallel effects, and the empty ones of the first blocks, solvable.
        ridge = jnp.diag(jnp.diag(products) * (100 * jnp.finfo(size.dtype).eps) + 1e-30)
        shares = gauss_jordan(products[:, :-1] + ridge, products[:, -1])
        extra, cancelled = (sum(share * part[i] for share, part in zip(shares, blocks)) for i in (0, 1))
        helps = system.size(left - cancelled) < system.size(left) / 2
        step, left = jnp.where(helps, step + extra, step), jnp.where(helps, left - cancelled, left)
        after = Attempt(before.solution + size * step, size * left, before.sweeps + length)
        # Where mixing does not help, longer blocks make its cost vanish.
        slow = ~helps & (system.size(left) > 1 / 2) & (after.sweeps > (_DEPTH + 1) * BLOCK)
        return after, blocks[:-1], jnp.where(slow, jnp.minimum(2 * length, _LONGEST_BLOCK), length)

    nothing = jnp.zeros_like(attempt.solution)
    start = sweep(system, attempt, goal.within(BLOCK)), [(nothing, nothing)] * (_DEPTH - 1), jnp.int32(BLOCK)
    with jax.named_scope("jaxmdp.anderson"):
        return lax.while_loop(lambda carry: goal.is_open(system, carry[0]), block, start)[0]
