"""How far a block may run, and the batch hooks around it."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import keras

from kerasloop.callbacks.managed import Hearing, Managed
from kerasloop.callbacks.stock import NaNGuard


class BatchHooks:
    """Calls hooks on the loop's own thread, once for each `stride` steps."""

    def __init__(self, callbacks: list[Managed], phase: str, model: keras.Model) -> None:
        self.stride = model.steps_per_execution
        self._model = model
        self._phase = phase
        heard = [(callback, callback.hearing(phase)) for callback in callbacks]
        self._all = [callback for callback, hearing in heard if hearing is not Hearing.NONE]
        self._each = [c for c, hearing in heard if hearing in (Hearing.LATE, Hearing.LIVE)]
        self.hears_each_step = bool(self._each)
        self._is_live = any(hearing is Hearing.LIVE for _, hearing in heard)
        self.halts_on_nan = any(isinstance(callback, NaNGuard) for callback in self._all)
        self._early = [callback for callback in self._each if callback.acts_before_steps(phase)]
        # Whether the callbacks have heard of the steps that were made, and of no other. One that
        # raised counts as having heard, unless it has a state that the error may have torn.
        self.are_level = True

    def room(self, step: int) -> float:
        """Returns how many steps may run from `step` before a callback has to see the model."""
        # After a stop from an earlier hook, `fit` still makes one call.
        calls: float = 1 if self._is_live or self.stop_is_asked() else math.inf
        if self._phase == "train" and calls > 1:
            calls = min(
                (callback.quiet_calls(self.stride) for callback in self._all), default=calls
            )
        return calls * self.stride - step % self.stride

    def stop_is_asked(self) -> bool:
        return self._model.stop_training if self._phase == "train" else self._model.stop_evaluating

    def before(self, step: int) -> None:
        if step % self.stride == 0:
            for callback in self._each:
                try:
                    getattr(callback, f"on_{self._phase}_batch_begin")(step, logs={})
                except Exception:
                    self.are_level = self._early[:1] == [callback] and not callback.has_state()
                    raise
            self.are_level = not self._early

    def after(self, first: int, count: int, logs: Callable[[int], dict[str, Any]]) -> None:
        overrun = 0
        for offset in range(0 if self._each else count - 1, count):
            step = first + offset
            if offset:
                self.before(step)
            if (step + 1) % self.stride == 0:
                self._end(step, logs(offset), is_last=offset == count - 1)
                overrun = overrun or (count - 1 - offset) * bool(self.stop_is_asked())
        self.are_level = True
        if overrun:
            warnings.warn(
                f"A callback with `async_safe = True` asked to stop, but {overrun} more steps had "
                "already run. To stop at once, drop `async_safe` or pass `max_block_steps=1`.",
                stacklevel=2,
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
                unheard = self._each[-1:] if is_last else self._each
                self.are_level = unheard in ([], [callback]) and not callback.has_state()
                raise
