"""The source for a stream. It keeps what was read ahead, and finds its place again after a stop."""

import collections
import contextlib
import itertools
import math
import pathlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kerasloop import backend
from kerasloop.data import randomness
from kerasloop.data.batch import Block, arrays_in, checksum
from kerasloop.data.convert import floatx
from kerasloop.data.randomness import SourceRandomness, States
from kerasloop.data.source import Replay, Source, SourceInterrupted
from kerasloop.data.streams import Drawn, Stream
from kerasloop.utils import codec
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import Notes
from kerasloop.utils.nest import leaves_of

_QUICK_SECONDS = 10  # Of reading, up to which `replay="auto"` reads everything again.


class _Leftover(NamedTuple):
    """What a call has left of a one-shot iterator, for the next call with it."""

    blocks: list[Block]  # Read ahead, and never run.
    place: tuple[int, int | None]  # The batches that were used, and the last one's fingerprint.
    randomness: SourceRandomness
    folder: pathlib.Path | None  # Of the call's checkpoint.
    skipped_replay: int  # The batches that a finished run had used, and did not read again.


_leftovers: Notes[_Leftover] = Notes()
_read_for: Notes[pathlib.Path] = Notes()  # The folder of the last run that read some data.


class StreamSource(Source):
    """The batches of a stream that were drawn and are not used yet, and the place before them."""

    runs_user_code = True

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.reading.name)
        reading, self._stream = stream.reading, stream
        self.length, self.endless, self.restarts = stream.length, stream.endless, stream.restarts
        self.shapes_vary, self.is_distributed = stream.shapes_vary, stream.is_distributed
        self.is_alike, self.obeys_auto_shard = stream.is_alike, stream.obeys_auto_shard
        self.order, self.is_loader, self._folder = stream.order, stream.is_loader, reading.folder
        self._randomness = SourceRandomness(reading.place or reading.name * reading.is_validation)
        self._drawn: collections.deque[Drawn] = collections.deque()
        self._offset = 0  # Batches used of the first of those.
        self._error: BaseException | None = None  # Raised once they are used up.
        self._failure: BaseException | None = None  # The last that the stream raised.
        self._had_batches = self._pass_had_batches = False
        self._has_leftover = True  # Until it is taken, or known not to exist.
        self._skipped_replay = 0
        self._goes_on = False  # With the iterator of an earlier call, from wherever that is.
        # Data that this process has moved on no longer begins where it did.
        self._was_read = self._folder is not None and _read_for.get(stream.data) == self._folder
        self._first_fingerprints: list[int] | None = None  # Of this call's first batch.
        self._first_rows: int | None = None
        self._is_last_odd = False  # The last batch that was used has other rows than the first.
        self._last_used: tuple[Block, int] | None = None
        self._pass_start: States | None = None  # The generators before this pass's first batch.
        self._read_seconds = 0.0
        self._drawn_from: set[str] = set()  # The global generators that it uses.
        self._expected: int | None = None  # The fingerprint of the first batch after a jump.
        self._jumped_to = (0, 0)
        self._rest_of_jump = 0  # The batches that were left of that pass.
        self._noted = super().state_dict()  # What else a checkpoint holds, kept up to date.
        if self._folder:
            codec.check_early(lambda: self._check_state(stream.users_state()))

    def read(self, skipped: int, count: int, seconds: float) -> Block | None:
        self._take_leftover(None)
        while self._buffered() <= skipped:
            if self._error and not skipped:
                error, self._error = self._error, None
                raise error
            if self._stream.drained or self.exhausted or self._error:
                return None
            self._draw(count, seconds)
        start = self._offset + skipped
        blocks = (drawn.block for drawn in self._drawn)
        while start >= (block := next(blocks)).size:
            start -= block.size
        return block.view(start, count)

    def ends_after(self, steps: int) -> bool:
        return self._stream.drained and self._buffered() == steps

    def use(self, steps: int) -> None:
        (block, first, marks), stop = self._drawn[0], self._offset + steps
        self._offset = stop % block.size
        if not self._offset:
            self._drawn.popleft()
        self.index, self.batches_used = first + stop, self.batches_used + steps
        self._last_used = (block, stop - 1) if self._folder else None
        is_odd = block.spec.rows != self._first_rows
        noted = self._noted
        noted["rows_vary"] |= self._is_last_odd or (is_odd and steps > 1)
        self._is_last_odd = is_odd
        noted["mark"] = marks[stop - 1] if marks else None
        generators = {"origin": noted["pass_origin"], "start": self._pass_start}
        noted["last_pass"] = {"number": self.passes, "batches": self.index, **generators}

    def end_pass(self, had_batches: bool = False) -> None:
        stream = self._stream
        if not (had_batches or self._had_batches):
            raise ValueError(f"Cannot use {self.name}: it is empty, and gave no batch.")
        self.exhausted = not (self.restarts and (had_batches or self._pass_had_batches))
        self._warn_if_state_sticks()
        self._forget_drawn()
        self._had_batches, self._pass_had_batches, self._is_last_odd = True, False, False
        with self._in_stream():
            if self._folder and stream.replays:
                if stream.index and not stream.drained:
                    self._noted["cuts"] = [*self._noted["cuts"], (self.passes, stream.index)]
                self._noted["pass_origin"] = randomness.of_source()
            stream.end_pass()
            self._noted["mark"] = stream.mark() if self._folder and not stream.replays else None
        super().end_pass()

    def uses_model(self) -> bool:
        return self._stream.uses_model

    def sample(self, zeros: int | None) -> Block | None:
        return self._stream.sample(zeros) if zeros else None

    def signature(self) -> State:
        """Gives no batch size if the first batch may not stand for the others."""
        stream = self._stream
        is_reshuffled = self.is_afresh and stream.order.seed is not None
        is_unsure = self._noted["rows_vary"] or self._is_last_odd
        is_unsure |= self.batches_used == 1 and not stream.replays
        is_unsure |= not self.batches_used and (self._was_read or is_reshuffled)
        return {"batch_size": None if is_unsure else self._first_rows, **stream.signature()}

    def close(self, spent: int = 0) -> None:
        data, blocks = self._stream.data, []
        self._stream.close()
        if self._folder and self.batches_used + self._skipped_replay:
            _read_for.put(data, self._folder)
        if self.restarts or self.exhausted or self._has_leftover:
            return
        start = self._offset + spent
        for block, _, _ in self._drawn:
            blocks += [block.view(start, block.size)] if start < block.size else []
            start = max(start - block.size, 0)
        # After a signal or a failed step, the iterator does not stand at the position.
        is_in_place = not spent and isinstance(self._failure, Exception | None)
        place = self.index, self._fingerprint() if is_in_place and self._folder else None
        leftover = _Leftover(blocks, place, self._randomness, self._folder, self._skipped_replay)
        _leftovers.put(data, leftover)

    # Resuming

    def state_dict(self) -> State:
        stream, mark = self._stream, self._noted["mark"]
        is_ahead = bool(self._drawn or self._failure or stream.drained)
        if mark and not is_ahead:
            with self._in_stream():  # A callback may have changed the source since its last batch.
                mark = stream.mark()
        self._check_state(mark and mark["state"])
        # A batch that was read ahead can show whether the stream's own state is enough.
        ahead = _fingerprints(self._drawn[0].block, self._offset) if mark and self._drawn else None
        return self._noted | {
            "passes": self.passes,
            "index": self.index,
            "batches_used": self.batches_used,
            "exhausted": self.exhausted,
            "mark": mark,
            "fingerprint": self._fingerprint(),
            "next_fingerprint": ahead and ahead[0],
            "first_fingerprints": self._first_fingerprints or self._noted["first_fingerprints"],
            "uses_model": stream.uses_model,
            "rows_vary": self._noted["rows_vary"] or self._is_last_odd,
            "first_epoch": stream.first_epoch,
            "order_seed": stream.order.seed,
            "origin": self._randomness.origin,
            "drawn_from": sorted(self._drawn_from) * (is_ahead or stream.reads_in_background),
            "read_seconds": max(self._read_seconds, self._noted["read_seconds"] or 0),
        }

    def must_replay(self, state: State) -> bool:
        self._take_leftover(state)
        stream = self._stream
        is_behind = (stream.passes, stream.index) < (state["passes"], state["index"])
        return is_behind and (stream.replays or (stream.replays_pass and state["index"] > 0))

    def rewind(self, state: State, afresh: bool | None) -> None:
        self._take_leftover(state)
        super().rewind(state, afresh)
        self._stream.rewind(state, self.is_afresh)
        self._noted["first_fingerprints"] = state["first_fingerprints"]
        if self.is_afresh:
            self._randomness.branch_off(state["batches_used"])
        elif state["origin"]:
            self._randomness.begin_at(state["origin"], rewinds=not self._goes_on)
            self._drawn_from.update(state["drawn_from"])

    def begins_otherwise(self, state: State) -> list[str]:
        if self._was_read or not (theirs := state["first_fingerprints"]):
            return []
        self.read(0, 1, 0)
        ours, which = self._first_fingerprints, int(state["uses_model"])
        return [self.name] if ours and ours[which] != theirs[which] else []

    def restore(self, state: State, replay: Replay) -> None:
        if self.is_afresh or not state["batches_used"]:
            return
        if replay.mode == "none" and self.must_replay(state):
            self._skipped_replay = state["index"]
            return
        self._use_drawn(math.inf if state["passes"] else state["index"])
        has_skipped = False
        if state["mark"] or not self._drawn:
            self._forget_drawn()
            with self._in_stream():
                has_skipped = self._seek(state, replay)
        super().restore(state, replay)
        self._noted, self._pass_start = dict(state), state["last_pass"]["start"]
        self._is_last_odd, self._expected = False, state["next_fingerprint"]
        self._had_batches, self._pass_had_batches = True, self._stream.index > 0
        self.generators_ahead = state["drawn_from"]
        saved, used = state["fingerprint"], self._stream.replays and self._last_used
        if self._goes_on or saved in [None, *(_candidates(*used) if used else ())]:
            return
        if has_skipped:
            cure = 'Its earlier passes were skipped. Pass `Checkpoint(..., replay="all")`, or give'
        elif self.uses_model():
            cure = "They may depend on weights that the model no longer has. Give"
        else:
            cure = (
                "Call `keras.utils.set_random_seed` before you make it and seed any generator of "
                "its own, or give"
            )
        warn(
            f"This resume is not exact: read again, {self.name} did not give the same batches. "
            f"{cure} it `state_dict()` and `load_state_dict()`."
        )

    def _seek(self, state: State, replay: Replay) -> bool:
        """Brings the stream to the saved place. Returns whether it skipped any earlier pass."""
        stream, last, cuts = self._stream, state["last_pass"], dict(state["cuts"])
        if last["number"] in cuts:  # A batch that was drawn after that one had no step.
            cuts[last["number"]] = last["batches"]
        is_cut = stream.reading.is_validation and self.restarts
        limit = (is_cut and stream.reading.steps) or math.inf  # The most batches in a pass.
        may_skip = replay.mode == "auto" and state["read_seconds"] is not None
        started, has_skipped = time.monotonic(), False

        def skips() -> bool:
            # `prefetch` hides reading behind the steps, so it shows only when it is done again.
            seconds = max(state["read_seconds"] or 0, time.monotonic() - started)
            return may_skip and seconds >= _QUICK_SECONDS and stream.passes < last["number"]

        def seen(drawn: Drawn) -> bool:
            if drawn.block.size:
                self._last_used = drawn.block, drawn.block.size - 1
            replay.update(drawn.block.size)
            return not skips()

        if self.must_replay(state):
            is_whole = stream.replays and not skips()
            replay.begin(self.name, state["batches_used"] if is_whole else last["batches"])
        if state["mark"]:
            stream.jump(state["passes"], state["index"], state["mark"])
            self._jumped_to = stream.passes, stream.index
        while stream.replays and stream.passes < state["passes"]:
            if stream.passes == last["number"]:
                randomness.restore(last["start"] or {})  # Callbacks may have drawn between passes.
            if not skips():
                stream.replay(cuts.get(stream.passes, limit), seen)
            if skips() and not stream.drained:
                has_skipped = True
                stream.skim(cuts.get(stream.passes, limit))
                replay.update(0)
            if has_skipped and stream.passes + 1 == last["number"]:
                randomness.restore(last["origin"] or {})  # Unread batches would have moved them.
            stream.end_pass()
        if stream.replays and stream.passes == last["number"]:
            randomness.restore(last["start"] or {})
        stream.replay(state["index"], seen)
        randomness.restore(state["mark"]["generators"] if state["mark"] else {})
        return has_skipped

    def _take_leftover(self, saved: State | None) -> None:
        if not self._has_leftover:
            return
        stream, self._has_leftover = self._stream, False
        if self.restarts or not (leftover := _leftovers.pop(stream.data)):
            return
        self._randomness.go_on_from(leftover.randomness)
        is_same_run, blocks = leftover.folder == self._folder, leftover.blocks
        if not is_same_run and leftover.skipped_replay:
            generators = randomness.capture()  # They already stand where these batches left them.
            count = leftover.skipped_replay - sum(block.size for block in blocks)
            collections.deque(itertools.islice(stream.data, max(count, 0)), maxlen=0)
            randomness.restore(generators)
            blocks = []
        elif saved and is_same_run and 0 < saved["index"] <= leftover.place[0]:
            # Such an iterator cannot go back, and a replay would only drop more of its batches.
            stream.count_from(saved["index"])
            self._goes_on, self._noted["fingerprint"] = stream.replays, leftover.place[1]
            if self._goes_on and leftover.place != (saved["index"], saved["fingerprint"]):
                warn(
                    f"This resume is not exact: the iterator that is {self.name} has moved on "
                    "since the last save, and goes on from where it is. To start again from the "
                    "save, pass a new one."
                )
        for block in blocks:
            self._keep(Drawn(block, stream.index, []))
            stream.count_from(stream.index + block.size)

    # Helpers

    def _buffered(self) -> int:
        return sum(drawn.block.size for drawn in self._drawn) - self._offset

    def _forget_drawn(self) -> None:
        self._drawn.clear()
        self._offset, self._error = 0, None

    def _use_drawn(self, end: float) -> None:
        while self._drawn and (index := self._drawn[0].first + self._offset) < end:
            self.use(int(min(self._drawn[0].block.size - self._offset, end - index)))

    def _draw(self, count: int, seconds: float) -> None:
        """Keeps an error until the batches before it are used."""
        stream, drawn = self._stream, list[Drawn]()
        # On JAX, `predict` leaves a model without its weights if it is interrupted.
        breakable = contextlib.nullcontext if stream.uses_model else stream.reading.interruptible
        try:
            with self._in_stream(), breakable():
                if self._folder and stream.replays and stream.passes and not stream.index:
                    self._pass_start = randomness.of_source()
                stream.draw(drawn, count, seconds)
        except KeyboardInterrupt:  # A second Ctrl-C waits for no batch.
            raise
        except SourceInterrupted as error:
            drawn, self._error = [] if error.args else drawn, error
        except BaseException as error:
            error.add_note(f"Raised while reading batch {stream.index} of {self.name}.")
            self._error = error
        finally:
            for one in drawn:
                self._keep(one)

    def _keep(self, drawn: Drawn) -> None:
        if not (block := drawn.block).size:
            return
        self._drawn.append(drawn)
        self._had_batches = self._pass_had_batches = True
        self._first_rows = self._first_rows or block.spec.rows
        if not self._folder:
            return
        if not (drawn.first or self._stream.passes or self._was_read):
            self._first_fingerprints = _fingerprints(block, 0)
        is_shared = not (block.spec.stacks or any(map(backend.is_on_device, block.leaves(0))))
        if self._stream.replays and is_shared:  # The step may change it. A download can wait.
            _fingerprints(block, 0)
        expected, self._expected = self._expected, None
        if expected is not None and expected not in _candidates(block, 0):
            warn(
                f"This resume is not exact: after `load_state_dict`, {self.name} did not go on "
                "with the same batch. Its state must count the batch just drawn and hold its "
                "random generators, and `__iter__` must not rewind it."
            )

    @contextlib.contextmanager
    def _in_stream(self) -> Iterator[None]:
        """Surrounds the user's code. For a checkpoint, notes the global generators that it uses."""
        watched = set(self._randomness.shared) - self._drawn_from if self._folder else set()
        before, started = randomness.capture(watched), time.monotonic()
        try:
            with self._randomness.active(), self._stream.watching():
                yield
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._read_seconds += time.monotonic() - started
            self.length, after = self._stream.length, randomness.capture(watched)
            self._drawn_from.update(name for name in after if after[name] != before.get(name))

    def _fingerprint(self) -> int | None:
        """The model may have made the targets. The inputs still show where the source is."""
        if not (self._last_used and self._stream.replays):
            return self._noted["fingerprint"]
        return _fingerprints(*self._last_used)[self.uses_model()]

    def _check_state(self, state: Any) -> None:
        codec.check_types(state, f"{self._stream.reading.argument}.state_dict()")

    def _warn_if_state_sticks(self) -> None:
        (passes, index), stream = self._jumped_to, self._stream
        later_passes = stream.passes - passes if index and stream.drained else None
        if later_passes == 0:
            self._rest_of_jump = stream.index - index
        elif later_passes == 1 and stream.index == self._rest_of_jump > 0:
            warn(
                f"This resume is not exact: a whole pass of {self.name} gave only the "
                f"{stream.index} batches that were left of the resumed one. A state from "
                "`load_state_dict` must apply to the next `__iter__` alone."
            )


def _fingerprints(block: Block, index: int) -> list[int]:
    """Returns the checksums of one batch, and of its first leaf."""
    if ("fingerprints", index) not in block.tensors:
        leaves = leaves_of(tuple(block.leaves(index)))
        first = checksum(arrays_in(tuple(leaves[:1])))
        whole = checksum(arrays_in(tuple(leaves[1:])), first)
        block.tensors["fingerprints", index] = [whole, first]
    return block.tensors["fingerprints", index]


def _candidates(block: Block, index: int) -> list[int]:
    """Adds the fingerprint that a float64 batch has after narrowing, which a save may hold."""
    with np.errstate(over="ignore"):
        arrays = arrays_in(tuple(block.leaves(index)))
        narrowed = checksum(a.astype(floatx()) if a.dtype == np.float64 else a for a in arrays)
    return [*_fingerprints(block, index), narrowed]
