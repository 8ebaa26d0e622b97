"""The callbacks of one call, and their batch hooks around a block."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks import adapters, csv_logger, tools
from kerasloop.callbacks.adapters import BatchHookMode, CallbackAdapter
from kerasloop.callbacks.wrappers import adapted, innermost
from kerasloop.diagnostics.monitor import Stopwatch
from kerasloop.updates.variables import attribute_optimizers, unwrapped
from kerasloop.utils.checks import error_message, warn
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import Values

_callbacks = keras.callbacks
_WRITERS = (
    _callbacks.CSVLogger,
    _callbacks.ModelCheckpoint,
    *[_keras.OrbaxCheckpoint] * (keras.config.backend() != "jax"),  # There it needs every worker.
    _callbacks.ProgbarLogger,
    _callbacks.RemoteMonitor,
    _callbacks.TensorBoard,
)
_RATE_SETTERS = (_callbacks.LearningRateScheduler, _callbacks.ReduceLROnPlateau)

# By package and class, so that no package need be imported.
_ADAPTERS: dict[str, type[CallbackAdapter]] = {
    "keras.BackupAndRestore": adapters.SaveFreqAdapter,
    "keras.CSVLogger": csv_logger.CSVLoggerAdapter,
    "keras.EarlyStopping": adapters.EarlyStoppingAdapter,
    "keras.ModelCheckpoint": adapters.ModelCheckpointAdapter,
    "keras.OrbaxCheckpoint": adapters.OrbaxAdapter,
    "keras.ProgbarLogger": adapters.LastStepAdapter,
    "keras.SwapEMAWeights": adapters.SwapEMAAdapter,
    "keras.TensorBoard": tools.TensorBoardAdapter,
    "keras.TerminateOnNaN": adapters.LastStepAdapter,  # A block halts by itself at such a loss.
    "keras_tuner.TunerCallback": tools.TunerAdapter,
    "mlflow.MlflowCallback": tools.MlflowAdapter,
    "wandb.WandbMetricsLogger": tools.WandbAdapter,
    "wandb.WandbModelCheckpoint": adapters.ModelCheckpointAdapter,
}


class CallbackManager:
    """The callbacks in their adapters. It calls their hooks, and gathers their state for a save."""

    def __init__(self, callbacks: Any, is_chief: bool, stopwatch: Stopwatch) -> None:
        self.given = _flattened(callbacks)
        given = [c for c in self.given if is_chief or not isinstance(innermost(c), _WRITERS)]
        histories = [callback for callback in given if isinstance(callback, _callbacks.History)]
        history = histories[-1] if histories else _callbacks.History()
        self.history = RunHistory(history, stopwatch)
        self._validated: list[str | None] = []  # The sets that were begun in this epoch.
        given += [history] * (not histories)
        wrapped = [_adapter_for(callback, stopwatch, self._validated) for callback in given]
        labels = [adapter.label for adapter in wrapped]
        numbered = (f"{label} {labels[:index].count(label)}" for index, label in enumerate(labels))
        self.adapters = dict(zip(numbered, wrapped, strict=True))
        self._epoch_logs: dict[str, Any] = {}  # With what the callbacks added.
        note = _callbacks.LambdaCallback(on_epoch_end=lambda _, logs: self._epoch_logs.update(logs))
        self.hooks = _callbacks.CallbackList([*wrapped, note])

    def has(self, kind: type | tuple[type, ...]) -> bool:
        return any(isinstance(callback.inner, kind) for callback in self.adapters.values())

    def has_mlflow(self) -> bool:
        return any(isinstance(one, tools.MlflowAdapter) for one in self.adapters.values())

    def ends_epochs(self) -> bool:
        """Tells whether any of the user's has a hook for that."""
        hooks = (getattr(one.on_epoch_end, "__func__", None) for one in self.given)
        return any(hook is not _callbacks.Callback.on_epoch_end for hook in hooks)

    def set_model(self, model: keras.Model, params: Any) -> None:
        self._model = model
        self.hooks.set_model(model)
        self.hooks.set_params(params)

    def attach(self, sets: list[Any], journal: Callable, cleanup: contextlib.ExitStack) -> None:
        """Prepares the callbacks and the history for training. `journal` makes one by its label."""
        model = self._model
        reached = [unwrapped(model.optimizer), *getattr(model.optimizer, "optimizers", [])]
        held = attribute_optimizers(model) if self.has(_RATE_SETTERS) else []
        if any(unwrapped(one) not in reached for one in held):
            warn(
                "A learning-rate callback cannot reach the optimizers that the model keeps as "
                "plain attributes. Pass them as `compile(optimizer={name: optimizer})`, and use "
                "`self.optimizers[name]` in the step."
            )
        self.history.attach(model, sets)
        for label, callback in self.adapters.items():
            callback.prepare(sets, journal(label), cleanup)

    def batch_hooks(self, phase: str) -> "BatchHooks":
        """Made for each epoch, since callbacks may rebind their hooks."""
        return BatchHooks(list(self.adapters.values()), phase, self._model)

    def begin_validation(self, set_name: str | None) -> None:
        self._validated.append(set_name)
        self.hooks.on_test_begin()

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
        """Returns the logs with what the callbacks added."""
        self._epoch_logs = {}
        with self.history.adding(epoch):
            self.hooks.on_epoch_end(epoch, logs)
        self._validated.clear()
        return self._epoch_logs

    def builtin_state(self) -> State:
        return {label: callback.builtin_state() for label, callback in self.adapters.items()}

    def load_builtin_state(self, state: State) -> None:
        for label in filter(state.__contains__, self.adapters):
            self.adapters[label].restore_builtin_state(state[label])

    def custom_state(self) -> State:
        return {label: callback.custom_state() for label, callback in self.adapters.items()}

    def load_custom_state(self, state: State) -> None:
        for label, callback in self.adapters.items():
            if state.get(label) is not None and callback.has_state():
                callback.inner.load_state_dict(state[label])

    def attribute_holders(self) -> dict[str, tuple[Any, Callable[[Any], Values]]]:
        """Returns the callbacks whose plain attributes are saved, each with what reads those."""
        return {
            label: (one.inner, one.plain_attributes)
            for label, one in self.adapters.items()
            if not (one.has_state() or isinstance(one.inner, _callbacks.History))
        }


class RunHistory:
    """Keras's `History`, with what `fit_custom` adds. As a part, it spans a run's calls."""

    def __init__(self, history: keras.callbacks.History, stopwatch: Stopwatch) -> None:
        self.result = history
        self._stopwatch = stopwatch

    def attach(self, model: keras.Model, sets: list[Any]) -> None:
        history = model.history = self.result
        history.rows, history.steps, history.seconds = [], {}, self._stopwatch.seconds
        vars(history).setdefault("_epochs_of", {})  # For `plot_history`, like the next.
        history._set_names = [name for name in sets if name]

    @contextlib.contextmanager
    def adding(self, epoch: int) -> Iterator[None]:
        """Surrounds the hooks at an epoch's end, and notes which logs they have added."""
        history, logged = self.result, {}
        lengths = {key: len(values) for key, values in history.history.items()}
        yield
        for key, values in history.history.items():
            epochs = history._epochs_of.setdefault(key, [])
            epochs += [epoch] * (len(values) - len(epochs))
            if len(values) > lengths.get(key, 0):
                logged[key] = values[-1]
        history.rows.append(_row(epoch, logged))

    def state_dict(self) -> State:
        """Leaves out an epoch at whose end a hook has failed."""
        history, epochs_of = self.result, self.result._epochs_of
        epochs = history.epoch[: len(history.rows)]
        return {
            "epochs": epochs,
            "logs": {
                key: logs[: len(epochs_of[key])]
                for key, logs in history.history.items()
                if key in epochs_of
            },
            "epochs_of": {key: list(some) for key, some in epochs_of.items() if some != epochs},
        }

    def load_state_dict(self, state: State) -> None:
        history, logged = self.result, collections.defaultdict[int, State](dict)
        history.epoch, history.history = state["epochs"], state["logs"]
        every_epoch = {key: list(history.epoch) for key in state["logs"]}
        history._epochs_of = every_epoch | state["epochs_of"]
        for key, values in state["logs"].items():
            for epoch, value in zip(history._epochs_of[key], values, strict=False):
                logged[epoch][key] = value
        history.rows = [_row(epoch, logged[epoch]) for epoch in history.epoch]


class BatchHooks:
    """The batch hooks of one epoch or validation, each called once for every `stride` steps."""

    def __init__(self, callbacks: list[CallbackAdapter], phase: str, model: keras.Model) -> None:
        self.stride = model.steps_per_execution
        self._model = model
        self._phase = phase
        modes = {callback: callback.hook_mode(phase) for callback in callbacks}
        self._all = [c for c in callbacks if modes[c] is not BatchHookMode.NONE]
        self._each = [c for c in self._all if modes[c] is not BatchHookMode.LAST_STEP]
        self.has_any, self.needs_each_step = bool(self._all), bool(self._each)
        self.is_immediate = BatchHookMode.IMMEDIATE in modes.values()
        self.halts_on_nan = any(c.builtin is keras.callbacks.TerminateOnNaN for c in self._all)
        self._early = [callback for callback in self._each if callback.acts_before_steps(phase)]
        # Whether all the callbacks have had the same calls. One that raised counts as called,
        # unless it has a `state_dict` that the error may have torn.
        self.in_sync = True

    def steps_until_due(self, step: int) -> float:
        """Returns in how many steps from `step` a callback has to see the model."""
        calls = math.inf
        if self.is_immediate or self.stop_is_asked():  # After a stop, `fit` makes one more call.
            calls = 1
        elif self._phase == "train":
            calls = min((c.calls_until_due(self.stride) for c in self._all), default=calls)
        return calls * self.stride - step % self.stride

    def stop_is_asked(self) -> bool:
        return self._model.stop_training if self._phase == "train" else self._model.stop_evaluating

    def before(self, step: int) -> None:
        if step % self.stride == 0:
            for callback in self._each:
                try:
                    getattr(callback, f"on_{self._phase}_batch_begin")(step, logs={})
                except Exception:
                    self.in_sync = self._early[:1] == [callback] and not callback.has_state()
                    raise

    def after(self, first: int, count: int, logs: Callable[[int], dict[str, Any]]) -> None:
        overrun = 0
        for offset in range(0 if self._each else count - 1, count):
            step = first + offset
            if offset:
                self.before(step)
            if (step + 1) % self.stride == 0:
                self._end(step, logs(offset), is_last=offset == count - 1)
                overrun = overrun or (count - 1 - offset) * bool(self.stop_is_asked())
        if overrun:
            warn(
                f"A callback with `async_safe = True` asked to stop, but {overrun} more steps had "
                "already run. To stop at once, drop `async_safe` or pass `max_block_steps=1`."
            )

    def finish(self, steps: int, logs: dict[str, Any]) -> None:
        """Ends the last group of steps, if it is a short one."""
        if steps % self.stride:
            self._end(steps - 1, dict(logs), is_last=True)

    def _end(self, step: int, logs: dict[str, Any], is_last: bool) -> None:
        for callback in self._all if is_last else self._each:
            try:
                getattr(callback, f"on_{self._phase}_batch_end")(step, logs=logs)
            except Exception:
                last = self._each[-1:] if is_last else self._each
                self.in_sync = last in ([], [callback]) and not callback.has_state()
                raise


def _adapter_for(callback: Any, stopwatch: Stopwatch, validated: list[Any]) -> CallbackAdapter:
    """Returns the callback in the adapter for its class, or for its nearest known base."""
    inner, callback = innermost(callback), adapted(callback)
    for cls in type(inner).__mro__:
        if adapter := _ADAPTERS.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}"):
            return adapter(callback, cls, stopwatch, validated)
    general = adapters.MonitorAdapter if _keras.is_monitor(inner) else CallbackAdapter
    return general(callback, keras.callbacks.Callback, stopwatch, validated)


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
