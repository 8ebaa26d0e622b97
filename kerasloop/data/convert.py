"""Turning the user's tables, columns and tensors into arrays, without losing a digit unnoticed."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasloop import _keras, backend
from kerasloop.utils.checks import warn
from kerasloop.utils.nest import SCALARS

_PAGE_BYTES = 256 << 10
_MOST_READS = 512  # Of an array on disk, for one block.


def is_array(value: Any) -> bool:
    """Tells rows of data from a source of batches."""
    if hasattr(value, "__array__") or backend.composite_dtype(value) or _tf_composite(value):
        return True
    is_flat = isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], SCALARS)
    return _is_scipy(value) or _is_jax_sparse(value) or _is_column(value) or is_flat


def is_stream(data: Any) -> bool:
    if isinstance(data, list | tuple | Mapping | str | bytes) or is_array(data):
        return False
    return hasattr(data, "__iter__") or callable(data)


def _is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr")


def _is_jax_sparse(value: Any) -> bool:
    return type(value).__module__.startswith("jax.experimental.sparse")


def _tf_composite(value: Any) -> str | None:
    """Returns the class of TensorFlow's ragged or sparse tensor, whichever the backend is."""
    name, is_tf = type(value).__name__, type(value).__module__.startswith("tensorflow.")
    return name if is_tf and name in ("RaggedTensor", "SparseTensor") else None


def _is_column(value: Any) -> bool:
    """Tells a column of a Hugging Face dataset."""
    return isinstance(value, Sequence) and type(value).__module__.startswith("datasets.")


def as_leaf(value: Any) -> Any:
    """Returns a NumPy array, a ragged tensor or a sparse tensor. Copies only where it must."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    if backend.composite_dtype(value):
        return value
    if _is_scipy(value):
        entries = value.tocoo()
        indices = np.stack([entries.row, entries.col], axis=1)
        return backend.sparse_tensor(indices, entries.data, entries.shape)
    if _is_jax_sparse(value):
        entries = value.to_bcoo() if hasattr(value, "to_bcoo") else value
        entries = entries.update_layout(n_batch=0, n_dense=0).sum_duplicates()
        indices = np.asarray(entries.indices)
        real = (indices < value.shape).all(axis=1)  # JAX pads with indices past the end.
        return backend.sparse_tensor(indices[real], np.asarray(entries.data)[real], value.shape)
    if _tf_composite(value) == "SparseTensor":
        return backend.sparse_tensor(np.array(value.indices), np.array(value.values), value.shape)
    if _tf_composite(value):
        raise TypeError(
            f"a ragged tensor needs the backend tensorflow, and Keras uses {keras.config.backend()}"
            ". Pad it with `to_tensor()`."
        )
    if _is_column(value):
        return as_leaf(value[:])
    if hasattr(value, "iloc"):
        is_flat = value.ndim == 1 and not _holds_vectors(value.to_numpy())
        return FrameRows(value)[:][:, 0] if is_flat else FrameRows(value)[:]
    if np.ma.is_masked(value):
        row = np.argwhere(np.atleast_1d(np.ma.getmaskarray(value)))[0, 0]
        raise ValueError(
            f"an array has a mask, which hides a value at row {row}, and Keras would use the "
            "number under it. Drop such rows, or call `filled` and give them a sample weight of 0."
        )
    if type(value).__module__.startswith(("polars.", "pyarrow.")):
        value = _from_columns(value)
    if hasattr(value, "detach"):  # NumPy cannot take torch's bfloat16.
        value = (value.float() if "bfloat16" in str(value.dtype) else value).detach().cpu()
    array = np.asarray(value)
    if _holds_vectors(array):
        array = _stacked_cells(array, "one array")
    if array.dtype.kind in "UST":
        return array.astype(object)
    if array.dtype.kind == "O":
        return _from_objects(array)
    if array.dtype.kind in "mM" or array.dtype.names:
        raise TypeError(f"expected numbers or strings, but an array has the type {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_step_leaf(value: Any) -> Any:
    """Is `as_leaf`, but leaves a tensor on its accelerator."""
    return value if backend.is_on_device(value) else as_leaf(value)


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
        columns[name] = _stacked_cells(values, name) if _holds_vectors(values) else values
    arrays = list(columns.values())
    if not is_frame:
        return arrays[0]
    if all(array.ndim == 1 for array in arrays):
        return np.asarray(table)

    def too_large() -> str | None:
        integers = (name for name, array in columns.items() if array.dtype.kind in "iu")
        return next((name for name in integers if loses_digits(columns[name])), None)

    return _side_by_side(arrays, _common_dtype({array.dtype for array in arrays}, too_large))


def _side_by_side(columns: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Joins the columns of a frame. One alone keeps the shape of its cells."""
    if len(columns) == 1 and columns[0].ndim > 1:
        return columns[0].astype(dtype)
    return np.hstack([column.reshape(len(column), -1).astype(dtype) for column in columns])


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
            self.dtype = _common_dtype(set(self._dtypes), self._too_large)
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
        if _holds_vectors(values := column.to_numpy()):
            self._vectors[index] = _stacked_cells(values, name)
            return self._vectors[index].dtype
        if values.dtype.kind not in "biufcO":
            raise TypeError(f"expected numbers or strings, but {name} holds {dtype} from row 0 on")
        return (_from_objects(values, name) if values.dtype.kind == "O" else values).dtype

    def _too_large(self) -> str | None:
        for index, dtype in enumerate(self._dtypes):
            if dtype.kind in "iu" and loses_digits(self._values(index, slice(None))):
                return self._name(index)
        return None

    def _name(self, index: int) -> str:
        return f"the column {self._frame.columns.tolist()[index]!r}"


def by_rows(value: Any, is_task: bool) -> Any:
    """Returns something with a `shape`, that takes a slice or an array of row numbers."""
    if _is_scipy(value) or (backend.is_on_device(value) and hasattr(value, "detach")):
        return CompositeRows(value)
    if hasattr(value, "iloc"):  # A KerasHub task reads a series as an array of one axis.
        return as_leaf(value) if is_task and value.ndim == 1 else FrameRows(value)
    if _is_stored(value):
        return StoredRows(value)
    leaf = as_leaf(value)
    return CompositeRows(leaf) if backend.composite_dtype(leaf) else leaf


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
        if gaps.sum() > _MOST_READS:  # Then reading past a few rows is quicker than a call.
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            gaps = np.diff(rising * row_bytes // _PAGE_BYTES) > 0
        runs = np.split(rising, np.flatnonzero(gaps) + 1)
        return np.concatenate([self[run[0] : run[-1] + 1][run - run[0]] for run in runs])[places]


class CompositeRows:
    """The rows of a ragged or sparse array, or of one on a device. Floats become `floatx`."""

    def __init__(self, array: Any) -> None:
        self.shape = array.shape
        if backend.is_on_device(array):
            self._take = array.detach().__getitem__
        elif hasattr(array, "index_select"):  # Torch's takes no slice.
            numbers = keras.ops.arange(len(array), dtype="int64").to(array.device)
            self._take = lambda rows: array.index_select(0, numbers[rows])
        else:
            sliceable = array.tocsr() if _is_scipy(array) else _keras.sliceable(array)
            self._take = sliceable.__getitem__

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        leaf = as_step_leaf(self._take(rows))
        is_float = keras.backend.is_float_dtype(leaf.dtype)
        return keras.ops.cast(leaf, keras.config.floatx()) if is_float else leaf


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


def _common_dtype(dtypes: Collection[np.dtype], too_large: Callable[[], str | None]) -> np.dtype:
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


def _from_objects(array: np.ndarray, name: str = "one array") -> np.ndarray:
    """Returns strings as they are, and Python's or NumPy's numbers as a numeric array."""
    types = set(map(type, array.flat))
    if all(issubclass(kind, str | bytes) for kind in types):
        return array
    if not all(map(_is_number, types)):
        raise TypeError(_unusable(array, name, types))

    def too_large() -> str | None:
        integers = np.array([item for item in array.flat if isinstance(item, int | np.integer)])
        return name if loses_digits(integers) else None

    dtype = _common_dtype(set(map(_dtype_of, types)), too_large)
    try:
        return array.astype(floatx() if dtype.kind == "f" else dtype)
    except OverflowError:
        row = next(i for i, items in enumerate(array) if np.max(np.abs(items)) >= 2**63)
        raise ValueError(f"{name} holds an integer too large for int64, at row {row}") from None


def _holds_vectors(cells: np.ndarray) -> bool:
    """Tells a column with an array or a list in each cell."""
    is_column = cells.dtype.kind == "O" and cells.ndim == 1 and len(cells) > 0
    return is_column and all(isinstance(cell, np.ndarray | list | tuple) for cell in cells)


def _stacked_cells(cells: np.ndarray, name: str) -> np.ndarray:
    """Returns such a column as one array, with a row for each cell."""
    rows = list(map(np.asarray, cells))
    for index, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise ValueError(
                f"{name} holds the shape {row.shape} at row {index}, and {rows[0].shape} before "
                "it. Pad its cells to one shape."
            )
    array = np.stack(rows)
    return _from_objects(array.astype(object), name) if array.dtype.kind in "OUS" else array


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


def numbers_in(log: Any) -> np.ndarray | None:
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
    numbers = numbers_in(keras.ops.convert_to_numpy(log) if keras.ops.is_tensor(log) else log)
    return numbers is None or bool(np.isfinite(numbers).all())
