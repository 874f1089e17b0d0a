"""What the examples in the docstrings take for granted."""

import jax
import numpy as np
import pytest

import jaxmdp


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jaxmdp=jaxmdp, np=np)
