"""A feed whose position outlasts the call: in a checkpoint, or for the next call."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kerasloop.checkpoint.schema import DataSignature, FeedState, Generators, LastPass
from kerasloop.data import randomness
from kerasloop.data.block import Block
from kerasloop.data.feed import Feed
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.source import Position, Replay, Source
from kerasloop.data.transforms import narrowed
from kerasloop.utils.checks import warn


class Leftover(NamedTuple):
    """The batches that a call which stopped early has read from a one-shot iterator."""

    blocks: list[Block]  # Read ahead, and never run.
    batches_used: int
    last_used: tuple[Block, int] | None
    randomness: SourceRandomness | None


class ResumableFeed(Feed):
    """A feed that describes the place after the last batch that was used, and finds it again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_afresh = False  # A resume has started it again, and not where it was.
        self._expected: int | None = None  # The fingerprint of the first batch after a resume.
        self._has_failed = self._was_interrupted = False
        self._read_seconds = 0.0
        self._pass_origin: Generators | None = None
        self._last_pass: LastPass = {"number": 0, "batches": 0, "origin": None, "is_cut": False}

    def with_members(
        self, state: FeedState | None = None
    ) -> Iterator[tuple["ResumableFeed", FeedState | None]]:
        """Yields this feed and those of a `Zip`'s members, each with its part of a saved state."""
        yield self, state
        for key, member in self.source.members.items():
            yield from member.with_members(state and state["members"].get(key))

    def leftover(self) -> Leftover | None:
        """Returns what a later call with the same one-shot iterator needs, to lose no batch."""
        blocks = list(self.buffer.blocks)
        if self.source.restarts or self.exhausted or not (blocks or self.source.tracks_position):
            return None
        if self.buffer.offset:
            blocks[0] = blocks[0].copy(self.buffer.offset, blocks[0].size)
        # A signal may have cost the iterator a batch, and then it does not stand at the position.
        last_used = None if self._was_interrupted else self._last_used
        return Leftover(blocks, self._position.index, last_used, self.randomness)

    def begin_with(self, leftover: Leftover, saved: FeedState | None) -> None:
        # If the checkpoint was saved just where this very iterator stands, nothing is replayed.
        if (
            saved
            and saved["index"] == leftover.batches_used
            and self._has_fingerprint(leftover.last_used, saved["fingerprint"])
        ):
            self.source.index, self._last_used = leftover.batches_used, leftover.last_used
        if self.randomness and leftover.randomness:
            self.randomness.go_on_from(leftover.randomness)
        for block in leftover.blocks:
            self._enqueue(dataclasses.replace(block, first=self.source.index))
            self.source.index += block.size

    def signature(self) -> DataSignature:
        return {"batch_size": self._first_rows, **self.source.signature()}

    def state(self) -> FeedState:
        iterator_state = self._position.iterator_state
        if iterator_state is not None and not self._is_ahead():
            with self._in_source():  # A callback may have changed the source since its last batch.
                iterator_state = self._iterator_state()
        return {
            "passes": self._position.passes,
            "index": self._position.index,
            "batches_used": self._used,
            "exhausted": self.exhausted,
            "mark": iterator_state,
            "fingerprint": self._fingerprint(self._last_used),
            "next_fingerprint": self._next_fingerprint(),
            "order_seed": self.source.order_seed,
            "moves_chunks": self.source.moves_chunks,
            "origin": self.randomness.origin if self.randomness else None,
            "pass_origin": self._pass_origin,
            "last_pass": self._last_pass,
            "drawn_from": sorted(self._generators_read_ahead()),
            "read_seconds": self._read_seconds,
            "members": {key: member.state() for key, member in self.source.members.items()},
            "leaders": self.source.leaders,
        }

    def must_replay(self, state: FeedState) -> bool:
        """Tells whether only reading again leads to that position."""
        if members := self.source.members:  # The leaders' pass is the pass of a `Zip`.
            leaders = members.keys() & state["leaders"]
            return any(members[key].must_replay(state["members"][key]) for key in leaders)
        is_behind = (self.source.passes, self.source.index) < (state["passes"], state["index"])
        return self.source.replays and is_behind

    def start_afresh(self, state: FeedState) -> None:
        """Call before reading. A source that is shuffled here does not repeat its first order."""
        self.is_afresh = True
        if self.randomness:
            self.randomness.branch_off(state["batches_used"])
        if self.source.order_seed is not None and state["order_seed"] is not None:
            self.source.order_seed = state["order_seed"] + state["batches_used"]

    def rewind_randomness(self, state: FeedState) -> None:
        """Makes the first batch the one that the saved run began with. Call before reading."""
        self.source.order_seed = state["order_seed"] if self.source.order_seed is not None else None
        self.source.moves_chunks = state["moves_chunks"]
        if self.randomness and state["origin"]:
            if self._last_used is None:
                self.randomness.begin_at(state["origin"])
            self.randomness.origin = state["origin"]
            self.randomness.drawn_from.update(state["drawn_from"])

    def seek(self, state: FeedState, replay: Replay) -> bool:
        """Goes forward to a saved position. Warns and returns False if the batch there differs."""

        def seen(block: Block) -> None:
            self._last_used = block, block.size - 1
            replay.report(block.size)

        if not state["batches_used"]:
            return True
        position, has_skipped = Position(state["passes"], state["index"], state["mark"]), False
        self._use_buffer_up_to(position)
        if not self.buffer or position.iterator_state is not None:
            self.buffer.clear()
            self._error = None
            with self._in_source():
                if self.source.replays:
                    has_skipped = _reach_pass(self.source, state["last_pass"], replay, seen)
                last = state["last_pass"]
                limit = last["batches"] if last["is_cut"] else replay.pass_limit
                self.source.seek(position, limit, seen)
        self._position = position
        self._used, self.exhausted = state["batches_used"], state["exhausted"]
        self._pass_origin, self._last_pass = state["pass_origin"], state["last_pass"]
        self._read_seconds = max(self._read_seconds, state["read_seconds"] or 0)
        self._first_rows = self._first_rows or 1
        self._pass_had_batches = self.source.index > 0
        self._expected = state["next_fingerprint"]
        if self._has_fingerprint(self._last_used, state["fingerprint"]):
            return True
        cure = (
            'Its earlier passes were skipped, to save time. Pass `Checkpoint(..., replay="all")`'
            if has_skipped
            else "Call `keras.utils.set_random_seed` before you make it and seed any generator of "
            "its own"
        )
        warn(
            f"This resume is not exact: read again, {self.source.name} did not give the same "
            f"batches. {cure}, or give it `state_dict()` and `load_state_dict()`."
        )
        return False

    def move_members(self, move: Callable[[], None]) -> None:
        """Lets `move` take a `Zip`'s members elsewhere, and forgets what was joined of them."""
        self.buffer.clear()
        self.source.seek(Position(), math.inf, lambda _: None)
        move()

    # What is noted while the feed runs

    def use(self, steps: int) -> None:
        super().use(steps)
        passes, index = self._position.passes, self._position.index
        origin = self._pass_origin
        self._last_pass = {"number": passes, "batches": index, "origin": origin, "is_cut": False}

    def _end_pass(self) -> None:
        if self._position.index and not self.ends_after(0):
            self._last_pass = self._last_pass | {"is_cut": True}
        if self.source.tracks_position and self.source.replays:
            with self._in_source():
                self._pass_origin = randomness.capture()
        super()._end_pass()

    def _enqueue(self, block: Block) -> None:
        if block.size:
            self._check_expected(block)
        super()._enqueue(block)

    @contextlib.contextmanager
    def _in_source(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            with super()._in_source():
                yield
        except BaseException as error:
            self._has_failed, self._was_interrupted = True, not isinstance(error, Exception)
            raise
        finally:
            self._read_seconds += time.monotonic() - started

    # Helpers

    def _is_ahead(self) -> bool:
        """Tells whether the source has moved past the position."""
        return bool(self.buffer or self._error or self._has_failed or self.source.drained)

    def _generators_read_ahead(self) -> set[str]:
        """Returns the global generators that the source may have moved past the position."""
        if self.randomness and (self._is_ahead() or self.source.reads_in_background):
            return self.randomness.drawn_from
        return set()

    def _next_fingerprint(self) -> int | None:
        """A batch that was read ahead can show whether a source's own state is enough."""
        if self.buffer and self._position.iterator_state is not None:
            return self.buffer.blocks[0].fingerprint(self.buffer.offset)
        return None

    def _check_expected(self, block: Block) -> None:
        expected, self._expected = self._expected, None
        if expected is not None and expected not in _fingerprints(block, 0):
            warn(
                f"This resume is not exact: after `load_state_dict`, {self.source.name} did not "
                "go on with the same batch. Its state must count the batch just drawn and hold "
                "its random generators, and `__iter__` must not rewind it."
            )

    def _use_buffer_up_to(self, position: Position) -> None:
        end = math.inf if position.passes else position.index
        while self.buffer and (at := self.buffer.blocks[0].first + self.buffer.offset) < end:
            self.use(int(min(self.buffer.blocks[0].size - self.buffer.offset, end - at)))

    def _fingerprint(self, used: tuple[Block, int] | None) -> int | None:
        return used[0].fingerprint(used[1]) if used and self.source.replays else None

    def _has_fingerprint(self, used: tuple[Block, int] | None, saved: int | None) -> bool:
        return saved in _fingerprints(*used) if used and self.source.replays else saved is None


def _reach_pass(
    source: Source, wanted: LastPass, replay: Replay, seen: Callable[[Block], None]
) -> bool:
    """Gets through the passes before the wanted one. Returns whether any was skipped."""
    while source.passes < wanted["number"] and not replay.skips():
        source.seek(Position(source.passes + 1), replay.pass_limit, seen)
    skipped = range(source.passes, wanted["number"])
    for number in skipped:
        source.skim(replay.pass_limit)
        if number == skipped[-1]:  # The batches that were not read would have moved them.
            randomness.restore(wanted["origin"] or {})
        source.end_pass()
        replay.report(0)
    return bool(skipped)


def _fingerprints(block: Block, index: int) -> set[int]:
    """A checkpoint may hold the fingerprint of a float64 batch as it was after narrowing."""
    return {block.fingerprint(index), narrowed(block).fingerprint(index)}
