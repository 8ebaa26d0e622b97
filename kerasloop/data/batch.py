"""Blocks of batches, and what is done to one just before its steps."""

import contextlib
import copy
import dataclasses
import functools
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasloop import backend
from kerasloop.data.convert import as_leaf, floatx, loses_digits
from kerasloop.utils.checks import error_message, listed, warn
from kerasloop.utils.nest import LEAF, Structure, leaf_count, leaf_names, leaves_of, parts_of

MAX_BLOCK_STEPS = 512
MAX_BLOCK_BYTES = 4 << 20
ALIGNMENT = 64  # On a CPU, JAX copies no array that begins at a multiple of this.
OPAQUE = "opaque"  # The dtype of a leaf that reaches the step as it is, and is never looked into.
_WIDE = np.dtype(np.float64)

Shape = tuple[Any, ...]  # None is a length that varies.


class Leaders(NamedTuple):
    """The members of a `Zip` with which its pass may end. Their rows weigh a batch in the logs."""

    # Each with the rows that weigh 1, and its own leaders if it is a `Zip` too.
    members: tuple[tuple[str, float, Any], ...]
    is_shortest: bool  # Then the emptiest of their batches counts, and otherwise the fullest.


@dataclasses.dataclass(frozen=True)
class BatchSpec:
    """The structure, shapes and dtypes of a batch."""

    structure: Structure
    shapes: tuple[Shape, ...]
    dtypes: tuple[Any, ...]  # Only a leaf with one of NumPy's is copied into a block.
    most_batches: int = MAX_BLOCK_STEPS  # Fewer if no more can come in a row, to save padding.
    leaders: Leaders | None = None
    _: dataclasses.KW_ONLY
    fraction: float | None = None  # Of the rows on all workers, if it is only this one's part.

    @classmethod
    def of(cls, structure: Structure, leaves: list[Any]) -> "BatchSpec":
        dtypes = tuple(map(_dtype, leaves))
        pairs = zip(leaves, dtypes, strict=True)
        shapes = (() if dtype is OPAQUE else tuple(leaf.shape) for leaf, dtype in pairs)
        return cls(structure, tuple(shapes), dtypes)

    @property
    def rows(self) -> int | None:
        return next((shape[0] or 0 for shape in self.shapes if shape), None)

    @functools.cached_property
    def stacks(self) -> bool:
        return all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in self.dtypes)

    @functools.cached_property
    def capacity(self) -> int:
        """The most batches in a block. It never varies, so that XLA compiles once."""
        if not self.stacks:
            return 1
        nbytes = sum(
            math.prod(filter(None, shape)) * dtype.itemsize
            for shape, dtype in zip(self.shapes, self.dtypes, strict=True)
        )
        return max(1, min(self.most_batches, MAX_BLOCK_BYTES // (nbytes or 1)))


def _dtype(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype
    return backend.composite_dtype(leaf) or (str(leaf.dtype) if ops.is_tensor(leaf) else OPAQUE)


@dataclasses.dataclass(eq=False)
class Block:
    """Batches of one spec, with a column for each leaf. The first `size` entries are in use.

    A column is a stacked array. For a leaf that NumPy does not hold, it is a list of that one.
    """

    spec: BatchSpec
    columns: list[Any]
    size: int = 0
    tensors: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)  # The runner's.

    @classmethod
    def of(cls, spec: BatchSpec, leaves: list[Any] | None = None, capacity: int = 1) -> "Block":
        """Returns a block with room for `capacity` batches, and any first one in it."""
        columns = [
            _empty((capacity, *shape), dtype) if isinstance(dtype, np.dtype) else [None]
            for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)
        ]
        block = cls(spec, columns)
        if leaves is not None:
            block.append(leaves)
        return block

    def append(self, leaves: list[Any]) -> None:
        """Copies the arrays, since a source may reuse them."""
        for column, leaf in zip(self.columns, leaves, strict=True):
            # Without the dots, a column of single strings would hold arrays.
            column[self.size if isinstance(column, list) else (self.size, ...)] = leaf
        self.size += 1

    def leaves(self, index: int) -> list[Any]:
        return [c[index] if isinstance(c, list) else c[index, ...] for c in self.columns]

    def view(self, start: int, count: int, **changes: Any) -> "Block":
        """Returns up to `count` of its batches, with any `changes` to their spec."""
        spec = dataclasses.replace(self.spec, **changes) if changes else self.spec
        columns = [column[start : start + spec.capacity] for column in self.columns]
        return Block(spec, columns, min(count, self.size - start, spec.capacity))

    def copy(self, index: int) -> "Block":
        """Returns one batch, which a step may change without a trace."""
        leaves = self.leaves(index)
        copies = [x.detach().clone() if hasattr(x, "detach") else copy.deepcopy(x) for x in leaves]
        return Block.of(self.spec, copies)

    def children(self) -> list["Block"]:
        """Returns a block for each item of the outermost container."""
        spec, stop, blocks = self.spec, 0, []
        for structure in spec.structure[2]:
            own = slice(stop, stop := stop + leaf_count(structure))
            child = BatchSpec(structure, spec.shapes[own], spec.dtypes[own])
            blocks.append(Block(child, self.columns[own], self.size))
        return blocks

    def with_columns(self, columns: list[Any]) -> "Block":
        """Returns the batches with other leaves in the same places."""
        dtypes = tuple(_dtype(c[0] if isinstance(c, list) else c) for c in columns)
        return Block(self.spec, columns, self.size).view(0, self.size, dtypes=dtypes)

    @functools.cached_property
    def finite_batches(self) -> int:
        """How many batches come before the first that holds NaN or an infinity."""
        finite = np.ones(self.size, bool)
        for column in self.columns:
            if isinstance(column, np.ndarray) and column.dtype.kind in "fV":
                finite &= np.isfinite(column[: self.size]).reshape(self.size, -1).all(axis=1)
        return self.size if finite.all() else int(finite.argmin())


def _empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "O":
        return np.empty(shape, dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


class Batches(NamedTuple):
    """The batches of a block that run next."""

    block: Block
    start: int
    stop: int

    @property
    def steps(self) -> int:
        return self.stop - self.start


def padded(batches: np.ndarray, length: int) -> np.ndarray:
    """Returns a column of that length, so that XLA sees one shape. Zeros follow the batches."""
    if len(batches) == length:
        return batches
    column = np.zeros((length, *batches.shape[1:]), batches.dtype)
    column[: len(batches)] = batches
    return column


def joined(kind: type, keys: Any, blocks: Sequence[Block], **options: Any) -> Block:
    """Returns a block whose batches are containers, with an item from each of these."""
    specs = [block.spec for block in blocks]
    spec = BatchSpec(
        (kind, keys, tuple(one.structure for one in specs)),
        tuple(shape for one in specs for shape in one.shapes),
        tuple(dtype for one in specs for dtype in one.dtypes),
        **options,
    )
    columns = [column[: spec.capacity] for block in blocks for column in block.columns]
    return Block(spec, columns, min(spec.capacity, *(block.size for block in blocks)))


def arrays_in(leaf: Any) -> list[np.ndarray]:
    """Returns the dense arrays in a leaf, to be checked or compared. Other objects have none."""
    arrays: list[np.ndarray] = []
    for inner in leaves_of(leaf):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            arrays += map(np.asarray, backend.to_components(as_leaf(inner)))
    return arrays


def checksum(arrays: Iterable[np.ndarray], start: int = 0) -> int:
    for array in arrays:
        content = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes()
        start = zlib.crc32(content, start)
    return start


# Batches that come already split, so that a worker holds only the parts for its own replicas


class Parts:
    """Such a batch, as a step gets it: the rows on all workers, and a batch for each replica."""

    def __init__(self, total_rows: Any, *batches: Any) -> None:
        self.total_rows = total_rows
        self.batches = batches


def first_part(batch: Any) -> Any:
    """Returns a batch that shows what the model takes."""
    return batch.batches[0] if isinstance(batch, Parts) else batch


def bounds(rows: int, replica: int, replicas: int) -> list[int]:
    """Returns where a replica's rows of a batch start and stop."""
    return [-(-rows * edge // replicas) for edge in (replica, replica + 1)]


def has_parts(spec: BatchSpec) -> bool:
    return isinstance(spec.structure, tuple) and spec.structure[0] is Parts


def split_parts(block: Block) -> list[Block]:
    """Returns a block for each part. A batch that is not split is its own only part."""
    return block.children()[1:] if has_parts(block.spec) else [block]


def joined_parts(parts: Sequence[Block], total_rows: int = 0) -> Block:
    """Returns a block of `Parts`. Only the feed knows their total, just before a step."""
    totals = np.full(parts[0].size, total_rows, np.int64)
    first = Block(BatchSpec(LEAF, ((),), (totals.dtype,)), [totals], len(totals))
    return joined(Parts, None, [first, *parts], leaders=parts[0].spec.leaders)


# Transforms


def dense_targets(block: Block) -> Block:
    """Makes sparse targets and weights dense, which the losses of Keras need."""
    columns, inputs = list(block.columns), leaf_count((*parts_of(block.spec.structure), None)[0])
    for index in range(inputs, len(columns)):
        if isinstance(block.spec.dtypes[index], np.dtype | str):
            continue
        if hasattr(leaf := columns[index][0], "indices"):
            dense = ops.convert_to_tensor(backend.dense_if_needed(leaf), sparse=False)
            columns[index] = ops.convert_to_numpy(dense)[None]
    return block if block.spec.stacks else block.with_columns(columns).view(0, 1, most_batches=1)


class ClassWeights:
    """The transform that turns `class_weight` into each batch's sample weights."""

    def __init__(self, class_weight: Any) -> None:
        expected = "a dict from class indices to numbers"
        message = error_message("class_weight", expected, class_weight)
        if not isinstance(class_weight, Mapping):
            raise TypeError(message)
        try:
            table = {int(label): float(weight) for label, weight in class_weight.items()}
        except (TypeError, ValueError):
            raise ValueError(message) from None
        table = table or {0: 1.0}
        self._labels = np.array(sorted(table))
        self._weights = np.array([table[label] for label in sorted(table)])

    def __call__(self, block: Block) -> Block:
        """Returns a block of `(x, y, sample_weight)`. A class that is not listed weighs 1."""
        spec, labels = block.spec, block.columns[-1][: block.size]
        parts = parts_of(spec.structure)
        if parts[1:] not in ((LEAF,), (LEAF, None)) or backend.composite_dtype(labels[0]):
            raise ValueError(
                "`class_weight` needs batches `(x, y)`, with one array of labels and no "
                f"`sample_weight`. Received batches of {listed(leaf_names(spec.structure))}."
            )
        labels = as_leaf(labels[0])[None] if isinstance(labels, list) else labels
        if labels.ndim > 2:
            labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
        labels = np.round(labels).astype(np.int64)
        found = np.searchsorted(self._labels, labels).clip(max=len(self._labels) - 1)
        weights = np.where(self._labels[found] == labels, self._weights[found], 1).astype(floatx())
        return Block(spec, [*block.columns, weights], block.size).view(
            0,
            block.size,
            structure=(list if spec.structure[0] is list else tuple, None, (parts[0], LEAF, LEAF)),
            shapes=(*spec.shapes, weights.shape[1:]),
            dtypes=(*spec.dtypes, weights.dtype),
        )


class Narrowing:
    """The transform of float64 to `floatx`. It warns once if a whole number loses digits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._warned = False

    def __call__(self, block: Block) -> Block:
        is_wide = [dtype in (_WIDE, "torch.float64") for dtype in block.spec.dtypes]
        if not any(is_wide):
            return block
        pairs = zip(block.columns, is_wide, strict=True)
        return block.with_columns([self._narrowed(c[: block.size]) if w else c for c, w in pairs])

    def _narrowed(self, column: Any) -> Any:
        if backend.is_on_device(column[0]):
            return [ops.cast(column[0], keras.config.floatx())]
        wide = as_leaf(column[0])[None] if isinstance(column, list) else column
        if not self._warned and loses_digits(wide):
            self._warned = True
            warn(
                f"Large float64 values of {self._name} lose digits: they become {floatx()} "
                "before the step. To keep them, yield integers, or give the model a float64 layer."
            )
        with np.errstate(over="ignore"):
            return wide.astype(floatx())
