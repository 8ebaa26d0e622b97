"""Opening the data arguments of a call as sources."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.arguments import Arguments, ValidationSet
from kerasloop.backend import backend
from kerasloop.data.arrays import LIST_OF_BATCHES, ArraySource, Table
from kerasloop.data.cached import CachedSource
from kerasloop.data.leaves import is_stream
from kerasloop.data.loaders import (
    GrainSource,
    HuggingFaceSource,
    StatefulLoaderSource,
    is_hugging_face_stream,
)
from kerasloop.data.pydataset import PyDatasetSource
from kerasloop.data.source import Source
from kerasloop.data.streams import BatchRules, StreamSource
from kerasloop.data.zip import Zip
from kerasloop.data.zip_source import ZipSource
from kerasloop.utils.checks import error_message
from kerasloop.utils.introspection import is_overridden, is_task

_TRAINING = "the training data"
_Parts = tuple[Any, Any, Any]  # Inputs, targets and sample weights.


def open_sources(
    model: keras.Model, arguments: Arguments, sets: list[ValidationSet]
) -> tuple[Source, dict[str | None, Source]]:
    """Returns the source for training, and by name that of each validation set."""
    parts, size = (arguments.x, arguments.y, arguments.sample_weight), arguments.batch_size
    opener = _Opener(model, "train_step", "x", size, arguments.steps_per_epoch, arguments.shuffle)
    if arguments.splits:
        return _split(opener, parts, arguments.validation_split, sets[0])
    training = opener.open(_TRAINING, parts)
    if training.endless and not arguments.allows_endless_data:
        raise ValueError(
            "The training data is endless, so `steps_per_epoch`, `max_steps` or `max_time` "
            "must say when to stop. Received none of them."
        )
    return training, {one.name: open_set(model, one, is_validation=True) for one in sets}


def open_set(model: keras.Model, one: ValidationSet, is_validation: bool) -> Source:
    """Returns the source of a set that is validated in each epoch, or else evaluated once."""
    argument, steps = ("validation_data", "validation_steps") if is_validation else ("x", "steps")
    opener = _Opener(model, "test_step", argument, one.batch_size, one.steps, False, is_validation)
    source = opener.open_packed(_set_name(one, is_validation), one.data)
    if source.endless and one.steps is None:
        raise ValueError(
            f"`{steps}` must say how much of {source.name} to use, since it is endless. "
            f"Received: {steps}=None"
        )
    return source


def _set_name(one: ValidationSet, is_validation: bool) -> str:
    kind = "validation" if is_validation else "evaluation"
    return f"the {kind} data" if one.name is None else f"the {kind} set {one.name!r}"


def _split(
    opener: "_Opener", parts: _Parts, fraction: float, held: ValidationSet
) -> tuple[Source, dict[str | None, Source]]:
    if is_stream(parts[0]):
        raise ValueError(
            f"`validation_split` needs arrays, but `x` is a {type(parts[0]).__name__}. Pass "
            "`validation_data` instead."
        )
    table = opener.table(_TRAINING, parts)
    row = math.floor(len(table.rows) * (1.0 - fraction))
    if row in (0, len(table.rows)):
        expected = f"a fraction that leaves some of the {len(table.rows)} rows on each side"
        raise ValueError(error_message("validation_split", expected, fraction))
    name, rest = _set_name(held, is_validation=True), table.rows[row:]
    validation = ArraySource(name, table, rest, held.batch_size, held.steps, shuffle=False)
    return opener.arrays(_TRAINING, table, table.rows[:row]), {None: validation}


@dataclasses.dataclass(frozen=True)
class _Opener:
    """The maker of the source for one data argument, with the options that the call gave for it."""

    model: keras.Model
    method: str  # The step that takes the batches.
    argument: str
    batch_size: int | None
    steps: int | None
    shuffle: bool | str
    is_validation: bool = False
    place: str = ""  # Only of a member: its index in each `Zip` around it.
    readers: dict[int, str] = dataclasses.field(default_factory=dict)  # By the id of their data.

    @property
    def is_member(self) -> bool:
        return bool(self.place)

    def open_packed(self, name: str, data: Any) -> Source:
        """Opens data that is written as `validation_data` is."""
        is_list = isinstance(data, list)
        if isinstance(data, list | tuple) and not 1 <= len(data) <= 3:
            raise ValueError(
                f"Expected `(x,)`, `(x, y)` or `(x, y, sample_weight)` as {name}, and received "
                f"{len(data)} parts. " + LIST_OF_BATCHES * is_list
            )
        source = self.open(name, keras.utils.unpack_x_y_sample_weight(data))
        source.may_be_batches |= is_list and isinstance(data[0], tuple)
        return source

    def open(self, name: str, parts: _Parts) -> Source:
        data, *others = parts
        if not is_stream(data):
            table = self.table(name, parts)
            return self.arrays(name, table, table.rows)
        for argument, value in zip(("y", "sample_weight"), others, strict=True):
            if value is not None:
                raise ValueError(
                    f"`{argument}` must be None, since {name} is a {type(data).__name__}, whose "
                    f"batches bring their own. Received a {type(value).__name__}."
                )
        return self._zip(name, data) if isinstance(data, Zip) else self._stream(name, data)

    def table(self, name: str, parts: _Parts) -> Table:
        x = parts[0]
        if x is None or isinstance(x, str | bytes | int | float):
            expected = "arrays, a dataset, an iterable of batches or a function that returns one"
            raise TypeError(error_message(self.argument, expected, x))
        return Table(name, *parts, flat_series=is_task(self.model))

    def arrays(self, name: str, table: Table, rows: range) -> Source:
        steps = None if self.is_member else self.steps  # A member restarts as often as it must.
        return ArraySource(name, table, rows, self.batch_size, steps, self.shuffle)

    def _stream(self, name: str, data: Any) -> Source:
        rules = BatchRules(
            model=self.model,
            rows_match=not _has_custom_loss(self.model, self.method),
            packs_arrays=not self.is_member,
            flat_series=is_task(self.model),
        )
        if _is_distributed(data):
            return self._distributed(name, data, rules)
        source = _source_for(name, data, rules, bool(self.shuffle))
        if source.may_hold_position and (first := self.readers.setdefault(id(data), name)) != name:
            raise ValueError(
                f"The same {type(data).__name__} is both {first} and {name}, so reading one could "
                "move the other. Make one for each member."
            )
        is_once_enough = source.restarts or source.endless or self.steps
        return CachedSource(source) if self.is_validation and not is_once_enough else source

    def _distributed(self, name: str, data: Any, rules: BatchRules) -> Source:
        from kerasloop.data.tfdistributed import DistributedSource  # It imports TensorFlow.

        if self.is_member:
            raise TypeError(
                f"A `Zip` cannot hold a distributed dataset, and {name} is one. Join the datasets "
                "with `tf.data.Dataset.zip`, and distribute the result."
            )
        return DistributedSource(
            name, data, rules, getattr(self.model, "distribute_strategy", None)
        )

    def _zip(self, name: str, data: Zip) -> Source:
        if _uses_compiled_loss(self.model, self.method):
            raise ValueError(
                f"The compiled loss cannot take the batches of {name}, a `Zip`: each is a dict of "
                "its members' batches. Give a loss that takes them as `kerasloop.Update(loss=...)`."
            )
        sources, place = {}, self.place or name
        for index, (key, member) in enumerate(data.members.items()):
            size, argument = data.batch_sizes[key] or self.batch_size, f"members[{key!r}]"
            opener = dataclasses.replace(
                self, argument=argument, batch_size=size, place=f"{place}/{index}"
            )
            sources[key] = opener.open_packed(f"the member {key!r} of {name}", member)
        if not self.is_validation and any(source.runs_user_code for source in sources.values()):
            # The members' generators follow from NumPy's, and a later call needs other numbers.
            np.random.random()
        return ZipSource(name, sources, data.until, self.method == "test_step", place)


def _is_distributed(data: Any) -> bool:
    return any(cls.__name__ == "DistributedDatasetInterface" for cls in type(data).__mro__)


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
    elif is_hugging_face_stream(data):
        source = HuggingFaceSource(name, data, rules)
    elif "torchdata" in packages and hasattr(data, "next_iter_state"):
        source = StatefulLoaderSource(name, data, rules)
    else:
        source = StreamSource(name, data, rules)
    if source.length == 0:
        raise ValueError(f"Cannot use {name}: it is empty, with a length of 0.")
    return source


def wants_floatx(model: keras.Model, method: str) -> bool:
    """Tells whether the backend narrows batches. An update's loss gets the same on all."""
    if any(layer.dtype == "float64" for layer in _keras.all_layers(model)):
        return False
    return not backend().KEEPS_FLOAT64 or any(_update_losses(model, method))


def wants_dense_targets(model: keras.Model, method: str) -> bool:
    """Tells whether only the losses of Keras see the targets. The user's may take sparse ones."""
    losses = keras.tree.flatten(_keras.loss_as_given(model)[0])
    modules = (getattr(loss, "__module__", "keras.") for loss in losses)
    return not _has_custom_loss(model, method) and all(m.startswith("keras.") for m in modules)


def _has_custom_loss(model: keras.Model, method: str) -> bool:
    return _overrides_loss(model, method) or any(_update_losses(model, method))


def _uses_compiled_loss(model: keras.Model, method: str) -> bool:
    losses = _update_losses(model, method) or [None]
    return bool(model.loss) and not all(losses) and not _overrides_loss(model, method)


def _overrides_loss(model: keras.Model, method: str) -> bool:
    return any(is_overridden(model, name) for name in (method, "compute_loss"))


def _update_losses(model: keras.Model, method: str) -> list[Any]:
    updates = getattr(model.optimizer, "updates", {}).values()
    return [update.loss for update in updates if update.validate or method == "train_step"]
