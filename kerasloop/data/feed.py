"""The feed, which cuts a source's batches into epochs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from kerasloop.data.block import MAX_BLOCK_STEPS, Block, BlockSlice
from kerasloop.data.buffer import BlockBuffer
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.source import Position, Source, SourceInterrupted


@dataclasses.dataclass
class Feed:
    """An iterator over the batches of an epoch, or of one validation.

    It reads ahead on the caller's thread, and never past the end of the epoch.
    """

    source: Source
    buffer: BlockBuffer
    randomness: SourceRandomness | None
    interruptible: Callable[[], contextlib.AbstractContextManager[Any]]  # Surrounds each read.

    def __post_init__(self) -> None:
        self.exhausted = False  # The source has ended for good.
        self.steps_left: float = 0  # In this epoch, at most.
        self._error: BaseException | None = None  # Raised once the buffer is used up.
        self._position = Position()
        self._last_used: tuple[Block, int] | None = None
        self._used = 0
        self._first_rows: int | None = None
        self._wraps = False
        self._begun = False  # The epoch has had a step.
        self._pass_had_batches = False

    def begin_epoch(self, steps: float, wraps: bool, begun: bool = False) -> None:
        """Unless the epoch `wraps` round, it ends with the pass, if that comes before `steps`."""
        self.steps_left, self._wraps, self._begun = steps, wraps, begun

    @property
    def pass_is_over(self) -> bool:
        """Whether that is known without reading."""
        return self.ends_after(0)

    def ends_after(self, steps: int) -> bool:
        """Tells whether the pass is known to have just so many more batches."""
        return self.source.drained and len(self.buffer) == steps and self._error is None

    def hooks_go_first(self, in_lockstep: bool) -> bool:
        """Tells whether a batch's first hook comes before its reading, which may depend on it.

        No hook should announce a batch that never comes, unless the source ends for good.
        """
        if not in_lockstep or self.steps_left <= 0:
            return False
        if self.source.length is not None and not self._wraps:
            return not self.ends_after(0) and self._position.index < self.source.length
        return self._wraps or not self.source.restarts

    def next(self, max_steps: int, seconds: float) -> BlockSlice | None:
        """Returns up to `max_steps` batches, which stay until `use`. None ends the epoch."""
        while not self.buffer:
            self._raise_error()
            if self.steps_left <= 0 or self.exhausted:
                return None
            if not self.source.drained:
                self._read(self.steps_left if seconds else 1, seconds)
                continue
            self._end_pass()
            if self._begun and not self._wraps:
                self.steps_left = 0
        return self.buffer.peek(max_steps) if self.steps_left > 0 else None

    def look_ahead(self, skipped: int, count: float, seconds: float) -> BlockSlice | None:
        """Returns raw batches of this pass that follow the next `skipped`.

        It reads up to `count` if it must. With none skipped, None means that the pass has ended.
        """
        while len(self.buffer) == skipped:
            if not skipped:
                self._raise_error()
            if self.source.drained or self.exhausted or self._error is not None:
                break
            self._read(count, seconds)
            if skipped:  # The source may be a `Zip` that waits for those steps.
                break
        return self.buffer.raw_after(skipped)

    def read_ahead(self, running: int, max_steps: int) -> Callable[[float], None] | None:
        """Returns what to do while `running` steps run, if the next `max_steps` are not read."""
        buffered = len(self.buffer)
        if buffered >= self.steps_left or self.source.drained or self._error is not None:
            return None
        if len(self.buffer.blocks) > 2 or buffered - running >= max_steps:
            return None
        return lambda seconds: self._read(self.steps_left - buffered, seconds)

    def use(self, steps: int) -> None:
        self.steps_left -= steps
        self._used += steps
        self._begun = True
        block, index = self._last_used = self.buffer.pop(steps)
        state = block.iterator_states[index] if block.iterator_states else None
        self._position = Position(self.source.passes, block.first + index + 1, state)
        self.source.use(steps)

    def end_epoch(self, ends_pass: bool = False) -> None:
        """Ends a pass that is used up, so that its hooks fire in time, or any pass if told to."""
        self.source.end_epoch()
        is_used_up = self.source.drained and not self.buffer
        if not self.exhausted and (is_used_up or (ends_pass and self.source.index)):
            self._end_pass()

    def _raise_error(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def _end_pass(self) -> None:
        if self._first_rows is None:
            raise ValueError(f"Cannot use {self.source.name}: it is empty, and gave no batch.")
        self.exhausted = not (self.source.restarts and self._pass_had_batches)
        self.buffer.clear()
        self._error, self._pass_had_batches = None, False
        with self._in_source():
            self.source.end_pass()
            self._position = Position(self.source.passes, 0, self._iterator_state())

    def _read(self, count: float, seconds: float) -> None:
        blocks: list[Block] = []
        # On JAX, `predict` leaves a model without its weights if it is interrupted.
        interruptible = contextlib.nullcontext if self.source.uses_model else self.interruptible
        try:
            with self._in_source(), interruptible():
                self.source.read(blocks, int(min(count, MAX_BLOCK_STEPS)), seconds)
        except KeyboardInterrupt:  # A second Ctrl-C waits for no batch.
            raise
        except SourceInterrupted as error:
            blocks, self._error = [] if error.was_caught else blocks, error
        except BaseException as error:
            error.add_note(f"Raised while reading batch {self.source.index} of {self.source.name}.")
            self._error = error
        finally:
            for block in blocks:
                self._enqueue(block)

    def _enqueue(self, block: Block) -> None:
        if block.size:
            self.buffer.blocks.append(block)
            self._first_rows = self._first_rows or block.spec.rows
            self._pass_had_batches = True

    def _iterator_state(self) -> Any:
        return self.source.iterator_state() if self.source.tracks_position else None

    @contextlib.contextmanager
    def _in_source(self) -> Iterator[None]:
        streams = self.randomness.active() if self.randomness else contextlib.nullcontext()
        with streams, self.source.watching():
            yield
