"""Models that store every transition probability."""

import dataclasses
import functools
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmdp.arrays import choose_rows, compiled, contract, float_type, split_last_axis
from jaxmdp.inputs import as_floats
from jaxmdp.models.assembly import Masks, assemble, build_model
from jaxmdp.models.categorical import categorical
from jaxmdp.models.checks import Fault, checked
from jaxmdp.models.mdp import MDP
from jaxmdp.models.options import arrange, as_rewards, as_table, read_labels
from jaxmdp.models.rebuilding import rebuild_tables
from jaxmdp.models.rows import RowSummary, average_rewards, by_outcome, finite_part, normalise
from jaxmdp.models.storage import RowFunction, Storage, TableSampler, Terms
from jaxmdp.pytrees import pytree, static

_FLOAT32_BLOCK = 128
# A product is a half slower on rows that do not fill whole vector registers.
_REGISTER = 16


@pytree
class DenseStorage(Storage):
    """Long float32 rows are cut into blocks and summed in two levels, which keeps the error bound tight."""

    form = "dense"
    state_axes = MappingProxyType({"blocks": 1, "rewards": 0})

    blocks: Array  # [blocks, S, A, width]
    rewards: Array  # as passed
    num_states: int = static()

    @classmethod
    def of(cls, transitions: Array, rewards: Array) -> "DenseStorage":
        num_blocks = -(-len(transitions) // _FLOAT32_BLOCK) if transitions.dtype == jnp.float32 else 1
        blocks = split_last_axis(transitions, num_blocks, _REGISTER if num_blocks > 1 else 1)
        return cls(jnp.moveaxis(blocks, 2, 0), rewards, len(transitions))

    @property
    def num_outcomes(self) -> int:
        return self.num_states

    @property
    def pays_by_outcome(self) -> bool:
        return self.rewards.ndim == 3

    @property
    def roundings(self) -> int:
        return self.blocks.shape[-1] + len(self.blocks) - 1

    def expect(self, values: Array) -> Array:
        num_blocks, *pairs, width = self.blocks.shape
        # With the matrix first, as einsum does not promise, a CPU is up to four times as fast.
        product = functools.partial(lax.dot_general, precision=lax.Precision.HIGHEST)
        if num_blocks == 1:
            return product(self.blocks.reshape(-1, width), values, (((1,), (0,)), ((), ()))).reshape(pairs)
        pieces = self.blocks.reshape(num_blocks, -1, width), split_last_axis(values, num_blocks, _REGISTER)
        partial_sums = product(*pieces, (((2,), (1,)), ((0,), (0,)))).reshape(num_blocks, *pairs)
        return lax.optimization_barrier(partial_sums).sum(0)

    def expect_terms(self, terms: Terms, states: Array) -> tuple[Array, ...]:
        num_blocks, _, _, width = self.blocks.shape
        successors = jnp.minimum(jnp.arange(num_blocks * width, dtype=jnp.int32), self.num_states - 1)
        found = terms(successors.reshape(num_blocks, 1, width), states[None, :, None])
        return tuple(
            lax.optimization_barrier(contract("bsaw,bsw->bsa", self.blocks, x)).sum(0) for x in found
        )

    def map_rows(self, function: RowFunction) -> Any:
        matrix = self.matrix()
        return function(
            lax.broadcasted_iota(jnp.int32, matrix.shape, 2), matrix, by_outcome(self.rewards, matrix)
        )

    def restrict(self, actions: Array) -> "DenseStorage":
        return dataclasses.replace(
            self, blocks=choose_rows(self.blocks, actions), rewards=self.rewards[:, :1]
        )

    def matrix(self) -> Array:
        return jnp.moveaxis(self.blocks, 0, 2).reshape(*self.blocks.shape[1:3], -1)[..., : self.num_outcomes]

    def dense_rewards(self) -> Array:
        return self.rewards

    def sampler(self) -> TableSampler:
        return TableSampler(categorical(self.matrix()), None, finite_part(self.rewards))

    def rebuild(self, **arguments: Any) -> MDP:
        return rebuild_tables(self, dense, {"transitions": self.matrix}, arguments)


def dense(
    transitions: Any,
    rewards: Any,
    discount: Any,
    *,
    layout: str = "state,action,next",
    allowed: Any = None,
    terminal: Any = None,
    initial: Any = None,
    state_names: Iterable[Any] | None = None,
    action_names: Iterable[Any] | None = None,
) -> MDP:
    """A model from a full table of transition probabilities.

    Args:
        transitions: Probabilities, `[S, A, S]` in the default layout.
        rewards: `[S, A]`, or the shape of `transitions` for a reward for each outcome. They are maximised.
            A reward of `-inf` forbids the action.
        discount: From 0 to 1.
        layout: The axes of every three-axis argument: "state,action,next", "action,state,next"
            (pymdptoolbox) or "state,next,action" (MATLAB).
        allowed: Bool `[S, A]`. The rows of other pairs are ignored.
        terminal: Bool `[S]`, or a list of states. They are worth 0 and end an episode; their rows are ignored.
        initial: A state or a distribution `[S]`. By default uniform over the states that are not terminal.
        state_names, action_names: Used in errors, and accepted in place of indices.

    Raises:
        ValueError: If concrete arguments describe no model. It names the state, the action and the cause.

    Examples:
        >>> jaxmdp.dense([[[1, 0], [0, 1]], [[0.5, 0.5], [0, 1]]], [[1, 0], [0, 2]], 0.9)
        MDP(dense, 2 states, 2 actions, discount 0.9, float32)
    """
    given = as_floats(as_table(transitions, "transitions", float_type().itemsize), "transitions")
    table = arrange(given, "transitions", layout)
    if table.shape[0] != table.shape[2]:
        raise ValueError(
            f"transitions has shape {given.shape}, which in the layout {layout!r} means {table.shape[0]} "
            f"states but {table.shape[2]} next states. Pass the layout that it has."
        )
    options: Any = {"rewards": rewards, "allowed": allowed, "terminal": terminal, "initial": initial}
    options = read_labels(options | {"state_names": state_names, "action_names": action_names}, table.shape)
    tables = table, as_rewards(options.pop("rewards"), given, "transitions", layout)
    return build_model(_read_rows, tables, table.shape[:2], discount, **options)


@checked
def _read_rows(tables: tuple[Array, Array], masks: Masks) -> tuple[dict[str, Any], list[Fault]]:
    transitions, mass = normalise(tables[0])
    summary = RowSummary(mass, *average_rewards(transitions, tables[1]), strays=None)
    return assemble(DenseStorage.of(transitions, tables[1]), summary, masks)


@compiled
def densify(mdp: MDP) -> MDP:
    return mdp.with_storage(DenseStorage.of(mdp.storage.matrix(), mdp.storage.dense_rewards()))
