"""Batches that come already split: a worker holds only the parts for its own replicas."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kerasloop.data.block import BatchSpec, Block, BlockSlice
from kerasloop.data.buffer import Preprocessor
from kerasloop.data.structure import LEAF, Structure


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


def parts_structure(structures: Sequence[Structure]) -> Structure:
    return Parts, None, (LEAF, *structures)


def has_parts(spec: BatchSpec) -> bool:
    return isinstance(spec.structure, tuple) and spec.structure[0] is Parts


def part_specs(spec: BatchSpec) -> list[BatchSpec]:
    """Returns the spec of each part. A batch that is not split is its own only part."""
    return spec.children()[1:] if has_parts(spec) else [spec]


def split_parts(block: Block) -> list[Block]:
    """Returns a block for each of the `part_specs`."""
    return block.children()[1:] if has_parts(block.spec) else [block]


def joined_parts(parts: Sequence[Block]) -> Block:
    """Returns a block of `Parts`. Their total is 0 until the feed knows it, just before a step."""
    size, specs = min(part.size for part in parts), [part.spec for part in parts]
    spec = BatchSpec(
        parts_structure([one.structure for one in specs]),
        ((), *(shape for one in specs for shape in one.shapes)),
        (np.dtype(np.int64), *(dtype for one in specs for dtype in one.dtypes)),
    )
    columns = [np.zeros(size, np.int64), *(c for part in parts for c in part.columns)]
    return Block(spec, columns, size, parts[0].first)


def with_total(batches: BlockSlice, total_rows: int) -> BlockSlice:
    """Returns these batches of `Parts` as the step needs them."""
    block, start, stop = batches
    columns = [np.full(stop - start, total_rows, np.int64)]
    columns += [column[start:stop] for column in block.columns[1:]]
    return BlockSlice(
        Block(block.spec, columns, stop - start, block.first + start), 0, stop - start
    )


def for_each_part(transform: Callable[[Block], Block]) -> Callable[[Block], Block]:
    def transformed(block: Block) -> Block:
        if not has_parts(block.spec):
            return transform(block)
        return joined_parts(list(map(transform, split_parts(block))))

    return transformed


@dataclasses.dataclass
class PartsPreprocessor:
    """A `Preprocessor` that applies one to each part of a batch."""

    _preprocessor: Preprocessor

    @property
    def is_random(self) -> bool:
        return self._preprocessor.is_random

    def __call__(self, raw: Block, start: int, stop: int) -> Block:
        parts = [self._preprocessor(part, start, stop) for part in split_parts(raw)]
        return joined_parts(parts) if has_parts(raw.spec) else parts[0]
