"""Signatures: what a call must have in common with a checkpoint to go on from it."""

import pathlib
from collections.abc import Mapping
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.checkpoint.schema import ModelSignature, OptimizerSignature
from kerasloop.updates import optimizers
from kerasloop.updates.group import OptimizerGroup
from kerasloop.updates.optimizers import unwrapped

_IN_WORDS = {
    "weights": "model's weights",
    "layers": "model's layers",
    "frozen": "frozen weights",
    "optimizer_names": "optimizer names",
    "replicas": "number of replicas",
    "workers": "number of workers",
    "trained": "optimizers' weights",
    "variables": "optimizers' state",
    "batch_size": "batch size",
    "rows": "data length",
    "batches": "number of batches",
    "members": "members of the `Zip`",
    "until": "`until` of the `Zip`",
}


def of_model(model: keras.Model, replicas: int) -> ModelSignature:
    """Names are left out, since Keras numbers those of a model's layers across the process."""
    return {
        "weights": [_kind(weight) for weight in model.weights],
        "layers": [type(layer).__name__ for layer in _keras.sublayers(model) if layer.weights],
        "frozen": [index for index, weight in enumerate(model.weights) if not weight.trainable],
        "optimizer_names": list(getattr(model.optimizer, "updates", ())),
        "optimizers": [type(unwrapped(optimizer)).__name__ for optimizer in _optimizers(model)],
        "replicas": replicas,
    }


def of_optimizers(model: keras.Model) -> OptimizerSignature:
    found = _optimizers(model)
    return {
        "trained": [optimizers.weight_indices(model, optimizer) for optimizer in found],
        "variables": [_kind(v) for optimizer in found for v in optimizer.variables],
    }


def build_optimizers(model: keras.Model, saved: OptimizerSignature) -> None:
    """Keras would skip an optimizer that is not built, with only a warning."""
    for optimizer, indices in zip(_optimizers(model), saved["trained"], strict=True):
        if indices:
            optimizers.build_for_indices(model, optimizer, indices)


def check(now: Mapping[str, Any], saved: Mapping[str, Any], directory: pathlib.Path) -> None:
    for key, value in now.items():
        if (before := saved.get(key)) != value:
            raise ValueError(
                f"The checkpoint in '{directory}' is of another run. It differs in the "
                f"{_IN_WORDS.get(key, key)}: {_difference(before, value)}. Give each run, and "
                "each phase of training, its own folder."
            )


def _optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns each optimizer that moves weights: a group stands for its members."""
    held = optimizers.attribute_optimizers(model)
    groups = [optimizer for optimizer in held if isinstance(optimizer, OptimizerGroup)]
    members = [member for group in groups for member in group.by_name.values()]
    known = [*groups, *map(unwrapped, members)]
    return members + [optimizer for optimizer in held if unwrapped(optimizer) not in known]


def _kind(variable: keras.Variable) -> str:
    return f"{variable.dtype}{list(variable.shape)}"


def _difference(saved: Any, now: Any) -> str:
    if isinstance(saved, dict) and isinstance(now, dict):
        key = next(key for key in now | saved if saved.get(key) != now.get(key))
        return f"for {key!r}, {_difference(saved.get(key), now.get(key))}"
    if isinstance(saved, list) and isinstance(now, list):
        for index, (before, after) in enumerate(zip(saved, now, strict=False)):
            if before != after:
                return f"entry {index} was {before} and is now {after}"
        return f"there were {len(saved)} and are now {len(now)}"
    return f"that was {saved} and is now {now}"
