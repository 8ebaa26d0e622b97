"""Watching a call: where its time goes, its step record, and the first loss that is not finite."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np

from kerasloop import backend
from kerasloop.data.batch import Batches, Block, arrays_in, has_parts, split_parts
from kerasloop.data.cluster import Cluster
from kerasloop.data.convert import is_finite
from kerasloop.utils.checks import warn
from kerasloop.utils.nest import flatten, leaf_names, unflatten

Columns = dict[str, np.ndarray]

TimePart = Literal["compiling", "reading", "steps", "callbacks", "validation", "saving"]
_GROWTH = 1.25


class Stopwatch:
    """A clock that gives each moment to exactly one part, so that the parts add up."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(get_args(TimePart), 0.0)  # As `history.seconds`.
        self._part: TimePart = "steps"
        self._lap_began = time.monotonic()

    def lap(self, part: TimePart | None = None) -> None:
        """Gives the time since the last lap to a part. By default that is the one being timed."""
        began, self._lap_began = self._lap_began, time.monotonic()
        self.seconds[part or self._part] += self._lap_began - began

    @contextlib.contextmanager
    def timing(self, part: TimePart) -> Iterator[None]:
        self.lap()
        outer, self._part = self._part, part
        try:
            yield
        finally:
            self.lap()
            self._part = outer

    def charge(self, part: TimePart, seconds: float) -> None:
        """Takes some of the present lap for another part."""
        self.seconds[part] += seconds
        self._lap_began += seconds


class StepRecord:
    """A float32 array for each key, with an entry for each step of the run. NaN fills the gaps."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        self._buffers: Columns = {}  # The columns, with room to grow.

    def put(self, first: int, steps: int, values: dict[str, Any]) -> None:
        """Stores the values of so many steps, from the run's step `first`."""
        stop = first + steps
        for key in dict.fromkeys([*self._buffers, *values]):
            buffer = self._buffers.get(key, np.empty(0, np.float32))
            if len(buffer) < stop:
                room = int(stop * _GROWTH) - len(buffer)
                buffer = self._buffers[key] = np.pad(buffer, (0, room), constant_values=np.nan)
            if key in values:
                buffer[first:stop] = values[key]
            self.columns[key] = buffer[:stop]


class DivergenceWatch:
    """A watch over the losses of one call. It warns once, on the chief."""

    def __init__(self, cluster: Cluster, last_loss: Any) -> None:
        self._cluster = cluster
        self._is_over = not is_finite(last_loss)

    def look(self, batches: Batches, losses: Any, epoch: int, first: int) -> None:
        """Takes the losses of a block that began at the epoch's step `first`."""
        # For one step, NumPy's own sum would be slower.
        is_good = isinstance(losses, np.ndarray) and math.isfinite(sum(losses.ravel().tolist()))
        suspects = enumerate(() if is_good or self._is_over else losses)
        if (step := next((i for i, loss in suspects if not is_finite(loss)), None)) is None:
            return
        self._is_over = True
        found = [_bad_values(part, batches.start + step) for part in split_parts(batches.block)]
        spec = batches.block.spec
        if has_parts(spec) or spec.fraction is not None:  # Each worker holds only its own rows.
            parts = enumerate(text for texts in self._cluster.all_gather(found) for text in texts)
            found = [text and f"{text}, in the part of replica {number}" for number, text in parts]
        cause = next((f"holds {text}." for text in found if text), None) or (
            "is finite. Look for a rate that is too high, or for a log, root or division in the "
            'model or the loss. `record_steps="layers"` shows which gradients went first.'
        )
        if self._cluster.is_chief:
            where = f"batch {first + step} of epoch {epoch + 1}"
            warn(f"The loss is not finite at {where}. That batch {cause}")


def _bad_values(block: Block, index: int) -> str:
    structure, leaves = flatten(unflatten(block.spec.structure, iter(block.leaves(index))))
    found = []
    for name, leaf in zip(leaf_names(structure), leaves, strict=True):
        for part in arrays_in(leaf):
            if part.dtype.kind in "fV" and (is_bad := ~np.isfinite(part)).any():
                place = tuple(np.argwhere(is_bad)[0].tolist())
                at = f" at {list(place)}" if place and not backend.composite_dtype(leaf) else ""
                found.append(f"{'NaN' if np.isnan(part[place]) else 'infinity'} in {name}{at}")
    return ", and ".join(found[:5])
