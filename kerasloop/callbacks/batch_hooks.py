"""The batch hooks around a block."""

import math
from collections.abc import Callable
from typing import Any

import keras

from kerasloop.callbacks.adapters.base import BatchHookMode, CallbackAdapter
from kerasloop.utils.checks import warn


class BatchHooks:
    """The batch hooks of one epoch or validation, each called once for every `stride` steps."""

    def __init__(self, callbacks: list[CallbackAdapter], phase: str, model: keras.Model) -> None:
        self.stride = model.steps_per_execution
        self._model = model
        self._phase = phase
        modes = {callback: callback.hook_mode(phase) for callback in callbacks}
        self._all = [c for c in callbacks if modes[c] is not BatchHookMode.NONE]
        self._each = [c for c in self._all if modes[c] is not BatchHookMode.LAST_STEP]
        self.needs_each_step = bool(self._each)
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
