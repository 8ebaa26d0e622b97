"""Opening the data arguments of `fit_custom` as sources."""

import math
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.arguments import Arguments, ValidationSet
from kerasloop.backend import backend
from kerasloop.data.arrays import LIST_OF_BATCHES, ArraySource, Table
from kerasloop.data.cached import CachedSource
from kerasloop.data.leaves import is_stream
from kerasloop.data.loaders import GrainSource, HuggingFaceSource, StatefulLoaderSource
from kerasloop.data.pydataset import PyDatasetSource
from kerasloop.data.source import Source
from kerasloop.data.streams import BatchRules, StreamSource
from kerasloop.utils.checks import error_message
from kerasloop.utils.introspection import is_overridden, is_task, overrides_any

_TRAINING = "the training data"


def open_sources(
    model: keras.Model, arguments: Arguments, sets: list[ValidationSet]
) -> tuple[Source, dict[str | None, Source]]:
    """Returns the source for training, and by name that of each validation set."""
    x, y, weights = arguments.x, arguments.y, arguments.sample_weight
    training: Source
    if is_stream(x):
        if arguments.splits:
            raise ValueError(
                f"`validation_split` needs arrays, but `x` is a {type(x).__name__}. Pass "
                "`validation_data` instead."
            )
        training = _stream(model, _TRAINING, (x, y, weights), "train_step", bool(arguments.shuffle))
        if training.endless and not arguments.allows_endless_data:
            raise ValueError(
                "The training data is endless, so `steps_per_epoch`, `max_steps` or `max_time` "
                "must say when to stop. Received none of them."
            )
    else:
        table = _table(model, _TRAINING, "x", (x, y, weights))
        rows = table.rows[: _split_row(table, arguments) if arguments.splits else None]
        size, steps = arguments.batch_size, arguments.steps_per_epoch
        training = ArraySource(_TRAINING, table, rows, size, steps, arguments.shuffle)
        if arguments.splits:
            return training, {None: _validation_arrays(sets[0], table, table.rows[len(rows) :])}
    return training, {one.name: _validation_source(model, one) for one in sets}


def _split_row(table: Table, arguments: Arguments) -> int:
    row = math.floor(len(table.rows) * (1.0 - arguments.validation_split))
    if row in (0, len(table.rows)):
        expected = f"a fraction that leaves some of the {len(table.rows)} rows on each side"
        raise ValueError(error_message("validation_split", expected, arguments.validation_split))
    return row


def _set_name(one: ValidationSet) -> str:
    return "the validation data" if one.name is None else f"the validation set {one.name!r}"


def _validation_arrays(one: ValidationSet, table: Table, rows: range) -> Source:
    return ArraySource(_set_name(one), table, rows, one.batch_size, one.steps, shuffle=False)


def _validation_source(model: keras.Model, one: ValidationSet) -> Source:
    name, data = _set_name(one), one.data
    is_list = isinstance(data, list)
    if isinstance(data, list | tuple) and not 1 <= len(data) <= 3:
        raise ValueError(
            f"Expected `(x,)`, `(x, y)` or `(x, y, sample_weight)` as {name}, and received "
            f"{len(data)} parts. " + LIST_OF_BATCHES * is_list
        )
    parts = keras.utils.unpack_x_y_sample_weight(data)
    if not is_stream(parts[0]):
        table = _table(model, name, "validation_data", parts)
        table.may_be_batches |= is_list and isinstance(data[0], tuple)
        return _validation_arrays(one, table, table.rows)
    source = _stream(model, name, parts, "test_step")
    if source.endless and one.steps is None:
        raise ValueError(
            f"`validation_steps` must say how much of {name} to use, since it is endless. "
            "Received: validation_steps=None"
        )
    return source if source.restarts or one.steps else CachedSource(source)


def _table(model: keras.Model, name: str, argument: str, parts: tuple[Any, Any, Any]) -> Table:
    x = parts[0]
    if x is None or isinstance(x, str | bytes | int | float):
        expected = "arrays, a dataset, an iterable of batches or a function that returns one"
        raise TypeError(error_message(argument, expected, x))
    return Table(name, *parts, flat_series=is_task(model))


def _stream(
    model: keras.Model, name: str, parts: tuple[Any, Any, Any], method: str, shuffle: bool = False
) -> Source:
    data, *others = parts
    for argument, value in zip(("y", "sample_weight"), others, strict=True):
        if value is not None:
            raise ValueError(
                f"`{argument}` must be None, since {name} is a {type(data).__name__}, whose "
                f"batches bring their own. Received a {type(value).__name__}."
            )
    rules = BatchRules(
        rows_match=not _has_custom_loss(model, method),
        packs_arrays=not _has_update_loss(model),
        flat_series=is_task(model),
    )
    return _source_for(name, data, rules, shuffle)


def _source_for(name: str, data: Any, rules: BatchRules, shuffle: bool) -> Source:
    source: Source
    packages = {cls.__module__.partition(".")[0] for cls in type(data).__mro__}
    if "tensorflow" in packages and hasattr(data, "cardinality"):  # Not an iterator.
        from kerasloop.data.tfdata import DatasetSource  # It imports TensorFlow.

        source = DatasetSource(name, data, rules)
    elif isinstance(data, keras.utils.PyDataset):
        source = PyDatasetSource(name, data, rules, shuffle)
    elif "grain" in packages:
        source = GrainSource(name, data, rules)
    elif "datasets" in packages and hasattr(data, "set_epoch") and hasattr(data, "epoch"):
        source = HuggingFaceSource(name, data, rules)
    elif "torchdata" in packages and hasattr(data, "next_iter_state"):
        source = StatefulLoaderSource(name, data, rules)
    else:
        source = StreamSource(name, data, rules)
    if source.length == 0:
        raise ValueError(f"Cannot use {name}: it is empty, with a length of 0.")
    return source


def wants_floatx(model: keras.Model, method: str) -> bool:
    """Tells whether the backend narrows batches, or the user's code meets them uncast."""
    if any(layer.dtype == "float64" for layer in _keras.all_layers(model)):
        return False
    if not backend().KEEPS_FLOAT64:
        return True
    metrics = (type(metric).__mro__ for metric in _keras.metrics_as_given(model))
    has_custom_metric = any(overrides_any(classes, "update_state") for classes in metrics)
    has_custom_metric |= is_overridden(model, "compute_metrics")
    return has_custom_metric or _has_custom_loss(model, method)


def _has_custom_loss(model: keras.Model, method: str) -> bool:
    return _has_update_loss(model) or any(is_overridden(model, m) for m in (method, "compute_loss"))


def _has_update_loss(model: keras.Model) -> bool:
    return any(update.loss for update in getattr(model.optimizer, "updates", {}).values())
