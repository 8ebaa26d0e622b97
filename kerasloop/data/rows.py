"""Reading some rows of an array of any kind, without loading or converting the others."""

import math
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.data.block import MAX_BLOCK_STEPS
from kerasloop.data.leaves import FrameRows, as_leaf, is_scipy

_PAGE_BYTES = 256 << 10


def by_rows(value: Any) -> Any:
    """Returns something with a `shape`, that takes a slice or an array of row numbers."""
    if is_scipy(value):
        return CompositeRows(value)
    if hasattr(value, "iloc"):
        return FrameRows(value)
    if _is_stored(value):
        return StoredRows(value)
    leaf = as_leaf(value)
    return CompositeRows(leaf) if backend().is_composite(leaf) else leaf


def _is_stored(value: Any) -> bool:
    if isinstance(value, np.ndarray) or hasattr(value, "__dlpack__") or hasattr(value, "todense"):
        return False
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", ())
    if not (isinstance(dtype, np.dtype) and hasattr(value, "__getitem__") and shape):
        return False
    # Numbers that are objects have no dtype until all have been seen.
    is_sized = all(isinstance(length, int) for length in shape)
    return is_sized and (dtype.kind != "O" or as_leaf(value[:1]).dtype.kind == "O")


class StoredRows:
    """The rows of an array on disk, such as h5py's or Zarr's."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape = tuple(array.shape)
        self.dtype = as_leaf(np.empty(0, array.dtype)).dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, slice):
            return as_leaf(self._array[rows])
        # h5py takes time that grows with the square of a list of rows, so only slices are read.
        rising, places = np.unique(rows, return_inverse=True)
        gaps = np.diff(rising) > 1
        if gaps.sum() > MAX_BLOCK_STEPS:  # Then reading past a few rows is quicker than a call.
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            gaps = np.diff(rising * row_bytes // _PAGE_BYTES) > 0
        runs = np.split(rising, np.flatnonzero(gaps) + 1)
        return np.concatenate([self[run[0] : run[-1] + 1][run - run[0]] for run in runs])[places]


class CompositeRows:
    """The rows of a ragged or sparse array. Its floats become `floatx`, as in `fit`."""

    def __init__(self, array: Any) -> None:
        self.shape = array.shape
        if hasattr(array, "index_select"):  # Torch's takes no slice.
            numbers = keras.ops.arange(len(array), dtype="int64").to(array.device)
            self._take = lambda rows: array.index_select(0, numbers[rows])
        else:
            self._take = (array.tocsr() if is_scipy(array) else _keras.sliceable(array)).__getitem__

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        leaf = as_leaf(self._take(rows))
        is_float = keras.backend.is_float_dtype(leaf.dtype)
        return keras.ops.cast(leaf, keras.config.floatx()) if is_float else leaf
