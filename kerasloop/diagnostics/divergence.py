"""The watch for the first loss that is not finite, and for its cause."""

import math
from typing import Any

import keras
import numpy as np

from kerasloop.backend import backend
from kerasloop.backend.cluster import Cluster
from kerasloop.backend.protocol import BlockLogs
from kerasloop.data.block import Block, BlockSlice
from kerasloop.data.parts import has_parts, split_parts
from kerasloop.data.structure import leaf_names
from kerasloop.diagnostics.log_values import is_finite
from kerasloop.utils.checks import listed, warn


class DivergenceWatch:
    """A watch over the blocks of one call. It warns once, on the chief."""

    def __init__(self, cluster: Cluster) -> None:
        self.is_over = False
        self._cluster = cluster
        self._first_weights = ""  # A sentence on those that went first.

    def check_weights(self, model: keras.Model) -> None:
        """Call before the first step. The probe watches only the small weights."""
        floats = (weight for weight in model.weights if keras.backend.is_float_dtype(weight.dtype))
        if bad := [weight.path for weight in floats if np.isnan(weight.numpy()).any()]:
            self._first_weights = f"These weights held NaN before the first step: {_few(bad)}."

    def look(self, batches: BlockSlice, made: BlockLogs, epoch: int, first: int) -> None:
        """Takes the results of a block that began at the epoch's step `first`."""
        if self.is_over:
            return
        paths, _, table = made.readings
        squares, step = table[:, : len(paths)], _first_bad_loss(made.losses)
        if not (self._first_weights or _sums_finitely(squares)):
            self._note_weights(paths, squares[: None if step is None else step + 1], epoch, first)
        if step is None:
            return
        self.is_over, weights = True, self._first_weights
        if culprit := self._culprit(batches.block, batches.start + step):
            cause = f"That batch holds {culprit}. {weights}"
        else:
            cause = f"That batch is finite. {weights or _largest(paths, squares[step])}"
        if self._cluster.is_chief:
            warn(f"The loss is not finite at {_batch(epoch, first + step)}. {cause}".strip())

    def _culprit(self, block: Block, index: int) -> str | None:
        """All workers see the same loss, but each may hold only its own rows."""
        found = [_bad_input(part, index) for part in split_parts(block)]
        if has_parts(block.spec):
            parts = enumerate(text for texts in self._cluster.all_gather(found) for text in texts)
            found = [text and f"{text}, in the part of replica {number}" for number, text in parts]
        return next(filter(None, found), None)

    def _note_weights(self, paths: list[str], squares: np.ndarray, epoch: int, first: int) -> None:
        rows, columns = np.nonzero(~np.isfinite(squares))
        if len(rows):
            gone = _few([paths[column] for column in columns[rows == rows[0]]])
            self._first_weights = (
                "The first weights seen to overflow or turn NaN, just before "
                f"{_batch(epoch, first + rows[0])}, were {gone}. Look for a rate that is too high, "
                "or for an operation after them with no finite gradient, such as a root of 0."
            )


def _sums_finitely(values: np.ndarray) -> bool:
    return math.isfinite(sum(values.ravel().tolist()))  # For one step, NumPy would be slower.


def _first_bad_loss(losses: Any) -> int | None:
    if isinstance(losses, np.ndarray) and _sums_finitely(losses):
        return None
    return next((step for step, loss in enumerate(losses) if not is_finite(loss)), None)


def _bad_input(block: Block, index: int) -> str | None:
    found = []
    for name, column in zip(leaf_names(block.spec.structure), block.columns, strict=True):
        leaf = column[index]
        for part in map(np.asarray, backend().to_components(leaf)):
            if part.dtype.kind in "fV" and (is_bad := ~np.isfinite(part)).any():
                place = tuple(np.argwhere(is_bad)[0].tolist())
                at = f" at {list(place)}" if place and not backend().is_composite(leaf) else ""
                found.append(f"{'NaN' if np.isnan(part[place]) else 'infinity'} in {name}{at}")
    return ", and ".join(found[:5]) or None


def _largest(paths: list[str], squares: np.ndarray) -> str:
    largest = ""
    if paths:
        largest = (
            f" The largest was {paths[squares.argmax()]!r}, of norm {squares.max() ** 0.5:.2g}."
        )
    return (
        f"No weight was seen to overflow or turn NaN before it.{largest} Look for a rate that is "
        "too high, or for a log, root or division in the model or the loss."
    )


def _batch(epoch: int, step: int) -> str:
    """Counts as the progress lines and the batch hooks do."""
    return f"batch {step} of epoch {epoch + 1}"


def _few(paths: list[str]) -> str:
    return listed(paths, most=5)
