"""The outer loop, which runs the epochs and decides what happens between two blocks."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator

import keras

from kerasloop import _keras
from kerasloop.arguments import Arguments
from kerasloop.backend import backend
from kerasloop.backend.cluster import Cluster
from kerasloop.callbacks.batch_hooks import BatchHooks
from kerasloop.callbacks.manager import CallbackManager
from kerasloop.data.source import SourceInterrupted
from kerasloop.diagnostics.stopwatch import CALLBACKS, READING, SAVING, Stopwatch
from kerasloop.loop.display import Display
from kerasloop.loop.inner import InnerLoop
from kerasloop.loop.monitor import Monitor
from kerasloop.loop.progress import Progress, TimeLimit
from kerasloop.loop.saver import Saver
from kerasloop.loop.signals import Signals
from kerasloop.loop.validation import Validation
from kerasloop.mixin_state import MixinState
from kerasloop.utils.checks import warn
from kerasloop.utils.wrapping import patched


@dataclasses.dataclass
class OuterLoop:
    """The epochs of one call. Between blocks it stops, saves and validates as they fall due."""

    mixin: MixinState
    arguments: Arguments
    training: InnerLoop
    validation: Validation
    callbacks: CallbackManager
    display: Display
    signals: Signals
    cluster: Cluster
    saver: Saver | None
    time_limit: TimeLimit
    monitor: Monitor
    stopwatch: Stopwatch
    cleanup: contextlib.ExitStack

    def __post_init__(self) -> None:
        self.model = self.mixin.model
        self.progress = Progress(self.arguments.initial_epoch)
        self._out_of_time = False
        self._ran_out = False  # Of data, before the planned end.

    def begin_training(self, resuming: bool) -> None:
        history, runner = self.callbacks.history, self.training.runner
        params = self.arguments.callback_params(self.training.feed.source.length)
        with self.stopwatch.timing(CALLBACKS):
            self.callbacks.attach(self.model, params, self.validation.names, self.cleanup)
        history.engine = runner.engine
        self.cleanup.callback(lambda: setattr(history, "engine", runner.engine))
        self.cleanup.enter_context(patched(self.mixin, is_training=True))
        self.model.stop_training = False
        _keras.take_restored_epoch(self.model)  # `fit` leaves it behind.
        self.callbacks.hooks.on_train_begin()
        restored_epoch = _keras.take_restored_epoch(self.model)
        if restored_epoch and not resuming:
            self.progress.epoch = restored_epoch
        if self.saver:
            with self.stopwatch.timing(SAVING):
                self.saver.begin(self.cleanup)

    def begin_epoch(self) -> None:
        self.model.reset_metrics()
        self.callbacks.hooks.on_epoch_begin(self.progress.epoch)

    def run(self) -> None:
        """Goes on after `begin_training`, or after a resume."""
        self.monitor.begin(self.training.logs.get("loss") if self.progress.epoch_step else None)
        self.training.observe = functools.partial(self.monitor.take, progress=self.progress)
        while not (self.is_finished() or self._out_of_time or self._ran_out):
            if self.training.feed.exhausted and not self.progress.epoch_step:
                self._ran_out = True
            else:
                self._run_epoch()
        if self._ran_out:
            name = self.training.feed.source.cut_short_by or self.training.feed.source.name
            warn(
                f"{name[0].upper()}{name[1:]} ran out after {self.progress.step} steps and cannot "
                "restart, so training ends here. For more passes, pass a function that returns a "
                "new iterator."
            )
        self._close()

    def is_finished(self) -> bool:
        progress, epochs = self.progress, self.arguments.epochs
        if epochs is not None and progress.epoch >= epochs:
            return True
        return not progress.epoch_step and (progress.stopped or self.budget_left() <= 0)

    def budget_left(self) -> float:
        return (self.arguments.max_steps or math.inf) - self.progress.step

    def _run_epoch(self) -> None:
        started = time.monotonic()
        if not self.progress.epoch_step:  # Otherwise the resume has begun it.
            self.begin_epoch()
        with backend().training_mode(self.model):
            is_trained = self.progress.validating or self._train()
        if not is_trained:
            self._save()
            self.display.say(f"Out of time, and paused at step {self.progress.step}.")
        elif self.progress.epoch_step:
            self._end_epoch(started)

    def _train(self) -> bool:
        """Runs the epoch's steps. Returns False if it pauses before their end."""
        progress, training = self.progress, self.training
        hooks, feed = self.callbacks.batch_hooks("train"), training.feed
        wraps = self.arguments.steps_per_epoch is not None
        # An epoch whose pass started afresh keeps its length. Else short calls would never end it.
        is_cut = feed.is_afresh and progress.epoch_step > 0 and not wraps and feed.source.restarts
        length = (feed.source.length if is_cut else None) or self.arguments.steps_per_epoch
        left = min((length or math.inf) - progress.epoch_step, self.budget_left())
        feed.begin_epoch(left, wraps, begun=progress.epoch_step > 0)
        self.display.begin(self._label(), self._epoch_length(left, wraps), progress.epoch_step)
        while not progress.stopped:
            if not (steps := self._run_block(hooks)):
                self._ran_out = feed.exhausted and (wraps or bool(feed.source.cut_short_by))
                break
            self.display.update(steps, training.logs)
            self._between_blocks(self._must_stop(hooks))
            if self._out_of_time:
                break
        is_spent = self.budget_left() <= 0
        if self.saver and (self._out_of_time or is_spent) and not self._is_over(length, wraps):
            if not is_spent:
                return False
            # The run pauses here. What closes the epoch is for this call's caller alone.
            self.saver.save_new_steps(progress)
            self.saver = None
        hooks.finish(progress.epoch_step, training.logs)
        with self._saving_on_error(), self.stopwatch.timing(READING):
            feed.end_epoch(ends_pass=is_cut)
        return True

    def _is_over(self, length: int | None, wraps: bool) -> bool:
        """Tells whether the epoch would end here whatever the budgets."""
        if self.progress.stopped or self.progress.epoch_step == length:
            return True
        return not wraps and all(self.cluster.all_gather(self.training.feed.pass_is_over))

    def _run_block(self, hooks: BatchHooks) -> int:
        """Runs one block, and counts its steps."""
        progress = self.progress
        until_save = self.saver.steps_until_due(progress.step) if self.saver else math.inf
        seconds = self.time_limit.seconds_left()
        save = None
        if self.saver and self.cluster.size == 1:
            save = functools.partial(self.saver.save_new_steps, progress)
        try:
            steps = self.training.run_block(progress.epoch_step, hooks, until_save, seconds, save)
        except (Exception, SourceInterrupted) as error:
            made = self.training.steps_before_error
            if self.saver and made is not None and hooks.in_sync:
                progress.count(made)
                progress.stopped = bool(made and self._must_stop(hooks))
                self.saver.save_before_raising(progress, error)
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
        seconds = time.monotonic() - started
        self.display.epoch_line(self._label(), progress.epoch_step, seconds, shown)
        progress.epoch += 1
        progress.epoch_step, progress.validating, progress.epoch_logs = 0, False, logs
        if progress.stopped and not any(self.cluster.all_gather(bool(self.model.stop_training))):
            # A hook has taken the stop back. As in `fit`, the next epoch is a new pass.
            progress.stopped, feed = False, self.training.feed
            feed.end_epoch(feed.source.restarts and self.arguments.steps_per_epoch is None)
        self._between_blocks(self.model.stop_training, must_save=True)

    def _between_blocks(self, stop: bool, must_save: bool = False) -> None:
        """Agrees with the other workers on what happens next, saves, and lets a signal through."""
        due = must_save or bool(self.saver and self.saver.is_due(self.progress.step))
        late = self.time_limit.is_over()
        stop, late, due, signal = self.cluster.all_max(stop, late, due, self.signals.pending)
        self.progress.stopped, self._out_of_time = self.progress.stopped or bool(stop), bool(late)
        if due or signal:
            self._save()
        if signal:
            self._deliver(signal)

    def _between_tests(self) -> bool:
        stop, signal = self.cluster.all_max(self.model.stop_evaluating, self.signals.pending)
        if signal:
            self._save()
            self._deliver(signal)
        return stop

    def _deliver(self, signal: int) -> None:
        self.display.end()
        self.signals.deliver_to_all(signal, self.cluster)

    def _save(self) -> None:
        if self.saver and self.progress.step:
            self.saver.save(self.progress)

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SourceInterrupted) as error:
            if self.saver:
                self.saver.save_before_raising(self.progress, error)
            raise

    def _close(self) -> None:
        self.display.end()
        self.callbacks.before_closing()
        optimizer = self.model.optimizer
        if isinstance(optimizer, keras.Optimizer) and self.progress.step:
            with backend().outside_step(self.model):
                optimizer.finalize_variable_values(self.model.trainable_weights)
        self.callbacks.hooks.on_train_end(self.progress.epoch_logs)
        if hint := self.stopwatch.hint():
            self.display.say(hint)
        self.cluster.barrier()

    def _label(self) -> str:
        total = "" if self.arguments.epochs is None else f"/{self.arguments.epochs}"
        return f"Epoch {self.progress.epoch + 1}{total}"

    def _epoch_length(self, left: float, wraps: bool) -> int | None:
        length = self.training.feed.source.length
        total = min(self.progress.epoch_step + left, length if length and not wraps else math.inf)
        return None if total == math.inf else int(total)
