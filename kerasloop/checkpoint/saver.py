"""What a run's state is, when it is saved, and how it comes back."""

import contextlib
import dataclasses
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasloop.callbacks.roster import Roster
from kerasloop.checkpoint import model_state
from kerasloop.checkpoint.options import Checkpoint
from kerasloop.checkpoint.store import Saved, Store
from kerasloop.data import randomness
from kerasloop.engine.cluster import Cluster
from kerasloop.engine.traces import drop_traces
from kerasloop.position import Progress
from kerasloop.stepper import Stepper
from kerasloop.validation import Validation


class Saver:
    """Saves the state of a run to its checkpoint folder, and restores it."""

    def __init__(
        self,
        options: Checkpoint,
        model: keras.Model,
        training: Stepper,
        validation: Validation,
        callbacks: Roster,
        cluster: Cluster,
    ) -> None:
        self._options = options
        self._model = model
        self._training = training
        self._validation = validation
        self._callbacks = callbacks
        self._cluster = cluster
        self._store = Store(options.directory, options.keep)
        self._saved: Saved | None = None
        self._generators_at_start: randomness.States = {}
        self._before_validation: dict[str, Any] | None = None
        self._last_save = time.monotonic()
        self._first_save = True

    # Saving

    def room(self, step: int) -> float:
        every = self._options.every_steps
        return every - step % every if every else math.inf

    def is_due(self, step: int) -> bool:
        steps, seconds = self._options.every_steps, self._options.every_seconds
        waited = time.monotonic() - self._last_save
        return bool(steps and step % steps == 0) or bool(seconds and waited >= seconds)

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """A save from in here is of the moment before, so that a resume validates afresh."""
        self._before_validation = self._local_state() if self._validation.names else None
        try:
            yield
        finally:
            self._before_validation = None

    def save(self, progress: Progress) -> None:
        self._warn_if_inexact()
        local = self._before_validation or self._local_state()
        # These are as of now: they say, among other things, whether EMA weights are swapped in.
        workers = self._cluster.exchange(local | {"stock_callbacks": self._callbacks.stock_state()})
        state = {
            "description": self._description() | model_state.describe_optimizer_state(self._model),
            "progress": dataclasses.asdict(progress),
            "history": self._callbacks.history_state(),
            "workers": workers,
        }
        self._cluster.on_chief(lambda: self._write(state))
        self._last_save = time.monotonic()

    def _write(self, state: dict[str, Any]) -> None:
        # Not the model's `save_weights`, which a user may have made to save only a part.
        save_weights = functools.partial(keras.saving.save_weights, self._model)
        altered = model_state.read_altered_weights(self._model)
        self._store.write(state | {"altered_weights": altered}, save_weights)

    def _warn_if_inexact(self) -> None:
        if not self._first_save:
            return
        self._first_save = False
        effects = self._training.runner.effects
        if effects.stateful_random:
            warnings.warn(
                "A resume will not be exact: the step draws from TensorFlow's "
                f"{effects.stateful_random} op, whose state cannot be saved. Use `keras.random` "
                "with a `SeedGenerator`.",
                stacklevel=2,
            )
        if set(map(id, effects.handles)) - model_state.known_handles(self._model):
            warnings.warn(
                "A resume will not be exact: the step changes a variable or a seed generator that "
                "the model does not hold, which the eager engine cannot save. Make it an "
                "attribute of the model, or use a compiled engine.",
                stacklevel=2,
            )

    def _variables(self) -> dict[str, Any]:
        return model_state.read_variables(self._model, self._training.runner.effects.variables)

    def _local_state(self) -> dict[str, Any]:
        return {
            "variables": self._variables(),
            "training": self._training.state(),
            "validation": self._validation.state(),
            "own_callbacks": self._callbacks.own_state(),
            "generators": randomness.capture(),
        }

    def _description(self) -> dict[str, Any]:
        return model_state.describe_model(self._model) | self._training.feed.description()

    # Resuming

    def open(self, run: contextlib.ExitStack) -> dict[str, Any] | None:
        """Takes the folder. Returns the saved state of the training data, if there is any."""
        for stepper in [self._training, *self._validation.steppers]:
            stepper.feed.keep_position()
        self._training.runner.watches_eager_step = True
        cluster = self._cluster
        cluster.on_chief(lambda: run.enter_context(self._store.locked()))

        def load() -> str | None:
            self._saved = self._store.newest()
            return self._saved.folder.name if self._saved else None

        if len(set(found := cluster.together(load))) > 1:
            raise ValueError(
                f"The workers found different checkpoints, {found}, in '{self._store.directory}'. "
                "They must all see the same folder."
            )
        if self._saved is None:
            return None
        workers = self._saved.state["workers"]
        self._check({"number of workers": cluster.size}, {"number of workers": len(workers)})
        return workers[0]["training"]["data"]

    def check_and_prepare(self) -> Progress:
        """Refuses the checkpoint of another run, and makes every variable that it will fill."""
        assert self._saved
        saved, runner = self._saved.state["description"], self._training.runner
        block = self._training.first_block()
        self._check(self._training.feed.description(), saved)
        runner.build(block)
        if runner.engine != "eager" or not self._model.built:
            runner.rehearse(block)
        self._check(model_state.describe_model(self._model), saved)
        model_state.build_optimizers(self._model, saved)
        self._check(model_state.describe_optimizer_state(self._model), saved)
        missing = self._own["variables"].keys() - self._variables().keys()
        if runner.engine == "eager" and missing:
            runner.rehearse(block)
        self._generators_at_start = randomness.capture()
        return Progress(**self._saved.state["progress"])

    def restore(self, replaying: Callable[[str, int], Callable[[int], None]]) -> None:
        """Overrides whatever the callbacks have done since the call began."""
        assert self._saved
        own, chiefs = self._own, self._saved.state["workers"][0]
        keras.saving.load_weights(self._model, self._saved.weights)
        model_state.assign_weights(self._model, self._saved.state["altered_weights"])
        drop_traces(self._model)
        history = self._saved.state["history"]
        self._callbacks.restore(own["stock_callbacks"], own["own_callbacks"], history)
        changed = self._training.runner.effects.variables
        model_state.assign_variables(self._model, changed, own["variables"])
        self._validation.restore(chiefs["validation"], replaying)
        randomness.restore(self._generators_at_start)
        self._training.restore(chiefs["training"], replaying)
        # A generator that the source draws from was saved too far on, after the reading ahead.
        read_ahead = own["training"]["data"]["drawn_from"]
        randomness.restore({k: v for k, v in own["generators"].items() if k not in read_ahead})
        self._saved = None

    @property
    def _own(self) -> dict[str, Any]:
        assert self._saved
        return self._saved.state["workers"][self._cluster.rank]

    def _check(self, now: dict[str, Any], saved: dict[str, Any]) -> None:
        for name, value in now.items():
            if (before := saved.get(name)) != value:
                raise ValueError(
                    f"The checkpoint in '{self._store.directory}' is of another run. It differs "
                    f"in the {name}: {_difference(before, value)}. Give each run, and each phase "
                    "of training, its own folder."
                )


def _difference(saved: Any, now: Any) -> str:
    if isinstance(saved, list) and isinstance(now, list):
        for index, (before, after) in enumerate(zip(saved, now, strict=False)):
            if before != after:
                return f"entry {index} was {before} and is now {after}"
        return f"there were {len(saved)} and are now {len(now)}"
    return f"that was {saved} and is now {now}"
