"""Adapters that tell the loop what one callback needs: their base, and those for Keras's own."""

import contextlib
import copy
import dataclasses
import enum
import json
import math
import os
import pathlib
import shutil
import string
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from kerasloop import _keras, backend
from kerasloop.callbacks.wrappers import Forwarder, each_optimizer, innermost
from kerasloop.diagnostics.monitor import Columns, Stopwatch
from kerasloop.utils import codec
from kerasloop.utils.checks import listed, warn
from kerasloop.utils.introspection import Values, is_overridden, plain_data
from kerasloop.utils.wrapping import attribute, patched, wrapped


class BatchHookMode(enum.Enum):
    """When a callback's batch hooks must be called."""

    NONE = "never"
    LAST_STEP = "for the last step of each block"
    DEFERRED = "for every step, once its block has run"
    IMMEDIATE = "for every step, before the next one runs"


def batch_hooks(phase: str, edge: str) -> list[str]:
    return [f"on_{phase}_batch_{edge}"] + ([f"on_batch_{edge}"] if phase == "train" else [])


@dataclasses.dataclass
class Journal:
    """One callback's record, in the checkpoint folder, of what it has written elsewhere.

    A run writes on after its last save. A resume must tell that from the work of other runs.
    """

    _path: pathlib.Path
    label: str
    is_resumed: bool

    def add(self, entry: Any) -> None:
        # Some mounts cannot append. Without a journal, a resume only tidies up less.
        with contextlib.suppress(OSError), open(self._path, "ab") as file:
            file.write(b"\n" + json.dumps([self.label, entry]).encode())

    def entries(self) -> list[Any]:
        found = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with contextlib.suppress(ValueError):  # A kill may have cut it short.
                found.append(json.loads(line))
        return [entry for label, entry in found if label == self.label]


class CallbackAdapter(Forwarder):
    """A wrapper that tells the loop when a callback needs its batch hooks, and what state it has.

    Each subclass knows what one `builtin` class does, so that its idle hooks cut no block.
    """

    def __init__(self, callback: Any, builtin: type, stopwatch: Stopwatch, validated: list) -> None:
        super().__init__(callback)
        self.builtin = builtin
        self.inner = innermost(callback)
        self.journal: Journal | None = None  # Only in a run with a checkpoint.
        self.set_names: list[str | None] = []  # Of all the validation sets.
        self.validated = validated  # The manager's list of those that were begun in this epoch.
        self._stopwatch = stopwatch

    def forward(self, hook: str, *args: Any, **kwargs: Any) -> None:
        started = time.monotonic()
        super().forward(hook, *args, **kwargs)
        self._stopwatch.charge("callbacks", time.monotonic() - started)

    def prepare(self, sets: list[Any], journal: Journal | None, cleanup: ExitStack) -> None:
        self.set_names, self.journal = sets, journal
        self.attach(cleanup)

    def hook_mode(self, phase: str) -> BatchHookMode:
        if self.acts_before_steps(phase):
            return BatchHookMode.IMMEDIATE  # Keras does not put off these either.
        if self._overrides(batch_hooks(phase, "end")):
            can_wait = getattr(self.inner, "async_safe", False)
            return BatchHookMode.DEFERRED if can_wait else BatchHookMode.IMMEDIATE
        return self.builtin_hook_mode(phase)

    def acts_before_steps(self, phase: str) -> bool:
        return self._overrides(batch_hooks(phase, "begin"))

    def builtin_hook_mode(self, phase: str) -> BatchHookMode:
        return self.training_mode() if phase == "train" else BatchHookMode.NONE

    def training_mode(self) -> BatchHookMode:
        """Returns what the built-in class needs of the training steps."""
        return BatchHookMode.NONE

    def calls_until_due(self, stride: int) -> float:
        """Returns after how many calls, each of `stride` steps, its training hooks next act."""
        return math.inf

    def attach(self, cleanup: ExitStack) -> None:
        """Prepares the callback, and puts on `cleanup` whatever undoes that."""

    def write_steps(self, first: int, columns: Columns) -> None:
        """Takes what a block has added to the step record, from the run's step `first`."""

    def before_closing(self) -> None:
        """Called after the last save, before the optimizers finalize the weights."""

    @property
    def label(self) -> str:
        """Matches the callback with its saved state."""
        name, monitor = type(self.inner).__name__, getattr(self.inner, "monitor", None)
        return f"{name}({monitor})" if isinstance(monitor, str) else name

    def builtin_state(self) -> dict[str, Any]:
        names = _keras.state_attributes(self.inner)
        return {key: attribute(self.inner, name) for key, name in names.items()}

    def restore_builtin_state(self, state: dict[str, Any]) -> None:
        names = _keras.state_attributes(self.inner)
        vars(self.inner).update({name: state[key] for key, name in names.items() if key in state})

    def custom_state(self) -> Any:
        """Refuses one that would not come back as it is."""
        state = self.inner.state_dict() if self.has_state() else None
        codec.check_types(state, f"{self.label}.state_dict()")
        return copy.deepcopy(state)

    def plain_attributes(self, callback: keras.callbacks.Callback) -> Values:
        """Leaves out those of a built-in class, of which `builtin_state` has what matters."""
        kinds = type(callback).__mro__
        known = (k for k in kinds if k is self.builtin or k.__module__.startswith("keras."))
        return plain_data(callback, next(known, keras.callbacks.Callback))

    def has_state(self) -> bool:
        return hasattr(self.inner, "state_dict") and hasattr(self.inner, "load_state_dict")

    def _overrides(self, methods: list[str]) -> bool:
        """Tells whether the callback has replaced any of these methods of its built-in class."""
        found = (getattr(getattr(self.inner, name, None), "__func__", None) for name in methods)
        return any(f is not getattr(self.builtin, n) for f, n in zip(found, methods, strict=True))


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


class LastStepAdapter(CallbackAdapter):
    """The adapter for a callback that needs only the last step of each block."""

    def training_mode(self) -> BatchHookMode:
        return BatchHookMode.LAST_STEP


class SwapEMAAdapter(CallbackAdapter):
    """The adapter for `SwapEMAWeights`. It swaps by copying, where Keras rounds the weights."""

    def attach(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(patched(self.inner, **_keras.exact_ema_swap(self.inner)))

    def before_closing(self) -> None:
        for _ in each_optimizer(self.inner):
            _keras.keep_swapped_ema(self.inner)


class MonitorAdapter(CallbackAdapter):
    """An adapter that finds which way a `monitor` is better, and acts when it is missing."""

    _warned = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._watches() and self.inner.monitor in logs:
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
        return max(owners, key=len, default=self.set_names[0]) not in self.validated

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
        extra = backend.extra_variables(self.model)
        return {key: one for key, one in extra.items() if key.startswith("buffer/")}


class ModelCheckpointAdapter(MonitorAdapter, SaveFreqAdapter):
    """The adapter for `ModelCheckpoint`, which watches its monitor only with `save_best_only`."""

    def attach(self, cleanup: ExitStack) -> None:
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

    def attach(self, cleanup: ExitStack) -> None:
        if not (journal := self.journal):
            return
        builtin_save, orbax = attribute(self.inner, _keras.ORBAX_SAVE), self.inner.checkpointer
        earlier = set(journal.entries())  # The steps that this run's earlier calls saved.

        def save(step: int, logs: Any = None) -> None:
            # A journal may be lost, so a resume takes any step that it meets for its own.
            ours = earlier | {step} if journal.is_resumed else earlier
            for later in [saved.step for saved in orbax.checkpoints if saved.step >= step]:
                if later in ours:
                    orbax.delete(later)
            if all(saved.step < step for saved in orbax.checkpoints):
                journal.add(step)
            builtin_save(step=step, logs=logs)

        cleanup.enter_context(patched(self.inner, **{_keras.ORBAX_SAVE: save}))


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields where to write. What is there takes the place of a local file once it is whole."""
    if not os.path.isfile(path):
        yield path
        return
    target = os.path.realpath(path)
    with tempfile.TemporaryDirectory(prefix=".kerasloop-", dir=os.path.dirname(target)) as folder:
        yield (new := os.path.join(folder, os.path.basename(path)))
        shutil.copymode(target, new)
        os.replace(new, target)
