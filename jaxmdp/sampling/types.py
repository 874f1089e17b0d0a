"""The types of the arguments that samplers and learners share."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from jax import Array
from jax.typing import ArrayLike

Keys: TypeAlias = Array | np.ndarray | Sequence[Array]
Numbers: TypeAlias = ArrayLike | Sequence["Numbers"]
Policy: TypeAlias = Numbers | Sequence[str]
Start: TypeAlias = Numbers | str | None
