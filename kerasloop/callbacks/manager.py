"""The callbacks of one call."""

import collections
import contextlib
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.adapters import CallbackAdapter, adapter_for
from kerasloop.callbacks.adapters.base import Journal
from kerasloop.callbacks.batch_hooks import BatchHooks
from kerasloop.callbacks.wrappers import HOOKS, innermost
from kerasloop.checkpoint.schema import Attributes, HistoryState, WorkerState
from kerasloop.diagnostics.step_record import Columns
from kerasloop.diagnostics.stopwatch import Stopwatch
from kerasloop.updates.optimizers import attribute_optimizers, unwrapped
from kerasloop.utils import attributes
from kerasloop.utils.checks import error_message, warn
from kerasloop.utils.introspection import reachable

_callbacks = keras.callbacks
_WRITERS = (
    _callbacks.CSVLogger,
    _callbacks.ModelCheckpoint,
    _keras.OrbaxCheckpoint,
    _callbacks.ProgbarLogger,
    _callbacks.RemoteMonitor,
    _callbacks.TensorBoard,
)
_RATE_SETTERS = (_callbacks.LearningRateScheduler, _callbacks.ReduceLROnPlateau)


class CallbackManager:
    """The callbacks in their adapters. It calls their hooks, and gathers their state for a save."""

    def __init__(self, callbacks: Any, is_chief: bool, stopwatch: Stopwatch) -> None:
        self.given = _flattened(callbacks)
        given = [c for c in self.given if is_chief or not isinstance(innermost(c), _WRITERS)]
        histories = [callback for callback in given if isinstance(callback, _callbacks.History)]
        self.history = histories[-1] if histories else _callbacks.History()
        self._adapters = list(map(adapter_for, given if histories else [*given, self.history]))
        for label, callback in self._labelled():
            name = label.removesuffix(" 0")
            callback.report_seconds = functools.partial(stopwatch.charge_callback, name)
        self._stopwatch = stopwatch
        self._changes: dict[str, attributes.Changes] = {}  # By label.
        self.epoch_logs: dict[str, Any] = {}  # With what the callbacks added.
        note = _callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: setattr(self, "epoch_logs", logs)
        )
        self.hooks = _callbacks.CallbackList([*self._adapters, note])

    def has(self, kind: type | tuple[type, ...]) -> bool:
        return any(isinstance(callback.inner, kind) for callback in self._adapters)

    def has_tool(self, package: str) -> bool:
        return any(c.builtin.__module__.partition(".")[0] == package for c in self._adapters)

    def monitors(self) -> list[str]:
        found = (getattr(innermost(callback), "monitor", None) for callback in self.given)
        return [monitor for monitor in found if isinstance(monitor, str)]

    def set_model(self, model: keras.Model, params: Any) -> None:
        self._model = model
        self.hooks.set_model(model)
        self.hooks.set_params(params)

    def attach(
        self, model: keras.Model, params: Any, sets: list[str | None], cleanup: contextlib.ExitStack
    ) -> None:
        """Prepares the callbacks and the history for training."""
        self._warn_of_unreachable_rates(model)
        model.history = self.history
        self.set_model(model, params)
        self.history.rows, self.history.steps = [], {}
        self.history.seconds = self._stopwatch.seconds
        vars(self.history).setdefault("_epochs_of", {})  # For `plot_history`, like the next.
        self.history._set_names = [name for name in sets if name]
        for callback in self._adapters:
            callback.set_names = sets
            callback.attach(cleanup)

    def batch_hooks(self, phase: str) -> BatchHooks:
        """Made for each epoch, since callbacks may rebind their hooks."""
        return BatchHooks(self._adapters, phase, self._model)

    def begin_validation(self, set_name: str | None) -> None:
        for callback in self._adapters:
            callback.set_name = set_name
        self.hooks.on_test_begin()

    def end_epoch(self, epoch: int, logs: dict[str, Any], skipped_sets: list[str | None]) -> None:
        for callback in self._adapters:
            callback.skipped_sets = skipped_sets
        lengths = {key: len(values) for key, values in self.history.history.items()}
        self.hooks.on_epoch_end(epoch, logs)
        logged = {}
        for key, values in self.history.history.items():
            epochs = self.history._epochs_of.setdefault(key, [])
            epochs += [epoch] * (len(values) - len(epochs))
            if len(values) > lengths.get(key, 0):
                logged[key] = values[-1]
        self.history.rows.append(_row(epoch, logged))

    def write_steps(self, first: int, columns: Columns) -> None:
        for callback in self._adapters:
            callback.write_steps(first, columns)

    def before_closing(self) -> None:
        for callback in self._adapters:
            callback.before_closing()

    # Checkpoints

    def keep_journals(self, directory: pathlib.Path, resuming: bool) -> None:
        """Call before `attach`."""
        for label, callback in self._labelled():
            callback.journal = Journal(directory / "kerasloop.journal", label)
            callback.resuming = resuming

    def watch_attributes(self, folder: pathlib.Path, cleanup: contextlib.ExitStack) -> None:
        """Call after `on_train_begin`, which a resume calls too."""
        for label, callback in self._labelled():
            if not (callback.has_state() or isinstance(callback.inner, _callbacks.History)):
                self._changes[label] = attributes.Changes(
                    callback.inner, callback.plain_attributes, folder
                )
                cleanup.callback(self._changes[label].close)

    def state_readers(self) -> dict[str, Callable[[], Any]]:
        return {label.removesuffix(" 0"): one.custom_state for label, one in self._labelled()}

    def attribute_state(self) -> dict[str, Attributes]:
        return {label: changes.state() for label, changes in self._changes.items()}

    def holder_of(self, is_wanted: Callable[[Any], bool]) -> str | None:
        """Returns the class of a callback that can reach such an object."""
        for callback in (adapter.inner for adapter in self._adapters):
            hooks = [getattr(callback, hook, None) for hook in HOOKS]
            if any(map(is_wanted, reachable([*vars(callback).values(), *hooks]))):
                return type(callback).__name__
        return None

    def builtin_state(self) -> dict[str, Any]:
        return {label: callback.builtin_state() for label, callback in self._labelled()}

    def custom_state(self) -> dict[str, Any]:
        return {label: callback.custom_state() for label, callback in self._labelled()}

    def history_state(self) -> HistoryState:
        epochs, epochs_of = self.history.epoch, self.history._epochs_of
        return {
            "epochs": list(epochs),
            "logs": {key: list(values) for key, values in self.history.history.items()},
            "epochs_of": {key: list(some) for key, some in epochs_of.items() if some != epochs},
        }

    def restore(self, worker: WorkerState, history: HistoryState) -> None:
        for label, callback in self._labelled():
            if label in worker["stock_callbacks"]:
                callback.restore_builtin_state(worker["stock_callbacks"][label])
            callback.restore_custom_state(worker["own_callbacks"].get(label))
            if label in self._changes and label in worker["callback_attributes"]:
                self._changes[label].restore(worker["callback_attributes"][label])
        self.history.epoch, self.history.history = history["epochs"], history["logs"]
        every_epoch = {key: list(history["epochs"]) for key in history["logs"]}
        self.history._epochs_of = every_epoch | history["epochs_of"]
        logged: dict[int, dict[str, Any]] = collections.defaultdict(dict)
        for key, values in history["logs"].items():
            for epoch, value in zip(self.history._epochs_of[key], values, strict=False):
                logged[epoch][key] = value
        self.history.rows = [_row(epoch, logged[epoch]) for epoch in history["epochs"]]

    def _labelled(self) -> list[tuple[str, CallbackAdapter]]:
        labels = [callback.label for callback in self._adapters]
        return [
            (f"{label} {labels[:index].count(label)}", self._adapters[index])
            for index, label in enumerate(labels)
        ]

    def _warn_of_unreachable_rates(self, model: keras.Model) -> None:
        if not self.has(_RATE_SETTERS):
            return
        reached = [unwrapped(model.optimizer), *getattr(model.optimizer, "optimizers", [])]
        if any(unwrapped(held) not in reached for held in attribute_optimizers(model)):
            warn(
                "A learning-rate callback cannot reach the optimizers that the model keeps as "
                "plain attributes. Pass them as `compile(optimizer={name: optimizer})`, and use "
                "`self.optimizers[name]` in the step."
            )


def _row(epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
    """Returns an entry of `history.rows`. It has no tensors, which pandas cannot show."""
    is_tensor, to_numpy = keras.ops.is_tensor, keras.ops.convert_to_numpy
    plain = {key: to_numpy(log)[()] if is_tensor(log) else log for key, log in logs.items()}
    return {"epoch": epoch} | {key: log for key, log in plain.items() if key != "epoch"}


def _flattened(callbacks: Any) -> list[keras.callbacks.Callback]:
    if callbacks is None:
        return []
    if type(callbacks) is _callbacks.CallbackList:
        return _flattened(callbacks.callbacks)
    if isinstance(callbacks, list | tuple):
        return [callback for item in callbacks for callback in _flattened(item)]
    if isinstance(callbacks, type) or not hasattr(callbacks, "set_model"):
        raise TypeError(error_message("callbacks", "a list of Keras callback instances", callbacks))
    return [callbacks]
