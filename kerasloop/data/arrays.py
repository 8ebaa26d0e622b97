"""The source for arrays, and anything else that can be indexed by row."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasloop.checkpoint.schema import DataSignature
from kerasloop.data.block import BatchSpec, Block, content_of
from kerasloop.data.dtypes import floatx
from kerasloop.data.leaves import flat_if_series, is_stream
from kerasloop.data.parts import bounds, joined_parts
from kerasloop.data.rows import CompositeRows, by_rows
from kerasloop.data.source import Position, Source
from kerasloop.data.structure import flatten

LIST_OF_BATCHES = (
    "A list is read as the inputs of one model. For a list of batches, pass `lambda: batches`."
)
_USE_ZIP = "To read several sources side by side, pass `kerasloop.Zip({name: source})`."
# How many numbers of an array go into its checksum. A larger one is sampled in so many places.
_CHECKED_IN_MEMORY, _CHECKED_ELSEWHERE, _CHECKED_PLACES = 1 << 25, 1 << 17, 16


class Table:
    """Inputs, targets and weights with the same number of rows."""

    def __init__(self, name: str, x: Any, y: Any, sample_weight: Any, flat_series: bool) -> None:
        self.may_be_batches = isinstance(x, list) and y is None
        leaves: list[Any] = []
        self.structure = flatten(_packed(name, x, y, sample_weight), leaves)
        if streams := list(filter(_is_source, leaves)):
            kind = type(streams[0]).__name__
            raise TypeError(f"Expected arrays in {name}, and found a {kind}. {_USE_ZIP}")
        try:
            leaves = list(map(by_rows, map(flat_if_series, leaves) if flat_series else leaves))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot read {name}: {error}") from error
        sizes = [leaf.shape[0] if len(leaf.shape) else None for leaf in leaves]
        if len(set(sizes)) != 1 or sizes[0] is None:
            raise ValueError(
                f"The arrays of {name} must all have the same number of rows. Received the "
                f"shapes {[tuple(leaf.shape) for leaf in leaves]}. "
                + (LIST_OF_BATCHES if self.may_be_batches else "")
                + (_USE_ZIP if isinstance(x, Mapping) and y is None else "")
            )
        if not sizes[0]:
            raise ValueError(f"Cannot use {name}: it is empty, with arrays of 0 rows.")
        self.rows = range(sizes[0])
        self.arrays = leaves


def _is_source(leaf: Any) -> bool:
    return is_stream(leaf) and not (hasattr(leaf, "shape") or isinstance(leaf, Sequence))


def _packed(name: str, x: Any, y: Any, sample_weight: Any) -> Any:
    if sample_weight is None:
        return keras.utils.pack_x_y_sample_weight(x, y)
    outputs: list[Any] = []
    weights: list[Any] = []
    several_outputs = isinstance(flatten(y, outputs), tuple)
    if several_outputs and not isinstance(flatten(sample_weight, weights), tuple):
        if np.shape(sample_weight)[1:] not in ((), (1,)):
            raise ValueError(
                f"One `sample_weight` for all outputs of {name} must have one number a row. "
                f"Received the shape {np.shape(sample_weight)}."
            )
        return x, y, keras.tree.map_structure(lambda _: sample_weight, y)
    return x, y, sample_weight


class ArraySource(Source):
    """Batches of a table's rows. It gathers a block at a time, and copies or loads no more.

    If it `spans_passes`, `index` counts on through the later ones, and no batch is short.
    """

    shapes_vary = False
    runs_user_code = False

    def __init__(
        self,
        name: str,
        table: Table,
        rows: range,
        batch_size: int | None,
        steps: int | None,
        shuffle: bool | str,
    ) -> None:
        super().__init__(name)
        self._table = table
        self.may_be_batches = table.may_be_batches
        self._rows = rows
        self._batch_size = batch_size or (math.ceil(len(rows) / steps) if steps else 32)
        self.length = math.ceil(len(rows) / self._batch_size)
        self.short_rows = len(rows) % self._batch_size
        self._shuffle = shuffle
        self._last_order: tuple[int, np.ndarray] | None = None  # With the number of its pass.
        self._specs: dict[int, BatchSpec] = {}
        self._replicas, self._local_replicas = 1, range(0)
        if shuffle:
            self._shuffle_passes()

    def split(self, replicas: int, local: range) -> None:
        """From now on, gathers only the rows of these replicas, if a batch has one for each."""
        self._replicas, self._local_replicas = replicas, local

    def read(self, into: list[Block], count: int, seconds: float) -> None:
        start = self.index * self._batch_size
        left = count * self._batch_size if self.spans_passes else len(self._rows) - start
        rows = min(self._batch_size, left)
        local = self._local_replicas if rows >= self._replicas else range(0)
        parts = [bounds(rows, index, self._replicas) for index in local]
        own_rows = parts[-1][1] - parts[0][0] if parts else rows
        size = min(count, self._spec(own_rows).capacity, left // rows)
        chosen = self._chosen(start, start + size * rows)
        if parts:
            numbers = np.r_[chosen].reshape(size, rows)
            block = joined_parts(
                [self._block(numbers[:, a:b].ravel(), size, b - a) for a, b in parts]
            )
        else:
            block = self._block(chosen, size, rows)
        into.append(block)
        self.index += block.size
        self.drained = self.index == self.length and not self.spans_passes

    def seek(self, position: Position, pass_limit: float, seen: Callable[[Block], None]) -> None:
        self.passes, self.index, self._last_order = position.passes, position.index, None
        self.drained = self.index == self.length and not self.spans_passes

    def signature(self) -> DataSignature:
        return {"rows": len(self._rows), "batch_size": self._batch_size, "shuffle": self._shuffle}

    def possible_specs(self, like: BatchSpec) -> list[BatchSpec]:
        is_dense = not any(isinstance(array, CompositeRows) for array in self._table.arrays)
        return [self._spec(min(self._batch_size, len(self._rows)))] if is_dense else []

    def checksum(self) -> int:
        checksum = 0
        for array in self._table.arrays:
            for rows in _sample(array, self._rows):
                part = array[rows.start : rows.stop]
                part = part if isinstance(array, CompositeRows) else part.astype(_cast(part.dtype))
                checksum = zlib.crc32(content_of([part]), checksum)
        return checksum

    def _block(self, chosen: slice | np.ndarray, size: int, rows: int) -> Block:
        block = Block.empty(self._spec(rows), self.index)
        block.size = size
        for column, array in zip(block.columns, self._table.arrays, strict=True):
            if isinstance(array, CompositeRows):
                column[0] = array[chosen]
            else:
                _gather(array, chosen, column[:size])
        return block

    def _chosen(self, start: int, stop: int) -> slice | np.ndarray:
        size, first = len(self._rows), self._rows.start
        if not self._shuffle and stop <= size:
            return slice(first + start, first + stop)
        if not self._shuffle:
            return np.arange(start, stop) % size + first
        parts = [
            self._pass_order(self.passes + later)[
                max(start - later * size, 0) : stop - later * size
            ]
            for later in range(start // size, math.ceil(stop / size))
        ]
        return np.concatenate(parts) + first

    def _pass_order(self, number: int) -> np.ndarray:
        if self._last_order is None or self._last_order[0] != number:
            order = self._order(len(self._rows), number)
            order = self._in_chunks(order, number) if self._shuffle == "batch" else order
            self._last_order = number, order
        return self._last_order[1]

    def _in_chunks(self, order: np.ndarray, number: int) -> np.ndarray:
        """Keeps each row in its batch. The batches change places, but a short one stays last."""
        full = len(self._rows) // self._batch_size
        places = np.append(self._order(full, number, 1) if self.moves_chunks else range(full), full)
        return order[np.argsort(places[order // self._batch_size], kind="stable")]

    def _spec(self, rows: int) -> BatchSpec:
        if rows not in self._specs:
            sample = [
                array[0:rows]
                if isinstance(array, CompositeRows)
                else np.empty((rows, *array.shape[1:]), array.dtype)
                for array in self._table.arrays
            ]
            spec = BatchSpec.of(self._table.structure, sample)
            self._specs[rows] = dataclasses.replace(spec, dtypes=tuple(map(_cast, spec.dtypes)))
        return self._specs[rows]


def _sample(array: Any, rows: range) -> list[range]:
    """Returns runs of rows that are spread evenly, and cover all of an array that is small."""
    is_quick = type(array) is np.ndarray and array.dtype.kind != "O"
    most = _CHECKED_IN_MEMORY if is_quick else _CHECKED_ELSEWHERE
    row_size = math.prod(length or 1 for length in array.shape[1:])
    stride = math.ceil(len(rows) / _CHECKED_PLACES)
    length = min(stride, math.ceil(most / row_size / _CHECKED_PLACES))
    return [rows[start : start + length] for start in range(0, len(rows), stride)]


def _cast(dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype):
        return dtype
    # "V" is how NumPy sees bfloat16.
    return floatx() if dtype.kind in "fV" else dtype.newbyteorder("=")


def _gather(array: Any, chosen: slice | np.ndarray, batches: np.ndarray) -> None:
    rows = batches.reshape(batches.shape[0] * batches.shape[1], *array.shape[1:])
    # `take` saves a copy, but would copy the whole of an array that is not laid out plainly.
    plain = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned
    if plain and array.dtype == rows.dtype and isinstance(chosen, np.ndarray):
        np.take(array, chosen, axis=0, out=rows, mode="clip")
    else:
        rows[...] = array[chosen]
