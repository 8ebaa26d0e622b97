"""The settings of a script, which a resume compares to notice an edit."""

import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from kerasloop import _keras
from kerasloop.checkpoint import descriptions
from kerasloop.checkpoint.schema import SetName, Settings
from kerasloop.data.source import Source
from kerasloop.utils.checks import listed, warn
from kerasloop.utils.notes import Notes

Description = dict[str, Any]
Describe = Callable[[Any], Description]

# These keys of a layer's config decide how it is trained, and not what its weights mean.
_OF_TRAINING = re.compile(r"initializer|regularizer|constraint|seed|dtype|trainable| code$")


class _LastCall(NamedTuple):
    """A model, layer or optimizer as its last call with a checkpoint found it and left it."""

    directory: pathlib.Path
    asked: Description
    left: Description


# What a callback left behind in this process is no edit of the script.
_last_calls: dict[Describe, Notes[_LastCall]] = {}
_read_for: Notes[pathlib.Path] = Notes()  # The folder of the last run that read some data.


class ScriptSettings:
    """The settings of one call, as they are before any callback has run."""

    def __init__(
        self,
        model: keras.Model,
        x: Source,
        sets: Mapping[SetName, Source],
        directory: pathlib.Path,
        *,
        call_options: dict[str, str],
        callbacks: list[Any],
    ) -> None:
        self.directory = directory
        self._model = model
        self._sources = [x, *sets.values()]
        self._seen: dict[tuple[int, Describe], tuple[Any, Description]] = {}
        self._settings: Settings = {
            "rates": [],
            "optimizer_options": descriptions.optimizer_options(model),
            "losses": descriptions.losses(model),
            "other_options": call_options | self._asked(model, descriptions.model_numbers),
            "layers": None,
            "steering": descriptions.steering(model, callbacks),
            "training_arrays": x.checksum(),
            "validation_arrays": {name: source.checksum() for name, source in sets.items()},
        }
        self.settings()

    def settings(self) -> Settings:
        """Adds the layers and the optimizers that have come to light, as by a build."""
        optimizers, config = descriptions.with_rates(self._model), descriptions.layer_config
        self._settings["rates"] = [self._asked(one, _rate)["rate"] for one in optimizers]
        self._settings["layers"] = [
            self._asked(layer, config) if layer.built else config(layer) for layer in self._layers()
        ]
        return self._settings

    def has_read(self, source: Source) -> bool:
        """Tells whether an earlier call of this run, in this process, was given the same object."""
        return _read_for.get(source.data) == self.directory

    def note_sources(self) -> None:
        """Call once the run has taken them."""
        sources = list(self._sources)
        for source in sources:
            sources += [member.source for member in source.members.values()]
            if source.data is not None:
                _read_for.put(source.data, self.directory)

    def warn_of_edits(self, saved: Settings) -> None:
        if edits := self._edits(saved):
            warn(
                f"The script has changed since the checkpoint in '{self.directory}' was saved: "
                f"{'; '.join(edits)}. The saved run goes on with these changes. For a new run, "
                "choose another folder."
            )

    def refuse_edits(self, saved: Settings, streams: list[str]) -> None:
        """For a finished run. `streams` name the sources that begin with another batch."""
        now, edits = self._settings, self._edits(saved)
        rates = zip(
            descriptions.with_rates(self._model), saved["rates"], now["rates"], strict=False
        )
        edits += [
            f"the learning rate of {optimizer.name} was {before:g} and is now {rate:g}"
            for optimizer, before, rate in rates
            if before is not None and rate is not None and before != rate
        ]
        edits += _differences(saved["steering"], now["steering"])
        if added := now["validation_arrays"].keys() - saved["validation_arrays"].keys():
            edits.append(f"the run has no validation set {listed(added)}")
        edits += [f"{name} begins with another batch" for name in streams]
        if edits:
            raise ValueError(
                f"The run in '{self.directory}' is finished, and is of another script: "
                f"{'; '.join(edits)}. Give each run its own folder. To train that one further "
                "with these changes, raise `epochs` or `max_steps`."
                + ' If the data is only random, seed it or pass `replay="none"`.'
                * bool(streams)
            )

    def take_edited_rates(self, saved: Settings, say: Callable[[str], None]) -> None:
        optimizers = descriptions.with_rates(self._model)
        rates = zip(optimizers, saved["rates"], self._settings["rates"], strict=False)
        for optimizer, before, now in rates:
            if before != now and now is not None:
                optimizer.learning_rate = now
                say(f"The learning rate of {optimizer.name} is now {now:g}, as the script says.")

    def close(self) -> None:
        for (_, describe), (subject, asked) in self._seen.items():
            last = _LastCall(self.directory, asked, describe(subject))
            _last_calls.setdefault(describe, Notes()).put(subject, last)

    def _layers(self) -> list[keras.Layer]:
        """A `Sequential` makes an input and a graph of its own when it is built."""
        layers = _keras.all_layers(self._model)
        graphs = [vars(layer).get("_functional") for layer in layers]
        return [x for x in layers if not (isinstance(x, keras.layers.InputLayer) or x in graphs)]

    def _asked(self, subject: Any, describe: Describe) -> Description:
        """Returns the first description in this call, without what an earlier one left behind."""
        if (id(subject), describe) not in self._seen:
            now = describe(subject)
            last = _last_calls.get(describe, Notes()).get(subject)
            if last and last.directory == self.directory:
                edited = {k: v for k, v in now.items() if k not in last.left or last.left[k] != v}
                now = last.asked | edited
            self._seen[id(subject), describe] = subject, now
        return self._seen[id(subject), describe][1]

    def _edits(self, saved: Settings) -> list[str]:
        """Returns those that a run can take, but for its rates. Raises for any other."""
        now = self._settings
        edits = [
            *self._layer_edits(saved["layers"]),
            *_differences(saved["optimizer_options"], now["optimizer_options"]),
            *_differences(saved["losses"], now["losses"]),
            *_differences(saved["other_options"], now["other_options"]),
        ]
        if saved["training_arrays"] != now["training_arrays"]:
            edits.append("the training data has other contents")
        for name, checksum in now["validation_arrays"].items():
            if saved["validation_arrays"].get(name, checksum) != checksum:
                label = "data" if name is None else f"set {name!r}"
                edits.append(f"the validation {label} has other contents")
        return edits

    def _layer_edits(self, saved: list[Description] | None) -> list[str]:
        """A number or a switch may change, as `rate` or `pretrained`. An activation may not."""
        if saved is None:
            return []
        layers, now, edits = self._layers(), self._settings["layers"] or [], []
        for layer, before, after in zip(layers, saved, now, strict=False):
            for key in sorted(after, key=descriptions.CLASS.__ne__):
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
            f"The checkpoint in '{self.directory}' is of another run, with another model: "
            f"{difference}. Give each run its own folder."
        )


def _rate(optimizer: keras.Optimizer) -> Description:
    return {"rate": descriptions.rate(optimizer)}


def _differences(before: Description, after: Description) -> list[str]:
    return [
        f"{name} was {before[name]} and is now {value}"
        for name, value in after.items()
        if before.get(name, value) != value
    ]
