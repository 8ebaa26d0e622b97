"""Building a model ahead of its first step, as `fit` does on JAX and PyTorch."""

import contextlib
import functools
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.mixin_state import MixinState
from kerasloop.updates.building import forward_pass, has_call, mark_built
from kerasloop.utils.introspection import is_overridden


def is_built(model: keras.Model) -> bool:
    return all(layer.built for layer in _keras.all_layers(model))


def build(mixin: MixinState, batch: Any, method: str = "train_step", eagerly: bool = False) -> None:
    """Builds the layers, the loss, the metrics and the optimizer."""
    model = mixin.model
    if not is_overridden(model, method):
        try:
            _keras.symbolic_build(model, data_batch=batch)
        except RuntimeError:  # Without values, Keras cannot follow Python's `if` on a tensor.
            if not (eagerly and has_call(model)):
                raise
            backend().build_by_calling(model, functools.partial(forward_pass, model), batch)
    elif has_call(model):
        # A custom step may take batches that `call` does not, and then builds what it uses.
        with contextlib.suppress(Exception):
            _keras.symbolic_build(model, data_batch=batch)
    build_optimizer(model)


def build_optimizer(model: keras.Model) -> None:
    if is_built(model) or not has_call(model):
        mark_built(model)
    if model.optimizer is not None and not model.optimizer.built and is_built(model):
        model.optimizer.build(model.trainable_variables)


def build_from_iterator(mixin: MixinState, iterator: Any) -> Any:
    """Builds on the first batch of Keras's iterator and returns it, unless that was done before."""
    planner = mixin.updates().planner
    if planner.is_testing in planner.built_for_fit:
        return None
    batch = next(iter(iterator.data_adapter.get_numpy_iterator()), None)
    if batch is None:
        raise ValueError("Cannot build the model: the data is empty, and gave no batch.")
    batch = keras.tree.map_structure(lambda x: x if x is None else _tensor(x), batch)
    build(mixin, batch)
    planner.built_for_fit.add(planner.is_testing)
    return batch


def _tensor(leaf: Any) -> Any:
    return keras.ops.convert_to_tensor(leaf.toarray() if hasattr(leaf, "toarray") else leaf)
