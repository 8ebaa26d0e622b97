"""The step record, which the user sees as `history.steps`."""

import numpy as np

from kerasloop.backend.protocol import Readings

Columns = dict[str, np.ndarray]
_GROWTH = 1.25


class StepRecord:
    """A float32 array for each key, with an entry for each step of the run. NaN fills the gaps."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        self._buffers: Columns = {}  # The columns, with room to grow.

    def put(self, first: int, steps: int, values: Columns) -> None:
        """Stores the values of so many steps, from the run's step `first`."""
        stop = first + steps
        for key in dict.fromkeys([*self._buffers, *values]):
            buffer = self._buffers.get(key, _NOTHING)
            if len(buffer) < stop:
                room = int(stop * _GROWTH) - len(buffer)
                buffer = self._buffers[key] = np.pad(buffer, (0, room), constant_values=np.nan)
            if key in values:
                buffer[first:stop] = values[key]
            self.columns[key] = buffer[:stop]


_NOTHING = np.empty(0, np.float32)


def columns_of(readings: Readings) -> Columns:
    return dict(zip(readings.keys, readings.values.T[len(readings.weights) :], strict=True))
