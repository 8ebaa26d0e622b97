"""The probe, which a runner puts around each training step."""

import math
from collections.abc import Callable
from typing import Any

import keras

from kerasloop.backend import backend
from kerasloop.backend.protocol import NO_READINGS, Readings
from kerasloop.updates.meter import Meter

Logs = dict[str, Any]
# To read every weight would cost a small model a tenth of its speed. NaN spreads to the biases.
_MOST_WATCHED_NUMBERS = 256


class Probe:
    """A wrapper of the step that also returns its `Readings`. It changes nothing."""

    def __init__(self, model: keras.Model, meter: Meter, record_steps: bool | str) -> None:
        self.mode = record_steps  # A trace serves only calls that have the same.
        self._model = model
        self._meter = meter
        self._watched: list[keras.Variable] = []
        self._paths: list[str] = []

    def __call__(self, step: Callable[[], Logs]) -> tuple[Logs, Readings]:
        """The values of the readings are a list of float32 scalars."""
        if not self._watched:  # The first step may build the model.
            self._watched = list(filter(_is_small, self._model.trainable_weights))
            self._paths = [weight.path for weight in self._watched]
        with backend().probing():
            squares = backend().squared_norms([weight.value for weight in self._watched])
        logs, measures = self._meter.around(step, self.mode) if self.mode else (step(), {})
        values = [*squares, *measures.values()]
        return logs, Readings(self._paths, list(measures), values)


def no_probe(step: Callable[[], Logs]) -> tuple[Logs, Readings]:
    return step(), NO_READINGS


def _is_small(weight: keras.Variable) -> bool:
    is_small = len(weight.shape) < 2 or math.prod(weight.shape) <= _MOST_WATCHED_NUMBERS
    return is_small and keras.backend.is_float_dtype(weight.dtype)
