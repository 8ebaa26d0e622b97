"""The source for a validation set that is a one-shot iterator."""

import dataclasses
from collections.abc import Callable

from kerasloop.data.block import MAX_BLOCK_STEPS, Block
from kerasloop.data.source import Position, Source

MAX_CACHED_BYTES = 1 << 30
_LEAST_BATCH_BYTES = 4 << 10  # So that an endless stream of tiny batches is soon refused too.


class CachedSource(Source):
    """A cache that reads its source once, and gives those batches in every pass."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name)
        self.data = source.data
        self._source = source
        self._blocks: list[Block] = []
        self._nbytes = 0
        self._next_block = 0

    def read(self, into: list[Block], count: int, seconds: float) -> None:
        if not self._source.drained:
            self._keep_more(seconds)
            return
        if self._next_block < len(self._blocks):
            # A twin, so that the tensors that the engine makes of it are not kept as well.
            into.append(dataclasses.replace(self._blocks[self._next_block]))
            self.index += into[-1].size
            self._next_block += 1
        self.drained = self._next_block == len(self._blocks)

    def seek(self, position: Position, pass_limit: float, seen: Callable[[Block], None]) -> None:
        """Goes to the start of a pass: the iterator of a new process gives the batches again."""
        self.end_pass()

    def end_pass(self) -> None:
        super().end_pass()
        self._next_block = 0

    def _keep_more(self, seconds: float) -> None:
        blocks: list[Block] = []
        self._source.read(blocks, MAX_BLOCK_STEPS, seconds)
        for block in blocks:
            self._blocks.append(block.copy(0, block.size))
            self._nbytes += block.size * max(len(block.content(0)), _LEAST_BATCH_BYTES)
        if self._nbytes > MAX_CACHED_BYTES:
            raise ValueError(
                f"Cannot keep the batches of {self.name}, a one-shot iterator, for later "
                f"validations: they pass 1 GiB at batch {self._source.index}. Pass a function "
                "that returns the iterator or, if it is endless, give `validation_steps`."
            )
        if self._source.drained:
            self.length = sum(block.size for block in self._blocks)
