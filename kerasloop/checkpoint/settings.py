"""The settings of a script, described alike in every process, so that a resume notices an edit."""

import collections
import contextlib
import functools
import inspect
import numbers
import pathlib
import re
import reprlib
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.callbacks.wrappers import innermost
from kerasloop.data.source import Reading, Source
from kerasloop.updates.group import OptimizerGroup
from kerasloop.updates.variables import all_optimizers, innermost_optimizers
from kerasloop.utils.checks import listed, warn
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import (
    Notes,
    closed_over,
    is_overridden,
    plain_numbers,
    updates_of,
)
from kerasloop.utils.wrapping import attribute

Describe = Callable[[Any], State]

_CLASS = "class"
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

# These keys of a layer's config decide how it is trained, and not what its weights mean.
_OF_TRAINING = re.compile(r"initializer|regularizer|constraint|seed|dtype|trainable| code$")
# A model, layer or optimizer as its last call found it and left it, with that call's folder. What
# a callback left behind in this process is no edit of the script.
_last_calls: dict[Describe, Notes[Any]] = collections.defaultdict(Notes)


class ScriptSettings:
    """The settings of one call, as they are before any callback has run."""

    def __init__(self, reading: Reading, x: Source, sets: dict, callbacks: list[Any]) -> None:
        self._model, self._folder = reading.model, pathlib.Path(reading.folder or "")
        self._optimizer = self._model.optimizer
        self._seen: dict[tuple[int, Describe], tuple[Any, State]] = {}
        options = {"`steps_per_epoch`": reading.steps, "`class_weight`": reading.class_weight}
        self._settings: State = {
            "optimizer_options": _optimizer_options(self._model),
            "losses": _losses(self._model),
            "other_options": {key: _text(value) for key, value in options.items()}
            | self._asked(self._model, _model_numbers),
            "steering": _steering(self._model, callbacks),
            "training_arrays": x.checksum(),
            "validation_arrays": {name: source.checksum() for name, source in sets.items()},
        }
        self.state_dict()

    def state_dict(self) -> State:
        """Adds the layers and the optimizers that have come to light, as by a build."""
        optimizers = innermost_optimizers(self._model)
        self._settings["rates"] = [self._asked(one, _rate)["rate"] for one in optimizers]
        self._settings["layers"] = [
            self._asked(layer, _layer_config) if layer.built else _layer_config(layer)
            for layer in self._layers()
        ]
        self.frozen()
        if self._model.optimizer is not self._optimizer:  # A callback has called `compile`.
            options, losses = _optimizer_options(self._model), _losses(self._model)
            self._settings |= {"rates": [], "optimizer_options": options, "losses": losses}
        return self._settings

    def frozen(self) -> list[int]:
        """Returns the indices of the weights that the script has frozen."""
        asked = (self._asked(weight, _trainable) for weight in self._model.weights)
        return [index for index, one in enumerate(asked) if not one["trainable"]]

    def load_state_dict(self, state: State | None) -> None:
        """Puts the rates that were edited over the saved ones."""
        for optimizer, _, rate in self.edited_rates(state):
            optimizer.learning_rate = rate

    def edited_rates(self, saved: State | None) -> list[tuple[keras.Optimizer, float, float]]:
        before = saved["rates"] if saved else []
        optimizers = innermost_optimizers(self._model)
        rates = zip(optimizers, before, self._settings["rates"], strict=False)
        return [(one, old, new) for one, old, new in rates if old != new and None not in (old, new)]

    def warn_of_edits(self, saved: State | None, moves: list[str]) -> bool:
        """Returns whether there are any. `moves` are further ones, which the caller has found."""
        if edits := moves + (self._edits(saved) if saved else []):
            warn(
                f"The script has changed since the checkpoint in '{self._folder}' was saved: "
                f"{'; '.join(edits)}. The saved run goes on with these changes, so its bits will "
                "differ from an unbroken run's. For a new run, choose another folder."
            )
        return bool(edits)

    def refuse_edits(self, saved: State, moves: list[str], streams: list[str]) -> None:
        """For a finished run. `streams` name the sources that begin with another batch."""
        now, edits = self._settings, moves + self._edits(saved)
        for optimizer, old, new in self.edited_rates(saved):
            edits.append(f"the learning rate of {optimizer.name} was {old:g} and is now {new:g}")
        edits += differences(saved["steering"], now["steering"])
        if added := now["validation_arrays"].keys() - saved["validation_arrays"].keys():
            edits.append(f"the run has no validation set {listed(added)}")
        edits += [f"{name} begins with another batch" for name in streams]
        if edits:
            hint = ' If the data is only random, seed it or pass `replay="none"`.' * bool(streams)
            raise ValueError(
                f"The run in '{self._folder}' is finished, and is of another script: "
                f"{'; '.join(edits)}. Give each run its own folder. To train that one further "
                f"with these changes, raise `epochs` or `max_steps`.{hint}"
            )

    def close(self) -> None:
        for (_, describe), (subject, asked) in self._seen.items():
            _last_calls[describe].put(subject, (self._folder, asked, describe(subject)))

    def _layers(self) -> list[keras.Layer]:
        """A `Sequential` makes an input and a graph of its own when it is built."""
        layers = _keras.all_layers(self._model)
        graphs = [vars(layer).get("_functional") for layer in layers]
        return [x for x in layers if not (isinstance(x, keras.layers.InputLayer) or x in graphs)]

    def _asked(self, subject: Any, describe: Describe) -> State:
        """Returns the first description in this call, without what an earlier one left behind."""
        if (id(subject), describe) not in self._seen:
            now = describe(subject)
            folder, asked, left = _last_calls[describe].get(subject) or (None, now, now)
            if folder == self._folder:
                now = asked | {k: v for k, v in now.items() if k not in left or left[k] != v}
            self._seen[id(subject), describe] = subject, now
        return self._seen[id(subject), describe][1]

    def _edits(self, saved: State) -> list[str]:
        """Returns those that a run can take, but for its rates. Raises for any other."""
        now = self._settings
        edits = self._layer_edits(saved["layers"])
        for group in ("optimizer_options", "losses", "other_options"):
            edits += differences(saved[group], now[group])
        if saved["training_arrays"] != now["training_arrays"]:
            edits.append("the training data has other contents")
        for name, checksum in now["validation_arrays"].items():
            if saved["validation_arrays"].get(name, checksum) != checksum:
                label = "data" if name is None else f"set {name!r}"
                edits.append(f"the validation {label} has other contents")
        return edits

    def _layer_edits(self, saved: list[State] | None) -> list[str]:
        """A number or a switch may change, as `rate` or `pretrained`. An activation may not."""
        if saved is None:
            return []
        layers, now, edits = self._layers(), self._settings["layers"] or [], []
        for layer, before, after in zip(layers, saved, now, strict=False):
            for key in sorted(after, key=_CLASS.__ne__):
                old, new = before.get(key, after[key]), after[key]
                if repr(old) == repr(new) or old == new:
                    continue
                edit = f"`{key}` of the layer {layer.name!r} was {old} and is now {new}"
                if not ({type(old), type(new)} & {bool, int, float} or _OF_TRAINING.search(key)):
                    raise self._of_another_model(edit)
                edits.append(edit)
        if len(saved) != len(now):
            raise self._of_another_model(f"it had {len(saved) - 1} layers, and has {len(now) - 1}")
        return edits

    def _of_another_model(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoint in '{self._folder}' is of another run, with another model: "
            f"{difference}. Give each run its own folder."
        )


def differences(before: State, after: State) -> list[str]:
    return [
        f"{name} was {before[name]} and is now {value}"
        for name, value in after.items()
        if before.get(name, value) != value
    ]


# Descriptions


def _rate(optimizer: keras.Optimizer) -> State:
    rate = optimizer.learning_rate
    return {"rate": float(rate.numpy()) if isinstance(rate, keras.Variable) else None}


def _trainable(weight: keras.Variable) -> State:
    return {"trainable": weight.trainable}


def _optimizer_options(model: keras.Model) -> dict[str, str]:
    options = {}
    outer = [one for one in all_optimizers(model) if not isinstance(one, OptimizerGroup)]
    for index, optimizer in enumerate(dict.fromkeys(innermost_optimizers(model) + outer)):
        for name, value in _arguments(optimizer).items():
            options[f"`{name}` of optimizer {index} ({type(optimizer).__name__})"] = _text(value)
    for key, update in updates_of(model).items():
        for name in ("every", "repeat", "validate"):
            options[f"`{name}` of the update {key!r}"] = _text(getattr(update, name))
    return options


def _losses(model: keras.Model) -> dict[str, str]:
    loss, weights = _keras.loss_as_given(model)
    losses = {
        "the loss": keras.tree.map_structure(_resolved, loss),
        "`loss_weights`": weights,
        "`compute_loss`": model.compute_loss if is_overridden(model, "compute_loss") else None,
    }
    for key, update in updates_of(model).items():
        for role, given in {
            "the loss": update.loss,
            "`after`": update.after,
            "`when`": update.when,
        }.items():
            function = getattr(model, given, None) if isinstance(given, str) else given
            losses[f"{role} of the update {key!r}"] = function
    return {name: _text(value) for name, value in losses.items()}


def _steering(model: keras.Model, callbacks: list[Any]) -> dict[str, str]:
    """Returns the seed, and what sets the rates or stops the run."""
    texts = []
    for callback in map(innermost, callbacks):
        if isinstance(callback, _STEERING):
            # A callback changes the sign of its `min_delta` as it runs.
            kept = _arguments(callback).items()
            options = {k: v for k, v in kept if k not in ("verbose", "min_delta", "best")}
            texts.append(type(callback).__name__ + _text(options))
    found = {"what sets the rate or stops the run": ", ".join(texts) or "no callback"}
    for index, optimizer in enumerate(innermost_optimizers(model)):
        if _rate(optimizer)["rate"] is None:
            found[f"the schedule of optimizer {index}"] = _text(attribute(optimizer, _keras.RATE))
    seed = _keras.global_seed()
    return found if seed is None else found | {"the seed": _text(seed)}


def _model_numbers(model: keras.Model) -> dict[str, Any]:
    """Returns the public numbers that are attributes of the model, such as a loss's weight."""
    return {
        f"`{name}` of the model": _text(value)
        for (name,), value in plain_numbers(model).items()
        if isinstance(value, numbers.Number) and not name.startswith("_")
    }


def _layer_config(layer: keras.Layer) -> dict[str, Any]:
    """Returns a layer's class, and its config with a plain value for each key."""
    found: dict[str, Any] = {_CLASS: type(layer).__name__, "dtype": layer.dtype_policy.name}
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
