"""Holding Ctrl-C and SIGTERM back until the loop is between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

_PATIENCE_SECONDS = 0.5


class SourceInterrupted(BaseException):
    """Breaks into a source that keeps the loop waiting after a signal."""


class Signals:
    def __init__(self, hold_sigterm: bool, breaks_into_sources: bool) -> None:
        self._breaks_into_sources = breaks_into_sources
        self.pending: int | None = None
        self._numbers = [signal.SIGINT, signal.SIGTERM] if hold_sigterm else [signal.SIGINT]
        self._previous: dict[int, Any] = {}
        self._in_source = False
        self._reminder: threading.Thread | None = None
        self._released = threading.Event()
        self._reminding = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def deliver(self) -> None:
        """Gives a held signal its usual effect. If its handler returns, training goes on."""
        if self.pending is not None:
            self._release()
            self.__enter__()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            self._in_source = True
            yield
        finally:
            self._in_source = False

    def _release(self) -> None:
        if self._reminder is not None:
            reminder, self._reminder = self._reminder, None
            self._released.set()
            reminder.join()
            self._released.clear()
        while self._previous:
            signal.signal(*self._previous.popitem())
        number, self.pending = self.pending, None
        if number is not None:
            try:
                signal.raise_signal(number)
            except KeyboardInterrupt as interrupt:
                raise interrupt from None

    def _hold(self, number: int, _frame: object) -> None:
        if self._reminding:
            self._reminding = False
            if self._in_source:
                self._in_source = False
                raise SourceInterrupted
        elif self.pending is None:
            self.pending = number
            # Breaking in kills a generator, so it is done only if the run will surely end.
            ends_run = self._previous.get(number) in (signal.SIG_DFL, signal.default_int_handler)
            if ends_run and self._breaks_into_sources:
                self._reminder = threading.Thread(target=self._remind, args=[number])
                self._reminder.start()
        elif number == signal.SIGINT:  # A second Ctrl-C does not wait.
            self._release()

    def _remind(self, number: int) -> None:
        """Looks again and again, since the loop may still be on its way into the source."""
        while not self._released.wait(_PATIENCE_SECONDS):
            if self._in_source:
                self._reminding = True
                signal.pthread_kill(threading.main_thread().ident or 0, number)
