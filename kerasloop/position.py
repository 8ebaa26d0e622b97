"""How far a run has come, and how far it may go."""

import dataclasses
import math
from typing import Any


@dataclasses.dataclass
class Progress:
    """Plain data, which a checkpoint stores as it is."""

    epoch: int = 0  # The open epoch, or the next one.
    epoch_step: int = 0  # 0 between epochs.
    step: int = 0
    validating: bool = False  # The open epoch has made all its steps.
    stopped: bool = False  # By a callback.
    epoch_logs: dict[str, Any] | None = None  # Of the last finished epoch.


@dataclasses.dataclass(frozen=True)
class Limits:
    epochs: float = math.inf
    steps_per_epoch: float = math.inf
    max_steps: float = math.inf
    deadline: float = math.inf  # On the clock of `time.monotonic`.
