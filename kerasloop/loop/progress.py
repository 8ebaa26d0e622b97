"""How far a run has come, and how far it may go."""

import dataclasses
import math
import time
from typing import Any

from kerasloop.utils.checks import warn


@dataclasses.dataclass
class Progress:
    """The run's counts of epochs and steps, which a checkpoint stores as they are."""

    epoch: int = 0  # The open epoch, or the next one.
    epoch_step: int = 0  # 0 between epochs.
    step: int = 0
    validating: bool = False  # The open epoch has made all its steps.
    stopped: bool = False  # By a callback.
    epoch_logs: dict[str, Any] | None = None  # Of the last finished epoch.

    def count(self, steps: int) -> None:
        self.step += steps
        self.epoch_step += steps


class TimeLimit:
    """The deadline of `max_time`, counted from when this is made."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self._asked = self._deadline = time.monotonic() + self._seconds
        self._is_owed_half = False

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def allow_for_replay(self) -> None:
        """Leaves half of the time for training, after the block that compiles the step."""
        self._is_owed_half = True

    def is_over(self) -> bool:
        """Call after each block."""
        if self._is_owed_half:
            self._is_owed_half = False
            self._deadline = max(self._deadline, time.monotonic() + self._seconds / 2)
        now = time.monotonic()
        if self._asked <= now < self._deadline:
            self._asked = math.inf
            warn(
                f"This call overruns its `max_time` of {self._seconds:g} s, to train for half of "
                "that after reading its data again. For a quicker resume, give the source "
                '`state_dict()` and `load_state_dict()`, or pass `Checkpoint(..., replay="none")`.'
            )
        return now >= self._deadline
