"""What the stock callbacks need, and above all what they do not."""

import contextlib
import math
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.managed import Hearing, Managed
from kerasloop.callbacks.older_keras import each_optimizer
from kerasloop.overrides import attributes_set


class IntervalSaver(Managed):
    """Saves by epoch, or after every so many steps."""

    def stock_hearing(self, phase: str) -> Hearing:
        _keras.attribute(self.inner, _keras.SAVE_DECISION)
        if phase == "train" and self._overrides([_keras.SAVE_DECISION]):
            return Hearing.LIVE
        return (
            Hearing.LATE if phase == "train" and self.inner.save_freq != "epoch" else Hearing.NONE
        )

    def quiet_calls(self, stride: int) -> float:
        if self.inner.save_freq == "epoch":
            return math.inf
        return max(
            1, math.ceil((self.inner.save_freq - _keras.steps_since_save(self.inner)) / stride)
        )


class Backup(IntervalSaver):
    """`BackupAndRestore`, which needs a block to end only where it saves."""

    stock = keras.callbacks.BackupAndRestore


class Board(Managed):
    """`TensorBoard`, which needs a block to end only where it writes, times or profiles."""

    stock = keras.callbacks.TensorBoard

    def stock_hearing(self, phase: str) -> Hearing:
        by_step = self.inner.update_freq != "epoch"
        if phase == "train" and self._needs_every_step():
            return Hearing.LIVE
        return Hearing.LATE if by_step else Hearing.NONE

    def quiet_calls(self, stride: int) -> float:
        interval = self.inner.update_freq
        return (
            math.inf
            if interval == "epoch"
            else interval - _keras.board_batches(self.inner) % interval
        )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_off = self._skips = False
        self.forward("on_epoch_begin", epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # The hook turns summaries on or off, slowly. There is no need while they stay off.
        is_due = self.quiet_calls(1) == 1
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

    def attach(self, run: contextlib.ExitStack) -> None:
        self._is_plain = (
            self.hearing("train") is Hearing.LATE
            and self.inner.update_freq != "epoch"
            and not self._overrides(["on_train_batch_end"])
        )

    def _needs_every_step(self) -> bool:
        times_steps = self.inner.write_steps_per_second and self.inner.update_freq != "epoch"
        return times_steps or _keras.is_profiling(self.inner)


class NaNGuard(Managed):
    """The compiled loop itself halts at a loss that is not finite."""

    stock = keras.callbacks.TerminateOnNaN

    def stock_hearing(self, phase: str) -> Hearing:
        return Hearing.LAST if phase == "train" else Hearing.NONE


class Progbar(Managed):
    """`ProgbarLogger`, whose bar moves once a block."""

    stock = keras.callbacks.ProgbarLogger

    def stock_hearing(self, phase: str) -> Hearing:
        return Hearing.LAST if phase == "train" else Hearing.NONE


class EMASwapper(Managed):
    """Keras swaps by adding and subtracting, which rounds the weights at every validation."""

    stock = keras.callbacks.SwapEMAWeights

    def attach(self, run: contextlib.ExitStack) -> None:
        run.enter_context(attributes_set(self.inner, **_keras.exact_ema_swap(self.inner)))

    def before_closing(self) -> None:
        for _ in each_optimizer(self.inner):
            _keras.keep_swapped_ema(self.inner)
