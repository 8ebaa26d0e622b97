"""The arguments of `fit_custom` and `evaluate_custom`, checked."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import keras

from kerasloop.checkpoint.options import Checkpoint
from kerasloop.data.zip import is_source
from kerasloop.runners import runner_class
from kerasloop.utils import checks
from kerasloop.utils.checks import error_message, listed, warn

_NO_EPOCH_LIMIT = 2**31 - 1  # Callbacks expect an int.
_VERBOSITIES = ("auto", 0, 1, 2)


@dataclasses.dataclass
class ValidationSet:
    """One set of data, and when and how much of it is evaluated."""

    name: str | None  # None for a single set that was passed as `fit` takes it.
    data: Any
    steps: int | None
    batch_size: int | None
    frequency: int | frozenset[int] = 1

    def is_due(self, epoch: int) -> bool:
        if isinstance(self.frequency, int):
            return (epoch + 1) % self.frequency == 0
        return epoch + 1 in self.frequency


@dataclasses.dataclass(kw_only=True)
class Arguments:
    """The arguments of one call, named as in `fit_custom`."""

    x: Any
    y: Any
    batch_size: Any
    epochs: Any
    verbose: Any
    callbacks: Any
    validation_split: Any
    validation_data: Any
    shuffle: Any
    class_weight: Any
    sample_weight: Any
    initial_epoch: Any
    steps_per_epoch: Any
    validation_steps: Any
    validation_batch_size: Any
    validation_freq: Any
    max_steps: Any
    max_time: Any
    checkpoint: Any
    engine: Any
    max_block_steps: Any
    record_steps: Any

    def __post_init__(self) -> None:
        self._until_data_ends = _means_all(self.steps_per_epoch)
        self.steps_per_epoch = _step_count("steps_per_epoch", self.steps_per_epoch)
        for name in ("batch_size", "max_steps", "max_block_steps"):
            setattr(self, name, checks.check_optional_int(name, getattr(self, name)))
        self.epochs = checks.check_optional_int("epochs", self.epochs, least=0)
        self.initial_epoch = checks.check_int("initial_epoch", self.initial_epoch, least=0)
        self.max_time = checks.check_seconds("max_time", self.max_time)
        checks.check_choice("verbose", self.verbose, _VERBOSITIES)
        checks.check_choice("shuffle", self.shuffle, (True, False, "batch", None))
        checks.check_choice("record_steps", self.record_steps, (False, True, "layers"))
        engines = ("auto", *runner_class.engines)
        if runner_class.engines and self.engine not in engines:
            expected = f"one of {listed(engines)} on the backend {keras.config.backend()}"
            raise ValueError(error_message("engine", expected, self.engine))
        self.shuffle = self.shuffle if self.shuffle == "batch" else bool(self.shuffle)
        split = self.validation_split = self.validation_split or 0.0
        if not (isinstance(split, numbers.Real) and 0 <= float(split) < 1):
            expected = "a fraction from 0 to below 1"
            raise ValueError(error_message("validation_split", expected, split))
        if self.class_weight is not None and self.sample_weight is not None:
            raise ValueError("Expected `class_weight` or `sample_weight`, and received both.")
        if isinstance(self.checkpoint, str | os.PathLike):
            self.checkpoint = Checkpoint(self.checkpoint)
        if not isinstance(self.checkpoint, Checkpoint | None):
            expected = "a folder or a `Checkpoint`"
            raise TypeError(error_message("checkpoint", expected, self.checkpoint))
        if self.epochs is None and not self.has_budget:
            self.epochs = 1
        self._obey_debug_limit("epochs", keras.config.max_epochs())
        self._obey_debug_limit("steps_per_epoch", keras.config.max_steps_per_epoch())

    @property
    def has_budget(self) -> bool:
        return self.max_steps is not None or self.max_time is not None

    @property
    def allows_endless_data(self) -> bool:
        return bool(self.steps_per_epoch) or self.has_budget or self._until_data_ends

    @property
    def splits(self) -> bool:
        return bool(self.validation_split) and self.validation_data is None

    def callback_params(self, pass_length: int | None) -> dict[str, Any]:
        steps, epochs = self.steps_per_epoch or pass_length, self.epochs
        if epochs is None and self.max_steps and steps:
            epochs = self.initial_epoch + math.ceil(self.max_steps / steps)
        epochs = _NO_EPOCH_LIMIT if epochs is None else epochs
        if self._until_data_ends and not self.steps_per_epoch:
            steps = -1
        return {"verbose": self.verbose, "epochs": epochs, "steps": steps}

    def validation_sets(self) -> list[ValidationSet]:
        data = self.validation_data
        sets: dict[Any, Any] = {} if data is None and not self.splits else {None: data}
        if isinstance(data, Mapping) and _names_sets("validation_data", data):
            sets = dict(data)

        def by_set(argument: str, check: Any, default: Any = None) -> dict[Any, Any]:
            value = getattr(self, argument)
            return checks.by_name(argument, value, sets, "validation sets", check, default)

        steps = by_set("validation_steps", _step_count)
        sizes = by_set("validation_batch_size", checks.check_optional_int)
        frequencies = by_set("validation_freq", _frequency, default=1)
        return [
            ValidationSet(name, one, steps[name], sizes[name] or self.batch_size, frequencies[name])
            for name, one in sets.items()
        ]

    def _obey_debug_limit(self, name: str, limit: int | None) -> None:
        value = getattr(self, name)
        if limit and (value is None or value > limit):
            warn(f"Limiting {name} to {limit}, as Keras's configuration says.")
            setattr(self, name, limit)


def evaluation_sets(parts: Any, steps: Any, batch_size: Any) -> list[ValidationSet]:
    """Returns the sets of a call of `evaluate_custom`."""
    x, y, sample_weight = parts
    is_dict = y is None and sample_weight is None and isinstance(x, Mapping)
    sets: dict[Any, Any] = dict(x) if is_dict and _names_sets("x", x) else {None: parts}
    steps = checks.by_name("steps", steps, sets, "sets", _step_count)
    sizes = checks.by_name("batch_size", batch_size, sets, "sets", checks.check_optional_int)
    return [ValidationSet(name, one, steps[name], sizes[name]) for name, one in sets.items()]


def _names_sets(argument: str, data: Mapping[Any, Any]) -> bool:
    sets = [name for name, value in data.items() if isinstance(value, tuple) or is_source(value)]
    if not data or 0 < len(sets) < len(data):
        raise ValueError(
            f"`{argument}` as a dict must hold only sets (tuples, or sources of batches) or "
            f"only arrays (named inputs). Received the sets {listed(sets)} and the arrays "
            f"{listed(name for name in data if name not in sets)}. Write `(x,)` for a set that "
            "has no targets."
        )
    checks.check_keys(argument, sets)
    return bool(sets)


def _means_all(steps: Any) -> bool:
    """In `fit`, a step count of -1 goes on until the data ends."""
    return isinstance(steps, numbers.Real) and steps == -1


def _step_count(name: str, value: Any) -> int | None:
    return None if _means_all(value) else checks.check_optional_int(name, value)


def _frequency(name: str, value: Any) -> int | frozenset[int]:
    if isinstance(value, list | tuple | set | range):
        return frozenset(checks.check_int(name, epoch, least=0) for epoch in value)
    return checks.check_int(name, value)
