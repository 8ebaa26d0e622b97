"""From the data arguments of `fit_custom` to sources."""

import math
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.arguments import Arguments, SetArguments
from kerasloop.checks import wrong
from kerasloop.data.arrays import LIST_OF_BATCHES, ArraySource, Table
from kerasloop.data.kept import KeptSource
from kerasloop.data.opening import is_stream, open_stream
from kerasloop.data.source import Source
from kerasloop.data.streams import Expectations
from kerasloop.overrides import is_users, users_class_defines
from kerasloop.preprocessing import is_task

_TRAINING = "the training data"


def open_sources(
    model: keras.Model, arguments: Arguments, sets: list[SetArguments]
) -> tuple[Source, list[Source]]:
    """Returns the source for training, and one for each validation set."""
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
            return training, [_validation_arrays(sets[0], table, table.rows[len(rows) :])]
    return training, [_validation_source(model, one) for one in sets]


def _split_row(table: Table, arguments: Arguments) -> int:
    row = math.floor(len(table.rows) * (1.0 - arguments.validation_split))
    if row in (0, len(table.rows)):
        expected = f"a fraction that leaves some of the {len(table.rows)} rows on each side"
        raise ValueError(wrong("validation_split", expected, arguments.validation_split))
    return row


def _set_name(one: SetArguments) -> str:
    return "the validation data" if one.name is None else f"the validation set {one.name!r}"


def _validation_arrays(one: SetArguments, table: Table, rows: range) -> Source:
    return ArraySource(_set_name(one), table, rows, one.batch_size, one.steps, shuffle=False)


def _validation_source(model: keras.Model, one: SetArguments) -> Source:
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
    return source if source.restarts or one.steps else KeptSource(source)


def _table(model: keras.Model, name: str, argument: str, parts: tuple[Any, Any, Any]) -> Table:
    x = parts[0]
    if x is None or isinstance(x, str | bytes | int | float):
        expected = "arrays, a dataset, an iterable of batches or a function that returns one"
        raise TypeError(wrong(argument, expected, x))
    return Table(name, *parts, flat_series=is_task(model))


def _stream(
    model: keras.Model, name: str, parts: tuple[Any, Any, Any], step: str, shuffle: bool = False
) -> Source:
    data, *others = parts
    for argument, value in zip(("y", "sample_weight"), others, strict=True):
        if value is not None:
            raise ValueError(
                f"`{argument}` must be None, since {name} is a {type(data).__name__}, whose "
                f"batches bring their own. Received a {type(value).__name__}."
            )
    expectations = Expectations(
        rows_match=not _has_own_loss(model, step),
        packs_arrays=not _has_update_loss(model),
        flat_series=is_task(model),
    )
    return open_stream(name, data, expectations, shuffle)


def wants_floatx(model: keras.Model, step: str) -> bool:
    """Tells whether the user's code meets batches before any of Keras's has cast them."""
    if any(layer.dtype == "float64" for layer in [model, *_keras.sublayers(model)]):
        return False
    metrics = (type(metric).__mro__ for metric in _keras.metrics_as_given(model))
    has_own_metric = any(users_class_defines(classes, "update_state") for classes in metrics)
    return _has_own_loss(model, step) or is_users(model, "compute_metrics") or has_own_metric


def _has_own_loss(model: keras.Model, step: str) -> bool:
    return is_users(model, step) or is_users(model, "compute_loss") or _has_update_loss(model)


def _has_update_loss(model: keras.Model) -> bool:
    return any(update.loss for update in getattr(model.optimizer, "updates", {}).values())
