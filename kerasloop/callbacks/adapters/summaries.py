"""Writing the step record for TensorBoard. `tf.summary.scalar` takes longer than a small step."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop.diagnostics.step_record import Columns


class StepSummaries:
    """The writer of the scalars `step_<key>`, as one event for each step."""

    def __init__(self, writer: Any) -> None:
        self.writer = writer
        self._summaries: dict[str, Any] = {}
        specs = [tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64)]
        self._write_all = tf.function(self._loop, input_signature=specs, autograph=False)

    def write(self, done: int, every: int, columns: Columns) -> None:
        """Writes each `every`-th of the steps after those `done`, counted from 1 as in Keras."""
        skipped = -(done + 1) % every
        rows = zip(*(column[skipped::every].tolist() for column in columns.values()), strict=True)
        # Protocol buffers that follow each other are read as one.
        events = [b"".join(map(self._serialized, columns, row)) for row in rows]
        if events:
            self._write_all(
                tf.constant(events), done + 1 + skipped + every * np.arange(len(events))
            )

    def _serialized(self, key: str, value: float) -> bytes:
        """Leaves out NaN, which would break the line of an update that runs now and then."""
        if key not in self._summaries:
            tensor = {"dtype": tf.float32.as_datatype_enum, "float_val": [0]}
            metadata = {"plugin_data": {"plugin_name": "scalars"}}
            entry = {"tag": f"step_{key}", "tensor": tensor, "metadata": metadata}
            self._summaries[key] = tf.compat.v1.Summary(value=[entry])
        summary = self._summaries[key]
        summary.value[0].tensor.float_val[0] = value
        return b"" if math.isnan(value) else summary.SerializeToString()

    def _loop(self, events: tf.Tensor, steps: tf.Tensor) -> None:
        def write(index: tf.Tensor) -> list[tf.Tensor]:
            tf.summary.experimental.write_raw_pb(events[index], steps[index])
            return [index + 1]

        with self.writer.as_default(), tf.summary.record_if(True):
            tf.while_loop(lambda index: index < tf.size(steps), write, [0], parallel_iterations=1)
