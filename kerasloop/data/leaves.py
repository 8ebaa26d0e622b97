"""The leaves of a batch: telling one, and turning it into an array that a block can hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasloop.backend import backend
from kerasloop.data.dtypes import common_dtype, from_objects, loses_digits
from kerasloop.data.structure import SCALARS
from kerasloop.data.zip import Zip


def is_array(value: Any) -> bool:
    """Tells rows of data from a source of batches."""
    if hasattr(value, "__array__") or backend().is_composite(value) or _tf_composite(value):
        return True
    is_flat = isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], SCALARS)
    return is_scipy(value) or _is_jax_sparse(value) or _is_column(value) or is_flat


def is_stream(data: Any) -> bool:
    if isinstance(data, list | tuple | Mapping | str | bytes) or is_array(data):
        return False
    return hasattr(data, "__iter__") or callable(data) or isinstance(data, Zip)


def is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr")


def _is_jax_sparse(value: Any) -> bool:
    return type(value).__module__.startswith("jax.experimental.sparse")


def _tf_composite(value: Any) -> str | None:
    """Returns the class of TensorFlow's ragged or sparse tensor, whichever the backend is."""
    name, is_tf = type(value).__name__, type(value).__module__.startswith("tensorflow.")
    return name if is_tf and name in ("RaggedTensor", "SparseTensor") else None


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if "bfloat16" in str(tensor.dtype):  # NumPy has none.
        tensor = tensor.float()
    return tensor.numpy()


def _is_column(value: Any) -> bool:
    """Tells a column of a Hugging Face dataset."""
    return isinstance(value, Sequence) and type(value).__module__.startswith("datasets.")


def as_leaf(value: Any) -> Any:
    """Returns a NumPy array, a ragged tensor or a sparse tensor. Copies only where it must."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if backend().is_composite(value):
        return value
    if is_scipy(value):
        entries = value.tocoo()
        indices = np.stack([entries.row, entries.col], axis=1)
        return backend().sparse_tensor(indices, entries.data, entries.shape)
    if _is_jax_sparse(value):
        entries = value.to_bcoo() if hasattr(value, "to_bcoo") else value
        entries = entries.update_layout(n_batch=0, n_dense=0).sum_duplicates()
        indices = np.asarray(entries.indices)
        real = (indices < value.shape).all(axis=1)  # JAX pads with indices past the end.
        return backend().sparse_tensor(indices[real], np.asarray(entries.data)[real], value.shape)
    if _tf_composite(value) == "SparseTensor":
        return backend().sparse_tensor(np.array(value.indices), np.array(value.values), value.shape)
    if _tf_composite(value):
        raise TypeError(
            f"a ragged tensor needs the backend tensorflow, and Keras uses {keras.config.backend()}"
            ". Pad it with `to_tensor()`."
        )
    if _is_column(value):
        return as_leaf(value[:])
    if hasattr(value, "iloc"):
        return FrameRows(value)[:]
    array = _from_torch(value) if hasattr(value, "detach") else np.asarray(value)
    if array.dtype.kind in "UST":
        return array.astype(object)
    if array.dtype.kind == "O":
        return from_objects(array)
    if array.dtype.kind in "mM" or array.dtype.names:
        raise TypeError(f"expected numbers or strings, but an array has the type {array.dtype}")
    return array


def flat_if_series(value: Any) -> Any:
    """Returns a series as an array of one axis, as a KerasHub task reads it."""
    return FrameRows(value)[:][:, 0] if hasattr(value, "iloc") and value.ndim == 1 else value


class FrameRows:
    """The rows of a frame, converted only when asked for, and never through Python objects."""

    def __init__(self, table: Any) -> None:
        self._frame = table.to_frame() if table.ndim == 1 else table  # `fit` gives it an axis too.
        self.shape = self._frame.shape
        self._dtypes = [self._checked(*column) for column in enumerate(self._frame.dtypes)]
        is_text = [dtype.kind == "O" for dtype in self._dtypes]
        if all(is_text):
            self.dtype = np.dtype(object)
        elif any(is_text):
            text, numbers = is_text.index(True), is_text.index(False)
            raise TypeError(
                f"expected only numbers or only strings in one frame, but {self._name(text)} "
                f"holds strings from row 0 on, and {self._name(numbers)} numbers. Encode the "
                "strings, or pass the columns as a dict of inputs."
            )
        else:
            self.dtype = common_dtype(set(self._dtypes), self._too_large)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._frame.iloc[rows].to_numpy(self.dtype)

    def _checked(self, index: int, dtype: Any) -> np.dtype:
        """Returns the column's NumPy dtype, which is `object` for strings."""
        is_plain = isinstance(dtype, np.dtype)
        if is_plain and dtype.kind in "biufc":
            return dtype
        column, name = self._frame.iloc[:, index], self._name(index)
        if not is_plain and (missing := column.isna().to_numpy(bool)).any():
            row = missing.argmax()
            raise ValueError(
                f"{name} has a missing value at row {row} (index {column.index[row]}). Fill or "
                "drop it."
            )
        values = column.to_numpy()
        if values.dtype.kind not in "biufcO":
            raise TypeError(f"expected numbers or strings, but {name} holds {dtype} from row 0 on")
        return (from_objects(values, name) if values.dtype.kind == "O" else values).dtype

    def _too_large(self) -> str | None:
        for index, dtype in enumerate(self._dtypes):
            if dtype.kind in "iu" and loses_digits(self._frame.iloc[:, index].to_numpy(dtype)):
                return self._name(index)
        return None

    def _name(self, index: int) -> str:
        return f"the column {self._frame.columns.tolist()[index]!r}"
