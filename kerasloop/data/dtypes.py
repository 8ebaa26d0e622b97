"""Choosing one dtype for values of several, so that no integer loses a digit unnoticed."""

import reprlib
from collections.abc import Callable, Collection

import keras
import numpy as np

from kerasloop.utils.checks import warn


def floatx() -> np.dtype:
    return np.dtype(keras.config.floatx())


def loses_digits(values: np.ndarray) -> bool:
    """Tells whether `floatx` would change a large value, and so its whole part."""
    limit = 2.0**24  # Up to here, float32 holds every whole number.
    if not values.size or -limit <= values.min() <= values.max() <= limit:
        return False
    large = values[(values > limit) | (values < -limit)]
    with np.errstate(over="ignore", invalid="ignore"):
        return bool((large.astype(floatx()).astype(large.dtype) != large).any())


def common_dtype(dtypes: Collection[np.dtype], too_large: Callable[[], str | None]) -> np.dtype:
    """Returns the dtype for numbers of these dtypes in one array.

    `too_large` names integers that `floatx` cannot hold, if there are any.
    """
    common = np.result_type(*dtypes)
    kinds = {dtype.kind for dtype in dtypes}
    if common.kind == "f" and kinds & {"i", "u"} and (which := too_large()):
        warn(
            f"The integers in {which} lose digits, since they share an array with other kinds "
            f"of number and so become {floatx()}. If they are ids, give them an input of their "
            "own."
        )
    elif common.kind in "iu" and "b" in kinds and not too_large():
        return floatx()  # Counts beside dummies are features, and many layers need floats.
    return common


def from_objects(array: np.ndarray, name: str = "one array") -> np.ndarray:
    """Returns strings as they are, and Python's or NumPy's numbers as a numeric array."""
    types = set(map(type, array.flat))
    if all(issubclass(kind, str | bytes) for kind in types):
        return array
    if not all(map(_is_number, types)):
        raise TypeError(_unusable(array, name, types))

    def too_large() -> str | None:
        integers = np.array([item for item in array.flat if isinstance(item, int | np.integer)])
        return name if loses_digits(integers) else None

    dtype = common_dtype(set(map(_dtype_of, types)), too_large)
    try:
        return array.astype(floatx() if dtype.kind == "f" else dtype)
    except OverflowError:
        row = next(i for i, items in enumerate(array) if np.max(np.abs(items)) >= 2**63)
        raise ValueError(f"{name} holds an integer too large for int64, at row {row}") from None


def holds_vectors(cells: np.ndarray) -> bool:
    """Tells a column with an array or a list in each cell."""
    is_column = cells.dtype.kind == "O" and cells.ndim == 1 and len(cells) > 0
    return is_column and all(isinstance(cell, np.ndarray | list | tuple) for cell in cells)


def stacked_cells(cells: np.ndarray, name: str) -> np.ndarray:
    """Returns such a column as one array, with a row for each cell."""
    rows = list(map(np.asarray, cells))
    for index, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise ValueError(
                f"{name} holds the shape {row.shape} at row {index}, and {rows[0].shape} before "
                "it. Pad its cells to one shape."
            )
    array = np.stack(rows)
    return from_objects(array.astype(object), name) if array.dtype.kind in "OUS" else array


def _is_number(kind: type) -> bool:
    return issubclass(kind, int | float | np.integer | np.floating | np.bool_)


def _dtype_of(kind: type) -> np.dtype:
    """A subclass, such as an `IntEnum`, counts as the type that NumPy knows."""
    return next(dtype for base in kind.__mro__ if (dtype := np.dtype(base)).kind != "O")


def _unusable(array: np.ndarray, name: str, types: set[type]) -> str:
    """Points at the first value that is neither a number nor a string, or at the rarer kind."""
    numbers = np.array([_is_number(type(item)) for item in array.flat])
    strings = np.array([isinstance(item, str | bytes) for item in array.flat])
    odd = ~(numbers | strings)
    if not odd.any():
        # Among text, NaN is how a missing value is written.
        has_value = [item == item for item in array.flat]
        odd = strings if strings.sum() <= (numbers & has_value).sum() else numbers
    place = np.unravel_index(odd.argmax(), array.shape)
    where = "".join(f", {axis} {at}" for axis, at in zip(("row", "column"), place, strict=False))
    names = ", ".join(sorted(kind.__name__ for kind in types))
    return (
        f"expected only numbers or only strings in {name}, but found {names}: "
        f"{reprlib.repr(array[place])}{where.replace(',', ' at', 1)}"
    )
