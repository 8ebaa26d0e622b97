"""The traces of a step: the shapes for which they are made, and how long they are kept."""

import contextlib
import dataclasses
import math
from typing import Any

from kerasloop import _keras
from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.barriers import keys_derived_once
from kerasloop.backend.tensorflow.building import outside_trace
from kerasloop.backend.tensorflow.guards import trusting_optimizers
from kerasloop.backend.tensorflow.recurrence import lean_loops
from kerasloop.backend.tensorflow.traced_step import Step, TracedStep
from kerasloop.checkpoint.schema import Shapes, ShapesState
from kerasloop.data.block import BatchSpec, Shape
from kerasloop.mixin_state import MixinState
from kerasloop.updates.building import mark_built
from kerasloop.updates.optimizers import all_optimizers
from kerasloop.updates.plain_numbers import Numbers
from kerasloop.utils.wrapping import wrapped

_EXACT_BATCH_SIZES = 3


class ShapeHistory:
    """The shapes of a source's batches so far. It is saved, so that a resume traces alike."""

    def __init__(self, has_replicas: bool) -> None:
        self._has_replicas = has_replicas
        self._exact: list[Shapes] = []
        self._loose: Shapes | None = None
        # The first short last batch, or none. None in a run that was saved without this.
        self._short: list[Shapes] | None = []

    def is_usual(self, spec: BatchSpec) -> bool:
        """Tells whether such batches have an exact trace that is worth compiling."""
        return spec.shapes in self._exact

    def signature(self, spec: BatchSpec, is_last: bool, is_distributed: bool) -> BatchSpec:
        """A new size that `is_last` in its pass comes once an epoch, so it is never usual."""
        shapes = spec.shapes
        if shapes in self._exact or (is_last and shapes in (self._short or ())):
            return spec
        first = self._exact[0] if self._exact else shapes
        if list(map(len, first)) != list(map(len, shapes)):  # Batches of another kind.
            first, self._exact, self._loose = shapes, [], None
        exact_rows = self._has_replicas and not is_distributed  # They split a batch by its rows.
        kept, most = self._exact, math.inf if exact_rows else _EXACT_BATCH_SIZES
        if is_last and self._exact and self._short is not None and not self._has_replicas:
            kept, most = self._short, 1
        if len(kept) < most and _inner(shapes) == _inner(first) == _inner(self._loose or first):
            kept.append(shapes)
            return spec
        self._loose = tuple(map(_common, self._loose or first, shapes))
        loose = (  # A replica without rows runs otherwise, so that must show in the trace.
            shape[:1] + one[1:] if exact_rows or (self._has_replicas and 0 in shape[:1]) else one
            for shape, one in zip(shapes, self._loose, strict=True)
        )
        return dataclasses.replace(spec, shapes=tuple(loose))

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


def trace(mixin: MixinState, step: Step, signature: BatchSpec, for_xla: bool) -> TracedStep:
    model = mixin.model
    # The trace that builds an optimizer is thrown away, and `ScheduleFreeAdamW` copies the
    # weights in its `build`.
    lifted = [] if _tf.strategy_of(model) else all_optimizers(model)
    layers = _keras.sublayers(model)
    with (
        mixin.stepping_on(signature),
        _tf.outside_strategy(),
        wrapped(lifted, "build", outside_trace),
        trusting_optimizers(model),
        lean_loops(layers if for_xla else []),
        keys_derived_once(layers) if for_xla else contextlib.nullcontext(),
    ):
        traced = TracedStep(step, signature, for_xla)
    mark_built(model)
    return traced


@dataclasses.dataclass
class TraceCache:
    """The traces of one method."""

    mixin: MixinState
    # By signature, whether they are for XLA, and `record_steps`. None if it needs exact shapes.
    traces: dict[tuple[BatchSpec, bool, Any], TracedStep | None]
    shapes: dict[str, ShapeHistory]  # By source.
    numbers: Numbers  # The model's plain ones, as the traces hold them.

    @classmethod
    def of(cls, mixin: MixinState, method: str) -> "TraceCache":
        return mixin.traces_of(method, lambda: cls(mixin, {}, {}, {}))

    def drop_if_outdated(self) -> None:
        if self.mixin.are_outdated(self.numbers):
            self.traces, self.numbers = {}, {}

    def get(
        self, step: Step, mode: Any, signature: BatchSpec, exact: BatchSpec, for_xla: bool
    ) -> TracedStep:
        """Returns the trace for `signature`, or for the `exact` shapes if the step needs them."""
        traced = self.traces.get((signature, True, mode))
        if traced and (for_xla or traced.suits_graph):
            return traced
        if (key := (signature, for_xla, mode)) not in self.traces:
            try:
                self.traces[key] = trace(self.mixin, step, signature, for_xla)
                self.numbers = self.mixin.traced_numbers()
            except Exception:
                if signature == exact:
                    raise
                self.traces[key] = None  # The step reads its sizes as Python numbers.
        return self.traces[key] or self.get(step, mode, exact, exact, for_xla)
