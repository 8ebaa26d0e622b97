"""The preprocessing that a KerasHub task does in its own `fit`, without a trace."""

from typing import Any

import keras

from kerasloop.data import randomness
from kerasloop.data.block import BatchSpec, Block, content_of
from kerasloop.data.leaves import as_leaf
from kerasloop.data.structure import flatten, unflatten
from kerasloop.mixin_state import MixinState
from kerasloop.updates.variables import preserved, seed_variables
from kerasloop.utils.checks import warn

_TRIALS = 8  # A random flip or crop often gives the same result twice.


class EagerPreprocessor:
    """A task's `preprocess_samples`, called on one batch just before its step."""

    is_random = True  # Only a trace could show that it is not.

    def __init__(self, mixin: MixinState, is_checkpointed: bool) -> None:
        self._model = mixin.model
        self._must_check = is_checkpointed

    def __call__(self, raw: Block, start: int, stop: int) -> Block:
        if self._must_check:
            self._must_check = False
            if len({self._trial(raw, start) for _ in range(_TRIALS)}) > 1:
                warn(
                    "A resume will not be exact: the task's preprocessing draws from a generator "
                    "that cannot be saved. Make its random layers the `preprocessor`."
                )
        return self._preprocessed(raw, start)

    def _trial(self, raw: Block, start: int) -> bytes:
        """Returns the content of the result, and rewinds every generator that a checkpoint has."""
        generators = randomness.capture()
        with preserved(seed_variables(self._model).values()):
            block = self._preprocessed(raw, start)
        randomness.restore(generators)
        return content_of([column[0] for column in block.columns])

    def _preprocessed(self, raw: Block, start: int) -> Block:
        batch = unflatten(raw.spec.structure, (column[start] for column in raw.columns))
        result = self._model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(batch))
        leaves: list[Any] = []
        structure = flatten(result, leaves)
        leaves = list(map(as_leaf, leaves))
        block = Block.empty(BatchSpec.of(structure, leaves), raw.first + start, 1)
        block.append(leaves)
        return block
