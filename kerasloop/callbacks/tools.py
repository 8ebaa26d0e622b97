"""Adapters for TensorBoard, W&B, MLflow and KerasTuner. None is imported before it is used."""

import contextlib
import math
import re
import time
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.callbacks.adapters import BatchHookMode, CallbackAdapter, batch_hooks
from kerasloop.callbacks.wrappers import ModelView
from kerasloop.diagnostics.monitor import Columns
from kerasloop.updates.variables import has_members, learning_rates, members, unwrapped
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import patched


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
        started, writer = time.monotonic(), _keras.board_writer(self.inner)
        if self._summaries is None or self._summaries.writer is not writer:
            self._summaries = _StepSummaries(writer)
        every = 1 if self.inner.update_freq == "epoch" else self.inner.update_freq
        self._summaries.write(first, every, columns)
        self._stopwatch.charge("callbacks", time.monotonic() - started)

    def attach(self, cleanup: contextlib.ExitStack) -> None:
        is_other = self.inner.update_freq == "epoch" or self._overrides(["on_train_batch_end"])
        self._is_plain = self.hook_mode("train") is BatchHookMode.DEFERRED and not is_other


class _StepSummaries:
    """The writer of the scalars `step_<key>`. `tf.summary.scalar` is slower than a small step."""

    def __init__(self, writer: Any) -> None:
        import tensorflow as tf

        def loop(events: Any, steps: Any) -> None:
            def write(index: Any) -> list[Any]:
                tf.summary.experimental.write_raw_pb(events[index], steps[index])
                return [index + 1]

            with writer.as_default(), tf.summary.record_if(True):
                tf.while_loop(lambda i: i < tf.size(steps), write, [0], parallel_iterations=1)

        specs = [tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64)]
        self.writer = writer
        self._write_all = tf.function(loop, input_signature=specs, autograph=False)
        self._new_summary = tf.compat.v1.Summary
        self._summaries: dict[str, Any] = {}

    def write(self, done: int, every: int, columns: Columns) -> None:
        """Writes each `every`-th of the steps after those `done`, counted from 1 as in Keras."""
        skipped = -(done + 1) % every
        rows = zip(*(column[skipped::every].tolist() for column in columns.values()), strict=True)
        # Protocol buffers that follow each other are read as one.
        events = [b"".join(map(self._serialized, columns, row)) for row in rows]
        if events:
            self._write_all(events, done + 1 + skipped + every * np.arange(len(events)))

    def _serialized(self, key: str, value: float) -> bytes:
        """Leaves out NaN, which would break the line of an update that runs now and then."""
        if key not in self._summaries:
            tensor = {"dtype": "DT_FLOAT", "float_val": [0]}
            metadata = {"plugin_data": {"plugin_name": "scalars"}}
            entry = {"tag": f"step_{key}", "tensor": tensor, "metadata": metadata}
            self._summaries[key] = self._new_summary(value=[entry])
        summary = self._summaries[key]
        summary.value[0].tensor.float_val[0] = value
        return b"" if math.isnan(value) else summary.SerializeToString()


class WandbAdapter(CallbackAdapter):
    """The adapter for `WandbMetricsLogger`, which reads one rate and counts every step."""

    _batch = -1  # The last that it was called for in this epoch.

    def training_mode(self) -> BatchHookMode:
        return BatchHookMode.DEFERRED if self.inner.logging_batch_wise else BatchHookMode.LAST_STEP

    def calls_until_due(self, stride: int) -> float:
        if not (self.inner.logging_batch_wise and _has_schedule(self.inner.model.optimizer)):
            return math.inf
        return math.ceil((-(self._batch + 1) % self.inner.log_freq + 1) / stride)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batch = -1
        self.forward("on_epoch_begin", epoch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        calls = math.ceil((batch - self._batch) / self.model.steps_per_execution)
        self._batch = batch
        self.inner.global_step += calls - 1
        if self.inner.logging_batch_wise and batch % self.inner.log_freq == 0:
            self._forward_with_rates("on_train_batch_end", batch, logs)
        else:
            self.forward("on_train_batch_end", batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._forward_with_rates("on_epoch_end", epoch, logs)

    def builtin_state(self) -> dict[str, Any]:
        inner = self.inner
        return {"batch": self._batch, "steps": inner.global_step, "logged": inner.global_batch}

    def restore_builtin_state(self, state: dict[str, Any]) -> None:
        if state:
            self._batch = state["batch"]
            self.inner.global_step, self.inner.global_batch = state["steps"], state["logged"]

    def _forward_with_rates(self, hook: str, index: int, logs: Any) -> None:
        optimizer = self.inner.model.optimizer
        if has_members(optimizer):
            with patched(self.inner, _get_lr=lambda: None):
                self.forward(hook, index, learning_rates(optimizer) | logs)
        else:
            self.forward(hook, index, logs)


class MlflowAdapter(CallbackAdapter):
    """The adapter for `MlflowCallback`, which logs no rate and asks the optimizer for the step."""

    _iterations_before: int | None = None  # The optimizer's, when the epoch began.

    def training_mode(self) -> BatchHookMode:
        if self.inner.log_every_n_steps is None:
            return BatchHookMode.NONE
        can_wait = _counts_every_step(self.inner.model)
        return BatchHookMode.DEFERRED if can_wait else BatchHookMode.IMMEDIATE

    def calls_until_due(self, stride: int) -> float:
        interval, optimizer = self.inner.log_every_n_steps, self.inner.model.optimizer
        if interval is None or not _has_schedule(optimizer):
            return math.inf
        return math.ceil((interval - int(optimizer.iterations) % interval) / stride)

    def on_train_begin(self, logs: Any = None) -> None:
        optimizer = self.inner.model.optimizer
        if not has_members(optimizer):
            self.forward("on_train_begin", logs)
            return
        configs = {one.name: one.get_config() for one in members(optimizer)}
        flat = {f"{name}_{k}": v for name, config in configs.items() for k, v in config.items()}
        with self._seeing_optimizer(get_config=lambda: flat):
            self.forward("on_train_begin", logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._iterations_before = None  # Not known yet, since a resume restores it later.
        is_custom = self._overrides(batch_hooks("train", "end"))
        self._is_deferred = self.hook_mode("train") is BatchHookMode.DEFERRED and not is_custom
        self.forward("on_epoch_begin", epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._iterations_before is None:
            self._iterations_before = int(self.inner.model.optimizer.iterations) - batch
        self.forward("on_train_batch_begin", batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        interval = self.inner.log_every_n_steps
        if not self._is_deferred:
            self.forward("on_train_batch_end", batch, self._complete(logs) if interval else logs)
        elif (step := (self._iterations_before or 0) + batch + 1) % interval == 0:
            logs = self._complete(logs)
            with self._seeing_optimizer(iterations=types.SimpleNamespace(numpy=lambda: step)):
                self.forward("on_train_batch_end", batch, logs)

    def on_test_end(self, logs: Any = None) -> None:
        prefix = f"{name}_" if (name := self.validated[-1]) else ""  # Or the sets would share keys.
        self.forward("on_test_end", _for_mlflow({prefix + k: v for k, v in logs.items()}))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.forward("on_epoch_end", epoch, self._complete(logs))

    def _complete(self, logs: dict[str, Any]) -> dict[str, Any]:
        optimizer = self.inner.model.optimizer
        # A step may drive other optimizers, and leave that of `compile` idle.
        is_used = optimizer.built or has_members(optimizer)
        return _for_mlflow((learning_rates(optimizer) if is_used else {}) | logs)

    @contextlib.contextmanager
    def _seeing_optimizer(self, **attributes: Any) -> Iterator[None]:
        model, optimizer = self.inner.model, types.SimpleNamespace(**attributes)
        self.inner.set_model(ModelView(model, optimizer=lambda: optimizer))
        try:
            yield
        finally:
            self.inner.set_model(model)


class TunerAdapter(CallbackAdapter):
    """The adapter for KerasTuner's callback, whose batch hooks most tuners leave empty."""

    def acts_before_steps(self, phase: str) -> bool:
        is_used = phase == "train" and self._tuner_has("on_batch_begin")
        return is_used or super().acts_before_steps(phase)

    def training_mode(self) -> BatchHookMode:
        return BatchHookMode.IMMEDIATE if self._tuner_has("on_batch_end") else BatchHookMode.NONE

    def _tuner_has(self, hook: str) -> bool:
        module = getattr(getattr(self.inner.tuner, hook), "__module__", "")
        return not module.startswith("keras_tuner.")


def _has_schedule(optimizer: keras.Optimizer) -> bool:
    """Such a rate is right only if it is read at its step, so a block must end there."""
    return any(not isinstance(one.learning_rate, keras.Variable) for one in members(optimizer))


def _counts_every_step(model: keras.Model) -> bool:
    """Tells whether the optimizer's `iterations` grow by exactly one at each step."""
    optimizer = model.optimizer
    may_skip = optimizer is not unwrapped(optimizer) or optimizer.gradient_accumulation_steps
    return not (may_skip or isinstance(model, ModelView) or is_overridden(model, "train_step"))


def _for_mlflow(logs: dict[str, Any]) -> dict[str, Any]:
    """MLflow drops all the logs of a call if one name has a character that it does not allow."""
    names: dict[str, str] = {}
    for key in logs:
        name = re.sub(r"[^\w./ -]", "_", key)
        if names.setdefault(name, key) != key:
            raise ValueError(
                f"MLflow would log both {names[name]!r} and {key!r} as {name!r}. Rename one."
            )
    return {name: logs[key] for name, key in names.items()}
