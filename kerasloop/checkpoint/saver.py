"""When a run is saved, and what its state is made of."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import keras

from kerasloop import variables
from kerasloop.callbacks.roster import Roster
from kerasloop.checkpoint import codec, schema, signature, step_variables
from kerasloop.checkpoint.options import Checkpoint
from kerasloop.checkpoint.settings import Script
from kerasloop.checkpoint.store import Saved, Store
from kerasloop.checkpoint.weights import Weights
from kerasloop.data import randomness
from kerasloop.engine.cluster import Cluster
from kerasloop.position import Progress
from kerasloop.stepper import Stepper
from kerasloop.validation import Validation


class _Snapshot(NamedTuple):
    """A worker's state at one moment."""

    worker: schema.WorkerState
    history: schema.HistoryState
    weights: list[Any]  # With the optimizers' state. Empty if they are still those of the model.


class Saver:
    """Saves the state of a run to its checkpoint folder."""

    def __init__(
        self,
        options: Checkpoint,
        script: Script,
        model: keras.Model,
        training: Stepper,
        validation: Validation,
        callbacks: Roster,
        cluster: Cluster,
    ) -> None:
        self.options = options
        self.script = script
        self.weights = Weights(model)
        self.store = Store(options.directory, options.keep)
        self._model = model
        self._training = training
        self._validation = validation
        self._callbacks = callbacks
        self._cluster = cluster
        self._before_epoch_end: _Snapshot | Exception | None = None
        self._last_save = time.monotonic()
        self._saved_step = 0
        self._is_first_save = True
        self._has_diverged = False

    def open(self, run: contextlib.ExitStack) -> Saved | None:
        """Takes the folder until the call ends. Returns the newest checkpoint in it."""
        for stepper in [self._training, *self._validation.steppers.values()]:
            stepper.feed.keep_position()
        self._training.runner.watches_eager_step = True
        self._cluster.on_chief(lambda: run.enter_context(self.store.locked()))
        saved = None

        def load() -> str | None:
            nonlocal saved
            saved = self.store.newest()
            self._saved_step = saved.state["progress"]["step"] if saved else 0
            return saved.folder.name if saved else None

        if len(set(found := self._cluster.together(load))) > 1:
            raise ValueError(
                f"The workers found different checkpoints, {found}, in '{self.store.directory}'. "
                "They must all see the same folder."
            )
        return saved

    def room(self, step: int) -> float:
        every = self.options.every_steps
        return every - step % every if every else math.inf

    def is_due(self, step: int) -> bool:
        steps, seconds = self.options.every_steps, self.options.every_seconds
        waited = time.monotonic() - self._last_save
        return bool(steps and step % steps == 0) or bool(seconds and waited >= seconds)

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """A save from in here is of the moment before, so that a resume ends the epoch afresh."""
        optimizers = variables.attribute_optimizers(self._model)
        held = [*self._model.weights, *(v for one in optimizers for v in one.variables)]
        try:
            self._before_epoch_end = self._snapshot(variables.snapshot(held))
        except Exception as error:  # A `state_dict` may need what `on_epoch_end` sets.
            self._before_epoch_end = error
        try:
            yield
        finally:
            self._before_epoch_end = None

    def save(self, progress: Progress) -> None:
        if self._is_first_save:
            self._is_first_save = False
            step_variables.warn_of_unsaved(self._model, self._training.runner.effects)
        if isinstance(self._before_epoch_end, Exception):
            raise self._before_epoch_end
        worker, history, weights = self._before_epoch_end or self._snapshot([])
        workers, data = self._cluster.exchange(worker), self._training.feed.signature()
        with variables.preserved(variable for variable, _ in weights):
            variables.restore(weights)
            self._cluster.on_chief(lambda: self._write(progress, workers, history, data))
        self._last_save, self._saved_step = time.monotonic(), progress.step

    def save_before_raising(self, progress: Progress, error: BaseException) -> None:
        """Saves any steps since the last save. Whatever happens, `error` is the one to raise."""
        # The other workers may know nothing of the error, and a save needs them all.
        if progress.step > self._saved_step and self._cluster.size == 1:
            try:
                self.save(progress)
            except Exception as failure:
                error.add_note(f"Step {progress.step} could not be saved either: {failure!r}")

    def _snapshot(self, weights: list[Any]) -> _Snapshot:
        worker: schema.WorkerState = {
            "variables": step_variables.read(self._model, self._training.runner.effects),
            "training": self._training.state(),
            "validation": self._validation.state(),
            "stock_callbacks": self._callbacks.stock_state(),
            "own_callbacks": self._callbacks.own_state(),
            "generators": randomness.capture(),
            "backend_state": {},
        }
        return _Snapshot(worker, self._callbacks.history_state(), weights)

    def _write(
        self,
        progress: Progress,
        workers: list[schema.WorkerState],
        history: schema.HistoryState,
        data: schema.DataSignature,
    ) -> None:
        if self._refuses_as_diverged(progress):
            return
        for worker in workers:
            _check_users_states(worker)
        state: schema.RunState = {
            "backend": keras.config.backend(),
            "model": signature.of_model(self._model),
            "optimizers": signature.of_optimizers(self._model),
            "data": data,
            "settings": self.script.settings(),
            "progress": cast(schema.ProgressState, dataclasses.asdict(progress)),
            "history": history,
            "extra_weights": self.weights.extra(),
            "workers": workers,
        }
        self.store.write(state, self.weights.file())

    def _refuses_as_diverged(self, progress: Progress) -> bool:
        if not self.weights.are_finite():
            reason = "its trainable weights are not finite"
        elif self._is_terminated():
            reason = "its loss is not finite"
        else:
            return False
        if not self._has_diverged:
            self._has_diverged = True
            warnings.warn(
                f"The run has diverged, and is not saved at step {progress.step}: {reason}. The "
                f"next call goes on from the last good save in '{self.store.directory}', if any.",
                stacklevel=2,
            )
        return True

    def _is_terminated(self) -> bool:
        """Weights can be finite and still so large that the loss is not."""
        loss = self._training.logs.get("loss")
        is_bad = isinstance(loss, float) and not math.isfinite(loss)
        return is_bad and self._callbacks.has(keras.callbacks.TerminateOnNaN)


def _check_users_states(worker: schema.WorkerState) -> None:
    for label, state in worker["own_callbacks"].items():
        codec.check_types(state, f"{label.rpartition(' ')[0]}.state_dict()")
    sets = {f"validation_data[{name!r}]": one for name, one in worker["validation"].items()}
    for name, stepper in ({"x": worker["training"]} | sets).items():
        if mark := stepper["data"]["mark"]:
            codec.check_types(mark["state"], f"{name.removesuffix('[None]')}.state_dict()")
