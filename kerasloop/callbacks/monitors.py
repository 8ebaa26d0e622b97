"""Callbacks that watch one log: which way is better, and what to do when it is missing."""

import contextlib
import string
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.managed import Managed
from kerasloop.callbacks.stock import IntervalSaver
from kerasloop.checks import listed
from kerasloop.overrides import attributes_set
from kerasloop.variables import all_metrics


class Monitor(Managed):
    """A callback with a `monitor`, such as `EarlyStopping`."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        super().__init__(callback)
        self.set_names: list[str | None] = []
        self.skipped_sets: list[str | None] = []  # Those not validated in this epoch.
        self._warned = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.inner.monitor_op is None and self.inner.monitor in logs:
            self._set_direction()
        self.forward("on_train_batch_end", batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        monitor = self.inner.monitor
        if monitor in logs and self._watches():
            self._set_direction()
            self.forward("on_epoch_end", epoch, logs)
            return
        if self._watches() and not self._awaits_validation(monitor) and not self._warned:
            self._warned = True
            warnings.warn(
                f"{type(self.inner).__name__} monitors {monitor!r}, which is not in the logs. "
                f"They have {listed(logs, most=100)}.",
                stacklevel=2,
            )
        if not self._sits_out(logs):
            with self._without_monitor():
                self.forward("on_epoch_end", epoch, logs)

    def _watches(self) -> bool:
        return True

    def _sits_out(self, logs: dict[str, Any]) -> bool:
        return False

    def _awaits_validation(self, key: str) -> bool:
        if not (key.startswith("val_") and self.set_names):
            return False
        owners = [name for name in self.set_names if name and key.startswith(f"val_{name}_")]
        return max(owners, key=len, default=self.set_names[0]) in self.skipped_sets

    @contextlib.contextmanager
    def _without_monitor(self) -> Iterator[None]:
        """Keeps the callback from complaining again, and from looking for a direction."""
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.filterwarnings("ignore", message=".*(is not available|best model only with)")
            if self.inner.monitor_op is None:
                stack.enter_context(attributes_set(self.inner, monitor_op=keras.ops.less))
            yield

    def _set_direction(self) -> None:
        if self.inner.monitor_op is None:
            mode = self.inner.mode
            with attributes_set(self.inner, mode=self._direction() if mode == "auto" else mode):
                _keras.set_monitor_direction(self.inner)

    def _direction(self) -> str:
        """Reads the key from its end, since the names of a set and of an output come first."""
        key = "_" + self.inner.monitor
        matches = [metric for metric in all_metrics(self.model) if key.endswith(f"_{metric.name}")]
        for metric in sorted(matches, key=lambda metric: -len(metric.name)):
            if direction := _keras.metric_direction(metric):
                return direction
        return "min" if key.endswith("_loss") else "auto"


class BestSaver(Monitor, IntervalSaver):
    """`ModelCheckpoint`, which watches its monitor only with `save_best_only`."""

    stock = keras.callbacks.ModelCheckpoint

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._watches():
            super().on_train_batch_end(batch, logs)
        else:
            self.forward("on_train_batch_end", batch, logs)

    def _watches(self) -> bool:
        return self.inner.save_best_only

    def _sits_out(self, logs: dict[str, Any]) -> bool:
        """Keras would overwrite the best file, or fail to make the file's name."""
        pattern = getattr(self.inner, "filepath", "")
        keys = [key for _, key, _, _ in string.Formatter().parse(pattern) if key]
        keys += [self.inner.monitor] if self._watches() else []
        return any(key not in logs and self._awaits_validation(key) for key in keys)


class OrbaxSaver(BestSaver):
    """Orbax refuses a step that it has, and skips one before its latest. A resume meets both."""

    stock = _keras.OrbaxCheckpoint

    def attach(self, run: contextlib.ExitStack) -> None:
        if not (journal := self.journal):
            return
        stock_save, orbax = _keras.attribute(self.inner, _keras.ORBAX_SAVE), self.inner.checkpointer
        earlier = set(journal.entries())  # The steps that this run's earlier calls saved.

        def save(step: int, logs: Any = None) -> None:
            # Version 1 kept no journal, so a resume takes any step that it meets for its own.
            own = earlier | {step} if self.resuming else earlier
            for later in [saved.step for saved in orbax.checkpoints if saved.step >= step]:
                if later in own:
                    orbax.delete(later)
            if all(saved.step < step for saved in orbax.checkpoints):
                journal.add(step)
            stock_save(step=step, logs=logs)

        run.enter_context(attributes_set(self.inner, **{_keras.ORBAX_SAVE: save}))
