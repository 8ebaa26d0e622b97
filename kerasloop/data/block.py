"""Blocks: batches of one shape, stacked so that one compiled call can run them all."""

import dataclasses
import functools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from kerasloop.backend import backend
from kerasloop.data.structure import Structure, leaf_count

MAX_BLOCK_STEPS = 512
MAX_BLOCK_BYTES = 4 << 20

Shape = tuple[int | None, ...]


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
    dtypes: tuple[Any, ...]  # A NumPy dtype, or the backend's `composite_dtype`.
    most_batches: int = MAX_BLOCK_STEPS  # Fewer if no more can come in a row, to save padding.
    leaders: Leaders | None = None

    @classmethod
    def of(cls, structure: Structure, leaves: list[Any]) -> "BatchSpec":
        return cls(structure, tuple(tuple(x.shape) for x in leaves), tuple(map(_dtype, leaves)))

    @property
    def rows(self) -> int:
        return next((shape[0] or 0 for shape in self.shapes if shape), 1)

    @property
    def is_empty(self) -> bool:
        """Whether no array has a row. One alone may lack them, as a graph may lack edges."""
        return not any(shape[0] for shape in self.shapes if shape)

    def children(self) -> list["BatchSpec"]:
        """Returns the spec of each item of the outermost container, in the order of the leaves."""
        specs, stop = [], 0
        for structure in self.structure[2]:
            own = slice(stop, stop := stop + leaf_count(structure))
            specs.append(BatchSpec(structure, self.shapes[own], self.dtypes[own]))
        return specs

    @functools.cached_property
    def stacks(self) -> bool:
        return all(map(_stacks, self.dtypes))

    @functools.cached_property
    def capacity(self) -> int:
        """The most batches in a block. It never varies, so that XLA compiles once."""
        if not self.stacks:
            return 1
        nbytes = sum(
            math.prod(filter(None, shape)) * dtype.itemsize
            for shape, dtype in zip(self.shapes, self.dtypes, strict=True)
        )
        return max(1, min(self.most_batches, MAX_BLOCK_BYTES // nbytes))


def content_of(leaves: list[Any]) -> bytes:
    arrays = (np.asarray(part) for leaf in leaves for part in backend().to_components(leaf))
    return b"".join(a.tobytes() if _stacks(a.dtype) else repr(a.tolist()).encode() for a in arrays)


def _stacks(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if isinstance(leaf, np.ndarray) else backend().composite_dtype(leaf)


def _column(capacity: int, shape: Any, dtype: Any) -> Any:
    return np.empty((capacity, *shape), dtype) if isinstance(dtype, np.dtype) else [None] * capacity


@dataclasses.dataclass(eq=False)
class Block:
    """Batches of one spec, with a column for each leaf. The first `size` entries are in use."""

    spec: BatchSpec
    columns: list[Any]
    size: int = 0
    first: int = 0  # The index of the first batch in its pass.
    iterator_states: list[Any] = dataclasses.field(default_factory=list)  # After each batch.
    tensors: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)  # The backend's.

    @classmethod
    def empty(cls, spec: BatchSpec, first: int, capacity: int | None = None) -> "Block":
        column = functools.partial(_column, capacity or spec.capacity)
        return cls(spec, list(map(column, spec.shapes, spec.dtypes)), first=first)

    @classmethod
    def of_zeros(cls, spec: BatchSpec) -> "Block":
        """Returns a block of one dense batch. Its strings are empty."""
        block = cls.empty(spec, 0, 1)
        block.append([0 if _stacks(dtype) else b"" for dtype in spec.dtypes])
        return block

    def append(self, leaves: list[Any]) -> None:
        """Copies the values, since a source may reuse its arrays."""
        for column, leaf in zip(self.columns, leaves, strict=True):
            column[self.size] = leaf
        self.size += 1

    def copy(self, start: int, stop: int) -> "Block":
        block = Block.empty(self.spec, self.first + start, stop - start)
        for target, column in zip(block.columns, self.columns, strict=True):
            target[: stop - start] = column[start:stop]
        block.size, block.iterator_states = stop - start, self.iterator_states[start:stop]
        return block

    def children(self) -> list["Block"]:
        """Returns a block for each of its spec's children, with the same columns."""
        columns = iter(self.columns)
        return [
            Block(spec, [next(columns) for _ in spec.shapes], self.size, self.first)
            for spec in self.spec.children()
        ]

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

    def fingerprint(self, index: int, leaves: int | None = None) -> int:
        """Returns a checksum of one batch, or of its first `leaves`."""
        return zlib.crc32(content_of([column[index] for column in self.columns[:leaves]]))


class BlockSlice(NamedTuple):
    """The batches of a block that run next."""

    block: Block
    start: int
    stop: int

    def alone(self) -> "BlockSlice":
        """Returns the first batch in a block that needs little padding, and still makes a loop."""
        block = self.block.copy(self.start, self.start + 1)
        block.spec = dataclasses.replace(block.spec, most_batches=min(2, block.spec.most_batches))
        return BlockSlice(block, 0, 1)
