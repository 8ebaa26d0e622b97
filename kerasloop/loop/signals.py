"""Ctrl-C and SIGTERM during a call."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from kerasloop.backend.cluster import Cluster
from kerasloop.data.source import SourceInterrupted

_FATAL_HANDLERS = signal.SIG_DFL, signal.default_int_handler


class Signals:
    """Handlers that hold a signal back until the loop is between blocks, and can save."""

    def __init__(self, has_checkpoint: bool, is_alone: bool) -> None:
        self.pending: int | None = None
        self._is_alone = is_alone  # Several workers can only stop together, between blocks.
        self._numbers = [signal.SIGINT] + [signal.SIGTERM] * (has_checkpoint or not is_alone)
        self._usual: dict[int, Any] = {}  # The handlers to put back.
        self._in_source = False
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._usual[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        """Puts the usual handlers back, and gives them the signal that was held."""
        while self._usual:
            signal.signal(*self._usual.popitem())
        number, self.pending = self.pending, None
        if number is None:
            return
        try:
            if callable(handler := signal.getsignal(number)):
                handler(number, None)  # An event loop would count a raised signal twice.
            else:
                signal.raise_signal(number)
        except KeyboardInterrupt as interrupt:
            raise interrupt from None

    def deliver(self) -> None:
        """Gives a held signal its usual effect. If its handler returns, training goes on."""
        if self.pending is not None:
            self.__exit__()
            self.__enter__()

    def deliver_to_all(self, number: int, cluster: Cluster) -> None:
        """Delivers a signal that any of the workers received."""
        cluster.barrier()
        self.pending = number
        self.deliver()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Surrounds the reading of a source, which may never return."""
        try:
            self._in_source = True
            self._interrupt()
            yield
            if not self._in_source:  # The source has caught it, and gone on.
                raise SourceInterrupted
        finally:
            self._in_source = False

    def _handle(self, number: int, _frame: object) -> None:
        # A second Ctrl-C does not wait. Nor does a forked worker, or nothing could terminate it.
        if os.getpid() != self._pid or (self.pending and number == signal.SIGINT):
            self.pending = number
            self.__exit__()
        else:
            self.pending = self.pending or number
            self._interrupt()

    def _interrupt(self) -> None:
        """Breaking in ends a generator, so it is done only for a signal that ends the call."""
        is_fatal = self._usual.get(self.pending or 0) in _FATAL_HANDLERS
        if is_fatal and self._in_source and self._is_alone:
            self._in_source = False
            raise SourceInterrupted
