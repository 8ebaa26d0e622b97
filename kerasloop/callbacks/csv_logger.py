"""The adapter for `CSVLogger`, which alone would fix its columns and restart its file."""

import collections
import contextlib
import csv
import json
import os
from typing import Any

from kerasloop import _keras
from kerasloop.callbacks.adapters import CallbackAdapter, replacing
from kerasloop.utils.wrapping import WatchedFile, patched

_MISSING = "NA"


def as_row(columns: list[str], line: list[str]) -> str:
    """Returns a line in a form that stays the same when the file gains columns."""
    cells = zip(columns, line, strict=False)
    return json.dumps({name: cell for name, cell in cells if cell != _MISSING}, sort_keys=True)


class CSVLoggerAdapter(CallbackAdapter):
    """An adapter that adds columns as logs appear, and at a resume restores this run's rows."""

    def attach(self, cleanup: contextlib.ExitStack) -> None:
        self._columns: list[str] = []
        self._rows: list[str] = []  # Those that this run wrote, if it has a checkpoint.
        cleanup.enter_context(patched(self.inner, append_header=True))
        cleanup.callback(self._close)

    def on_train_begin(self, logs: Any = None) -> None:
        is_resumed = self.journal is not None and self.journal.is_resumed
        appends = self.inner.append or is_resumed
        if appends and os.path.isfile(self.inner.filename):
            self._end_last_line(is_resumed)
        with patched(self.inner, append=appends):
            self.forward("on_train_begin", logs)
        self._watch_file()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        keys, has_header = self.inner.keys, not self.inner.append_header
        if has_header if keys is None else not logs.keys() <= set(keys):
            self._widen(logs)
        self.forward("on_epoch_end", epoch, logs)

    def builtin_state(self) -> dict[str, Any]:
        return {"columns": self._columns, "rows": list(self._rows)}

    def restore_builtin_state(self, state: dict[str, Any]) -> None:
        self._columns, self._rows = state["columns"], state["rows"]
        columns, lines = self._read()
        rows = [as_row(columns, line) for line in lines]
        found, saved = collections.Counter(rows), collections.Counter(self._rows)
        if not (self.inner.append or found & saved):  # As in Keras, the file starts afresh.
            self._write(self._columns, [], self._rows, [])
            return
        surplus = (found - saved) & collections.Counter(self._unsaved_rows(rows, state))
        if surplus or saved - found:
            for row in surplus.elements():
                del lines[index := rows.index(row)], rows[index]
            missing = list((saved - found).elements())
            self._write(columns or self._columns, lines, missing, self._columns[1:])

    def _unsaved_rows(self, rows: list[str], state: dict[str, Any]) -> list[str]:
        """Returns those that this run wrote after the checkpoint was saved."""
        written: list[tuple[int, str]] = []
        for number, row in self.journal.entries() if self.journal else []:
            while written and written[-1][0] >= number:  # An earlier resume went back to here.
                written.pop()
            written.append((number, row))
        if written or "without_journal" not in state:
            return [row for number, row in written if number >= len(self._rows)]
        # A run without a journal was saved after each row, so one at most came later.
        later = rows[len(self._rows) :]
        return later if len(later) == 1 or not self.inner.append else []

    def _end_last_line(self, is_resumed: bool) -> None:
        """A run begins by ending it. So at a resume, a line without an end is one that was torn."""
        with open(self.inner.filename, "rb+") as file:
            text = file.read()
            if (end := text.rfind(b"\n") + 1) == len(text):
                return
            if is_resumed:
                file.truncate(end)
            else:
                file.write(b"\r\n".removeprefix(text[-1:]))

    def _watch_file(self) -> None:
        if self.journal and self.inner.csv_file is not None:
            self.inner.csv_file = WatchedFile(self.inner.csv_file, self._note)

    def _note(self, text: str) -> None:
        if self.journal and self.inner.writer:
            self._columns = list(self.inner.writer.fieldnames)
            line = next(csv.reader([text], delimiter=self.inner.sep), [])
            if line and line != self._columns:
                self._rows.append(as_row(self._columns, line))
                self.journal.add([len(self._rows) - 1, self._rows[-1]])

    def _widen(self, logs: dict[str, Any]) -> None:
        columns, lines = self._read()
        if logs.keys() <= set(columns):
            self.inner.keys = columns[1:]
        elif columns:
            self.inner.keys = self._write(columns, lines, [], list(logs))[1:]

    def _read(self) -> tuple[list[str], list[list[str]]]:
        """Reads in the locale's encoding, since Keras writes in it."""
        with _keras.open_file(self.inner.filename, "r") as file:
            lines = list(filter(None, csv.reader(file, delimiter=self.inner.sep)))
        return (lines[0], lines[1:]) if lines else ([], [])

    def _write(
        self, columns: list[str], lines: list[list[str]], new_rows: list[str], new_keys: list[str]
    ) -> list[str]:
        """Writes the file again, with more rows and columns. Returns its columns."""
        wider = columns
        if not set(new_keys) <= set(columns):
            wider = [*(columns[:1] or ["epoch"]), *sorted({*columns[1:], *new_keys})]
        cells = [dict(zip(columns, line, strict=False)) for line in lines]
        cells += map(json.loads, new_rows)
        # Plain `fit` appends lines that are longer than the header.
        beyond = [line[len(columns) :] for line in lines] + [[]] * len(new_rows)
        self._close()
        with replacing(self.inner.filename) as path, _keras.open_file(path, "w") as file:
            writer = csv.writer(file, delimiter=self.inner.sep)
            writer.writerows([wider] if wider else [])
            for row, rest in zip(cells, beyond, strict=True):
                writer.writerow([row.get(name, _MISSING) for name in wider] + rest)
        self.inner.csv_file = _keras.open_file(self.inner.filename, "a")
        self._watch_file()
        vars(self.inner).update(keys=None, writer=None, append_header=not wider)
        return wider

    def _close(self) -> None:
        if self.inner.csv_file is not None:
            self.inner.csv_file.close()
