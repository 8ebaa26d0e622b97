"""The base class of the callback adapters, and what it is made of."""

import contextlib
import copy
import dataclasses
import enum
import json
import math
import pathlib
import time
from collections.abc import Callable
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.wrappers import Forwarder, innermost
from kerasloop.diagnostics.step_record import Columns
from kerasloop.utils import attributes
from kerasloop.utils.private import attribute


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

    def __init__(self, callback: keras.callbacks.Callback, builtin: type) -> None:
        super().__init__(callback)
        self.builtin = builtin
        self.inner = innermost(callback)
        self.journal: Journal | None = None  # Only in a run with a checkpoint.
        self.resuming = False
        self.set_names: list[str | None] = []  # Of all the validation sets.
        self.skipped_sets: list[str | None] = []  # Those not validated in this epoch.
        self.set_name: str | None = None  # Of the one that was begun last.
        self.report_seconds: Callable[[float], None] = lambda _: None  # Those of each hook.

    def forward(self, hook: str, *args: Any, **kwargs: Any) -> None:
        started = time.monotonic()
        super().forward(hook, *args, **kwargs)
        self.report_seconds(time.monotonic() - started)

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

    def attach(self, cleanup: contextlib.ExitStack) -> None:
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
        return copy.deepcopy(self.inner.state_dict()) if self.has_state() else None

    def restore_custom_state(self, state: Any) -> None:
        if state is not None and self.has_state():
            self.inner.load_state_dict(state)

    def plain_attributes(self, callback: keras.callbacks.Callback) -> attributes.Values:
        """Leaves out those of a built-in class, of which `builtin_state` has what matters."""
        kinds = type(callback).__mro__
        known = (k for k in kinds if k is self.builtin or k.__module__.startswith("keras."))
        return attributes.plain_data(callback, next(known, keras.callbacks.Callback))

    def has_state(self) -> bool:
        return hasattr(self.inner, "state_dict") and hasattr(self.inner, "load_state_dict")

    def _overrides(self, methods: list[str]) -> bool:
        """Tells whether the callback has replaced any of these methods of its built-in class."""
        found = (getattr(getattr(self.inner, name, None), "__func__", None) for name in methods)
        return any(f is not getattr(self.builtin, n) for f, n in zip(found, methods, strict=True))
