"""The traces that a model keeps between calls."""

import dataclasses
from typing import Any

import keras

from kerasloop.data.block import Layout
from kerasloop.engine.program import Program
from kerasloop.engine.shapes import ShapeHistory


@dataclasses.dataclass
class Traces:
    """Those of one step. They last as long as Keras's own function for that step."""

    function: Any
    # By signature, and by whether they are for XLA. None if the step needs exact shapes.
    programs: dict[tuple[Layout, bool], Program | None] = dataclasses.field(default_factory=dict)
    shapes: dict[str, ShapeHistory] = dataclasses.field(default_factory=dict)  # By source.


def traces_of(model: keras.Model, step: str) -> Traces:
    """Keras's function is never called. It only shows when `fit` would trace again."""
    name = step.replace("step", "function")
    if getattr(model, name) is None:
        getattr(model, f"make_{name}")()
    function, kept = getattr(model, name), model._kerasloop.traces
    if step not in kept or kept[step].function is not function:
        kept[step] = Traces(function)
    return kept[step]


def drop_traces(model: keras.Model) -> None:
    """Drops Keras's too, since any of them may hold values that were derived from old weights."""
    model.train_function = model.test_function = model.predict_function = None
