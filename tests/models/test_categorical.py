import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmdp.models.categorical import AliasTable, categorical, cumulative_table

weights = st.lists(st.sampled_from([0, 1e-9, 1e-3, 0.25, 1]) | st.floats(0, 1), min_size=7, max_size=7)


def exact_chances(table, count):
    """The share of all 2**32 words that draws each outcome."""
    if not isinstance(table, AliasTable):
        return np.diff(np.asarray(table.totals, float), prepend=0) / float(table.totals[-1])
    entries = np.asarray(table.entries, np.int64)
    capacity = 2**32 // len(entries)
    alias, own = np.divmod(entries, capacity)
    chances = (own + np.bincount(alias, capacity - own, len(entries))) / 2**32
    assert not chances[count:].any()
    return chances[:count]


@pytest.mark.parametrize("build", [jax.jit(categorical), jax.jit(cumulative_table)])
@given(weights.filter(lambda row: sum(row) > 1e-6))
def test_tables_hold_the_probabilities(build, row):
    row = np.float32(np.array(row) / sum(row))
    chances = exact_chances(build(row), 7)
    np.testing.assert_allclose(chances, row, rtol=2e-6, atol=2**-31)
    assert not chances[row == 0].any()
    assert chances[row >= 1e-9].all()


@pytest.mark.parametrize("build", [categorical, cumulative_table])
def test_draws_follow_the_table(build):
    row = jnp.array([0.1, 0, 0.45, 0.05, 0.4, 0])
    words = jnp.arange(2**16, dtype=jnp.uint32) * 65537
    np.testing.assert_allclose(np.bincount(build(row).draw(words), minlength=6) / 2**16, row, atol=1e-4)
