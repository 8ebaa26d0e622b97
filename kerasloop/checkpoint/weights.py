"""The weights in a checkpoint: the file that Keras writes, and what that file lacks."""

import io
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.checkpoint.schema import ExtraWeights
from kerasloop.checkpoint.store import WEIGHTS
from kerasloop.updates.optimizers import attribute_optimizers


class _InMemory(io.BytesIO):
    """A weights file that HDF5 meets only in memory.

    On a disk, HDF5 takes locks, writes out of order, and crashes the process when space runs out.
    """

    def __str__(self) -> str:
        return WEIGHTS  # Keras chooses the format by the name.


class Weights:
    """A model's weights and its optimizers' state, as a checkpoint reads and restores them."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._is_reached: dict[Any, bool] = {}  # By Keras's saving. Finding out is slow.

    def are_finite(self) -> bool:
        return all(np.isfinite(weight.numpy()).all() for weight in self._model.trainable_weights)

    def file(self) -> memoryview:
        # Not the model's `save_weights`, which a user may have made to save only a part.
        keras.saving.save_weights(self._model, file := _InMemory())
        return file.getbuffer()

    def extra(self) -> ExtraWeights:
        return {"skipped": self._skipped(), "altered": self._altered()}

    def restore(self, file: bytes, extra: ExtraWeights) -> None:
        keras.saving.load_weights(self._model, _InMemory(file))
        owners, weights = self._owners(), self._model.weights
        for index, variables in extra["skipped"].items():
            owners[index].load_own_variables(variables)
        for index, value in extra["altered"].items():
            weights[index].assign(value)

    def _owners(self) -> list[Any]:
        """Leaves out layers without weights, so that adding one renumbers nothing."""
        layers = [layer for layer in _keras.all_layers(self._model) if layer.weights]
        return layers + attribute_optimizers(self._model)

    def _skipped(self) -> dict[int, dict[str, np.ndarray]]:
        """Keras skips attributes that are named like its own, such as `_layers`."""
        owners = self._owners()
        if self._is_reached.keys() != set(owners):
            reached = _keras.reached_by_saving(self._model)
            self._is_reached = {owner: id(owner) in reached for owner in owners}
        return {
            index: {key: keras.ops.convert_to_numpy(v) for key, v in _written(owner).items()}
            for index, owner in enumerate(owners)
            if not self._is_reached[owner]
        }

    def _altered(self) -> dict[int, np.ndarray]:
        """A layer with LoRA, for one, saves its kernel with the factors merged in."""
        altered: set[int] = set()
        for layer in _keras.all_layers(self._model):
            if direct := set(map(id, _keras.direct_weights(layer))):
                altered |= direct - set(map(id, _written(layer).values()))
        weights = enumerate(self._model.weights)
        return {index: weight.numpy() for index, weight in weights if id(weight) in altered}


def _written(owner: Any) -> dict[str, Any]:
    written: dict[str, Any] = {}
    owner.save_own_variables(written)
    return written
