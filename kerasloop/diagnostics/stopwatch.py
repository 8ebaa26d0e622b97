"""Where the wall time of a call goes."""

import collections
import contextlib
import time
from collections.abc import Iterator

COMPILING, READING, STEPS = "compiling", "reading", "steps"
CALLBACKS, VALIDATION, SAVING = "callbacks", "validation", "saving"
_LEAST_SECONDS = 10  # A shorter call gets no hint.


class Stopwatch:
    """A clock that gives each moment to exactly one part, so that the parts add up."""

    def __init__(self) -> None:
        parts = COMPILING, READING, STEPS, CALLBACKS, VALIDATION, SAVING
        self.seconds = dict.fromkeys(parts, 0.0)  # As `history.seconds`.
        self._by_callback: dict[str, float] = collections.defaultdict(float)
        self._part = STEPS
        self._lap_began = time.monotonic()

    def lap(self, part: str | None = None) -> None:
        """Gives the time since the last lap to a part. By default that is the one being timed."""
        began, self._lap_began = self._lap_began, time.monotonic()
        self.seconds[part or self._part] += self._lap_began - began

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        self.lap()
        outer, self._part = self._part, part
        try:
            yield
        finally:
            self.lap()
            self._part = outer

    def charge(self, part: str, seconds: float) -> None:
        """Takes some of the present lap for another part."""
        self.seconds[part] += seconds
        self._lap_began += seconds

    def charge_callback(self, name: str, seconds: float) -> None:
        self._by_callback[name] += seconds
        self.charge(CALLBACKS, seconds)

    def hint(self) -> str | None:
        """Returns a line on what took over half of the time, if the user can change that."""
        self.lap()
        if (total := sum(self.seconds.values())) <= _LEAST_SECONDS:
            return None
        if (share := self.seconds[READING] / total) > 0.5:
            return (
                f"{share:.0%} of these {total:.0f} s went to waiting for the training data. Try to "
                "cache it, or to load it in parallel (`workers`, `num_parallel_calls`, `prefetch`)."
            )
        for name, seconds in self._by_callback.items():
            if (share := seconds / total) > 0.5:
                return (
                    f"{share:.0%} of these {total:.0f} s went to the callback {name}. Try to have "
                    "it work less often, such as once an epoch or every few epochs."
                )
        return None
