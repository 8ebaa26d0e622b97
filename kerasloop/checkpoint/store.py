"""The files of checkpoints, written so that a kill at any moment leaves the last one whole.

Each file is written once, from its start to its end, and nothing is renamed. That is all that
mounted buckets allow.
"""

import contextlib
import dataclasses
import errno
import functools
import json
import os
import pathlib
import re
import zlib
from collections.abc import Iterable, Iterator
from concurrent import futures
from typing import Any

import filelock
import numpy as np

from kerasloop.checkpoint.migration import OLD_DEBRIS, VERSION, migrated
from kerasloop.utils import codec
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State

# Each name is a path from a checkpoint's own folder.
WEIGHTS, ARRAYS, SHARED = "model.weights.h5", "weights.bin", "../kerasloop-frozen-{}.bin"
STATE, DATA, MANIFEST = "state.json", "state.bin", "manifest.json"
LARGE_BYTES = 1 << 16  # From this size, an array goes to its file and back without another copy.
_UNFINISHED = "unfinished"  # Tells a save that was cut short from one that was damaged later.
_NUMBERED = re.compile(r"kerasloop-\d{8,}")
_UNREADABLE = FileNotFoundError, json.JSONDecodeError, UnicodeError, KeyError, TypeError
_LOCK = "kerasloop.lock"
# How a file system says that it has no such call. 524 is Linux's own ENOTSUPP, as from NFS.
_UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}


@dataclasses.dataclass
class Saved:
    """One checkpoint, all of whose files have been checked."""

    folder: pathlib.Path
    step: int
    state: State


class DamageError(Exception):
    """The error for a checkpoint that is not as it was written."""


class Store:
    """The numbered checkpoints in one run's folder. One thread writes them, in their order."""

    def __init__(self, directory: pathlib.Path, keep: int = 1) -> None:
        self.directory = directory.absolute()
        self._keep = keep
        self._encoder = codec.Encoder()
        self._useless = [self.directory / OLD_DEBRIS]  # Removed after the next save.
        self._last: tuple[int, pathlib.Path] | None = None  # The newest checkpoint, with its step.
        self._checksums: dict[str, int] = {}  # Of the shared files.
        self._thread = futures.ThreadPoolExecutor(1, "kerasloop-save")
        self._writes: list[futures.Future[None]] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder, until the last write has ended."""
        self.directory.mkdir(parents=True, exist_ok=True)
        # A soft lock would outlive a killed run, and keep out its resume on another machine.
        lock = filelock.FileLock(self.directory / _LOCK, timeout=0, fallback_to_soft=False)
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(lock)
            except filelock.Timeout:
                raise RuntimeError(
                    f"Another run is using the checkpoint folder '{self.directory}'. "
                    "Give each run its own."
                ) from None
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                warn(
                    f"The checkpoint folder '{self.directory}' cannot be locked "
                    f"({error.strerror}). Make sure that no other run uses it."
                )
            held.enter_context(self._thread)
            held.callback(self.wait)
            yield

    def newest(self) -> Saved | None:
        faults: list[str] = []
        if saved := next(self.whole(faults), None):
            self._last = saved.step, saved.folder
            for fault in faults:
                warn(f"Skipping a damaged checkpoint: {fault}")
        elif faults:
            raise ValueError(
                f"Every checkpoint is damaged. {' '.join(faults)} To start afresh, remove them or "
                "choose another folder."
            )
        return saved

    def whole(self, faults: list[str]) -> Iterator[Saved]:
        """Yields the checkpoints from the newest, and adds to `faults` the damage that it meets."""
        for folder in reversed(self._folders()):
            try:
                yield self._read(folder)
            except DamageError as error:
                self._useless.append(folder)
                if any(folder.glob("*")) and not (folder / _UNFINISHED).exists():
                    faults.append(f"'{folder}': {error}.")

    def has(self, shared: str) -> bool:
        return shared in self._checksums and self._shared_path(shared).exists()

    def share(self, name: str, pieces: Iterable[Any], in_use: set[str]) -> None:
        """Starts to write a shared file. `in_use` are those that the next save will name."""

        def write() -> None:
            self._remove_shared(in_use)
            with self._undoing(self._shared_path(name).unlink):
                self._checksums[name] = write_through(self._shared_path(name), pieces)

        self._writes.append(self._thread.submit(write))

    def write(self, step: int, state: State, files: dict[str, Any], shared: set[str]) -> None:
        """Starts to write a checkpoint. The pieces of its `files` must not change."""
        text, data = self._encoder.encode(state)
        files = files | {STATE: [text], DATA: [data]}
        self._writes.append(self._thread.submit(self._write, step, files, shared))

    def has_failed(self) -> bool:
        return any(write.done() and write.exception() for write in self._writes)

    def wait(self) -> None:
        """Returns when all is written, or raises the first error."""
        futures.wait(self._writes)
        writes, self._writes = self._writes, []
        for write in writes:
            write.result()

    def _write(self, step: int, files: dict[str, Any], shared: set[str]) -> None:
        checksums, earlier = {name: self._checksums[name] for name in shared}, self._folders()
        serial = max(map(_serial, self._numbered()), default=0) + 1
        folder = self.directory / f"kerasloop-{serial:08}"
        with self._undoing(functools.partial(_remove, folder)):
            folder.mkdir()
            (folder / _UNFINISHED).write_bytes(b"")
            checksums |= {name: write_through(folder / name, one) for name, one in files.items()}
            manifest = json.dumps({"format": VERSION, "crc32": checksums})
            write_through(folder / MANIFEST, [manifest.encode()])
            (folder / _UNFINISHED).unlink()
        useless = self._useless + ([self._last[1]] if self._last and self._last[0] == step else [])
        self._useless, self._last = [], (step, folder)
        whole = [one for one in earlier if one not in useless and (one / MANIFEST).exists()]
        for one in {*useless, *earlier}.difference(whole[::-1][: self._keep - 1]):
            _remove(one)
        self._remove_shared(shared)

    def _read(self, folder: pathlib.Path) -> Saved:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            version = manifest["format"]
            if version > VERSION:
                raise ValueError(
                    f"The checkpoint '{folder}' has format version {version}, and this kerasloop "
                    f"reads up to version {VERSION}. Upgrade kerasloop."
                )
            for name, checksum in manifest["crc32"].items():
                if (self._checksums.get(name) or _checksum(folder / name)) != checksum:
                    raise DamageError(f"{name} is not as it was written")
                if name.startswith(".."):
                    self._checksums[name] = checksum
            text, data = (folder / STATE).read_bytes(), (folder / DATA).read_bytes()
        except _UNREADABLE as error:
            raise DamageError(f"a file is missing or unreadable ({error})") from error
        if version not in range(1, VERSION + 1):
            raise DamageError(f"{MANIFEST} names no known format")
        state = migrated(codec.decode(text, data), version)
        return Saved(folder, state["progress"]["step"], state)

    @contextlib.contextmanager
    def _undoing(self, undo: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"Raised while saving to '{self.directory}'; earlier saves are whole.")
            with contextlib.suppress(OSError):
                undo()
            raise

    def _remove_shared(self, in_use: set[str]) -> None:
        """Removes those that no manifest names, not even that of a copy which the user has made."""
        manifests = b"".join(path.read_bytes() for path in self.directory.glob(f"*/{MANIFEST}"))
        for path in self.directory.glob(self._shared_path(SHARED.format("[0-9a-f]" * 16)).name):
            if f"../{path.name}" not in in_use and path.name.encode() not in manifests:
                path.unlink()

    def _shared_path(self, name: str) -> pathlib.Path:
        return self.directory / name.removeprefix("../")

    def _numbered(self) -> list[pathlib.Path]:
        return [path for path in self.directory.glob("*") if _NUMBERED.fullmatch(path.name)]

    def _folders(self) -> list[pathlib.Path]:
        return sorted(filter(pathlib.Path.is_dir, self._numbered()), key=_serial)


def _serial(folder: pathlib.Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _checksum(path: pathlib.Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def write_through(path: pathlib.Path, pieces: Iterable[Any]) -> int:
    """Writes bytes and arrays to a new file, and returns its checksum."""
    checksum = 0
    with open(path, "xb") as file:
        for piece in pieces:
            data: Any = np.ravel(piece).view(np.uint8) if isinstance(piece, np.ndarray) else piece
            checksum = zlib.crc32(data, checksum)
            file.write(data)
        file.flush()
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    return checksum


def _remove(folder: pathlib.Path) -> None:
    if folder.is_symlink() or not folder.is_dir():  # A link leads to another run's files.
        return
    for name in (MANIFEST, WEIGHTS, ARRAYS, STATE, DATA, _UNFINISHED):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # If the user has put a file there, the folder stays.
        folder.rmdir()
