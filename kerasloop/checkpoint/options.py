"""The options of a checkpoint, and the checkpointer that follows them. Pickles name this module."""

import contextlib
import datetime
import math
import os
import pathlib
import time
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasloop import backend
from kerasloop.backend.base import Context
from kerasloop.checkpoint.moving import own_state, retracing_if_changed
from kerasloop.checkpoint.parts import (
    Stateful,
    first_difference,
    refuse_other_run,
    weights_signature,
)
from kerasloop.checkpoint.store import Store
from kerasloop.checkpoint.weights import HostCopy, Weights, fill_places
from kerasloop.data.cluster import Cluster
from kerasloop.updates.variables import weights_and_optimizer_state
from kerasloop.utils import checks
from kerasloop.utils.checks import error_message, warn
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import uninterruptible
from kerasloop.utils.wrapping import patched


class Checkpoint:
    """Where and how often `fit_custom` saves a run, so that the same call goes on exactly.

    A run is always saved at each epoch's end, when a budget ends, on SIGTERM or Ctrl-C, and when
    a source, a validation or a callback raises an error. A run that has diverged is not saved.

    Args:
        directory: A folder for this run alone. It is made if need be.
        every_steps: Also save whenever the run's step count is a multiple of this.
        every_seconds: Also save when so many seconds, or a `timedelta`, have passed since the
            last save.
        keep: How many of the newest checkpoints to keep.
        replay: What a resume does with a source that cannot save its position. `"all"` reads
            everything again. `"auto"` does too if the run has spent under 10 s reading it, and
            otherwise reads only the pass of the last trained batch. `"none"` starts it afresh.

    Example:

    ```python
    model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1)]))
    model.compile("adam", "mse")
    checkpoint = kerasloop.Checkpoint("runs/a", every_seconds=600)
    model.fit_custom(np.ones((64, 4)), np.ones((64, 1)), epochs=2, checkpoint=checkpoint)
    ```
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every_steps: int | None = None,
        every_seconds: float | datetime.timedelta | None = None,
        keep: int = 2,
        replay: str = "auto",
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(error_message("directory", "the path of a folder", directory))
        if not str(directory) or "://" in str(directory):
            expected = "the path of a local or mounted folder"
            raise ValueError(error_message("directory", expected, directory))
        self.directory = pathlib.Path(directory).expanduser()
        self.every_steps = checks.check_optional_int("every_steps", every_steps)
        self.every_seconds = checks.check_seconds("every_seconds", every_seconds)
        self.keep = checks.check_int("keep", keep)
        checks.check_choice("replay", replay, ("auto", "all", "none"))
        self.replay = replay

    def __repr__(self) -> str:
        return (
            f"Checkpoint({str(self.directory)!r}, every_steps={self.every_steps}, "
            f"every_seconds={self.every_seconds}, keep={self.keep}, replay={self.replay!r})"
        )

    def steps(self) -> list[int]:
        """Returns the steps at which the folder has a whole checkpoint, from the earliest.

        Example:

        ```python
        kerasloop.Checkpoint("runs/a").steps()  # [2, 4], after the example of the class.
        ```
        """
        return sorted({saved.step for saved in Store(self.directory).whole([])})

    def restore(self, model: keras.Model, step: int | None = None) -> int:
        """Gives a model the saved weights, with LoRA's adapters unmerged. No optimizer changes.

        Args:
            model: A built model with the layers of the one that was trained. It need not be
                compiled, have the mixin, or be on the same backend.
            step: One of `steps()`. Defaults to the latest.

        Returns:
            The step that was restored.

        Example:

        ```python
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        kerasloop.Checkpoint("runs/a").restore(model, step=2)  # After the example of the class.
        ```
        """
        if not isinstance(model, keras.Model):
            raise TypeError(error_message("model", "an instance of `keras.Model`", model))
        step = checks.check_optional_int("step", step)
        store, faults = Store(self.directory), list[str]()
        found = (saved for saved in store.whole(faults) if saved.step == step)
        if not (saved := next(found, None) if step else store.newest()):
            raise ValueError(
                f"'{self.directory}' has no whole checkpoint{f' of step {step}' * bool(step)}. Its "
                f"steps are {self.steps()}. {' '.join(faults)}"
            )
        if difference := first_difference(weights_signature(model), saved.state["model"]):
            raise ValueError(
                f"The checkpoint '{saved.folder}' is of another model. It differs in {difference}. "
                "First build the model, and enable any LoRA or quantization, as for the training."
            )
        with retracing_if_changed(model):
            Weights(model, store).load(saved, with_optimizers=False)
            for key, variable in backend.extra_variables(model).items():
                for value in saved.state["workers"][0]["variables"].get(key, [])[:1]:
                    variable.assign(value)
        return saved.step


class Checkpointer:
    """The keeper of one run's saves. It is given the run's parts by name, and knows none of them.

    Each worker saves its `own` parts. Only the chief saves the `shared` ones and the weights.
    """

    def __init__(
        self,
        options: Checkpoint,
        cluster: Cluster,
        model: keras.Model,
        *,
        shared: Mapping[str, Stateful],
        own: Mapping[str, Stateful],
    ) -> None:
        self.saved: State = {}  # By part, the state that `open` found.
        self._options = options
        self._cluster = cluster
        self._model = model
        self._shared = shared
        self._own = own
        self._store = Store(options.directory, options.keep)
        self._weights = Weights(model, self._store)
        self._held: tuple[State | Exception, HostCopy | None] | None = None
        self._last_save = time.monotonic()
        self._saved_step = 0
        self._has_refused = False

    def open(self, cleanup: contextlib.ExitStack) -> None:
        """Takes the folder until the call ends, and reads the newest checkpoint in it."""
        store, cluster = self._store, self._cluster
        cluster.broadcast(lambda: cleanup.enter_context(store.locked()))

        def read() -> str | None:
            self._found = store.newest()
            return self._found.folder.name if self._found else None

        if len(set(names := cluster.gather_results(read))) > 1:
            raise ValueError(
                f"The workers found different checkpoints, {names}, in '{store.directory}'. "
                "They must all see the same folder."
            )
        if found := self._found:
            refuse_other_run({"backend": keras.config.backend()}, found.state, store.directory)
            self.saved, self._saved_step = found.state | own_state(found.state, cluster), found.step
            fill_places(self.saved["stock_callbacks"], found)

    def load(self, *names: str) -> None:
        parts = {**self._shared, **self._own}
        for name in names:
            parts[name].load_state_dict(self.saved[name])

    def load_weights(self, with_optimizers: bool) -> None:
        assert self._found
        self._weights.load(self._found, with_optimizers)

    def steps_until_due(self, step: int) -> float:
        every = self._options.every_steps
        return every - step % every if every else math.inf

    def is_due(self, step: int) -> bool:
        steps, seconds = self._options.every_steps, self._options.every_seconds
        waited = time.monotonic() - self._last_save
        return bool(steps and step % steps == 0) or bool(seconds and waited >= seconds)

    def has_saved(self, step: int) -> bool:
        return step <= self._saved_step

    def holding(self) -> Context:
        """Returns a context in which a save is of the present weights, and of the `own` parts."""
        state: State | Exception
        try:
            state = self._own_state()
        except Exception as error:  # A `state_dict` may need what a hook is about to set.
            state = error
        return patched(self, _held=(state, self._host_copy()))

    @uninterruptible
    def save(self, step: int, has_bad_loss: bool) -> None:
        """Copies the run to the host, and starts to write it. One that has diverged is not."""
        copy = self._held[1] if self._held else self._host_copy()
        workers = self._cluster.gather_results(self._own_state)
        self._cluster.broadcast(lambda: self._write(step, copy, workers, has_bad_loss))
        self._last_save, self._saved_step = time.monotonic(), step

    def has_failed(self) -> bool:
        return self._store.has_failed()

    @uninterruptible
    def wait(self) -> None:
        """Returns when all saves are whole, or raises on every worker."""
        self._cluster.broadcast(self._store.wait)

    def _host_copy(self) -> HostCopy | None:
        copies: list[HostCopy] = []
        with self._cluster.on_chiefs_host(weights_and_optimizer_state(self._model)):
            self._cluster.broadcast(lambda: copies.append(self._weights.copy()))
        return copies.pop() if copies else None

    def _own_state(self) -> State:
        if self._held is None:
            return {name: part.state_dict() for name, part in self._own.items()}
        if isinstance(state := self._held[0], Exception):
            raise state
        return state

    def _write(self, step: int, copy: Any, workers: list[State], has_bad_loss: bool) -> None:
        are_finite = all(np.isfinite(array).all() for array in copy.trainable)
        if are_finite and not has_bad_loss:
            for worker in workers:
                self._weights.put_places(worker["stock_callbacks"])
            state = {name: part.state_dict() for name, part in self._shared.items()}
            state |= {"backend": keras.config.backend(), "replicas": self._cluster.replicas}
            state |= {"extra_weights": copy.state, "workers": workers}
            shared = {place[0] for place in copy.state["shared"].values()}
            self._store.write(step, state, copy.files(), shared)
        elif not self._has_refused:
            self._has_refused = True
            reason = "its loss is" if are_finite else "its trainable weights are"
            warn(
                f"The run has diverged, and is not saved at step {step}: {reason} not finite. The "
                f"next call goes on from the last good save in '{self._store.directory}', if any."
            )
