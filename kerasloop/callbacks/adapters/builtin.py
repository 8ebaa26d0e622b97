"""Adapters for the built-in callbacks that have batch hooks or change the weights."""

import contextlib
import math
import time
from typing import Any

from kerasloop import _keras
from kerasloop.callbacks.adapters.base import BatchHookMode, CallbackAdapter
from kerasloop.callbacks.adapters.older_keras import each_optimizer
from kerasloop.diagnostics.step_record import Columns
from kerasloop.utils.private import attribute
from kerasloop.utils.wrapping import patched


class SaveFreqAdapter(CallbackAdapter):
    """The adapter for a callback that saves by epoch, or after every so many steps."""

    def training_mode(self) -> BatchHookMode:
        attribute(self.inner, _keras.SAVE_DECISION)
        if self._overrides([_keras.SAVE_DECISION]):
            return BatchHookMode.IMMEDIATE
        return BatchHookMode.NONE if self.inner.save_freq == "epoch" else BatchHookMode.DEFERRED

    def calls_until_due(self, stride: int) -> float:
        if self.inner.save_freq == "epoch":
            return math.inf
        steps = self.inner.save_freq - _keras.steps_since_save(self.inner)
        return max(1, math.ceil(steps / stride))


class TensorBoardAdapter(CallbackAdapter):
    """The adapter for `TensorBoard`. A block ends only where it writes, times or profiles."""

    _summaries: Any = None

    def builtin_hook_mode(self, phase: str) -> BatchHookMode:
        by_step = self.inner.update_freq != "epoch"
        times_steps = by_step and self.inner.write_steps_per_second
        if phase == "train" and (times_steps or _keras.is_profiling(self.inner)):
            return BatchHookMode.IMMEDIATE
        return BatchHookMode.DEFERRED if by_step else BatchHookMode.NONE

    def calls_until_due(self, stride: int) -> float:
        every = self.inner.update_freq
        return math.inf if every == "epoch" else every - _keras.board_batches(self.inner) % every

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_off = self._skips = False
        self.forward("on_epoch_begin", epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # The hook turns summaries on or off, slowly. There is no need while they stay off.
        is_due = self.calls_until_due(1) == 1
        self._skips = self._is_plain and self._is_off and not is_due
        self._is_off = not is_due
        if self._skips:
            _keras.skip_board_batch(self.inner)
        else:
            self.forward("on_train_batch_begin", batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.inner.update_freq == "epoch":
            self.forward("on_train_batch_end", batch, logs)
        elif not self._skips:
            with self.inner.summary.record_if(not self._is_off):  # Keras 3.11 writes every step.
                self.forward("on_train_batch_end", batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Otherwise an epoch that ends off the step interval is not written.
        with self.inner.summary.record_if(True):
            self.forward("on_epoch_end", epoch, logs)

    def write_steps(self, first: int, columns: Columns) -> None:
        from kerasloop.callbacks.adapters.summaries import StepSummaries  # It imports TensorFlow.

        started, writer = time.monotonic(), _keras.board_writer(self.inner)
        if self._summaries is None or self._summaries.writer is not writer:
            self._summaries = StepSummaries(writer)
        every = 1 if self.inner.update_freq == "epoch" else self.inner.update_freq
        self._summaries.write(first, every, columns)
        self.report_seconds(time.monotonic() - started)

    def attach(self, cleanup: contextlib.ExitStack) -> None:
        is_other = self.inner.update_freq == "epoch" or self._overrides(["on_train_batch_end"])
        self._is_plain = self.hook_mode("train") is BatchHookMode.DEFERRED and not is_other


class LastStepAdapter(CallbackAdapter):
    """The adapter for a callback that needs only the last step of each block."""

    def training_mode(self) -> BatchHookMode:
        return BatchHookMode.LAST_STEP


class SwapEMAAdapter(CallbackAdapter):
    """The adapter for `SwapEMAWeights`. It swaps by copying, where Keras rounds the weights."""

    def attach(self, cleanup: contextlib.ExitStack) -> None:
        cleanup.enter_context(patched(self.inner, **_keras.exact_ema_swap(self.inner)))

    def before_closing(self) -> None:
        for _ in each_optimizer(self.inner):
            _keras.keep_swapped_ema(self.inner)
