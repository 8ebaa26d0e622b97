"""The progress display."""

import contextlib
import math
import shutil
import sys
import time
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from kerasloop import _keras
from kerasloop.data.convert import numbers_in
from kerasloop.diagnostics.plots import MOST_SHOWN
from kerasloop.utils.wrapping import WatchedFile

_REDRAW_SECONDS = 0.1
_LINE_SECONDS = 60  # Where no bar can be drawn, as in a file.
# The first format that fits is used. The picture of a bar needs room for metrics beside it.
_PICTURE = "{desc} {n}/{total} |{bar:12}| {remaining} left, {rate_fmt}{postfix}"
_KNOWN = [
    "{desc} {n}/{total} {remaining} left, {rate_fmt}{postfix}",
    "{desc} {n}/{total} {remaining} left{postfix}",
    "{n}/{total}{postfix}",
]
_UNKNOWN = ["{desc} step {n}, {elapsed}, {rate_fmt}{postfix}", "step {n}{postfix}"]
_NOTEBOOK_COLUMNS = 110


class _Bar(tqdm):
    """A bar without a thread."""

    monitor_interval = 0  # Its monitor is a thread that would outlive the run.


class Display:
    """All that the loop prints: one live bar or a line a minute, and one line an epoch."""

    def __init__(self, verbose: int | str) -> None:
        self._prints = verbose != 0
        self._in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        self._on_terminal = self._prints and not self._in_notebook and _is_terminal(sys.stdout)
        self._is_live = (
            verbose in (1, "auto")
            and keras.utils.is_interactive_logging_enabled()
            and (self._in_notebook or self._on_terminal)
        )
        self._tells_progress = verbose in (1, "auto") and not self._is_live
        self._done, self._told_at = 0, 0.0
        self._bar: _Bar | None = None
        self._begun: tuple[str, int | None, int, float] = ("", None, 0, 0.0)
        self._streams = contextlib.ExitStack()
        self._drawn_at = -math.inf
        self._is_drawn = False
        self._line_is_open = False  # Someone else has written half a line.

    def begin(self, label: str, total: Any, done: int = 0) -> None:
        """The bar appears at the first update, so that nothing is drawn for no work."""
        self.end()
        self._begun = label, None if total in (None, math.inf) else int(total), done, time.time()
        self._done, self._told_at = done, time.monotonic()

    def update(self, steps: int, logs: dict[str, Any] | None = None) -> None:
        if self._tells_progress:
            self._tell_progress(steps, logs or {})
        if not self._is_live:
            return
        bar = self._open_bar() if self._bar is None else self._bar
        if bar.disable:  # By `TQDM_DISABLE`.
            return
        bar.n += steps
        now = time.monotonic()
        if now - self._drawn_at >= _REDRAW_SECONDS and not self._line_is_open:
            self._drawn_at, self._is_drawn = now, True
            self._draw(bar, logs or {})

    def end(self) -> None:
        if self._bar is not None:
            self._streams.close()
            self._make_way("")
            self._bar.close()
            self._bar = None

    def epoch_line(self, label: str, steps: int, started: float, logs: dict[str, Any]) -> None:
        seconds = time.monotonic() - started
        took = f"{seconds:.1f}s" if seconds < 60 else tqdm.format_interval(seconds)
        self.end()
        columns = shutil.get_terminal_size().columns if self._on_terminal else 0
        lines = [label]
        for field in [f"{steps} step{'s' * (steps != 1)}", took, *_fields(logs)]:
            if 0 < columns <= len(f"{lines[-1]} - {field}"):  # The terminal would split a number.
                lines.append("")
            lines[-1] += f" - {field}"
        self.say("\n".join(lines))

    def say(self, message: str) -> None:
        self.end()
        if self._prints:
            _keras.print_msg(message)

    def _tell_progress(self, steps: int, logs: dict[str, Any]) -> None:
        self._done += steps
        if (now := time.monotonic()) - self._told_at >= _LINE_SECONDS:
            (label, total, _, _), self._told_at = self._begun, now
            place = f"step {self._done}" + f"/{total}" * bool(total and self._done <= total)
            self.say(" - ".join([label, place, *_fields(logs)]))

    def _make_way(self, text: str) -> None:
        if self._is_drawn and self._bar is not None:
            self._is_drawn = False
            self._bar.clear()
            self._bar.fp.flush()
        if text:
            self._line_is_open = not text.endswith("\n")

    def _open_bar(self) -> _Bar:
        label, total, done, started = self._begun
        self._bar = _Bar(
            desc=label,
            total=total,
            initial=done,
            unit="step",
            file=sys.stdout,
            leave=False,
            position=0,
            delay=math.inf,  # It is drawn here, and only here.
            dynamic_ncols=not self._in_notebook,
            ncols=_NOTEBOOK_COLUMNS if self._in_notebook else None,
        )
        self._bar.start_t = started  # The first steps were made before there was a bar.
        self._line_is_open = False
        # Or what a hook prints would land on the bar's line, and the next draw could wipe it out.
        out, err = (WatchedFile(stream, self._make_way) for stream in (sys.stdout, sys.stderr))
        self._streams.enter_context(contextlib.redirect_stdout(out))
        self._streams.enter_context(contextlib.redirect_stderr(err))
        return self._bar

    def _draw(self, bar: _Bar, logs: dict[str, Any]) -> None:
        columns = bar.format_dict["ncols"] or _NOTEBOOK_COLUMNS
        formats = [_PICTURE, *_KNOWN] if columns >= 79 else _KNOWN
        if bar.total is None or bar.n > bar.total:
            bar.total, formats = None, _UNKNOWN
        bar.postfix = ""
        for candidate in formats:
            bar.bar_format = candidate
            if (free := columns - len(str(bar))) > 0:
                break
        fields = _fields(logs)
        while fields and len(", ".join(["", *fields])) > free:  # Half a number would mislead.
            fields.pop()
        bar.postfix = ", ".join(fields)
        bar.refresh()


def _is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and stream.isatty()  # Keras asks only for `write` and `flush`.


def _fields(logs: dict[str, Any]) -> list[str]:
    """Returns the numbers as text: training's before validation's, and each loss first."""
    keys = sorted(logs, key=lambda key: (key.startswith("val_"), key != "loss"))
    found = ((key, numbers_in(logs[key])) for key in keys)
    return [f"{key}: {_text(values)}" for key, values in found if values is not None]


def _text(values: np.ndarray) -> str:
    if values.size > MOST_SHOWN:
        return f"{_number(values.mean())} (mean of {values.size})"
    text = " ".join(map(_number, values))
    return text if values.size == 1 else f"[{text}]"


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.4e}"
