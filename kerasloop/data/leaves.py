"""Turning one leaf of a batch, from any library, into an array that a block can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop.data.dtypes import from_objects
from kerasloop.data.frames import FrameRows
from kerasloop.data.nesting import COMPOSITES, SCALARS


def is_array(value: Any) -> bool:
    """Tells rows of data from a source of batches."""
    if hasattr(value, "__array__") or isinstance(value, COMPOSITES):
        return True
    is_flat = isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], SCALARS)
    return is_scipy(value) or _is_jax_sparse(value) or _is_column(value) or is_flat


def is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr")


def _is_jax_sparse(value: Any) -> bool:
    return type(value).__module__.startswith("jax.experimental.sparse")


def _is_column(value: Any) -> bool:
    """Tells a column of a Hugging Face dataset."""
    return isinstance(value, Sequence) and type(value).__module__.startswith("datasets.")


def as_leaf(value: Any) -> Any:
    """Returns a NumPy array, a ragged tensor or a sparse tensor. Copies only where it must."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if isinstance(value, COMPOSITES):
        return value
    if is_scipy(value):
        entries = value.tocoo()
        return _sparse(np.stack([entries.row, entries.col], axis=1), entries.data, entries.shape)
    if _is_jax_sparse(value):
        entries = value.to_bcoo() if hasattr(value, "to_bcoo") else value
        entries = entries.update_layout(n_batch=0, n_dense=0).sum_duplicates()
        indices = np.asarray(entries.indices)
        real = (indices < value.shape).all(axis=1)  # JAX pads with indices past the end.
        return _sparse(indices[real], np.asarray(entries.data)[real], value.shape)
    if _is_column(value):
        return as_leaf(value[:])
    if hasattr(value, "iloc"):
        return FrameRows(value)[:]
    array = value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)
    if array.dtype.kind in "UST":
        return array.astype(object)
    if array.dtype.kind == "O":
        return from_objects(array)
    if array.dtype.kind in "mM" or array.dtype.names:
        raise TypeError(f"expected numbers or strings, but an array has the type {array.dtype}")
    return array


def _sparse(indices: np.ndarray, values: np.ndarray, shape: Sequence[int]) -> tf.SparseTensor:
    return tf.sparse.reorder(tf.SparseTensor(indices.astype(np.int64), values, shape))
