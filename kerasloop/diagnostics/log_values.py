"""The numbers in a log, which may be one number, one for each class, or anything else."""

import math
from typing import Any

import keras
import numpy as np

MOST_SHOWN = 10  # Of more numbers than this, only the mean is shown.


def numbers_of(log: Any) -> np.ndarray | None:
    """Returns the log's numbers in a row, or None if it is not made of numbers."""
    try:
        values = np.asarray(log)
    except (TypeError, ValueError):
        return None
    is_numeric = values.size > 0 and values.dtype.kind in "biufV"  # "V" is bfloat16.
    return values.astype(float).ravel() if is_numeric else None


def is_finite(log: Any) -> bool:
    """A log that holds no numbers counts as finite."""
    if isinstance(log, float):
        return math.isfinite(log)
    numbers = numbers_of(keras.ops.convert_to_numpy(log) if keras.ops.is_tensor(log) else log)
    return numbers is None or bool(np.isfinite(numbers).all())
