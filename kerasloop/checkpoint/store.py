"""The files of checkpoints, written so that a kill at any moment leaves the last one whole.

Each file is written once, from its start to its end, and nothing is renamed. That is all that
mounted buckets allow.
"""

import contextlib
import dataclasses
import errno
import json
import os
import pathlib
import re
import zlib
from collections.abc import Iterator

import filelock

from kerasloop.checkpoint.migration import OLD_DEBRIS, VERSION, migrated
from kerasloop.utils import codec
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State

WEIGHTS, STATE, DATA, MANIFEST = "model.weights.h5", "state.json", "state.bin", "manifest.json"
_UNFINISHED = "unfinished"  # Tells a save that was cut short from one that was damaged later.
_NUMBERED = re.compile(r"kerasloop-\d{8,}")
_LOCK = "kerasloop.lock"
# How a file system says that it has no such call. 524 is Linux's own ENOTSUPP, as from NFS.
_UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}


@dataclasses.dataclass
class Saved:
    """One checkpoint, read and checked."""

    folder: pathlib.Path
    state: State
    weights: bytes  # The content of `model.weights.h5`.


class DamageError(Exception):
    """The error for a checkpoint that is not as it was written."""


class Store:
    """The numbered checkpoints in one run's folder."""

    def __init__(self, directory: pathlib.Path, keep: int) -> None:
        self.directory = directory.absolute()
        self._keep = keep
        self._encoder = codec.Encoder()
        self._useless = [self.directory / OLD_DEBRIS]  # Removed after the next save.

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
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
            yield

    def newest(self) -> Saved | None:
        faults: list[str] = []
        for folder in reversed(self._folders()):
            try:
                saved = _read(folder)
            except DamageError as error:
                self._useless.append(folder)
                if (folder / _UNFINISHED).exists() or not any(folder.iterdir()):
                    continue
                faults.append(f"'{folder}': {error}.")
            else:
                for fault in faults:
                    warn(f"Skipping a damaged checkpoint: {fault}")
                return saved
        if faults:
            raise ValueError(
                f"Every checkpoint is damaged. {' '.join(faults)} To start afresh, remove them or "
                "choose another folder."
            )
        return None

    def write(self, state: State, weights: memoryview) -> None:
        text, data = self._encoder.encode(state)
        files: dict[str, bytes | memoryview] = {WEIGHTS: weights, STATE: text, DATA: data}
        checksums = {name: zlib.crc32(content) for name, content in files.items()}
        files[MANIFEST] = json.dumps({"format": VERSION, "crc32": checksums}).encode()
        earlier = [folder for folder in self._folders() if folder not in self._useless]
        serial = max(map(_serial, self._numbered()), default=0) + 1
        folder = self.directory / f"kerasloop-{serial:08}"
        folder.mkdir()
        try:
            (folder / _UNFINISHED).write_bytes(b"")
            for name, content in files.items():
                write_through(folder / name, content)
            (folder / _UNFINISHED).unlink()
        except BaseException as error:
            error.add_note(f"Raised while saving to '{self.directory}'; earlier saves are whole.")
            with contextlib.suppress(OSError):
                _remove(folder)
            raise
        for folder in self._useless + earlier[: max(0, len(earlier) + 1 - self._keep)]:
            _remove(folder)
        self._useless = []

    def _numbered(self) -> list[pathlib.Path]:
        return [path for path in self.directory.iterdir() if _NUMBERED.fullmatch(path.name)]

    def _folders(self) -> list[pathlib.Path]:
        return sorted(filter(pathlib.Path.is_dir, self._numbered()), key=_serial)


def _serial(folder: pathlib.Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _read(folder: pathlib.Path) -> Saved:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format"]
        is_newer = version > VERSION
        names = () if is_newer else (WEIGHTS, STATE, DATA)
        files = {name: (folder / name).read_bytes() for name in names}
        changed = [name for name in names if zlib.crc32(files[name]) != manifest["crc32"][name]]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamageError(f"a file is missing or unreadable ({error!r})") from error
    if is_newer:
        raise ValueError(
            f"The checkpoint '{folder}' has format version {version}, and this kerasloop reads up "
            f"to version {VERSION}. Upgrade kerasloop."
        )
    if version not in range(1, VERSION + 1):
        raise DamageError(f"{MANIFEST} names no known format")
    if changed:
        raise DamageError(f"{changed[0]} is not as it was written")
    return Saved(folder, migrated(codec.decode(files[STATE], files[DATA]), version), files[WEIGHTS])


def write_through(path: pathlib.Path, content: bytes | memoryview) -> None:
    with open(path, "xb") as file:
        file.write(content)
        file.flush()
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


def _remove(folder: pathlib.Path) -> None:
    if folder.is_symlink() or not folder.is_dir():  # A link leads to another run's files.
        return
    for name in (MANIFEST, WEIGHTS, STATE, DATA, _UNFINISHED):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # If the user has put a file there, the folder stays.
        folder.rmdir()
