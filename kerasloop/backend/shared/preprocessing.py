"""The preprocessing that a KerasHub task does in its own `fit`, without a trace."""

from typing import Any

import keras

from kerasloop.data.block import BatchSpec, Block
from kerasloop.data.leaves import as_leaf
from kerasloop.data.structure import flatten, unflatten
from kerasloop.mixin_state import MixinState


class EagerPreprocessor:
    """A task's `preprocess_samples`, called on one batch just before its step."""

    is_random = True  # Only a trace could show that it is not.

    def __init__(self, mixin: MixinState, is_checkpointed: bool) -> None:
        self._model = mixin.model

    def __call__(self, raw: Block, start: int, stop: int) -> Block:
        batch = unflatten(raw.spec.structure, (column[start] for column in raw.columns))
        result = self._model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(batch))
        leaves: list[Any] = []
        structure = flatten(result, leaves)
        leaves = list(map(as_leaf, leaves))
        block = Block.empty(BatchSpec.of(structure, leaves), raw.first + start, 1)
        block.append(leaves)
        return block
