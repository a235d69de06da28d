"""Array types."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
Column = NDArray[Any]
"""Numbers as float64 with NaN for empty, or text as objects with None for empty."""
Columns = Mapping[str, Column]
