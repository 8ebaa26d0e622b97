"""Batches of one shape, stacked so that one compiled call can run them all."""

import dataclasses
import functools
import math
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop.data.nesting import Skeleton, unflatten

MAX_BLOCK_STEPS = 512
MAX_BLOCK_BYTES = 4 << 20

Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that a batch is, but for its values."""

    skeleton: Skeleton
    shapes: tuple[Shape, ...]
    kinds: tuple[Any, ...]  # A NumPy dtype, or the spec of a ragged or sparse tensor, less sizes.

    @classmethod
    def of(cls, skeleton: Skeleton, leaves: list[Any]) -> "Layout":
        return cls(skeleton, tuple(tuple(x.shape) for x in leaves), tuple(map(_kind, leaves)))

    @property
    def rows(self) -> int:
        return next((shape[0] or 0 for shape in self.shapes if shape), 1)

    @functools.cached_property
    def stacks(self) -> bool:
        return all(map(_stacks, self.kinds))

    @functools.cached_property
    def capacity(self) -> int:
        """The most batches in a block. It never varies, so that XLA compiles once."""
        if not self.stacks:
            return 1
        nbytes = sum(
            math.prod(filter(None, shape)) * kind.itemsize
            for shape, kind in zip(self.shapes, self.kinds, strict=True)
        )
        return max(1, min(MAX_BLOCK_STEPS, MAX_BLOCK_BYTES // nbytes))

    def specs(self) -> list[tf.TypeSpec]:
        return list(map(_spec, self.shapes, self.kinds))


def content_of(leaves: list[Any]) -> bytes:
    arrays = map(np.asarray, tf.nest.flatten(leaves, expand_composites=True))
    return b"".join(a.tobytes() if _stacks(a.dtype) else repr(a.tolist()).encode() for a in arrays)


def _stacks(kind: Any) -> bool:
    return isinstance(kind, np.dtype) and kind.kind != "O"


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype
    return _spec((None,) * len(leaf.shape), tf.type_spec_from_value(leaf))


def _spec(shape: Shape, kind: Any) -> tf.TypeSpec:
    if isinstance(kind, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, kind.dtype, kind.ragged_rank, kind.row_splits_dtype)
    if isinstance(kind, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(shape, kind.dtype)
    return tf.TensorSpec(shape, tf.as_dtype(kind))


def _column(capacity: int, shape: Any, kind: Any) -> Any:
    return np.empty((capacity, *shape), kind) if isinstance(kind, np.dtype) else [None] * capacity


def _padded(batches: np.ndarray, missing: int) -> tf.Tensor:
    if not missing:
        return tf.constant(batches)
    flat = tf.constant(batches.reshape(len(batches), batches[0].size))
    return tf.reshape(
        tf.pad(flat, [[0, missing], [0, 0]]), (len(batches) + missing, *batches.shape[1:])
    )


@dataclasses.dataclass(eq=False)
class Block:
    """The first `size` entries of each column are batches; the rest is unused memory."""

    layout: Layout
    columns: list[Any]
    size: int = 0
    first: int = 0  # The index of the first batch in its pass.
    marks: list[Any] = dataclasses.field(default_factory=list)  # The source's state after each.
    _stacked: dict[bool, list[tf.Tensor]] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def empty(cls, layout: Layout, first: int, capacity: int | None = None) -> "Block":
        column = functools.partial(_column, capacity or layout.capacity)
        return cls(layout, list(map(column, layout.shapes, layout.kinds)), first=first)

    def append(self, leaves: list[Any]) -> None:
        """Copies the values, since a source may reuse its arrays."""
        for column, leaf in zip(self.columns, leaves, strict=True):
            column[self.size] = leaf
        self.size += 1

    def copy(self, start: int, stop: int) -> "Block":
        block = Block.empty(self.layout, self.first + start, stop - start)
        for target, column in zip(block.columns, self.columns, strict=True):
            target[: stop - start] = column[start:stop]
        block.size, block.marks = stop - start, self.marks[start:stop]
        return block

    def stacked(self, padded: bool) -> list[tf.Tensor]:
        """Returns the columns as tensors, of the layout's capacity if they are `padded`."""
        if padded not in self._stacked:  # A block with batch hooks is run a step at a time.
            missing = self.layout.capacity - self.size if padded else 0
            self._stacked[padded] = [_padded(c[: self.size], missing) for c in self.columns]
        return self._stacked[padded]

    def tensors(self, index: int) -> list[Any]:
        return [
            tf.constant(column[index]) if isinstance(column, np.ndarray) else column[index]
            for column in self.columns
        ]

    def batch(self, index: int) -> Any:
        return unflatten(self.layout.skeleton, iter(self.tensors(index)))

    @functools.cached_property
    def finite_batches(self) -> int:
        """How many batches come before the first that holds NaN or an infinity."""
        finite = np.ones(self.size, bool)
        for column in self.columns:
            if isinstance(column, np.ndarray) and column.dtype.kind in "fV":
                finite &= np.isfinite(column[: self.size]).reshape(self.size, -1).all(axis=1)
        return self.size if finite.all() else int(finite.argmin())

    def content(self, index: int) -> bytes:
        """Returns the values of one batch, to be measured or compared."""
        return content_of([column[index] for column in self.columns])

    def fingerprint(self, index: int) -> int:
        return zlib.crc32(self.content(index))
