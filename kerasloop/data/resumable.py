"""A feed whose position outlasts the call: in a checkpoint, or for the next call."""

import contextlib
import dataclasses
import itertools
import math
import pathlib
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
    folder: pathlib.Path | None  # Of the call's checkpoint.
    skipped_replay: int  # The batches that a finished run had used, and did not read again.


class ResumableFeed(Feed):
    """A feed that describes the place after the last batch that was used, and finds it again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_afresh = False  # A resume has started it again, and not where it was.
        self.first_fingerprints: list[int] | None = None  # Of the run's first batch.
        self.spent = 0  # Batches that are still buffered, but whose steps were made or failed.
        self.skipped_replay = 0
        self._goes_on = False  # With the iterator of an earlier call, from wherever that is.
        self._rows_vary = False  # In more than the last batch of a pass.
        self._is_last_odd = False  # The last batch that was used has other rows than the first.
        self._cuts: list[tuple[int, int]] = []
        self._pass_start: Generators | None = None
        self._expected: int | None = None  # The fingerprint of the first batch after a resume.
        self._has_failed = self._was_interrupted = False
        self._read_seconds = 0.0
        self._pass_origin: Generators | None = None
        self._last_pass: LastPass = {"number": 0, "batches": 0, "origin": None, "start": None}

    @property
    def uses_model(self) -> bool:
        members = self.source.members.values()
        return self.source.uses_model or any(member.uses_model for member in members)

    def with_members(
        self, state: FeedState | None = None
    ) -> Iterator[tuple["ResumableFeed", FeedState | None]]:
        """Yields this feed and those of a `Zip`'s members, each with its part of a saved state."""
        yield self, state
        for key, member in self.source.members.items():
            yield from member.with_members(state and state["members"].get(key))

    def leftover(self, spent: int, folder: pathlib.Path | None) -> Leftover | None:
        """Returns what a later call with the same one-shot iterator needs, to lose no batch."""
        if self.source.restarts or self.exhausted:
            return None
        blocks, skipped = [], spent
        while batches := self.buffer.raw_after(skipped):
            blocks.append(batches.block.copy(batches.start, batches.stop))
            skipped += blocks[-1].size
        # After a signal or a failed step, the iterator does not stand at the position.
        last_used = None if self._was_interrupted or spent else self._last_used
        used = self._position.index
        return Leftover(blocks, used, last_used, self.randomness, folder, self.skipped_replay)

    def begin_with(
        self, leftover: Leftover, saved: FeedState | None, folder: pathlib.Path | None
    ) -> None:
        if self.randomness and leftover.randomness:
            self.randomness.go_on_from(leftover.randomness)
        is_same_run, blocks = leftover.folder == folder, leftover.blocks
        if not is_same_run and leftover.skipped_replay:
            self._discard(leftover.skipped_replay - sum(block.size for block in blocks))
            blocks = []
        elif saved and is_same_run and 0 < saved["index"] <= leftover.batches_used:
            self._go_on_at(leftover, saved)
        for block in blocks:
            self._enqueue(dataclasses.replace(block, first=self.source.index))
            self.source.index += block.size

    def signature(self) -> DataSignature:
        """Gives no batch size if the first batch may not stand for the others."""
        is_unsure = self._is_last_odd or (self._used == 1 and not self.source.replays)
        rows = None if self._rows_vary or is_unsure else self._first_rows
        return {"batch_size": rows, **self.source.signature()}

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
            "first_fingerprints": self.first_fingerprints,
            "uses_model": self.source.uses_model,
            "rows_vary": self._rows_vary or self._is_last_odd,
            "first_epoch": self.source.first_epoch,
            "order_seed": self.source.order_seed,
            "moves_chunks": self.source.moves_chunks,
            "origin": self.randomness.origin if self.randomness else None,
            "pass_origin": self._pass_origin,
            "last_pass": self._last_pass,
            "cuts": list(self._cuts),
            "drawn_from": sorted(self._generators_read_ahead()),
            "read_seconds": self._read_seconds,
            "members": {key: member.state() for key, member in self.source.members.items()},
            "leaders": self.source.leaders,
        }

    def begins_like(self, state: FeedState) -> bool:
        """Tells whether the first batch is that of the saved run, as far as both are known."""
        ours, theirs = self.first_fingerprints, state["first_fingerprints"]
        which = int(state["uses_model"])
        return not (ours and theirs) or ours[which] == theirs[which]

    def must_replay(self, state: FeedState) -> bool:
        """Tells whether only reading again leads to that position."""
        if members := self.source.members:  # The leaders' pass is the pass of a `Zip`.
            leaders = members.keys() & state["leaders"]
            return any(members[key].must_replay(state["members"][key]) for key in leaders)
        is_behind = (self.source.passes, self.source.index) < (state["passes"], state["index"])
        is_inside_pass = self.source.replays_pass and state["index"] > 0
        return (self.source.replays or is_inside_pass) and is_behind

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
        self.source.first_epoch = state["first_epoch"]
        self.source.uses_model |= state["uses_model"]
        if self.randomness and state["origin"]:
            if not self._goes_on:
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
                last, cuts = state["last_pass"], dict(state["cuts"])
                if self.source.replays:
                    has_skipped = _reach_pass(self.source, last, cuts, replay, seen)
                limit = last["batches"] if last["number"] in cuts else replay.pass_limit
                self.source.seek(position, limit, seen)
        self._position = position
        self._used, self.exhausted = state["batches_used"], state["exhausted"]
        self._pass_origin, self._last_pass = state["pass_origin"], state["last_pass"]
        self._cuts, self._pass_start = state["cuts"], state["last_pass"]["start"]
        self._rows_vary, self._is_last_odd = state["rows_vary"], False
        self._read_seconds = max(self._read_seconds, state["read_seconds"] or 0)
        self._first_rows = self._first_rows or 1
        self._pass_had_batches = self.source.index > 0
        self._expected = state["next_fingerprint"]
        if self._goes_on or self._has_fingerprint(self._last_used, state["fingerprint"]):
            return True
        if has_skipped:
            cure = 'Its earlier passes were skipped. Pass `Checkpoint(..., replay="all")`, or give'
        elif self.source.uses_model:
            cure = "They may depend on weights that the model no longer has. Give"
        else:
            cure = (
                "Call `keras.utils.set_random_seed` before you make it and seed any generator of "
                "its own, or give"
            )
        warn(
            f"This resume is not exact: read again, {self.source.name} did not give the same "
            f"batches. {cure} it `state_dict()` and `load_state_dict()`."
        )
        return False

    def move_members(self, move: Callable[[], None]) -> None:
        """Lets `move` take a `Zip`'s members elsewhere, and forgets what was joined of them."""
        self.buffer.clear()
        self.source.seek(Position(), math.inf, lambda _: None)
        move()

    # What is noted while the feed runs

    def use(self, steps: int) -> None:
        is_odd = self.buffer.blocks[0].spec.rows != self._first_rows
        self._rows_vary |= self._is_last_odd or (is_odd and steps > 1)
        self._is_last_odd = is_odd
        super().use(steps)
        self._last_pass = {
            "number": self._position.passes,
            "batches": self._position.index,
            "origin": self._pass_origin,
            "start": self._pass_start,
        }

    def _read(self, count: float, seconds: float) -> None:
        if self._notes_passes() and self.source.passes and not self.source.index:
            with self._in_source():
                self._pass_start = randomness.of_source()
        super()._read(count, seconds)

    def _end_pass(self) -> None:
        self._is_last_odd = False
        if self._notes_passes():
            if self.source.index and not self.source.drained:
                self._cuts.append((self.source.passes, self.source.index))
            with self._in_source():
                self._pass_origin = randomness.of_source()
        super()._end_pass()

    def _enqueue(self, block: Block) -> None:
        if block.size:
            self._check_expected(block)
            source = self.source
            is_first = not (self.first_fingerprints or block.first or source.passes)
            if is_first and source.tracks_position and source.data is not None:
                self.first_fingerprints = [block.fingerprint(0), block.fingerprint(0, leaves=1)]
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

    def _notes_passes(self) -> bool:
        return self.source.tracks_position and self.source.replays

    def _go_on_at(self, leftover: Leftover, saved: FeedState) -> None:
        """Such an iterator cannot go back, and a replay would only drop more of its batches."""
        self.source.index, self._last_used = saved["index"], leftover.last_used
        self.source.uses_model |= saved["uses_model"]
        self._goes_on = self.source.replays
        is_there = saved["index"] == leftover.batches_used
        is_there = is_there and self._has_fingerprint(leftover.last_used, saved["fingerprint"])
        if self._goes_on and not is_there:
            warn(
                f"This resume is not exact: the iterator that is {self.source.name} has moved on "
                "since the last save, and goes on from where it is. To start again from the save, "
                "pass a new one."
            )

    def _discard(self, count: int) -> None:
        """The global generators already stand where these batches once left them."""
        generators = randomness.capture()
        for _ in itertools.islice(self.source.data, max(count, 0)):
            pass
        randomness.restore(generators)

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
        return self._fingerprint_of(*used) if used and self.source.replays else None

    def _fingerprint_of(self, block: Block, index: int) -> int:
        """The model may have made the targets. The inputs still show where the source is."""
        return block.fingerprint(index, leaves=1 if self.source.uses_model else None)

    def _has_fingerprint(self, used: tuple[Block, int] | None, saved: int | None) -> bool:
        if not (used and self.source.replays):
            return saved is None
        return saved in {self._fingerprint_of(*used), *_fingerprints(*used)}


def _reach_pass(
    source: Source,
    wanted: LastPass,
    cuts: dict[int, int],
    replay: Replay,
    seen: Callable[[Block], None],
) -> bool:
    """Gets through the passes before the wanted one. Returns whether any was skipped."""
    while source.passes < wanted["number"] and not replay.skips():
        source.seek(Position(source.passes + 1), cuts.get(source.passes, replay.pass_limit), seen)
    skipped = range(source.passes, wanted["number"])
    for number in skipped:
        source.skim(cuts.get(number, replay.pass_limit))
        if number == skipped[-1]:  # The batches that were not read would have moved them.
            randomness.restore(wanted["origin"] or {})
        source.end_pass()
        replay.report(0)
    randomness.restore(wanted["start"] or {})  # Callbacks may have drawn between the passes.
    return bool(skipped)


def _fingerprints(block: Block, index: int) -> set[int]:
    """A checkpoint may hold the fingerprint of a float64 batch as it was after narrowing."""
    return {block.fingerprint(index), narrowed(block).fingerprint(index)}
