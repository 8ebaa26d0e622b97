"""How much a resume reads again of the sources that cannot save their position."""

import math
import time
import warnings

from kerasloop.checkpoint.schema import FeedState, StepperState, WorkerState
from kerasloop.data.source import Replay
from kerasloop.loop import Loop
from kerasloop.stepper import Stepper

_QUICK_SECONDS = 10
# Reading that was hidden behind the steps, as by `prefetch`, shows only once it is done again.
_PATIENCE_SECONDS = 60


class Replayer:
    """Restores training and the validation sets, as `Checkpoint(replay=...)` asks."""

    def __init__(self, loop: Loop, mode: str, saved: WorkerState) -> None:
        self._loop = loop
        self._saved = saved
        self._sets = {
            name: (stepper, saved["validation"][name])
            for name, stepper in loop.validation.steppers.items()
            if name in saved["validation"]
        }
        self._is_finished = loop.is_finished()
        self._starts_afresh = mode == "none" and not self._is_finished
        everything = [(loop.training, saved["training"]), *self._sets.values()]
        seconds = [s["data"]["read_seconds"] for one, s in everything if one.feed.source.replays]
        self._may_skip = mode == "auto" and None not in seconds
        self._skips_at_once = self._may_skip and sum(filter(None, seconds)) >= _QUICK_SECONDS
        self._started: float | None = None  # When the first batch was read again.
        self._afresh: list[str] = []

    def rewind(self) -> None:
        """Call before the first batch of the training data is read."""
        self._rewind(self._loop.training, self._saved["training"]["data"])

    def restore_validation(self) -> None:
        for name, (stepper, state) in self._sets.items():
            self._rewind(stepper, state["data"])
            self._restore(stepper, state, self._loop.validation.pass_limit(name))

    def restore_training(self) -> bool:
        """Returns whether the data is back at its place."""
        return self._restore(self._loop.training, self._saved["training"], math.inf)

    def finish(self) -> None:
        self._loop.display.end()
        if any(self._loop.cluster.exchange(self._started is not None)):
            self._loop.time_limit.allow_for_replay()
        if self._afresh and self._loop.cluster.is_chief:
            warnings.warn(
                f'With replay="none", the data starts afresh: {", ".join(self._afresh)}.',
                stacklevel=2,
            )

    def _rewind(self, stepper: Stepper, state: FeedState) -> None:
        if self._starts_afresh and stepper.feed.must_replay(state):
            stepper.feed.start_afresh(state)
        else:
            stepper.feed.rewind_randomness(state)

    def _restore(self, stepper: Stepper, state: StepperState, pass_limit: float) -> bool:
        feed, data = stepper.feed, state["data"]
        stepper.restore(state)
        if feed.is_afresh:
            self._afresh.append(feed.source.name)
            return False
        if self._is_finished and feed.must_replay(data):
            return False
        is_exact = feed.seek(data, self._replay(feed.source.name, data, pass_limit))
        if is_exact and not self._is_finished and self._loop.cluster.is_chief:
            self._warn_if_shared(stepper)
        return True

    def _replay(self, name: str, state: FeedState, pass_limit: float) -> Replay:
        display, is_announced = self._loop.display, False
        total = state["last_pass"]["batches"] if self._skips_at_once else state["batches_used"]

        def report(batches: int) -> None:
            nonlocal is_announced
            if not is_announced:  # Only a source that has to be read again reports anything.
                is_announced = True
                self._started = time.monotonic() if self._started is None else self._started
                display.say(f"Reading {total} batches of {name} again, without training.")
                display.begin("Replaying", total)
            display.update(batches)
            self._loop.signals.deliver()

        return Replay(pass_limit, self._skips, report)

    def _skips(self) -> bool:
        waited = 0 if self._started is None else time.monotonic() - self._started
        return self._skips_at_once or (self._may_skip and waited >= _PATIENCE_SECONDS)

    def _warn_if_shared(self, stepper: Stepper) -> None:
        """No replay repeats a callback's draws, and those after the last batch leave no trace."""
        source = stepper.feed.source
        if source.is_moved_by_others() and (name := self._loop.callbacks.holder_of(source.is_in)):
            warnings.warn(
                f"This resume may not be exact: the callback {name} holds {source.name}. If it "
                "draws from it, later batches will differ from those of an unbroken run. Give the "
                "callback a source of its own.",
                stacklevel=2,
            )
