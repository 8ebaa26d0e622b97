"""What a callback has written outside the checkpoint, noted as it happens.

A run writes on after its last save. A resume must tell that from the work of other runs.
"""

import contextlib
import dataclasses
import json
import pathlib
from typing import Any


@dataclasses.dataclass
class Journal:
    """One callback's lines in a file of the checkpoint folder."""

    directory: pathlib.Path
    label: str

    def add(self, entry: Any) -> None:
        # Some mounts cannot append. Without a journal, a resume only tidies up less.
        with contextlib.suppress(OSError), open(self._path, "ab") as file:
            file.write(b"\n" + json.dumps([self.label, entry]).encode())

    def entries(self) -> list[Any]:
        found = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with contextlib.suppress(ValueError):  # A kill may have cut it short.
                found.append(json.loads(line))
        return [entry for label, entry in found if label == self.label]

    @property
    def _path(self) -> pathlib.Path:
        return self.directory / "kerasloop.journal"
