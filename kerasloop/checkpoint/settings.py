"""The settings of a script, which a resume compares to notice an edit."""

import contextlib
import functools
import inspect
import pathlib
import reprlib
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.checkpoint.schema import SetName, Settings
from kerasloop.data.source import Source
from kerasloop.updates.group import OptimizerGroup
from kerasloop.updates.optimizers import all_optimizers, members
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import closed_over, is_overridden

_Sets = Mapping[SetName, Source]
_PLAIN = (bool, int, float, str, type(None))


class _LastCall(NamedTuple):
    """An optimizer's rates in its last call with a checkpoint."""

    directory: pathlib.Path
    asked: float | None
    left: float | None


# A rate that a callback left behind in this process is no edit of the script.
_last_calls: weakref.WeakKeyDictionary[keras.Optimizer, _LastCall] = weakref.WeakKeyDictionary()


class ScriptSettings:
    """The settings of one call, as they are before any callback has run."""

    def __init__(
        self, model: keras.Model, class_weight: Any, x: Source, sets: _Sets, directory: pathlib.Path
    ) -> None:
        self._model = model
        self._directory = directory.resolve()
        self._settings: Settings = {
            "rates": [],
            "optimizer_options": _optimizer_options(model),
            "losses": _losses(model) | {"`class_weight`": _text(class_weight)},
            "training_arrays": x.checksum(),
            "validation_arrays": {name: source.checksum() for name, source in sets.items()},
        }
        self.settings()

    def settings(self) -> Settings:
        """Adds the rates of optimizers that have come to light, as a `MultiOptimizer`'s do."""
        rates = self._settings["rates"]
        rates += map(self._asked_rate, _with_rates(self._model)[len(rates) :])
        return self._settings

    def warn_of_edits(self, saved: Settings) -> None:
        now = self._settings
        edits = [
            f"{name} was {before[name]} and is now {value}"
            for before, after in [
                (saved["optimizer_options"], now["optimizer_options"]),
                (saved["losses"], now["losses"]),
            ]
            for name, value in after.items()
            if before.get(name, value) != value
        ]
        if saved["training_arrays"] != now["training_arrays"]:
            edits.append("the training data has other contents")
        for name, checksum in now["validation_arrays"].items():
            if saved["validation_arrays"].get(name, checksum) != checksum:
                label = "data" if name is None else f"set {name!r}"
                edits.append(f"the validation {label} has other contents")
        if edits:
            warn(
                f"The script has changed since the checkpoint in '{self._directory}' was saved: "
                f"{'; '.join(edits)}. The saved run goes on with these changes. For a new run, "
                "choose another folder."
            )

    def take_edited_rates(self, saved: Settings, say: Callable[[str], None]) -> None:
        rates = zip(_with_rates(self._model), saved["rates"], self._settings["rates"], strict=False)
        for optimizer, before, now in rates:
            if before != now and now is not None:
                optimizer.learning_rate = now
                say(f"The learning rate of {optimizer.name} is now {now:g}, as the script says.")

    def close(self) -> None:
        rates = self._settings["rates"]
        for optimizer, asked in zip(_with_rates(self._model), rates, strict=False):
            _last_calls[optimizer] = _LastCall(self._directory, asked, _rate(optimizer))

    def _asked_rate(self, optimizer: keras.Optimizer) -> float | None:
        rate, last = _rate(optimizer), _last_calls.get(optimizer)
        is_as_left = last and (last.directory, last.left) == (self._directory, rate)
        return last.asked if last and is_as_left else rate


def _with_rates(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the innermost optimizers, each once."""
    return list(dict.fromkeys(one for held in all_optimizers(model) for one in members(held)))


def _rate(optimizer: keras.Optimizer) -> float | None:
    rate = optimizer.learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None


def _optimizer_options(model: keras.Model) -> dict[str, str]:
    options = {}
    outer = [one for one in all_optimizers(model) if not isinstance(one, OptimizerGroup)]
    for index, optimizer in enumerate(dict.fromkeys(_with_rates(model) + outer)):
        for name, value in _arguments(optimizer).items():
            options[f"`{name}` of optimizer {index} ({type(optimizer).__name__})"] = _text(value)
    for key, update in getattr(model.optimizer, "updates", {}).items():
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
    for key, update in getattr(model.optimizer, "updates", {}).items():
        for role, given in [("the loss", update.loss), ("`after`", update.after)]:
            function = getattr(model, given, None) if isinstance(given, str) else given
            losses[f"{role} of the update {key!r}"] = function
    return {name: _text(value) for name, value in losses.items()}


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
