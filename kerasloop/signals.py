"""Holding Ctrl-C and SIGTERM back until the loop is between steps."""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

_PATIENCE_SECONDS = 0.4

# What the runs in progress have replaced, oldest first, as calls that put it back.
_replaced: dict[object, Callable[[], object]] = {}


def _put_back_in_child() -> None:
    """A source's forked workers must not hold signals, or nothing could terminate them."""
    while _replaced:
        _replaced.popitem()[1]()


@functools.cache  # Such a hook cannot be removed, so it is added once.
def _look_after_forks() -> None:
    os.register_at_fork(after_in_child=_put_back_in_child)


class SourceInterrupted(BaseException):
    """Breaks into a source that keeps the loop waiting after a signal."""


class Signals:
    def __init__(self, hold_sigterm: bool, breaks_into_sources: bool) -> None:
        self._breaks_into_sources = breaks_into_sources
        self.pending: int | None = None
        self._numbers = [signal.SIGINT, signal.SIGTERM] if hold_sigterm else [signal.SIGINT]
        self._held: set[int] = set()
        # Breaking in kills a generator, so it is done only for signals that surely end the run.
        self._ending: set[int] = set()
        self._in_source = False
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            usual = {number: signal.getsignal(number) for number in self._numbers}
            self._held = {n for n in usual if usual[n] not in (signal.SIG_IGN, None)}
            fatal = signal.SIG_DFL, signal.default_int_handler
            self._ending = {n for n in usual if usual[n] in fatal and self._breaks_into_sources}
            for number in self._held:
                self._handle(number, self._hold)
            if sys.platform != "win32":
                _look_after_forks()
                self._start_watching()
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
        except Exception as error:
            if self.pending in self._ending:  # Its workers may have died of the same signal.
                raise SourceInterrupted from error
            raise
        finally:
            self._in_source = False

    def _release(self) -> None:
        self._undo.close()
        number, self.pending = self.pending, None
        if number is not None:
            try:
                signal.raise_signal(number)
            except KeyboardInterrupt as interrupt:
                raise interrupt from None

    def _handle(self, number: int, handler: Callable[[int, Any], None]) -> None:
        previous = signal.signal(number, handler)
        self._put_back_later(lambda: signal.signal(number, previous))

    def _put_back_later(self, put_back: Callable[[], object]) -> None:
        key = object()
        _replaced[key] = put_back
        self._undo.callback(_replaced.pop, key, None)  # Already gone in a forked child.
        self._undo.callback(put_back)

    def _hold(self, number: int, _frame: object) -> None:
        if self.pending is None:
            self.pending = number
        elif number == signal.SIGINT:  # A second Ctrl-C does not wait.
            self._release()

    def _break_in(self, _number: int, _frame: object) -> None:
        if self._in_source and self.pending in self._ending:
            self._in_source = False
            raise SourceInterrupted

    def _start_watching(self) -> None:
        """Listens beside the handlers, since they may not run while a source blocks.

        Python runs a handler only when the main thread wakes. A signal that lands on another
        thread, or just before the source blocks, does not wake it, but does reach the pipe.
        """
        if signal.getsignal(signal.SIGURG) is None:  # Native code's handler cannot be put back.
            return
        self._handle(signal.SIGURG, self._break_in)
        reader, writer = os.pipe()
        for end in reader, writer:
            os.set_blocking(end, False)
            self._undo.callback(os.close, end)
        released = threading.Event()
        listener = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._undo.callback(self._hear, reader, listener)
        self._put_back_later(lambda: signal.set_wakeup_fd(listener))
        watcher = threading.Thread(target=self._watch, args=[reader, listener, released])
        watcher.start()
        self._undo.callback(watcher.join)
        self._undo.callback(released.set)

    def _watch(self, reader: int, listener: int, released: threading.Event) -> None:
        """Looks again and again, since the loop may still be on its way into the source."""
        signalled = False
        while not released.wait(_PATIENCE_SECONDS):
            if signalled and self._in_source:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            signalled = not self._ending.isdisjoint([*self._hear(reader, listener), self.pending])

    def _hear(self, reader: int, listener: int) -> bytes:
        """Takes the signals that came, and passes those not ours on to any event loop."""
        heard = b""
        with contextlib.suppress(BlockingIOError):
            heard = os.read(reader, 1 << 16)
            others = bytes(n for n in heard if n not in {*self._held, signal.SIGURG})
            if others and listener != -1:
                os.write(listener, others)
        return heard
