"""How far a block may run, and the batch hooks around it."""

import math
from collections.abc import Callable
from typing import Any

from kerasloop.callbacks.managed import Hearing, Managed
from kerasloop.callbacks.stock import NaNGuard


class BatchHooks:
    """Calls hooks on the loop's own thread, once for each `stride` steps."""

    def __init__(self, callbacks: list[Managed], phase: str, stride: int) -> None:
        self.stride = stride
        self._phase = phase
        heard = [(callback, callback.hearing(phase)) for callback in callbacks]
        self._all = [callback for callback, hearing in heard if hearing is not Hearing.NONE]
        self._each = [c for c, hearing in heard if hearing in (Hearing.LATE, Hearing.LIVE)]
        self._is_live = any(hearing is Hearing.LIVE for _, hearing in heard)
        self.halts_on_nan = any(isinstance(callback, NaNGuard) for callback in self._all)

    def room(self, step: int) -> float:
        """Returns how many steps may run from `step` before a callback has to see the model."""
        calls: float = 1 if self._is_live else math.inf
        if self._phase == "train" and not self._is_live:
            calls = min(
                (callback.quiet_calls(self.stride) for callback in self._all), default=calls
            )
        return calls * self.stride - step % self.stride

    def before(self, step: int) -> None:
        if step % self.stride == 0:
            for callback in self._each:
                getattr(callback, f"on_{self._phase}_batch_begin")(step, logs={})

    def after(self, first: int, count: int, logs: Callable[[int], dict[str, Any]]) -> None:
        for offset in range(0 if self._each else count - 1, count):
            step = first + offset
            if offset:
                self.before(step)
            if (step + 1) % self.stride == 0:
                self._end(self._all if offset == count - 1 else self._each, step, logs(offset))

    def finish(self, steps: int, logs: dict[str, Any]) -> None:
        """Ends the last group of steps, if it is a short one."""
        if steps % self.stride:
            self._end(self._all, steps - 1, dict(logs))

    def _end(self, callbacks: list[Managed], step: int, logs: dict[str, Any]) -> None:
        for callback in callbacks:
            getattr(callback, f"on_{self._phase}_batch_end")(step, logs=logs)
