"""Between a source and the engine: what was read, what was used, and where an epoch ends."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from kerasloop.data.block import MAX_BLOCK_STEPS, Block
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.source import Position, Source
from kerasloop.signals import Signals


class Span(NamedTuple):
    """The batches of a block that run next."""

    block: Block
    start: int
    stop: int


class Preprocessor(Protocol):
    """Turns raw batches into those that the step takes, which may be far larger."""

    is_random: bool

    def __call__(self, raw: Block, start: int, stop: int) -> Block:
        """Returns at least the first of these batches."""


class Feed:
    """Reads on the caller's thread, and never past the end of the period that was planned."""

    def __init__(
        self,
        source: Source,
        signals: Signals,
        randomness: SourceRandomness | None = None,
        transforms: Sequence[Callable[[Block], Block]] = (),
        preprocessor: Preprocessor | None = None,
    ) -> None:
        self.source = source
        self.randomness = randomness
        self.exhausted = False  # The source has ended for good.
        self.preprocessor = preprocessor
        self._signals = signals
        self._transforms = transforms
        self._queue: collections.deque[Block] = collections.deque()
        self._head: Block | None = None  # The first block of the queue or a part, transformed.
        self._offset = 0  # Batches used of that first block.
        self._error: BaseException | None = None  # Raised once the queue is used up.
        self._position = Position()
        self._last_used: tuple[Block, int] | None = None
        self._used = 0
        self._first_rows: int | None = None
        self._left: float = 0
        self._wraps = False
        self._begun = False  # The period has had a step.
        self._pass_had_batches = False

    def plan(self, steps: float, wraps: bool, begun: bool = False) -> None:
        """Starts a period of at most `steps`. Unless it `wraps`, it ends where the pass does."""
        self._left, self._wraps, self._begun = steps, wraps, begun

    @property
    def spent(self) -> bool:
        """Whether the period is known to be over."""
        at_pass_end = self.source.drained and not self._queue and self._error is None
        return self._left <= 0 or (at_pass_end and not self._wraps)

    @property
    def expects_more(self) -> bool:
        """Whether another batch will come, unless the source ends for good."""
        if self.source.length is not None and not self._wraps:
            return self._left > 0 and not self.spent and self._position.index < self.source.length
        return 0 < self._left < math.inf and (self._wraps or not self.source.restarts)

    def next(self, room: float, seconds: float) -> Span | None:
        """Returns up to `room` batches, which stay until they are used. None ends the period."""
        while not self._queue:
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            if self._left <= 0 or self.exhausted:
                return None
            if not self.source.drained:
                self._read(self._left if seconds else 1, seconds)
                continue
            self._end_pass()
            if self._begun and not self._wraps:
                self._left = 0
        if self._left <= 0:
            return None
        raw, most = self._queue[0], min(room, self._left)
        if self._head is None:
            self._head = self._transformed(raw, int(min(raw.size, self._offset + most)))
        start = raw.first + self._offset - self._head.first
        return Span(self._head, start, int(min(self._head.size, start + most)))

    def read_ahead(self, running: int, room: float) -> Callable[[float], None] | None:
        """Returns what to do while `running` steps run, if the next `room` are not read yet."""
        queued = sum(block.size for block in self._queue) - self._offset
        wanted = self._left - queued
        if wanted <= 0 or self.source.drained or self._error is not None:
            return None
        if len(self._queue) > 2 or queued - running >= room:
            return None
        return lambda seconds: self._read(wanted, seconds)

    def use(self, steps: int) -> None:
        block = self._queue[0]
        self._offset += steps
        self._left -= steps
        self._used += steps
        self._begun = True
        self._last_used = block, self._offset - 1
        mark = block.marks[self._offset - 1] if block.marks else None
        self._position = Position(self.source.passes, block.first + self._offset, mark)
        if self._head and self._position.index >= self._head.first + self._head.size:
            self._head = None
        if self._offset == block.size:
            self._queue.popleft()
            self._offset = 0

    def end_period(self, ends_pass: bool = False) -> None:
        """Ends a pass that is used up, so that its hooks fire in time, or any pass if told to."""
        if not self.exhausted and (
            (self.source.drained and not self._queue) or (ends_pass and self.source.index)
        ):
            self._end_pass()

    def _end_pass(self) -> None:
        if self._first_rows is None:
            raise ValueError(f"Cannot use {self.source.name}: it is empty, and gave no batch.")
        self.exhausted = not (self.source.restarts and self._pass_had_batches)
        self._drop_queue()
        self._pass_had_batches = False
        with self._in_source():
            self.source.end_pass()
            self._position = Position(self.source.passes, 0, self._mark())

    def close(self) -> None:
        self.source.close()

    # Helpers

    def _read(self, count: float, seconds: float) -> None:
        blocks: list[Block] = []
        try:
            with self._in_source(), self._signals.interruptible():
                self.source.read(blocks, int(min(count, MAX_BLOCK_STEPS)), seconds)
        except BaseException as error:
            error.add_note(f"Raised while reading batch {self.source.index} of {self.source.name}.")
            self._error = error
        for block in blocks:
            self._enqueue(block)

    def _transformed(self, block: Block, stop: int) -> Block:
        if self.preprocessor:
            try:
                block = self.preprocessor(block, self._offset, stop)
            except Exception as error:
                error.add_note(f"Raised while preprocessing {self.source.name}.")
                raise
        for transform in self._transforms:
            block = transform(block)
        return block

    def _enqueue(self, block: Block) -> None:
        if block.size:
            self._queue.append(block)
            self._first_rows = self._first_rows or block.layout.rows
            self._pass_had_batches = True

    def _drop_queue(self) -> None:
        self._queue.clear()
        self._head, self._offset, self._error = None, 0, None

    def _mark(self) -> Any:
        return self.source.mark() if self.source.keeps_marks else None

    @contextlib.contextmanager
    def _in_source(self) -> Iterator[None]:
        with self.randomness.active() if self.randomness else contextlib.nullcontext():
            yield
