"""The preprocessing that a KerasHub task does in its own `fit`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasloop.backend.protocol import Effects
from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.analysis import analyse
from kerasloop.backend.tensorflow.state import effects_of_trace
from kerasloop.backend.tensorflow.tensors import batch_at
from kerasloop.data.block import BatchSpec, Block
from kerasloop.data.leaves import as_leaf
from kerasloop.data.structure import flatten
from kerasloop.mixin_state import MixinState
from kerasloop.updates.variables import seed_variables
from kerasloop.utils.checks import warn


class TaskPreprocessor:
    """A task's `preprocess_samples`, traced and on the CPU, as in its `fit`.

    It stays outside the step, so that XLA can compile a step whose raw inputs are strings.
    """

    def __init__(self, mixin: MixinState, is_checkpointed: bool) -> None:
        self.is_random = False  # Known after the first batch.
        self._model = mixin.model
        self._is_checkpointed = is_checkpointed
        self._function: Callable[[Any], Any] | None = None

    def __call__(self, raw: Block, start: int, stop: int) -> Block:
        """Returns the batches from `start` on, or as many of them as one block can hold."""
        spec, leaves = self._preprocessed(batch_at(raw, start))
        # A seed that ran ahead of the steps would be saved so, and spoil a resume.
        count = 1 if self.is_random else min(stop - start, spec.capacity)
        block = Block.empty(spec, raw.first + start, count)
        block.append(leaves)
        while block.size < count:
            spec, leaves = self._preprocessed(batch_at(raw, start + block.size))
            if spec != block.spec:
                break
            block.append(leaves)
        return block

    def _preprocessed(self, batch: Any) -> tuple[BatchSpec, list[Any]]:
        leaves: list[Any] = []
        with tf.device("CPU"), _tf.outside_strategy():
            self._function = self._function or self._traced(batch)
            structure = flatten(self._function(batch), leaves)
        leaves = list(map(as_leaf, leaves))
        return BatchSpec.of(structure, leaves), leaves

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
        effects = functools.partial(effects_of_trace, graph, analyse(graph).stateful_random)
        self.is_random = bool(effects([]).stateful_random or effects([]).changed)
        if self._is_checkpointed:
            held = [*self._model.variables, *seed_variables(self._model).values()]
            self._warn_of_unsaved(effects(held))
        return function

    def _warn_of_unsaved(self, effects: Effects) -> None:
        if effects.stateful_random:
            cause = f"draws from TensorFlow's {effects.stateful_random} op, which cannot be saved"
        elif effects.changed:
            cause = "changes variables outside the model. Make its layers the `preprocessor`"
        else:
            return
        warn(f"A resume will not be exact: the task's preprocessing {cause}.")
