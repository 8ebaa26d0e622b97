"""The numbers in a log, which may be one number, one for each class, or anything else."""

from typing import Any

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
