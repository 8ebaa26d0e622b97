"""Epochs, budgets, validation and saves."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterator

import keras

from kerasloop import _keras
from kerasloop.callbacks.batch_hooks import BatchHooks
from kerasloop.callbacks.roster import Roster
from kerasloop.checkpoint.saver import Saver
from kerasloop.engine.cluster import Cluster
from kerasloop.position import Limits, Progress, TimeLimit
from kerasloop.progress import Display
from kerasloop.signals import Signals, SourceInterrupted
from kerasloop.stepper import Stepper
from kerasloop.validation import Validation


@dataclasses.dataclass
class Loop:
    """The outer loop of one call, over its epochs."""

    model: keras.Model
    training: Stepper
    validation: Validation
    callbacks: Roster
    display: Display
    signals: Signals
    cluster: Cluster
    saver: Saver | None
    limits: Limits
    time_limit: TimeLimit
    progress: Progress
    attach_callbacks: Callable[[], None]
    _out_of_time: bool = False
    _ran_out: bool = False  # Of data, before the planned end.

    def begin_training(self, resuming: bool) -> None:
        self.attach_callbacks()
        self.model.stop_training = False
        _keras.take_restored_epoch(self.model)  # `fit` leaves it behind.
        self.callbacks.hooks.on_train_begin()
        restored_epoch = _keras.take_restored_epoch(self.model)
        if restored_epoch and not resuming:
            self.progress.epoch = restored_epoch

    def begin_epoch(self) -> None:
        self.model.reset_metrics()
        self.callbacks.hooks.on_epoch_begin(self.progress.epoch)

    def run(self) -> None:
        """Goes on after `begin_training`, or after a resume."""
        while not (self.is_finished() or self._out_of_time or self._ran_out):
            if self.training.feed.exhausted and not self.progress.epoch_step:
                self._ran_out = True
            else:
                self._run_epoch()
        if self._ran_out:
            self._warn_of_exhaustion()
        self._close()

    def is_finished(self) -> bool:
        progress, limits = self.progress, self.limits
        if progress.epoch >= limits.epochs:
            return True
        return not progress.epoch_step and (progress.stopped or progress.step >= limits.max_steps)

    def _run_epoch(self) -> None:
        started = time.monotonic()
        if not self.progress.epoch_step:  # Otherwise the resume has begun it.
            self.begin_epoch()
        if not (self.progress.validating or self._train()):
            self._save()
            self.display.say(f"Out of time, and paused at step {self.progress.step}.")
        elif self.progress.epoch_step:
            self._end_epoch(started)

    def _train(self) -> bool:
        """Runs the epoch's steps. Returns False if it pauses before their end."""
        progress, limits, training = self.progress, self.limits, self.training
        hooks, feed = self.callbacks.batch_hooks("train"), training.feed
        wraps = limits.steps_per_epoch < math.inf
        # An epoch whose pass started afresh keeps its length. Else short calls would never end it.
        is_cut = feed.is_afresh and progress.epoch_step > 0 and not wraps and feed.source.restarts
        length = (feed.source.length if is_cut else None) or limits.steps_per_epoch
        left = min(length - progress.epoch_step, limits.max_steps - progress.step)
        feed.plan(left, wraps, begun=progress.epoch_step > 0)
        self.display.begin(self._label(), self._epoch_length(left, wraps), progress.epoch_step)
        while not progress.stopped:
            if not (steps := self._advance(hooks)):
                self._ran_out = wraps and feed.exhausted
                break
            self.display.update(steps, training.logs)
            self._between_steps(self._must_stop(hooks))
            if self._out_of_time:
                if self.saver and not self.cluster.on_chief(lambda: feed.spent):
                    return False
                break
        hooks.finish(progress.epoch_step, training.logs)
        with self._saving_on_error():
            feed.end_period(ends_pass=is_cut)
        return True

    def _advance(self, hooks: BatchHooks) -> int:
        """Runs one block, and counts its steps."""
        progress = self.progress
        try:
            steps = self.training.advance(progress.epoch_step, hooks, self._room())
        except (Exception, SourceInterrupted) as error:
            made = self.training.steps_before_error
            if made is not None and (hooks.are_level or isinstance(error, SourceInterrupted)):
                progress.count(made)
                progress.stopped = bool(made and self._must_stop(hooks))
                self._save_before_raising(error)
            raise
        progress.count(steps)
        return steps

    def _must_stop(self, hooks: BatchHooks) -> bool:
        return self.model.stop_training and self.progress.epoch_step % hooks.stride == 0

    def _end_epoch(self, started: float) -> None:
        progress = self.progress
        progress.validating = True
        logs = _keras.epoch_logs(self.model, self.training.logs)
        ending = self.saver.ending_epoch() if self.saver else contextlib.nullcontext()
        with ending, self._saving_on_error():
            validation_logs, skipped = self.validation.run(progress.epoch, self._between_tests)
            logs |= validation_logs
            self.display.end()
            self.callbacks.end_epoch(progress.epoch, logs, skipped)
        shown = self.validation.without_aliases(self.callbacks.epoch_logs)
        self.display.epoch_line(
            self._label(), progress.epoch_step, time.monotonic() - started, shown
        )
        progress.epoch += 1
        progress.epoch_step, progress.validating, progress.epoch_logs = 0, False, logs
        if progress.stopped and not any(self.cluster.exchange(bool(self.model.stop_training))):
            # A hook has taken the stop back. As in `fit`, the next epoch is a new pass.
            progress.stopped, feed = False, self.training.feed
            feed.end_period(feed.source.restarts and self.limits.steps_per_epoch == math.inf)
        self._between_steps(self.model.stop_training, must_save=True)

    def _between_steps(self, stop: bool, must_save: bool = False) -> None:
        """Agrees with the other workers on what happens next, saves, and lets a signal through."""
        due = must_save or bool(self.saver and self.saver.is_due(self.progress.step))
        late = self.time_limit.is_over()
        votes = self.cluster.exchange((bool(stop), late, due, self.signals.pending or 0))
        stop, self._out_of_time, due, signal = map(max, zip(*votes, strict=True))
        self.progress.stopped |= stop
        if due or signal:
            self._save()
        if signal:
            self._deliver(signal)

    def _between_tests(self) -> bool:
        votes = self.cluster.exchange((bool(self.model.stop_evaluating), self.signals.pending or 0))
        stop, signal = map(max, zip(*votes, strict=True))
        if signal:
            self._save()
            self._deliver(signal)
        return stop

    def _deliver(self, signal: int) -> None:
        self.display.end()
        self.cluster.take_leave()
        self.signals.pending = signal
        self.signals.deliver()

    def _room(self) -> float:
        room = self.saver.room(self.progress.step) if self.saver else math.inf
        step_seconds, seconds = self.training.runner.step_seconds, self.time_limit.seconds_left()
        if step_seconds and seconds < math.inf:
            room = min(room, max(1, int(seconds / step_seconds)))
        return room

    def _save(self) -> None:
        if self.saver and self.progress.step:
            self.saver.save(self.progress)

    def _save_before_raising(self, error: BaseException) -> None:
        if self.saver:
            self.saver.save_before_raising(self.progress, error)

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SourceInterrupted) as error:
            self._save_before_raising(error)
            raise

    def _close(self) -> None:
        self.display.end()
        self.callbacks.before_closing()
        optimizer = self.model.optimizer
        if isinstance(optimizer, keras.Optimizer) and self.progress.step:
            with _keras.scope_of(self.model):
                optimizer.finalize_variable_values(self.model.trainable_weights)
        self.callbacks.hooks.on_train_end(self.progress.epoch_logs)
        self.cluster.take_leave()

    def _warn_of_exhaustion(self) -> None:
        warnings.warn(
            f"The training data ran out after {self.progress.step} steps and cannot restart, so "
            "training ends here. For more passes, pass a function that returns a new iterator.",
            stacklevel=2,
        )

    def _label(self) -> str:
        total = "" if self.limits.epochs == math.inf else f"/{self.limits.epochs}"
        return f"Epoch {self.progress.epoch + 1}{total}"

    def _epoch_length(self, left: float, wraps: bool) -> int | None:
        length = self.training.feed.source.length
        total = min(self.progress.epoch_step + left, length if length and not wraps else math.inf)
        return None if total == math.inf else int(total)
