"""Opening the data arguments of a call as sources."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.data import loaders
from kerasloop.data.batch import ClassWeights, Narrowing, dense_targets
from kerasloop.data.convert import floatx
from kerasloop.data.feed import Transform
from kerasloop.data.resumable import StreamSource
from kerasloop.data.source import LIST_OF_BATCHES, ArraySource, NoData, Reading, Source, Table
from kerasloop.data.streams import CachedStream, Stream
from kerasloop.data.zip import Zip, ZipSource, is_source
from kerasloop.utils.checks import error_message
from kerasloop.utils.introspection import packages_of

_Parts = tuple[Any, Any, Any]  # Inputs, targets and sample weights.


def open_source(reading: Reading, parts: _Parts) -> Source:
    needs_none = reading.has_custom_step or all(reading.update_losses or [None])
    if needs_none and all(part is None for part in parts):
        return NoData(reading.name)
    return _as_source(_open(reading, parts, {}))


def open_set(reading: Reading, data: Any) -> Source:
    """Opens data that is written as `validation_data` is."""
    source = open_source(reading, _unpacked(reading, data))
    if source.endless and reading.steps is None:
        steps = "validation_steps" if reading.is_validation else "steps"
        raise ValueError(
            f"`{steps}` must say how much of {source.name} to use, since it is endless. "
            f"Received: {steps}=None"
        )
    return source


def open_split(reading: Reading, held: Reading, parts: _Parts, fraction: float) -> list[Source]:
    """Returns the sources for training, and for the `fraction` that is held out."""
    if is_source(parts[0]):
        raise ValueError(
            f"`validation_split` needs arrays, but `x` is a {type(parts[0]).__name__}. Pass "
            "`validation_data` instead."
        )
    table = Table(reading, *parts)
    row = math.floor(len(table.rows) * (1.0 - fraction))
    if row in (0, len(table.rows)):
        expected = f"a fraction that leaves some of the {len(table.rows)} rows on each side"
        raise ValueError(error_message("validation_split", expected, fraction))
    training = ArraySource(reading, table, table.rows[:row])
    return [training, ArraySource(held, table, table.rows[row:])]


def transforms_for(reading: Reading) -> list[Transform]:
    model, transforms = reading.model, list[Transform]()
    # A loss of the user's may take sparse targets.
    losses = keras.tree.flatten(_keras.loss_as_given(model)[0])
    is_builtin = all(getattr(loss, "__module__", "keras.").startswith("keras.") for loss in losses)
    if is_builtin and not reading.has_custom_loss:
        transforms.append(dense_targets)
    if reading.class_weight is not None:
        transforms.append(ClassWeights(reading.class_weight))
    # Only on TensorFlow does `fit` pass on float64. An update's loss gets the same on all backends.
    narrows = keras.config.backend() != "tensorflow" or any(reading.update_losses)
    dtypes = {floatx().name, *(layer.dtype for layer in _keras.all_layers(model))}
    if narrows and "float64" not in dtypes:
        transforms.append(Narrowing(reading.name))
    return transforms


def _unpacked(reading: Reading, data: Any) -> _Parts:
    if isinstance(data, list | tuple) and not 1 <= len(data) <= 3:
        raise ValueError(
            f"Expected `(x,)`, `(x, y)` or `(x, y, sample_weight)` as {reading.name}, and received "
            f"{len(data)} parts. " + LIST_OF_BATCHES * isinstance(data, list)
        )
    return keras.utils.unpack_x_y_sample_weight(data)


def _as_source(opened: Source | Stream) -> Source:
    return StreamSource(opened) if isinstance(opened, Stream) else opened


def _open(reading: Reading, parts: _Parts, readers: dict[int, str]) -> Source | Stream:
    """`readers` names the members of a `Zip` so far, by the id of their data."""
    (data, *others), name = parts, reading.name
    if not is_source(data):
        table = Table(reading, *parts)
        return ArraySource(reading, table, table.rows)
    for argument, value in zip(("y", "sample_weight"), others, strict=True):
        if value is not None:
            raise ValueError(
                f"`{argument}` must be None, since {name} is a {type(data).__name__}, whose "
                f"batches bring their own. Received a {type(value).__name__}."
            )
    if isinstance(data, Zip):
        return _open_zip(reading, data, readers)
    stream = _stream_class(data)(reading, data)
    if stream.length == 0 and not stream.is_distributed and reading.cluster.size == 1:
        raise ValueError(f"Cannot use {name}: it is empty, with a length of 0.")
    if stream.is_distributed and reading.place:
        raise TypeError(
            f"A `Zip` cannot hold a distributed dataset, and {name} is one. Join the datasets "
            "with `tf.data.Dataset.zip`, and distribute the result."
        )
    if stream.may_hold_position and (first := readers.setdefault(id(data), name)) != name:
        raise ValueError(
            f"The same {type(data).__name__} is both {first} and {name}, so reading one could "
            "move the other. Make one for each member."
        )
    is_once_enough = stream.restarts or stream.endless or reading.steps
    return CachedStream(reading, data) if reading.is_validation and not is_once_enough else stream


def _open_zip(reading: Reading, data: Zip, readers: dict[int, str]) -> Source:
    if reading.model.loss and not (all(reading.update_losses or [None]) or reading.overrides_loss):
        raise ValueError(
            f"The compiled loss cannot take the batches of {reading.name}, a `Zip`: each is a dict "
            "of its members' batches. Give a loss that takes them as `kerasloop.Update(loss=...)`."
        )
    opened = {}
    for index, (key, member) in enumerate(data.members.items()):
        own = dataclasses.replace(
            reading,
            name=f"the member {key!r} of {reading.name}",
            argument=f"{reading.argument}.members[{key!r}]",
            batch_size=data.batch_sizes[key] or reading.batch_size,
            place=f"{reading.place or reading.name}/{index}",
        )
        opened[key] = _open(own, _unpacked(own, member), readers)
    has_stream = any(isinstance(one, Stream) or one.runs_user_code for one in opened.values())
    if has_stream and not reading.is_validation:
        # The members' generators follow from NumPy's, and a later call needs other numbers.
        np.random.random()
    members = {key: _as_source(one) for key, one in opened.items()}
    return ZipSource(reading.name, members, data.until, rewinds=reading.method == "test_step")


def _stream_class(data: Any) -> type[Stream]:
    packages = packages_of(data)
    if "tensorflow" in packages and hasattr(type(data), "cardinality"):  # Not an iterator.
        from kerasloop.data import tfdata  # It imports TensorFlow.

        return tfdata.DatasetStream if hasattr(data, "batch") else tfdata.DistributedStream
    if isinstance(data, keras.utils.PyDataset):
        return loaders.PyDatasetStream
    if "grain" in packages:
        return loaders.GrainStream
    if loaders.is_hugging_face_stream(data):
        return loaders.HuggingFaceStream
    is_stateful = "torchdata" in packages and hasattr(data, "next_iter_state")
    return loaders.StatefulLoaderStream if is_stateful else Stream
