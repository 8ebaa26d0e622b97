"""All the callbacks of one call of `fit_custom`."""

import contextlib
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.batch_hooks import BatchHooks
from kerasloop.callbacks.csv_log import CsvLog
from kerasloop.callbacks.forwarding import innermost
from kerasloop.callbacks.journal import Journal
from kerasloop.callbacks.managed import Managed
from kerasloop.callbacks.monitors import BestSaver, Monitor, OrbaxSaver
from kerasloop.callbacks.older_keras import adapted
from kerasloop.callbacks.references import referenced_by
from kerasloop.callbacks.stock import Backup, Board, EMASwapper, NaNGuard, Progbar
from kerasloop.callbacks.tools import tool_adapter
from kerasloop.checkpoint.schema import HistoryState
from kerasloop.checks import wrong
from kerasloop.updates.group import unwrapped
from kerasloop.variables import attribute_optimizers

_stock = keras.callbacks
_KNOWN = (BestSaver, OrbaxSaver, Backup, Board, CsvLog, EMASwapper, NaNGuard, Progbar)
_WRITERS = (
    _stock.CSVLogger,
    _stock.ModelCheckpoint,
    _keras.OrbaxCheckpoint,
    _stock.ProgbarLogger,
    _stock.RemoteMonitor,
    _stock.TensorBoard,
)
_RATE_SETTERS = (_stock.LearningRateScheduler, _stock.ReduceLROnPlateau)


class Roster:
    """Calls the hooks, and gathers the callbacks' state for a checkpoint."""

    def __init__(self, callbacks: Any, is_chief: bool) -> None:
        given = _flattened(callbacks)
        given = [c for c in given if is_chief or not isinstance(innermost(c), _WRITERS)]
        histories = [callback for callback in given if isinstance(callback, _stock.History)]
        self.history = histories[-1] if histories else _stock.History()
        self._managed = list(map(_managed, given if histories else [*given, self.history]))
        self.epoch_logs: dict[str, Any] = {}  # With what the callbacks added.
        note = _stock.LambdaCallback(on_epoch_end=lambda _, logs: setattr(self, "epoch_logs", logs))
        self.hooks = _stock.CallbackList([*self._managed, note])

    def has(self, kind: type | tuple[type, ...]) -> bool:
        return any(isinstance(callback.inner, kind) for callback in self._managed)

    def has_tool(self, package: str) -> bool:
        return any(c.stock.__module__.partition(".")[0] == package for c in self._managed)

    def attach(
        self,
        model: keras.Model,
        params: dict[str, Any],
        sets: list[str | None],
        run: contextlib.ExitStack,
    ) -> None:
        self._model = model
        self._warn_of_unreachable_rates(model)
        model.history = self.history
        self.hooks.set_model(model)
        self.hooks.set_params(params)
        vars(self.history).setdefault("_epochs_of", {})  # For `plot_history`, like the next.
        self.history._set_names = [name for name in sets if name]
        for callback in self._managed:
            callback.attach(run)
            if isinstance(callback, Monitor):
                callback.set_names = sets

    def batch_hooks(self, phase: str) -> BatchHooks:
        """Made for each epoch, since callbacks may rebind their hooks."""
        return BatchHooks(self._managed, phase, self._model)

    def begin_validation(self, set_name: str | None) -> None:
        for callback in self._managed:
            callback.set_name = set_name
        self.hooks.on_test_begin()

    def end_epoch(self, epoch: int, logs: dict[str, Any], skipped_sets: list[str | None]) -> None:
        for callback in self._managed:
            if isinstance(callback, Monitor):
                callback.skipped_sets = skipped_sets
        self.hooks.on_epoch_end(epoch, logs)
        for key, values in self.history.history.items():
            epochs = self.history._epochs_of.setdefault(key, [])
            epochs += [epoch] * (len(values) - len(epochs))

    def before_closing(self) -> None:
        for callback in self._managed:
            callback.before_closing()

    # Checkpoints

    def keep_journals(self, directory: pathlib.Path, resuming: bool) -> None:
        """Call before `attach`."""
        for label, callback in self._labelled():
            callback.journal, callback.resuming = Journal(directory, label), resuming

    def holder_of(self, is_wanted: Callable[[Any], bool]) -> str | None:
        """Returns the class of a callback that can reach such an object."""
        holders = (c.inner for c in self._managed if any(map(is_wanted, referenced_by(c.inner))))
        return next((type(holder).__name__ for holder in holders), None)

    def stock_state(self) -> dict[str, Any]:
        return {label: callback.stock_state() for label, callback in self._labelled()}

    def own_state(self) -> dict[str, Any]:
        return {label: callback.own_state() for label, callback in self._labelled()}

    def history_state(self) -> HistoryState:
        epochs, epochs_of = self.history.epoch, self.history._epochs_of
        return {
            "epochs": list(epochs),
            "logs": {key: list(values) for key, values in self.history.history.items()},
            "epochs_of": {key: list(some) for key, some in epochs_of.items() if some != epochs},
        }

    def restore(self, stock: dict[str, Any], own: dict[str, Any], history: HistoryState) -> None:
        for label, callback in self._labelled():
            if label in stock:
                callback.restore_stock_state(stock[label])
            callback.restore_own_state(own.get(label))
        self.history.epoch, self.history.history = history["epochs"], history["logs"]
        every_epoch = {key: list(history["epochs"]) for key in history["logs"]}
        self.history._epochs_of = every_epoch | history["epochs_of"]

    def _labelled(self) -> list[tuple[str, Managed]]:
        labels = [callback.label for callback in self._managed]
        return [
            (f"{label} {labels[:index].count(label)}", self._managed[index])
            for index, label in enumerate(labels)
        ]

    def _warn_of_unreachable_rates(self, model: keras.Model) -> None:
        if not self.has(_RATE_SETTERS):
            return
        reached = [unwrapped(model.optimizer), *getattr(model.optimizer, "optimizers", [])]
        if any(unwrapped(held) not in reached for held in attribute_optimizers(model)):
            warnings.warn(
                "A learning-rate callback cannot reach the optimizers that the model keeps as "
                "plain attributes. Pass them as `compile(optimizer={name: optimizer})`, and use "
                "`self.optimizers[name]` in the step.",
                stacklevel=2,
            )


def _flattened(callbacks: Any) -> list[keras.callbacks.Callback]:
    if callbacks is None:
        return []
    if type(callbacks) is _stock.CallbackList:
        return _flattened(callbacks.callbacks)
    if isinstance(callbacks, list | tuple):
        return [callback for item in callbacks for callback in _flattened(item)]
    if isinstance(callbacks, type) or not hasattr(callbacks, "set_model"):
        raise TypeError(wrong("callbacks", "a list of Keras callback instances", callbacks))
    return [callbacks]


def _managed(callback: keras.callbacks.Callback) -> Managed:
    if adapter := tool_adapter(callback):
        return adapter
    inner, callback = innermost(callback), adapted(callback)
    general = Monitor if _keras.is_monitor(inner) else Managed
    return next((kind for kind in _KNOWN if isinstance(inner, kind.stock)), general)(callback)
