"""For which shapes a step is traced: the exact ones at first, looser ones if they keep changing."""

import dataclasses
from typing import Any

from kerasloop.data.block import Layout, Shape

_EXACT_BATCH_SIZES = 3

Shapes = tuple[Shape, ...]


class ShapeHistory:
    """Plain data that follows from the batches so far, so that a resume can trace alike."""

    def __init__(self, exact_rows: bool) -> None:
        self._exact_rows = exact_rows  # Replicas split a batch by its number of rows.
        self._exact: list[Shapes] = []
        self._loose: Shapes | None = None

    def signature(self, layout: Layout) -> Layout:
        shapes = layout.shapes
        if shapes in self._exact:
            return layout
        first = self._exact[0] if self._exact else shapes
        if list(map(len, first)) != list(map(len, shapes)):  # Batches of another kind.
            first, self._exact, self._loose = shapes, [], None
        has_room = self._exact_rows or len(self._exact) < _EXACT_BATCH_SIZES
        if has_room and self._loose is None and _inner(shapes) == _inner(first):
            self._exact.append(shapes)
            return layout
        self._loose = tuple(map(_common, self._loose or first, shapes))
        if self._exact_rows:
            pairs = zip(shapes, self._loose, strict=True)
            return dataclasses.replace(
                layout, shapes=tuple(s[:1] + loose[1:] for s, loose in pairs)
            )
        return dataclasses.replace(layout, shapes=self._loose)

    def state(self) -> dict[str, Any]:
        return {"exact": list(self._exact), "loose": self._loose}

    def restore(self, state: dict[str, Any]) -> None:
        self._exact, self._loose = list(state["exact"]), state["loose"]


def _inner(shapes: Shapes) -> list[Shape]:
    return [shape[1:] for shape in shapes]


def _common(first: Shape, second: Shape) -> Shape:
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))
