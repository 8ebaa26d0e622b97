"""Descriptions of a script's optimizers, losses and layers, which are alike in every process."""

import contextlib
import functools
import inspect
import numbers
import reprlib
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.callbacks.wrappers import innermost
from kerasloop.updates.group import OptimizerGroup
from kerasloop.updates.optimizers import all_optimizers, members
from kerasloop.utils.attributes import plain_numbers
from kerasloop.utils.introspection import closed_over, is_overridden
from kerasloop.utils.private import attribute

CLASS = "class"
_PLAIN = (bool, int, float, str, type(None))
_MOST_CHARACTERS = 200
_STEERING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
)
# These keys of a config differ between processes or versions, or repeat what a sublayer says.
_INCIDENTAL = {"name", "module", "registered_name", "shared_object_id", "code", "closure", "layers"}
_INCIDENTAL |= {"build_config", "compile_config", "input_layers", "output_layers", "defaults"}


def with_rates(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the innermost optimizers, each once."""
    return list(dict.fromkeys(one for held in all_optimizers(model) for one in members(held)))


def rate(optimizer: keras.Optimizer) -> float | None:
    rate = optimizer.learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None


def optimizer_options(model: keras.Model) -> dict[str, str]:
    options = {}
    outer = [one for one in all_optimizers(model) if not isinstance(one, OptimizerGroup)]
    for index, optimizer in enumerate(dict.fromkeys(with_rates(model) + outer)):
        for name, value in _arguments(optimizer).items():
            options[f"`{name}` of optimizer {index} ({type(optimizer).__name__})"] = _text(value)
    for key, update in getattr(model.optimizer, "updates", {}).items():
        for name in ("every", "repeat", "validate"):
            options[f"`{name}` of the update {key!r}"] = _text(getattr(update, name))
    return options


def losses(model: keras.Model) -> dict[str, str]:
    loss, weights = _keras.loss_as_given(model)
    losses = {
        "the loss": keras.tree.map_structure(_resolved, loss),
        "`loss_weights`": weights,
        "`compute_loss`": model.compute_loss if is_overridden(model, "compute_loss") else None,
    }
    for key, update in getattr(model.optimizer, "updates", {}).items():
        for role, given in [("the loss", update.loss), ("`after`", update.after)]:
            function = getattr(model, given, None) if isinstance(given, str) else given
            losses[f"{role} of the update {key!r}"] = function
    return {name: _text(value) for name, value in losses.items()}


def steering(model: keras.Model, callbacks: list[Any]) -> dict[str, str]:
    """Returns the seed, and what sets the rates or stops the run."""
    texts = []
    for callback in map(innermost, callbacks):
        if isinstance(callback, _STEERING):
            # A callback changes the sign of its `min_delta` as it runs.
            kept = _arguments(callback).items()
            options = {k: v for k, v in kept if k not in ("verbose", "min_delta", "best")}
            texts.append(type(callback).__name__ + _text(options))
    found = {"what sets the rate or stops the run": ", ".join(texts) or "no callback"}
    for index, optimizer in enumerate(with_rates(model)):
        if rate(optimizer) is None:
            found[f"the schedule of optimizer {index}"] = _text(attribute(optimizer, _keras.RATE))
    seed = _keras.global_seed()
    return found if seed is None else found | {"the seed": _text(seed)}


def call_options(steps_per_epoch: Any, class_weight: Any) -> dict[str, str]:
    return {"`steps_per_epoch`": _text(steps_per_epoch), "`class_weight`": _text(class_weight)}


def model_numbers(model: keras.Model) -> dict[str, Any]:
    """Returns the public numbers that are attributes of the model, such as a loss's weight."""
    return {
        f"`{name}` of the model": _text(value)
        for (name,), value in plain_numbers(model).items()
        if isinstance(value, numbers.Number) and not name.startswith("_")
    }


def layer_config(layer: keras.Layer) -> dict[str, Any]:
    """Returns a layer's class, and its config with a plain value for each key."""
    found: dict[str, Any] = {CLASS: type(layer).__name__, "dtype": layer.dtype_policy.name}
    if isinstance(layer, keras.Function):  # Its graph may hold operations beside its layers.
        bare = [one for one in layer.operations if not isinstance(one, keras.Layer)]
        found["operations"] = _short(", ".join(type(one).__name__ for one in bare))
    is_graph = isinstance(layer, keras.Function | keras.Sequential)
    if is_graph and not is_overridden(layer, "get_config"):
        return found
    arguments = _arguments(layer)
    try:
        with warnings.catch_warnings(action="ignore"):
            config = dict(layer.get_config())
    except Exception:  # Only a layer that is saved as a `.keras` file must have one.
        config = arguments
    functions = {f"{k} code": _text(v) for k, v in arguments.items() if inspect.isfunction(v)}
    return dict(_flat(config, "")) | functions | found


def _flat(config: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _INCIDENTAL:
            continue
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Mapping) and "class_name" in value:
            yield f"{prefix}{key}", value["class_name"]
            inner = value.get("config")
            yield from _flat(inner if isinstance(inner, Mapping) else {0: inner}, f"{prefix}{key}.")
        elif isinstance(value, list | tuple) and any(isinstance(v, Mapping) for v in value):
            yield from _flat(dict(enumerate(value)), f"{prefix}{key}.")
        elif isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if type(value) in _PLAIN else _short(_text(value))


def _short(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:_MOST_CHARACTERS]}... #{zlib.crc32(text.encode()):08x}"


def _resolved(loss: Any) -> Any:
    """Makes "mse" the same as "mean_squared_error"."""
    with contextlib.suppress(ValueError):
        return keras.losses.get(loss) if isinstance(loss, str) else loss
    return loss


def _text(value: Any, depth: int = 3) -> str:
    """Describes a setting alike in every process: no address, and no name that Keras numbers."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, _PLAIN):
        return repr(value)
    if not depth or isinstance(value, keras.Optimizer | keras.Layer | keras.Variable):
        return type(value).__name__
    inner = functools.partial(_text, depth=depth - 1)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {inner(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inner, value)) + "]"
    if isinstance(value, np.ndarray):
        return f"{reprlib.repr(value.tolist())} #{zlib.crc32(repr(value.tolist()).encode()):08x}"
    if isinstance(value, functools.partial):
        return inner([value.func, *value.args, value.keywords])
    if inspect.isfunction(function := inspect.unwrap(getattr(value, "__func__", value))):
        return _function_text(function)
    return type(value).__name__ + inner(_arguments(value))


def _function_text(function: Any) -> str:
    """A user's function is also known by its code, and by the numbers that it closes over."""
    if str(function.__module__).startswith("keras."):
        return function.__name__
    code = function.__code__
    values = [*code.co_consts, *(function.__defaults__ or ()), *closed_over(function)]
    numbers = [value for value in values if type(value) in (int, float)]
    checksum = zlib.crc32(code.co_code + repr((code.co_names, numbers)).encode())
    return f"{function.__name__} #{checksum:08x}"


def _arguments(instance: Any) -> dict[str, Any]:
    """Returns the constructor's arguments that were kept. A user's `get_config` may be missing."""
    kept = getattr(instance, "__dict__", {})
    if isinstance(instance, keras.Loss):
        kept = kept | _keras.loss_arguments(instance)
    inits = (vars(kind).get("__init__") for kind in type(instance).__mro__)
    signatures = (inspect.signature(init) for init in inits if inspect.isfunction(init))
    names = {name for signature in signatures for name in signature.parameters} - {"name"}
    return {name: kept[name] for name in sorted(names & kept.keys())}
