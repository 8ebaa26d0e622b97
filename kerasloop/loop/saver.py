"""When a run is saved, and what its state is made of."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import keras

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.backend.cluster import Cluster
from kerasloop.callbacks.manager import CallbackManager
from kerasloop.checkpoint import schema, signature
from kerasloop.checkpoint.options import Checkpoint
from kerasloop.checkpoint.record_files import RecordFiles
from kerasloop.checkpoint.settings import ScriptSettings
from kerasloop.checkpoint.step_variables import StepVariables
from kerasloop.checkpoint.store import Saved, Store
from kerasloop.checkpoint.weights import Weights
from kerasloop.data import randomness
from kerasloop.data.resumable import ResumableFeed
from kerasloop.diagnostics.step_record import StepRecord
from kerasloop.diagnostics.stopwatch import SAVING, Stopwatch
from kerasloop.loop.inner import InnerLoop
from kerasloop.loop.progress import Progress
from kerasloop.loop.validation import Validation
from kerasloop.mixin_state import MixinState
from kerasloop.updates.optimizers import weights_and_optimizer_state
from kerasloop.updates.variables import preserved, weights_by_layer
from kerasloop.utils import attributes, codec
from kerasloop.utils.checks import warn
from kerasloop.utils.interrupts import uninterruptible


class _Snapshot(NamedTuple):
    """A worker's state at one moment."""

    worker: schema.WorkerState
    history: schema.HistoryState
    restore_weights: Callable[[], None] | None  # None if they are still those of the model.


@dataclasses.dataclass
class Saver:
    """The writer of a run's checkpoints. It gathers the state from the parts of the loop."""

    options: Checkpoint
    script: ScriptSettings
    _mixin: MixinState
    _training: InnerLoop
    _validation: Validation
    _callbacks: CallbackManager
    _record: StepRecord
    _cluster: Cluster
    _stopwatch: Stopwatch

    def __post_init__(self) -> None:
        self._model = self._mixin.model
        self.weights = Weights(self._model)
        self.variables = StepVariables(self._mixin, self._training.runner)
        self.store = Store(self.options.directory, self.options.keep)
        self._record_files = RecordFiles(self.store.directory)
        self._before_epoch_end: _Snapshot | Exception | None = None
        self._last_save = time.monotonic()
        self._saved_step = 0
        self._is_first_save = True
        self._has_diverged = False
        self._numbers: dict[keras.Layer, attributes.Changes] = {}

    def open(self, cleanup: contextlib.ExitStack) -> Saved | None:
        """Takes the folder until the call ends. Returns the newest checkpoint in it."""
        for inner in [self._training, *self._validation.loops.values()]:
            for feed, _ in inner.feed.with_members():
                feed.source.tracks_position = True
        self._training.runner.watches_effects = True
        self._cluster.broadcast(lambda: cleanup.enter_context(self.store.locked()))
        saved = None

        def load() -> str | None:
            nonlocal saved
            saved = self.store.newest()
            self._saved_step = saved.state["progress"]["step"] if saved else 0
            return saved.folder.name if saved else None

        if len(set(found := self._cluster.gather_results(load))) > 1:
            raise ValueError(
                f"The workers found different checkpoints, {found}, in '{self.store.directory}'. "
                "They must all see the same folder."
            )
        return saved

    def begin(self, cleanup: contextlib.ExitStack) -> None:
        """Call after `on_train_begin`. Notes the plain attributes, and refuses a bad state."""
        folder = self.script.directory
        self.script.note_sources()
        self._callbacks.watch_attributes(folder, cleanup)
        for layer in _keras.all_layers(self._model):
            self._numbers[layer] = attributes.Changes(layer, attributes.plain_numbers, folder)
            cleanup.callback(self._numbers[layer].close)
        for name, read in self._users_states().items():
            try:
                state = read()
            except Exception:  # A `state_dict` may need what a later hook sets.
                continue
            codec.check_types(state, f"{name}.state_dict()")

    def restore_numbers(self, state: dict[int, schema.Attributes]) -> None:
        for index, layer in enumerate(_keras.all_layers(self._model)):
            if layer in self._numbers:
                self._numbers[layer].restore(state.get(index, {}))

    def restore_record(self, state: schema.RecordState | None) -> None:
        if state:
            columns = self._record_files.load(state, self._record_names())
            self._record.put(0, len(next(iter(columns.values()))), columns)

    def steps_until_due(self, step: int) -> float:
        every = self.options.every_steps
        return every - step % every if every else math.inf

    def is_due(self, step: int) -> bool:
        steps, seconds = self.options.every_steps, self.options.every_seconds
        waited = time.monotonic() - self._last_save
        return bool(steps and step % steps == 0) or bool(seconds and waited >= seconds)

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """A save from in here is of the moment before, so that a resume ends the epoch afresh."""
        with self._stopwatch.timing(SAVING):
            restore_weights = backend().snapshot(weights_and_optimizer_state(self._model))
            try:
                self._before_epoch_end = self._snapshot(restore_weights)
            except Exception as error:  # A `state_dict` may need what `on_epoch_end` sets.
                self._before_epoch_end = error
        try:
            yield
        finally:
            self._before_epoch_end = None

    @uninterruptible
    def save(self, progress: Progress) -> None:
        with self._stopwatch.timing(SAVING):
            self._save(progress)

    def save_new_steps(self, progress: Progress) -> None:
        if progress.step > self._saved_step:
            self.save(progress)

    def save_before_raising(self, progress: Progress, error: BaseException) -> None:
        """Saves any steps since the last save. A failure to do so goes along with `error`."""
        # The other workers may know nothing of the error, and a save needs them all.
        if self._cluster.size == 1:
            try:
                self.save_new_steps(progress)
            except Exception as failure:
                if not isinstance(error, Exception):  # A signal, which shows no note.
                    raise failure from None
                error.add_note(f"Step {progress.step} could not be saved either: {failure!r}")

    def _users_states(self) -> dict[str, Callable[[], Any]]:
        """Returns by name what calls each `state_dict` of the user's."""
        found = self._callbacks.state_readers()

        def add(name: str, feed: ResumableFeed) -> None:
            found[name] = feed.source.users_state
            for key, member in feed.source.members.items():
                add(f"{name}.members[{key!r}]", member)

        add("x", self._training.feed)
        for name, inner in self._validation.loops.items():
            add(f"validation_data[{name!r}]".removesuffix("[None]"), inner.feed)
        return found

    def _save(self, progress: Progress) -> None:
        if self._is_first_save:
            self._is_first_save = False
            self.variables.warn_of_unsaved()
        if isinstance(self._before_epoch_end, Exception):
            raise self._before_epoch_end
        worker, history, restore_weights = self._before_epoch_end or self._snapshot(None)
        workers = self._cluster.gather_results(lambda: _checked(worker))
        data = self._training.feed.signature()

        def write() -> None:
            if self._refuses_as_diverged(progress):
                return
            state: schema.RunState = {
                "backend": keras.config.backend(),
                "model": signature.of_model(self._model, self._cluster.replicas),
                "optimizers": signature.of_optimizers(self._model),
                "data": data,
                "settings": self.script.settings(),
                "progress": cast(schema.ProgressState, dataclasses.asdict(progress)),
                "history": history,
                "record": self._record_state(),
                "extra_weights": self.weights.extra(),
                "workers": workers,
            }
            self.store.write(state, self.weights.file())

        with preserved(weights_and_optimizer_state(self._model) if restore_weights else []):
            if restore_weights:
                restore_weights()
            self._cluster.broadcast(write)
        self._last_save, self._saved_step = time.monotonic(), progress.step

    def _snapshot(self, restore_weights: Callable[[], None] | None) -> _Snapshot:
        layers = enumerate(_keras.all_layers(self._model))
        numbers = {i: self._numbers[layer].state() for i, layer in layers if layer in self._numbers}
        worker: schema.WorkerState = {
            "variables": self.variables.read(),
            "training": self._training.state(),
            "validation": self._validation.state(),
            "stock_callbacks": self._callbacks.builtin_state(),
            "own_callbacks": self._callbacks.custom_state(),
            "callback_attributes": self._callbacks.attribute_state(),
            "layer_attributes": {index: changed for index, changed in numbers.items() if changed},
            "generators": randomness.capture(),
            "backend_state": backend().extra_state(self._model),
        }
        return _Snapshot(worker, self._callbacks.history_state(), restore_weights)

    def _record_state(self) -> schema.RecordState | None:
        columns = self._record.columns
        return self._record_files.save(columns, self._record_names()) if columns else None

    def _record_names(self) -> list[str]:
        return [*self._mixin.meter.expected_keys(), *weights_by_layer(self._model)]

    def _refuses_as_diverged(self, progress: Progress) -> bool:
        loss = self._training.logs.get("loss")
        is_bad = isinstance(loss, float) and not math.isfinite(loss)
        if not self.weights.are_finite():
            reason = "its trainable weights are not finite"
        elif is_bad and self._callbacks.has(keras.callbacks.TerminateOnNaN):
            reason = "its loss is not finite"  # Finite weights can be that large.
        else:
            return False
        if not self._has_diverged:
            self._has_diverged = True
            warn(
                f"The run has diverged, and is not saved at step {progress.step}: {reason}. The "
                f"next call goes on from the last good save in '{self.store.directory}', if any."
            )
        return True


def _checked(worker: schema.WorkerState) -> schema.WorkerState:
    """Refuses a custom state that would not come back as it is."""
    for label, state in worker["own_callbacks"].items():
        codec.check_types(state, f"{label.rpartition(' ')[0]}.state_dict()")
    sets = {f"validation_data[{name!r}]": one for name, one in worker["validation"].items()}
    for name, inner in ({"x": worker["training"]} | sets).items():
        _check_iterator_states(inner["data"], name.removesuffix("[None]"))
    return worker


def _check_iterator_states(feed: schema.FeedState, name: str) -> None:
    if position := feed["mark"]:
        codec.check_types(position["state"], f"{name}.state_dict()")
    for key, member in feed["members"].items():
        _check_iterator_states(member, f"{name}.members[{key!r}]")
