"""The step record in a checkpoint. Its past is written once, so a long run saves no slower."""

import pathlib
import zlib

import numpy as np

from kerasloop.checkpoint.schema import RecordState
from kerasloop.checkpoint.store import write_through
from kerasloop.diagnostics.step_record import Columns
from kerasloop.utils.checks import warn

CHUNK_STEPS = 8192
_DTYPE = "<f4"


class RecordFiles:
    """The full chunks of a run's step record, each in a file beside the checkpoints."""

    def __init__(self, directory: pathlib.Path) -> None:
        self._directory = directory
        self._checksums: list[int] = []

    def save(self, columns: Columns, names: list[str]) -> RecordState:
        """Writes the chunks that are new, and returns the rest of the record."""
        steps = len(next(iter(columns.values())))
        while (start := len(self._checksums) * CHUNK_STEPS) + CHUNK_STEPS <= steps:
            content = _table(columns, start).tobytes()
            path = self._path(len(self._checksums))
            path.unlink(missing_ok=True)  # Of a save that was cut short, or damaged.
            write_through(path, content)
            self._checksums.append(zlib.crc32(content))
        rest = _table(columns, start)
        return {"keys": [*columns], "names": names, "chunks": [*self._checksums], "rest": rest}

    def load(self, state: RecordState, names: list[str]) -> Columns:
        """Takes on the present `names`. Keras numbers them anew when a notebook's cell is rerun."""
        keys, rest, self._checksums = state["keys"], state["rest"], list(state["chunks"])
        full = len(self._checksums) * CHUNK_STEPS
        table = np.pad(rest, [(0, 0), (full, 0)], constant_values=np.nan)
        lost = []
        for index, checksum in enumerate(self._checksums):
            path = self._path(index)
            content = path.read_bytes() if path.is_file() else b""
            if content and zlib.crc32(content) == checksum:
                chunk = np.frombuffer(content, _DTYPE).reshape(-1, CHUNK_STEPS)
                table[: len(chunk), index * CHUNK_STEPS :][:, :CHUNK_STEPS] = chunk
            else:
                lost.append(path)
        if lost:
            warn(
                f"`history.steps` has NaN for {len(lost) * CHUNK_STEPS} earlier steps, since files "
                f"such as '{lost[0]}' are missing or damaged. The training is not affected."
            )
        renamed = dict(zip(state["names"], names, strict=False))
        keys = ["/".join(renamed.get(part, part) for part in key.split("/", 1)) for key in keys]
        return dict(zip(keys, table, strict=True))

    def _path(self, index: int) -> pathlib.Path:
        return self._directory / f"kerasloop-steps-{index:06}.bin"


def _table(columns: Columns, start: int) -> np.ndarray:
    return np.array([column[start : start + CHUNK_STEPS] for column in columns.values()], _DTYPE)
