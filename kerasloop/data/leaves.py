"""The leaves of a batch: telling one, and turning it into an array that a block can hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasloop.backend import backend
from kerasloop.data.dtypes import (
    common_dtype,
    from_objects,
    holds_vectors,
    loses_digits,
    stacked_cells,
)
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
    if np.ma.is_masked(value):
        row = np.argwhere(np.atleast_1d(np.ma.getmaskarray(value)))[0, 0]
        raise ValueError(
            f"an array has a mask, which hides a value at row {row}, and Keras would use the "
            "number under it. Drop such rows, or call `filled` and give them a sample weight of 0."
        )
    if type(value).__module__.startswith(("polars.", "pyarrow.")):
        value = _from_columns(value)
    array = _from_torch(value) if hasattr(value, "detach") else np.asarray(value)
    if holds_vectors(array):
        array = stacked_cells(array, "one array")
    if array.dtype.kind in "UST":
        return array.astype(object)
    if array.dtype.kind == "O":
        return from_objects(array)
    if array.dtype.kind in "mM" or array.dtype.names:
        raise TypeError(f"expected numbers or strings, but an array has the type {array.dtype}")
    return array


def _from_columns(table: Any) -> np.ndarray:
    """Converts a column or a frame of Polars or Arrow, whose nulls NumPy would turn into NaN."""
    is_frame = hasattr(table, "columns")
    names = getattr(table, "column_names", table.columns) if is_frame else [None]
    columns = {}
    for key in names:
        column = table[key] if is_frame else table
        name = f"the column {key or getattr(column, 'name', '')!r}"
        is_null = np.asarray(column.is_null())
        if hasattr(getattr(column, "dtype", None), "inner") and not is_null.any():
            is_null = np.array([None in cell for cell in column.to_list()])
        if is_null.any():
            raise ValueError(
                f"{name} has a missing value at row {is_null.argmax()}. Fill or drop it."
            )
        values = np.asarray(column)
        columns[name] = stacked_cells(values, name) if holds_vectors(values) else values
    arrays = list(columns.values())
    if not is_frame:
        return arrays[0]
    if all(array.ndim == 1 for array in arrays):
        return np.asarray(table)

    def too_large() -> str | None:
        integers = (name for name, array in columns.items() if array.dtype.kind in "iu")
        return next((name for name in integers if loses_digits(columns[name])), None)

    return _side_by_side(arrays, common_dtype({array.dtype for array in arrays}, too_large))


def _side_by_side(columns: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Joins the columns of a frame. One alone keeps the shape of its cells."""
    if len(columns) == 1 and columns[0].ndim > 1:
        return columns[0].astype(dtype)
    return np.hstack([column.reshape(len(column), -1).astype(dtype) for column in columns])


def flat_if_series(value: Any) -> Any:
    """Returns a series as an array of one axis, as a KerasHub task reads it."""
    is_series = hasattr(value, "iloc") and value.ndim == 1
    return FrameRows(value)[:][:, 0] if is_series and not holds_vectors(value.to_numpy()) else value


class FrameRows:
    """The rows of a frame, converted only when asked for, and never through Python objects."""

    def __init__(self, table: Any) -> None:
        self._frame = table.to_frame() if table.ndim == 1 else table  # `fit` gives it an axis too.
        self._vectors: dict[int, np.ndarray] = {}  # By index, the columns with one in each cell.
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
        self.shape = (len(table), *self[:1].shape[1:]) if self._vectors else self._frame.shape

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if not self._vectors:
            return self._frame.iloc[rows].to_numpy(self.dtype)
        columns = [self._values(index, rows) for index in range(len(self._dtypes))]
        return _side_by_side(columns, self.dtype)

    def _values(self, index: int, rows: slice | np.ndarray) -> np.ndarray:
        if index in self._vectors:
            return self._vectors[index][rows]
        return self._frame.iloc[rows, index].to_numpy(self._dtypes[index])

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
        if holds_vectors(values := column.to_numpy()):
            self._vectors[index] = stacked_cells(values, name)
            return self._vectors[index].dtype
        if values.dtype.kind not in "biufcO":
            raise TypeError(f"expected numbers or strings, but {name} holds {dtype} from row 0 on")
        return (from_objects(values, name) if values.dtype.kind == "O" else values).dtype

    def _too_large(self) -> str | None:
        for index, dtype in enumerate(self._dtypes):
            if dtype.kind in "iu" and loses_digits(self._values(index, slice(None))):
                return self._name(index)
        return None

    def _name(self, index: int) -> str:
        return f"the column {self._frame.columns.tolist()[index]!r}"
