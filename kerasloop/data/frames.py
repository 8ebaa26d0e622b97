"""A pandas frame or series, read by rows."""

from typing import Any

import numpy as np

from kerasloop.data.dtypes import common_dtype, from_objects, loses_digits


def flat_if_series(value: Any) -> Any:
    """Returns a series as an array of one axis, as a KerasHub task reads it."""
    return FrameRows(value)[:][:, 0] if hasattr(value, "iloc") and value.ndim == 1 else value


class FrameRows:
    """Converts only the rows that are asked for, and never through Python objects."""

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
