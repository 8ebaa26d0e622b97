"""Ctrl-C and SIGTERM during a call."""

import contextlib
import os
import signal
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

from kerasloop.data.cluster import Cluster
from kerasloop.data.source import SourceInterrupted
from kerasloop.utils.introspection import is_uninterruptible

_FATAL_HANDLERS = signal.SIG_DFL, signal.default_int_handler
_GRACE_SECONDS = 1  # After a second Ctrl-C, for the loop to stop by itself.
_STUCK_SECONDS = 10  # The same in code that should not be interrupted.
_REMINDER_SECONDS = 0.05


class Signals:
    """Handlers that hold a signal back until the loop is between blocks, and can save."""

    def __init__(self, has_checkpoint: bool, is_alone: bool) -> None:
        self.pending: int | None = None
        self._is_alone = is_alone  # Several workers can only stop together, between blocks.
        self._numbers = [signal.SIGINT] + [signal.SIGTERM] * (has_checkpoint or not is_alone)
        self._usual: dict[int, Any] = {}  # The handlers to put back.
        self._in_source = False
        self._pid = os.getpid()
        self._is_leaving = False  # A signal has raised, and the call is being unwound.
        self._is_over = False  # The call has been unwound.
        self._insisted_at: float | None = None  # When a further Ctrl-C came.
        self._reminder: threading.Thread | None = None
        self._children = _ChildErrors(lambda: self._in_source)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._usual[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        """Gives a held signal its effect, and puts the usual handlers back."""
        try:
            if self.pending and self._is_fatal() and isinstance(error, Exception):
                traceback.print_exception(error)  # The signal is about to take its place.
            self.deliver()
        finally:
            self._is_over = True
            if self._reminder:
                self._reminder.join()
            self._children.release()
            self._put_back()

    def deliver(self) -> None:
        """Gives a held signal its usual effect. If its handler returns, training goes on."""
        if (number := self.pending) is None:
            return
        self._is_leaving, self._insisted_at, self.pending = True, None, None
        handler = self._usual.get(number, signal.getsignal(number))
        if not callable(handler):
            self._put_back()
            signal.raise_signal(number)
        else:
            try:
                handler(number, None)  # An event loop would count a raised signal twice.
            except KeyboardInterrupt as interrupt:
                raise interrupt from None
        self._is_leaving = False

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
            self._children.raise_held()
            yield
            if not self._in_source:
                raise SourceInterrupted("caught")
        finally:
            self._in_source = False
            if self._usual:
                self._children.hold()

    def _handle(self, number: int, frame: types.FrameType | None) -> None:
        if os.getpid() != self._pid:  # Or nothing could terminate a forked worker.
            self._put_back()
            signal.raise_signal(number)
        elif self._is_over:
            return
        elif number == signal.SIGINT and (self.pending or self._is_leaving):
            self._insist(frame)
        else:
            self.pending = self.pending or number
            self._interrupt()

    def _insist(self, frame: types.FrameType | None) -> None:
        """Takes a further Ctrl-C, which stops a run that is stuck."""
        now = time.monotonic()
        if (since := self._insisted_at) is None:
            since = self._insisted_at = now
            if self._reminder is None:
                self._reminder = threading.Thread(target=self._remind, name="kerasloop-signal")
                self._reminder.start()
        patience = _STUCK_SECONDS if is_uninterruptible(frame) else _GRACE_SECONDS
        if now - since >= patience:
            self.pending = signal.SIGINT
            self.deliver()

    def _remind(self) -> None:
        """Repeats that Ctrl-C until it is taken. Only a real signal wakes a thread that waits."""
        while not self._is_over:
            if (since := self._insisted_at) and time.monotonic() - since >= _GRACE_SECONDS:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(_REMINDER_SECONDS)

    def _is_fatal(self) -> bool:
        return self._usual.get(self.pending or 0) in _FATAL_HANDLERS

    def _interrupt(self) -> None:
        """Breaking in ends a generator, so it is done only for a signal that ends the call."""
        if self._in_source and self._is_alone and self._is_fatal():
            self._in_source = False
            raise SourceInterrupted

    def _put_back(self) -> None:
        while self._usual:
            signal.signal(*self._usual.popitem())


class _ChildErrors:
    """A wrapper of the handler of SIGCHLD, which keeps its errors for the next read.

    A torch loader's handler raises wherever the program is when a worker dies: in a step, or in
    the save that the same signal has asked for.
    """

    def __init__(self, is_reading: Callable[[], bool]) -> None:
        self._is_reading = is_reading
        self._usual: Any = None
        self._wrapper: Any = None
        self._error: Exception | None = None

    def hold(self) -> None:
        """Call after each read, since a loader sets its handler when it starts its workers."""
        usual: Any = hasattr(signal, "SIGCHLD") and signal.getsignal(signal.SIGCHLD)
        if not callable(usual) or usual is self._wrapper:
            return

        def wrapper(*arguments: Any) -> None:
            try:
                usual(*arguments)
            except Exception as error:
                if self._wrapper is None or self._is_reading():
                    raise
                self._error = error

        self._usual, self._wrapper = usual, wrapper
        signal.signal(signal.SIGCHLD, wrapper)

    def raise_held(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def release(self) -> None:
        wrapper, self._wrapper = self._wrapper, None
        if wrapper and signal.getsignal(signal.SIGCHLD) is wrapper:
            signal.signal(signal.SIGCHLD, self._usual)
