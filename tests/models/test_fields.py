import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxmdp

FIELDS = jaxmdp.Fields(a=3, b=1, c=5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_it_numbers_like_numpy(wrap):
    fields = wrap(FIELDS.unpack)(np.arange(15))
    assert_array_equal(fields, np.unravel_index(np.arange(15), FIELDS.shape))
    assert_array_equal(wrap(FIELDS.index)(**fields._asdict()), np.arange(15))


def test_a_field_out_of_range_does_not_spill_into_the_next():
    with pytest.raises(ValueError, match="c must be a whole number from 0 to 4, not 5"):
        FIELDS.index(0, 0, 5)

    def step(_, state, action, event):
        return FIELDS.index(0, 0, FIELDS.unpack(state).c + 1), 0

    with pytest.raises(ValueError, match="state 4, action 0, event 0 is -1"):
        jaxmdp.from_events(step, [1], num_states=15, num_actions=1, discount=0.9)
