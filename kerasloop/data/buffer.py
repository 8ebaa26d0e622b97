"""The batches that were read and are not used yet."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from kerasloop.data.block import Block, BlockSlice


class Preprocessor(Protocol):
    """A function from raw batches to those that the step takes, which may be far larger."""

    @property
    def is_random(self) -> bool:
        """Whether a call may move a seed."""

    def __call__(self, raw: Block, start: int, stop: int) -> Block:
        """Returns at least the first of these batches."""


@dataclasses.dataclass
class BlockBuffer:
    """A queue of raw blocks. Each is preprocessed and transformed just before its steps."""

    _name: str
    _transforms: Sequence[Callable[[Block], Block]]
    preprocessor: Preprocessor | None

    def __post_init__(self) -> None:
        self.blocks: collections.deque[Block] = collections.deque()
        self.offset = 0  # Batches used of the first block.
        self._head: Block | None = None  # The first block or a part of it, transformed.
        self._second: Block | None = None  # Transformed, if that was asked for.

    def __len__(self) -> int:
        return sum(block.size for block in self.blocks) - self.offset

    def peek(self, max_steps: int) -> BlockSlice:
        raw = self.blocks[0]
        if self._head is None:
            self._head = self.prepared(raw, self.offset, min(raw.size, self.offset + max_steps))
        start = raw.first + self.offset - self._head.first
        return BlockSlice(self._head, start, min(self._head.size, start + max_steps))

    def raw_after(self, skipped: int) -> BlockSlice | None:
        """Returns the batches of one block that follow the next `skipped`, as they were read."""
        start = self.offset + skipped
        for block in self.blocks:
            if start < block.size:
                return BlockSlice(block, start, block.size)
            start -= block.size
        return None

    def second(self) -> Block | None:
        """Returns the next block as `peek` will give it, unless that needs preprocessing."""
        if self._second is None and len(self.blocks) > 1 and not self.preprocessor:
            self._second = self.transformed(self.blocks[1])
        return self._second

    def pop(self, steps: int) -> tuple[Block, int]:
        """Returns the last of these batches, raw, as its block and its index there."""
        block, stop = self.blocks[0], self.offset + steps
        if self._head and block.first + stop >= self._head.first + self._head.size:
            self._head = None
        self.offset = stop % block.size
        if not self.offset:
            self.blocks.popleft()
            self._head, self._second = self._second, None
        return block, stop - 1

    def clear(self) -> None:
        self.blocks.clear()
        self._head, self._second, self.offset = None, None, 0

    def transformed(self, block: Block) -> Block:
        for transform in self._transforms:
            block = transform(block)
        return block

    def prepared(self, block: Block, start: int, stop: int) -> Block:
        if self.preprocessor:
            try:
                block = self.preprocessor(block, start, stop)
            except Exception as error:
                error.add_note(f"Raised while preprocessing {self._name}.")
                raise
        return self.transformed(block)
