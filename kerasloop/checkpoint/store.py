"""How checkpoints reach the disk, so that a kill at any moment leaves the last one whole."""

import contextlib
import dataclasses
import json
import os
import pathlib
import re
import sqlite3
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from kerasloop.checkpoint import codec

FORMAT = 1
WEIGHTS, STATE, DATA, MANIFEST = "model.weights.h5", "state.json", "state.bin", "manifest.json"
_WHOLE = re.compile(r"kerasloop-(\d{8,})")
_PARTIAL = "kerasloop-partial"
_LOCK = "kerasloop.lock"


@dataclasses.dataclass
class Saved:
    folder: pathlib.Path
    state: dict[str, Any]

    @property
    def weights(self) -> pathlib.Path:
        return self.folder / WEIGHTS


class Store:
    def __init__(self, directory: pathlib.Path, keep: int) -> None:
        self.directory = directory.absolute()
        self._keep = keep
        self._damaged: list[pathlib.Path] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.directory.mkdir(parents=True, exist_ok=True)
        # SQLite's lock is portable, ends with its process, and passes to no forked worker.
        with contextlib.closing(sqlite3.connect(self.directory / _LOCK, timeout=0)) as lock:
            try:
                lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                raise RuntimeError(
                    f"Another run is using the checkpoint folder '{self.directory}'. "
                    "Give each run its own."
                ) from None
            yield

    def newest(self) -> Saved | None:
        faults: list[str] = []
        for folder in reversed(self._folders()):
            if (fault := _fault(folder)) is None:
                for earlier_fault in faults:
                    warnings.warn(f"Skipping a damaged checkpoint: {earlier_fault}", stacklevel=2)
                text, data = (folder / STATE).read_bytes(), (folder / DATA).read_bytes()
                return Saved(folder, codec.decode(text, data))
            faults.append(f"'{folder}': {fault}.")
            self._damaged.append(folder)
        if faults:
            raise ValueError(
                f"Every checkpoint is damaged. {' '.join(faults)} To start afresh, remove them or "
                "choose another folder."
            )
        return None

    def write(self, state: dict[str, Any], save_weights: Callable[[pathlib.Path], None]) -> None:
        text, data = codec.encode(state)
        folders, partial = self._folders(), self.directory / _PARTIAL
        try:
            partial.mkdir(exist_ok=True)
            save_weights(partial / WEIGHTS)
            (partial / STATE).write_bytes(text)
            (partial / DATA).write_bytes(data)
            checksums = {name: _checksum(partial / name) for name in (WEIGHTS, STATE, DATA)}
            (partial / MANIFEST).write_text(json.dumps({"format": FORMAT, "crc32": checksums}))
            for name in (*checksums, MANIFEST):
                with open(partial / name, "r+b") as file:
                    os.fsync(file.fileno())
            serial = _serial(folders[-1]) + 1 if folders else 1
            partial.rename(self.directory / f"kerasloop-{serial:08}")
        except BaseException as error:
            error.add_note(f"Raised while saving to '{self.directory}'; earlier saves are whole.")
            _remove(partial)
            raise
        whole = [folder for folder in folders if folder not in self._damaged]
        for folder in self._damaged + whole[: max(0, len(whole) + 1 - self._keep)]:
            _remove(folder)
        self._damaged = []

    def _folders(self) -> list[pathlib.Path]:
        found = self.directory.glob("kerasloop-*")
        return sorted((p for p in found if _WHOLE.fullmatch(p.name) and p.is_dir()), key=_serial)


def _serial(folder: pathlib.Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _fault(folder: pathlib.Path) -> str | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if not manifest["format"] > FORMAT:
            if manifest["format"] != FORMAT:
                return f"{MANIFEST} names no known format"
            names = (WEIGHTS, STATE, DATA)
            changed = [
                name for name in names if _checksum(folder / name) != manifest["crc32"][name]
            ]
            return f"{changed[0]} is not as it was written" if changed else None
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        return f"a file is missing or unreadable ({error!r})"
    raise ValueError(
        f"The checkpoint '{folder}' has format version {manifest['format']}, and this kerasloop "
        f"reads up to version {FORMAT}. Upgrade kerasloop."
    )


def _checksum(path: pathlib.Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _remove(folder: pathlib.Path) -> None:
    for name in (MANIFEST, WEIGHTS, STATE, DATA):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # If the user has put a file there, the folder stays.
        folder.rmdir()
