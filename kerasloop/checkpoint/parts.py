"""The parts of a run that exist only to be saved: variables, attributes and signatures."""

import collections
import contextlib
import copy
import functools
import pathlib
import pickle
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from kerasloop import _keras, backend
from kerasloop.checkpoint.migration import variables_of_version_1
from kerasloop.checkpoint.store import write_through
from kerasloop.diagnostics.monitor import StepRecord
from kerasloop.mixin_state import MixinState
from kerasloop.runners.base import Effects, Runner
from kerasloop.updates.group import OptimizerGroup
from kerasloop.updates.variables import (
    GLOBAL_SEED,
    accumulators,
    attribute_optimizers,
    build_for_indices,
    untracked_variables,
    unwrapped,
    weight_indices,
    weights_and_optimizer_state,
    weights_by_layer,
)
from kerasloop.utils import codec
from kerasloop.utils.checks import listed, warn
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import ABSENT, Notes, Values, assign_plain, updates_of

CHUNK_STEPS = 8192
_DTYPE = "<f4"

_IN_WORDS = {
    "weights": "model's weights",
    "layers": "model's layers",
    "frozen": "frozen weights",
    "optimizer_names": "optimizer names",
    "trained": "optimizers' weights",
    "variables": "optimizers' state",
    "batch_size": "batch size",
    "rows": "data length",
    "batches": "number of batches",
    "members": "members of the `Zip`",
    "until": "`until` of the `Zip`",
}
# By folder, what an object held before the calls that changed it.
_originals: Notes[dict[pathlib.Path, Values]] = Notes()


class Stateful(Protocol):
    """A part of a run."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Part(NamedTuple):
    """A part that is made of two functions."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], Any]


def backend_state(model: keras.Model) -> Part:
    load = functools.partial(backend.restore_extra_state, model)
    return Part(functools.partial(backend.extra_state, model), load)


class StepVariables:
    """The variables that a step uses beside the weights: metrics, seeds, and outside ones."""

    def __init__(self, mixin: MixinState, runner: Runner) -> None:
        self._mixin = mixin
        self._runner = runner
        self._has_warned = False

    def by_key(self) -> dict[str, Any]:
        held = self._held()
        effects = self._effects(held)
        read = effects.small_reads()
        return (
            {key: v for key, v in held.items() if not key.startswith("metric/")}
            | _metrics_by_name(self._mixin)
            | {f"outside/{index}": variable for index, variable in enumerate(effects.changed)}
            # With their count, so that none gets another's value after an edit.
            | {f"read/{index}/{len(read)}": variable for index, variable in enumerate(read)}
        )

    def lacks_any(self, state: State) -> bool:
        return not state.keys() <= self._targets().keys()

    def state_dict(self) -> State:
        if not self._has_warned:
            self._has_warned = True
            self._warn_of_unsaved(self._effects(self._held()))
        variables = self.by_key() | self._runner.own_accumulators()
        return {key: list(map(np.asarray, backend.copies(v))) for key, v in variables.items()}

    def load_state_dict(self, state: State) -> None:
        if f"seed/{GLOBAL_SEED}" in state:
            with backend.outside_step(self._mixin.model):
                _keras.global_seed_generator()
        targets, lost = self._targets(), []
        for key, values in state.items():
            if key in targets and tuple(targets[key].shape) == values[0].shape:
                for local, value in zip(backend.copies(targets[key]), values, strict=False):
                    local.assign(value)
            elif key in targets or key.startswith(("outside/", "read/")):
                lost.append(key)
        if lost:
            warn(
                f"This resume is not exact: the saved variables {listed(lost, most=5)} no longer "
                "fit those that the step uses, which keep the values that the script gave them."
            )

    def _warn_of_unsaved(self, effects: Effects) -> None:
        if effects.stateful_random:
            warn(
                "A resume will not be exact: the step draws from TensorFlow's "
                f"{effects.stateful_random} op, whose state cannot be saved. Use `keras.random` "
                "with a `SeedGenerator`."
            )
        if names := effects.unsaved():
            is_untraced = (keras.config.backend(), self._runner.engine) == ("tensorflow", "eager")
            warn(
                "The step uses variables that the model does not hold, and that are not saved: "
                f"{listed(names, most=5)}. A resume is exact only if they never change. Make them "
                f"attributes of the model{', or use a compiled engine' * is_untraced}."
            )

    def _held(self) -> dict[str, Any]:
        # A trace shows these among its effects. A watched step does not, if it overflows.
        untracked = untracked_variables(self._mixin.model) if self._runner.runs_python else []
        return self._mixin.step_variables() | {f"optimizer/{i}": v for i, v in enumerate(untracked)}

    def _effects(self, held: dict[str, Any]) -> Effects:
        weights = weights_and_optimizer_state(self._mixin.model)
        return self._runner.effects([*weights, *held.values()])

    def _targets(self) -> dict[str, Any]:
        older = variables_of_version_1(self._mixin.metrics())
        return self.by_key() | accumulators(self._mixin.model) | older


class Attributes:
    """The plain attributes that the run has changed on some objects, since `watch` was called.

    The others are left to the script, which may be edited between two calls.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self._holders: dict[Any, tuple[Any, Callable[[Any], Values]]] = {}
        self._first: dict[Any, Values] = {}
        self._checksums: dict[Any, Values] = {}  # Of those that are not known to have changed.

    def watch(self, holders: dict[Any, Any], cleanup: contextlib.ExitStack) -> None:
        """Takes each object by its key, with the function that reads its attributes."""
        self._holders = holders
        for key, (holder, read) in holders.items():
            values = read(holder)
            self._first[key] = {place: _shallow_copy(value) for place, value in values.items()}
            self._checksums[key] = {place: _checksum(value) for place, value in values.items()}
            cleanup.callback(self._note_originals, key)

    def state_dict(self) -> dict[Any, Any]:
        state: dict[Any, Any] = {key: {} for key in self._holders}
        for key in self._holders:
            for place, value in self._changed(key).items():
                with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot hold it.
                    codec.check_types(place, "place")
                    state[key][place] = codec.to_bytes(value)
        return state

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        """Also undoes what an earlier call did to these very objects after its last save."""
        for key, (holder, _) in self._holders.items():
            originals = (_originals.get(holder) or {}).get(self._folder, {})
            values = {place: _shallow_copy(value) for place, value in originals.items()}
            for place, encoded in state.get(key, {}).items():
                values[place] = codec.from_bytes(encoded)
                self._checksums[key].pop(place, None)
            assign_plain(holder, values)

    def _changed(self, key: Any) -> Values:
        (holder, read), checksums = self._holders[key], self._checksums[key]
        values = read(holder)
        for place in values.keys() & checksums.keys():
            if _checksum(values[place]) != checksums[place]:
                del checksums[place]
        return {place: value for place, value in values.items() if place not in checksums}

    def _note_originals(self, key: Any) -> None:
        holder = self._holders[key][0]
        first = {place: self._first[key].get(place, ABSENT) for place in self._changed(key)}
        earlier = (_originals.get(holder) or {}).get(self._folder, {})
        _originals.put(holder, {self._folder: first | earlier})


class RecordFiles:
    """The step record. Its full chunks are files beside the checkpoints, each written once."""

    def __init__(self, record: StepRecord, mixin: MixinState, directory: pathlib.Path) -> None:
        self._record = record
        self._mixin = mixin
        self._directory = directory
        self._checksums: list[int] = []

    def state_dict(self) -> State | None:
        """Writes the chunks that are new, and returns the rest of the record."""
        if not (columns := self._record.columns):
            return None
        while True:
            start = len(self._checksums) * CHUNK_STEPS
            table = np.array([one[start : start + CHUNK_STEPS] for one in columns.values()], _DTYPE)
            if table.shape[1] < CHUNK_STEPS:
                chunks = list(self._checksums)
                return {"keys": [*columns], "names": self._names(), "chunks": chunks, "rest": table}
            path = self._path(len(self._checksums))
            path.unlink(missing_ok=True)  # Of a save that was cut short, or damaged.
            self._checksums.append(write_through(path, [table]))

    def load_state_dict(self, state: State | None) -> None:
        if state is None:
            return
        self._checksums, lost = list(state["chunks"]), []
        full = len(self._checksums) * CHUNK_STEPS
        table = np.pad(state["rest"], [(0, 0), (full, 0)], constant_values=np.nan)
        for index, expected in enumerate(self._checksums):
            path = self._path(index)
            if path.is_file() and zlib.crc32(content := path.read_bytes()) == expected:
                chunk = np.frombuffer(content, _DTYPE).reshape(-1, CHUNK_STEPS)
                table[: len(chunk), index * CHUNK_STEPS :][:, :CHUNK_STEPS] = chunk
            else:
                lost.append(path)
        if lost:
            warn(
                f"`history.steps` has NaN for {len(lost) * CHUNK_STEPS} earlier steps, since files "
                f"such as '{lost[0]}' are missing or damaged. The training is not affected."
            )
        # Keras numbers the layers anew when a notebook's cell is run again.
        renamed = dict(zip(state["names"], self._names(), strict=False))
        keys = ("/".join(renamed.get(x, x) for x in key.split("/", 1)) for key in state["keys"])
        self._record.put(0, table.shape[1], dict(zip(keys, table, strict=True)))

    def _names(self) -> list[str]:
        return [*self._mixin.meter.expected_keys(), *weights_by_layer(self._mixin.model)]

    def _path(self, index: int) -> pathlib.Path:
        return self._directory / f"kerasloop-steps-{index:06}.bin"


def _metrics_by_name(mixin: MixinState) -> dict[str, keras.Variable]:
    compiled = _keras.compiled_metrics(mixin.model)
    others = [metric for metric in mixin.metrics() if metric is not compiled]
    found: dict[str, keras.Variable] = {}
    for group, metrics in [("model", others), *_keras.compiled_metric_groups(mixin.model)]:
        names: list[str] = []
        for metric in sorted(dict.fromkeys(metrics), key=_name_and_number):
            name = _name_and_number(metric)[0]
            key = f"metric/{group}/{name}/{names.count(name)}"
            found |= {f"{key}/{index}": v for index, v in enumerate(metric.variables)}
            names.append(name)
    return found


def _name_and_number(metric: keras.Metric) -> tuple[str, int]:
    """Splits off the number that Keras gives a metric without a name, across the process."""
    match = re.fullmatch(r"(.*)_(\d+)", metric.name)
    if match and match[1].replace("_", "") == type(metric).__name__.lower():
        return match[1], int(match[2])
    return metric.name, 0


def _checksum(value: Any) -> list[int] | None:
    """Copies no array. The pickle is only measured, and never stored or loaded."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    except RuntimeError:  # JAX has deleted an array that a step was given.
        return None
    return [zlib.crc32(pickled), *(zlib.crc32(buffer.raw()) for buffer in buffers)]


def _shallow_copy(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set | collections.deque) else value


# Signatures: what a call must have in common with a checkpoint to go on from it


def signature(describe: Callable[[], State], directory: pathlib.Path) -> Part:
    """Returns a part that loads nothing, and refuses a state that is not its own."""
    return Part(describe, lambda saved: refuse_other_run(describe(), saved, directory))


def refuse_other_run(now: State, saved: State, directory: pathlib.Path) -> None:
    if difference := first_difference(now, saved):
        raise ValueError(
            f"The checkpoint in '{directory}' is of another run. It differs in {difference}. "
            "Give each run, and each phase of training, its own folder."
        )


def first_difference(now: State, saved: State) -> str | None:
    found = ((key, _difference(key, saved.get(key), now[key])) for key in _fixed(now))
    return next((f"the {_IN_WORDS.get(key, key)}: {text}" for key, text in found if text), None)


def weights_signature(model: keras.Model) -> State:
    """Names are left out, since Keras numbers those of a model's layers across the process."""
    return {
        "weights": [_kind(weight) for weight in model.weights],
        "layers": [type(layer).__name__ for layer in _keras.sublayers(model) if layer.weights],
    }


def model_signature(model: keras.Model, frozen: list[int]) -> State:
    return weights_signature(model) | {
        "frozen": frozen,
        "optimizer_names": list(updates_of(model)),
        "optimizers": [type(unwrapped(optimizer)).__name__ for optimizer in _optimizers(model)],
    }


def optimizer_signature(model: keras.Model) -> State:
    found = _optimizers(model)
    return {
        "trained": [weight_indices(model, optimizer) for optimizer in found],
        "variables": [_kind(v) for optimizer in found for v in optimizer.variables],
    }


def build_optimizers(model: keras.Model, saved: State) -> None:
    """Keras would skip an optimizer that is not built, with only a warning."""
    for optimizer, indices in zip(_optimizers(model), saved["trained"], strict=True):
        if indices:
            build_for_indices(model, optimizer, indices)


def _optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns each optimizer that moves weights: a group stands for its members."""
    held = attribute_optimizers(model)
    groups = [optimizer for optimizer in held if isinstance(optimizer, OptimizerGroup)]
    members = [member for group in groups for member in group.by_name.values()]
    known = [*groups, *map(unwrapped, members)]
    return members + [optimizer for optimizer in held if unwrapped(optimizer) not in known]


def _fixed(signature: State) -> list[str]:
    """Returns the keys that must not change. Arrays can go on in batches of another size."""
    is_arrays = isinstance(signature.get("rows"), int)
    return [key for key in signature if not (is_arrays and key == "batch_size")]


def _kind(variable: keras.Variable) -> str:
    return f"{variable.dtype}{list(variable.shape)}"


def _difference(key: str, saved: Any, now: Any) -> str | None:
    if saved == now or (key == "batch_size" and None in (saved, now)):  # A stream's may be unknown.
        return None
    if isinstance(saved, dict) and isinstance(now, dict):
        found = ((k, _difference(k, saved.get(k), now.get(k))) for k in _fixed(now | saved))
        return next((f"for {key!r}, {text}" for key, text in found if text), None)
    if isinstance(saved, list) and isinstance(now, list):
        for index, (before, after) in enumerate(zip(saved, now, strict=False)):
            if before != after:
                return f"entry {index} was {before} and is now {after}"
        return f"there were {len(saved)} and are now {len(now)}"
    return f"that was {saved} and is now {now}"
