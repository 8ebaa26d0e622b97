"""For which shapes a step is traced: the exact ones at first, looser ones if they keep changing."""

import dataclasses
import math

from kerasloop.checkpoint.schema import Shapes, ShapesState
from kerasloop.data.block import Layout, Shape

_EXACT_BATCH_SIZES = 3


class ShapeHistory:
    """Plain data that follows from the batches so far, so that a resume can trace alike."""

    def __init__(self, exact_rows: bool) -> None:
        self._exact_rows = exact_rows  # Replicas split a batch by its number of rows.
        self._exact: list[Shapes] = []
        self._loose: Shapes | None = None
        # The first short last batch, or none. None in a run that was saved without this.
        self._short: list[Shapes] | None = []

    def is_usual(self, layout: Layout) -> bool:
        """Tells whether such batches have an exact trace that is worth compiling."""
        return layout.shapes in self._exact

    def signature(self, layout: Layout, is_last: bool) -> Layout:
        """A new size that `is_last` in its pass comes once an epoch, so it is never usual."""
        shapes = layout.shapes
        if shapes in self._exact or (is_last and shapes in (self._short or ())):
            return layout
        first = self._exact[0] if self._exact else shapes
        if list(map(len, first)) != list(map(len, shapes)):  # Batches of another kind.
            first, self._exact, self._loose = shapes, [], None
        kept, room = self._exact, math.inf if self._exact_rows else _EXACT_BATCH_SIZES
        if is_last and self._exact and self._short is not None and not self._exact_rows:
            kept, room = self._short, 1
        if len(kept) < room and _inner(shapes) == _inner(first) == _inner(self._loose or first):
            kept.append(shapes)
            return layout
        self._loose = tuple(map(_common, self._loose or first, shapes))
        if self._exact_rows:
            pairs = zip(shapes, self._loose, strict=True)
            return dataclasses.replace(
                layout, shapes=tuple(s[:1] + loose[1:] for s, loose in pairs)
            )
        return dataclasses.replace(layout, shapes=self._loose)

    def state(self) -> ShapesState:
        short = None if self._short is None else list(self._short)
        return {"exact": list(self._exact), "loose": self._loose, "short": short}

    def restore(self, state: ShapesState) -> None:
        self._exact, self._loose = list(state["exact"]), state["loose"]
        self._short = state["short"]


def _inner(shapes: Shapes) -> list[Shape]:
    return [shape[1:] for shape in shapes]


def _common(first: Shape, second: Shape) -> Shape:
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))
