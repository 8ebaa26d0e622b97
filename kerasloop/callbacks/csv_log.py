"""`CSVLogger` fixes its columns at the first epoch, and starts its file again at a resume."""

import contextlib
import csv
import io
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.managed import Managed
from kerasloop.overrides import attributes_set


class CsvLog(Managed):
    stock = keras.callbacks.CSVLogger

    def attach(self, run: contextlib.ExitStack) -> None:
        run.enter_context(attributes_set(self.inner, append_header=True))
        run.callback(self._close)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        keys, has_header = self.inner.keys, not self.inner.append_header
        if has_header if keys is None else not logs.keys() <= set(keys):
            self._widen(logs)
        self.forward("on_epoch_end", epoch, logs)

    def stock_state(self) -> dict[str, Any]:
        return {"text": self._text()}

    def restore_stock_state(self, state: dict[str, Any]) -> None:
        self._write(state["text"], keys=None)

    def _widen(self, logs: dict[str, Any]) -> None:
        reader = csv.DictReader(io.StringIO(self._text()), delimiter=self.inner.sep)
        if not reader.fieldnames:
            return
        keys = list(reader.fieldnames[1:])
        if logs.keys() <= set(keys):
            self.inner.keys = keys
            return
        keys = sorted({*keys, *logs})
        text = io.StringIO()
        writer = csv.DictWriter(text, [reader.fieldnames[0], *keys], "NA", delimiter=self.inner.sep)
        writer.writeheader()
        writer.writerows(reader)
        self._write(text.getvalue(), keys)

    def _text(self) -> str:
        with _keras.open_file(self.inner.filename, "rb") as file:
            return file.read().decode()

    def _write(self, text: str, keys: list[str] | None) -> None:
        self._close()
        self.inner.csv_file = _keras.open_file(self.inner.filename, "w")
        self.inner.csv_file.write(text)
        self.inner.csv_file.flush()
        vars(self.inner).update(keys=keys, writer=None, append_header=not text)

    def _close(self) -> None:
        if self.inner.csv_file is not None:
            self.inner.csv_file.close()
