"""A callback as the loop sees it: how often it must hear of steps, and what a checkpoint keeps."""

import contextlib
import copy
import enum
import math
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.forwarding import Forwarder, innermost
from kerasloop.callbacks.journal import Journal


class Hearing(enum.Enum):
    """How often a callback's batch hooks must be called."""

    NONE = "has no use for batch hooks"
    LAST = "wants the last step of each block"
    LATE = "wants every step, but can wait for the end of the block"
    LIVE = "must see the model at every step"


def batch_hooks(phase: str, edge: str) -> list[str]:
    return [f"on_{phase}_batch_{edge}"] + ([f"on_batch_{edge}"] if phase == "train" else [])


class Managed(Forwarder):
    """Subclasses know what particular stock callbacks do."""

    stock: type = keras.callbacks.Callback

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        super().__init__(callback)
        self.inner = innermost(callback)
        self.journal: Journal | None = None  # Only in a run with a checkpoint.
        self.resuming = False
        self.set_name: str | None = None  # Of the validation set that was begun last.

    def hearing(self, phase: str) -> Hearing:
        if self.acts_before_steps(phase):
            return Hearing.LIVE  # Keras does not put off these either.
        if self._overrides(batch_hooks(phase, "end")):
            return Hearing.LATE if getattr(self.inner, "async_safe", False) else Hearing.LIVE
        return self.stock_hearing(phase)

    def acts_before_steps(self, phase: str) -> bool:
        return self._overrides(batch_hooks(phase, "begin"))

    def stock_hearing(self, phase: str) -> Hearing:
        return Hearing.NONE

    def quiet_calls(self, stride: int) -> float:
        """Returns after how many calls, each of `stride` steps, its training hooks next act."""
        return math.inf

    def attach(self, run: contextlib.ExitStack) -> None:
        """Prepares the callback, and puts on `run` whatever undoes that."""

    def before_closing(self) -> None:
        """Called after the last save, before the optimizers finalize the weights."""

    @property
    def label(self) -> str:
        """Matches the callback with its saved state."""
        name, monitor = type(self.inner).__name__, getattr(self.inner, "monitor", None)
        return f"{name}({monitor})" if isinstance(monitor, str) else name

    def stock_state(self) -> dict[str, Any]:
        if isinstance(self.inner, keras.callbacks.EarlyStopping):
            vars(self.inner).setdefault("best_epoch", 0)  # A subclass may skip the hook for it.
        names = _keras.state_attributes(self.inner)
        return {key: _keras.attribute(self.inner, name) for key, name in names.items()}

    def restore_stock_state(self, state: dict[str, Any]) -> None:
        names = _keras.state_attributes(self.inner)
        vars(self.inner).update({name: state[key] for key, name in names.items() if key in state})

    def own_state(self) -> Any:
        return copy.deepcopy(self.inner.state_dict()) if self.has_state() else None

    def restore_own_state(self, state: Any) -> None:
        if state is not None and self.has_state():
            self.inner.load_state_dict(state)

    def has_state(self) -> bool:
        return hasattr(self.inner, "state_dict") and hasattr(self.inner, "load_state_dict")

    def _overrides(self, methods: list[str]) -> bool:
        """Tells whether the callback has replaced any of these methods of its stock class."""
        found = (getattr(getattr(self.inner, name, None), "__func__", None) for name in methods)
        return any(f is not getattr(self.stock, n) for f, n in zip(found, methods, strict=True))
