"""The preprocessing that a KerasHub task does in its own `fit`."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.data.block import Block, Layout
from kerasloop.data.leaves import as_leaf
from kerasloop.data.nesting import flatten
from kerasloop.engine.analysis import analyse
from kerasloop.engine.effects import Effects
from kerasloop.variables import copies, seed_variables


def pipeline_class(model_class: type) -> type | None:
    """Returns KerasHub's base class whose `fit` preprocesses, if the model is a task."""
    for cls in reversed(model_class.__mro__):
        if cls.__module__.startswith("keras_hub.") and "preprocess_samples" in vars(cls):
            return cls
    return None


def is_task(model: keras.Model) -> bool:
    return pipeline_class(type(model)) is not None


class Preprocessing:
    """Applies a task's `preprocess_samples` to batches, traced and on the CPU, as its `fit` does.

    It stays outside the step, so that XLA can compile a step whose raw inputs are strings.
    """

    def __init__(self, model: keras.Model, is_checkpointed: bool) -> None:
        self.is_random = False  # Known after the first batch.
        self._model = model
        self._is_checkpointed = is_checkpointed
        self._function: Callable[[Any], Any] | None = None

    def __call__(self, raw: Block, start: int, stop: int) -> Block:
        """Returns the batches from `start` on, or as many of them as one block can hold."""
        layout, leaves = self._preprocessed(raw.batch(start))
        # A seed that ran ahead of the steps would be saved so, and spoil a resume.
        count = 1 if self.is_random else min(stop - start, layout.capacity)
        block = Block.empty(layout, raw.first + start, count)
        block.append(leaves)
        while block.size < count:
            layout, leaves = self._preprocessed(raw.batch(start + block.size))
            if layout != block.layout:
                break
            block.append(leaves)
        return block

    def _preprocessed(self, batch: Any) -> tuple[Layout, list[Any]]:
        leaves: list[Any] = []
        with tf.device("CPU"), _keras.outside_strategy():
            self._function = self._function or self._traced(batch)
            skeleton = flatten(self._function(batch), leaves)
        leaves = list(map(as_leaf, leaves))
        return Layout.of(skeleton, leaves), leaves

    def _traced(self, batch: Any) -> Callable[[Any], Any]:
        def preprocess(batch: Any) -> Any:
            return self._model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(batch))

        function = tf.function(preprocess, reduce_retracing=True)
        try:
            graph = function.get_concrete_function(batch).graph
        except Exception:
            # With Grain, a task's `fit` also runs plain Python, which may draw at random.
            self.is_random = True
            return preprocess
        effects = Effects.of_trace(graph, analyse(graph).stateful_random)
        self.is_random = bool(effects.stateful_random or effects.variables)
        if self._is_checkpointed:
            self._warn_of_unsaved(effects)
        return function

    def _warn_of_unsaved(self, effects: Effects) -> None:
        held = [*self._model.variables, *seed_variables(self._model).values()]
        saved = {id(copy) for variable in held for copy in copies(variable)}
        if effects.stateful_random:
            cause = f"draws from TensorFlow's {effects.stateful_random} op, which cannot be saved"
        elif any(id(variable) not in saved for variable in effects.variables):
            cause = "changes variables outside the model. Make its layers the `preprocessor`"
        else:
            return
        warnings.warn(
            f"A resume will not be exact: the task's preprocessing {cause}.", stacklevel=2
        )
