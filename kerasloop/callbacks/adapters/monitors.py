"""Adapters for the callbacks that monitor one log."""

import contextlib
import string
import warnings
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.adapters.base import CallbackAdapter
from kerasloop.callbacks.adapters.builtin import SaveFreqAdapter
from kerasloop.utils.checks import listed, warn
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.private import attribute
from kerasloop.utils.wrapping import patched


class MonitorAdapter(CallbackAdapter):
    """An adapter that finds which way a `monitor` is better, and acts when it is missing."""

    _warned = False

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
            warn(
                f"{type(self.inner).__name__} monitors {monitor!r}, which is not in the logs. "
                f"They have {listed(logs, most=100)}."
            )
        if self._sits_out(logs):
            return
        # A built-in hook would warn again. A custom one may have other warnings to give.
        is_muted = self._watches() and not is_overridden(self.inner, "on_epoch_end")
        with (
            warnings.catch_warnings(action="ignore") if is_muted else contextlib.nullcontext(),
            patched(self.inner, monitor_op=self.inner.monitor_op or keras.ops.less),
        ):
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

    def _set_direction(self) -> None:
        if self.inner.monitor_op is None:
            mode = self.inner.mode
            with patched(self.inner, mode=self._direction() if mode == "auto" else mode):
                _keras.set_monitor_direction(self.inner)

    def _direction(self) -> str:
        """Reads the key from its end, since the names of a set and of an output come first."""
        key = "_" + self.inner.monitor
        compiled = _keras.compiled_metrics(self.model)
        metrics = [*self.model.metrics, *(compiled.metrics if compiled else [])]
        matches = [metric for metric in metrics if key.endswith(f"_{metric.name}")]
        for metric in sorted(matches, key=lambda metric: -len(metric.name)):
            if direction := _keras.metric_direction(metric):
                return direction
        return "min" if key.endswith("_loss") else "auto"


class ModelCheckpointAdapter(MonitorAdapter, SaveFreqAdapter):
    """The adapter for `ModelCheckpoint`, which watches its monitor only with `save_best_only`."""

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


class OrbaxAdapter(ModelCheckpointAdapter):
    """The adapter for `OrbaxCheckpoint`.

    Orbax refuses a step that it has, and skips one before its latest. A resume meets both.
    """

    def attach(self, cleanup: contextlib.ExitStack) -> None:
        if not (journal := self.journal):
            return
        builtin_save, orbax = attribute(self.inner, _keras.ORBAX_SAVE), self.inner.checkpointer
        earlier = set(journal.entries())  # The steps that this run's earlier calls saved.

        def save(step: int, logs: Any = None) -> None:
            # Version 1 kept no journal, so a resume takes any step that it meets for its own.
            ours = earlier | {step} if self.resuming else earlier
            for later in [saved.step for saved in orbax.checkpoints if saved.step >= step]:
                if later in ours:
                    orbax.delete(later)
            if all(saved.step < step for saved in orbax.checkpoints):
                journal.add(step)
            builtin_save(step=step, logs=logs)

        cleanup.enter_context(patched(self.inner, **{_keras.ORBAX_SAVE: save}))
