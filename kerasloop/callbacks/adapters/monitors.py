"""Adapters for the callbacks that monitor one log."""

import contextlib
import string
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.callbacks.adapters.base import CallbackAdapter
from kerasloop.callbacks.adapters.builtin import SaveFreqAdapter
from kerasloop.utils.checks import listed, warn
from kerasloop.utils.files import replacing
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.private import attribute
from kerasloop.utils.wrapping import patched, wrapped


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


class EarlyStoppingAdapter(MonitorAdapter):
    """The adapter for `EarlyStopping`, whose best weights lack the buffers of torch's modules."""

    _best_buffers: dict[str, Any] | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        before = self.inner.best_weights
        super().on_epoch_end(epoch, logs)
        if self.inner.best_weights is not before:
            self._best_buffers = {key: np.asarray(one) for key, one in self._buffers().items()}

    def on_train_end(self, logs: Any = None) -> None:
        if self._best_buffers and self.inner.restore_best_weights:
            for key, buffer in self._buffers().items():
                buffer.assign(self._best_buffers[key])
        self.forward("on_train_end", logs)

    def builtin_state(self) -> dict[str, Any]:
        vars(self.inner).setdefault("best_epoch", 0)  # A subclass may skip the hook for it.
        return super().builtin_state() | {"best_buffers": self._best_buffers}

    def restore_builtin_state(self, state: dict[str, Any]) -> None:
        super().restore_builtin_state(state)
        self._best_buffers = state.get("best_buffers")

    def _buffers(self) -> dict[str, Any]:
        extra = backend().extra_variables(self.model)
        return {key: one for key, one in extra.items() if key.startswith("buffer/")}


class ModelCheckpointAdapter(MonitorAdapter, SaveFreqAdapter):
    """The adapter for `ModelCheckpoint`, which watches its monitor only with `save_best_only`."""

    def attach(self, cleanup: contextlib.ExitStack) -> None:
        """Keras writes over the earlier file, which a kill or a full disk would then destroy."""
        method = "save_weights" if self.inner.save_weights_only else "save"

        def save_beside(save: Callable[..., Any], path: str, **options: Any) -> None:
            with replacing(path) as new:
                save(new, **options)

        def save_model(save: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            with wrapped([self.model], method, save_beside):
                save(*args, **kwargs)

        if not (is_overridden(self.model, method) or self._overrides([_keras.SAVE_MODEL])):
            cleanup.enter_context(wrapped([self.inner], _keras.SAVE_MODEL, save_model))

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
