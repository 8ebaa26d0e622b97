"""Reading some rows of an array of any kind, without loading or converting the others."""

from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop import _keras
from kerasloop.data.block import MAX_BLOCK_STEPS
from kerasloop.data.dtypes import floatx
from kerasloop.data.frames import FrameRows
from kerasloop.data.leaves import as_leaf, is_scipy
from kerasloop.data.nesting import COMPOSITES


def by_rows(value: Any) -> Any:
    """Returns something with a `shape`, that takes a slice or an array of row numbers."""
    if is_scipy(value):
        return CompositeRows(value)
    if hasattr(value, "iloc"):
        return FrameRows(value)
    if _is_stored(value):
        return StoredRows(value)
    leaf = as_leaf(value)
    return CompositeRows(leaf) if isinstance(leaf, COMPOSITES) else leaf


def _is_stored(value: Any) -> bool:
    in_memory = isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__")
    is_numpy_like = isinstance(getattr(value, "dtype", None), np.dtype)
    return not in_memory and is_numpy_like and hasattr(value, "__getitem__") and _is_sized(value)


def _is_sized(value: Any) -> bool:
    shape = getattr(value, "shape", ())
    is_dense = hasattr(value, "__array__") and not hasattr(value, "todense")
    return is_dense and bool(shape) and all(isinstance(length, int) for length in shape)


class StoredRows:
    """An array on disk, such as h5py's or Zarr's."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape = tuple(array.shape)
        is_numeric = array.dtype.kind in "biuf"
        self.dtype = array.dtype if is_numeric else as_leaf(array[:1]).dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, slice):
            return as_leaf(self._array[rows])
        rising, places = np.unique(rows, return_inverse=True)  # h5py takes no other order.
        runs = np.split(rising, np.flatnonzero(np.diff(rising) > 1) + 1)
        if len(runs) > MAX_BLOCK_STEPS:
            return as_leaf(self._array[rising])[places]
        return np.concatenate([self[run[0] : run[-1] + 1] for run in runs])[places]


class CompositeRows:
    """A ragged or sparse array. Its floats become `floatx`, as in `fit`."""

    def __init__(self, array: Any) -> None:
        self.shape = array.shape
        self._array = array.tocsr() if is_scipy(array) else _keras.sliceable(array)

    def __getitem__(self, rows: slice | np.ndarray) -> tf.RaggedTensor | tf.SparseTensor:
        leaf = as_leaf(self._array[rows])
        return tf.cast(leaf, floatx()) if leaf.dtype.is_floating else leaf
