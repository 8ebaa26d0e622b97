"""What kerasloop keeps on a model between calls."""

import contextlib
import dataclasses
import itertools
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasloop import _keras, backend
from kerasloop.backend.base import Context
from kerasloop.data import randomness
from kerasloop.data.batch import BatchSpec, arrays_in, checksum
from kerasloop.updates.compiled import suits_keras_step
from kerasloop.updates.group import has_group
from kerasloop.updates.meter import Meter
from kerasloop.updates.step import UpdateStep
from kerasloop.updates.variables import (
    Numbers,
    changed_since,
    has_own_code,
    keeping_numbers,
    metric_variables,
    numbers_of,
    preserved,
    seed_variables,
    step_variables,
)
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import is_overridden, pipeline_class
from kerasloop.utils.wrapping import patched

_TRIALS = 8  # A random flip or crop often gives the same result twice.


@dataclasses.dataclass(kw_only=True)
class Traces:
    """The compiled forms of one step. They last as long as Keras's own function for it."""

    steps: dict[Any, Any] = dataclasses.field(default_factory=dict)  # By the runner's keys.
    shapes: dict[str, Any] = dataclasses.field(default_factory=dict)  # Those seen, by source.
    numbers: Numbers = dataclasses.field(default_factory=dict)  # As the steps hold them.
    trainable: list[bool] | None = None  # What could be trained, as the last of them has it.
    pinned: list[bool] | None = None  # The same for new ones, if a resume says so.
    made: int = 0  # How many variables the updates had made by the last of them.

    def add(self, key: Any, step: Any, model: keras.Model) -> None:
        if (made := len(state_of(model).made_variables())) != self.made:  # The others lack some.
            self.steps, self.made = {}, made
        self.steps[key], self.trainable = step, self.pinned or _keras.trainable_flags(model)
        self.numbers = numbers_of(model) if has_own_code(model) else {}

    def pin(self, trainable: list[bool] | None) -> None:
        self.trainable = self.pinned = trainable

    def drop_if_outdated(self) -> None:
        if changed_since(self.numbers):
            self.steps, self.numbers = {}, {}


class MixinState:
    """The mixin's state on one model, which it passes down to the parts that need it.

    It is a plain object, so that Keras neither tracks nor saves it.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.meter = Meter(model)
        self.fit_options: dict[str, Any] | None = None  # Those of `replace_fit`, if it was called.
        self.is_training = False
        self.replaces_step = False  # Within `stepping_on`, where Keras's step would be wrong.
        self._warned: set[str] = set()
        self.reset(jit_compile=None)

    def reset(self, jit_compile: Any) -> None:
        """Forgets all that `compile` makes out of date."""
        self.jit_compile = jit_compile  # As the user last gave it; Keras keeps only its verdict.
        self.update_step: UpdateStep | None = None  # Made by `updates`.
        self.checked: set[BatchSpec] = set()  # Validation batches that suit the model.
        self._traces: dict[str, tuple[Any, Traces]] = {}
        self._suits_keras: dict[Any, bool] = {}  # By the step, and the nesting of its batch.

    def updates(self) -> UpdateStep:
        """Returns the step for the model's present optimizers."""
        if self.update_step is None or self.update_step.optimizer is not self.model.optimizer:
            self.update_step = UpdateStep(self.model, self.meter)
        return self.update_step

    def traces_of(self, method: str) -> Traces:
        model, name = self.model, method.replace("step", "function")
        # On PyTorch nothing is traced, and making it would wrap the model for `fit`'s workers.
        if getattr(model, name) is None and keras.config.backend() != "torch":
            getattr(model, f"make_{name}")()
        function = getattr(model, name)  # Never called. It only shows when `fit` would trace again.
        if method not in self._traces or self._traces[method][0] is not function:
            self._traces[method] = function, Traces()
        return self._traces[method][1]

    def renew_functions(self) -> None:
        """Makes Keras's functions again for the present variables, and keeps the traces."""
        for method, (function, traces) in self._traces.items():
            if getattr(self.model, name := method.replace("step", "function")) is function:
                getattr(self.model, f"make_{name}")(force=True)
                self._traces[method] = getattr(self.model, name), traces

    def has_chosen_step(self, method: str, spec: BatchSpec) -> bool:
        is_known = (method, spec.structure) in self._suits_keras
        return is_known or has_group(self.model) or is_overridden(self.model, method)

    def choose_step(self, method: str, spec: BatchSpec, batch: Any) -> None:
        """With one optimizer, finds out whether Keras's own step is right for such batches."""
        with self.trying():
            suits = suits_keras_step(self.model, batch, training=method == "train_step")
        self._suits_keras[method, spec.structure] = suits
        if not suits:
            self.updates()  # Outside any trace.

    def stepping_on(self, method: str, spec: BatchSpec) -> Context:
        """Surrounds the call or the trace of a step, and tells it what the batch does not show."""
        if has_group(self.model):
            return self.updates().led_by(spec.leaders) if spec.leaders else contextlib.nullcontext()
        suits = self._suits_keras.get((method, spec.structure))  # None for a custom step.
        replaces = suits is not None and (not suits or self.accumulated())
        return patched(self, replaces_step=True) if replaces else contextlib.nullcontext()

    def made_variables(self) -> list[keras.Variable]:
        return self.update_step.variables() if self.update_step else []

    def accumulated(self) -> dict[Any, keras.Variable]:
        """Returns the state of an accumulation by counts. Keras's step would not keep it up."""
        return self.update_step.accumulation.variables if self.update_step else {}

    def state_dict(self) -> Any:
        """Names the variables that the updates have made, which a resume must make first."""
        return self.updates().state_dict() if self.made_variables() else None

    def load_state_dict(self, state: Any) -> None:
        if state:
            self.updates().load_state_dict(state)

    def trackers(self) -> list[keras.Metric]:
        """Returns the means of what custom losses log, which `model.metrics` lacks."""
        return list(self.update_step.logs.trackers.values()) if self.update_step else []

    def metrics(self) -> list[keras.Metric]:
        return [*self.model.metrics, *self.trackers()]

    def step_variables(self) -> dict[str, Any]:
        own = {"accumulated/{}/{}/{}".format(*key): v for key, v in self.accumulated().items()}
        return step_variables(self.model, self.metrics()) | own

    def training(self) -> Context:
        return patched(self, is_training=True)

    def check_testable(self) -> None:
        if has_group(self.model) and not is_overridden(self.model, "test_step"):
            self.updates().planner.check_testable()

    @contextlib.contextmanager
    def testing(self, keeps_state: bool) -> Iterator[None]:
        """Surrounds an evaluation. If it `keeps_state`, the metrics and seeds are put back."""
        with (
            self.keeping_state() if keeps_state else contextlib.nullcontext(),
            self.updates().planner.testing() if has_group(self.model) else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Surrounds steps that are no part of a run. It forgets their traces and global draws."""
        generators, seeds = randomness.capture(), _keras.existing_global_seed_generator()
        try:
            with patched(self, _traces={}), keeping_numbers(self.model):
                yield
        finally:
            randomness.restore(generators)
            _keras.swap_global_seed_generator(seeds)

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Puts back the metrics and the seeds."""
        metrics = metric_variables(self.metrics()).values()
        with preserved([*metrics, *seed_variables(self.model).values()]):
            try:
                yield
            finally:
                self.model.reset_metrics()  # For those that the evaluation made.

    def preprocessor(self, is_checkpointed: bool) -> Callable[[Any], Any]:
        """Returns what a KerasHub task does to each batch in its own `fit`."""
        model, unpack = self.model, keras.utils.unpack_x_y_sample_weight
        preprocess = backend.as_pipeline(lambda batch: model.preprocess_samples(*unpack(batch)))

        def trial(batch: Any) -> int:
            with self.trying(), preserved(seed_variables(model).values()):
                return checksum(arrays_in(preprocess(batch)))

        def checked(batch: Any) -> Any:
            nonlocal is_checkpointed
            if is_checkpointed and len({trial(batch) for _ in range(_TRIALS)}) > 1:
                warn(
                    "A resume will not be exact: the task's preprocessing draws from a generator "
                    "that cannot be saved. Make its random layers the `preprocessor`."
                )
            is_checkpointed = False
            return preprocess(batch)

        return checked

    def warn_of_bypassed(self, caller: str, methods: list[str], has_mlflow: bool) -> None:
        """Warns once of each version of these methods that is not Keras's, and will not run."""
        model, pipeline = self.model, pipeline_class(type(self.model))
        frames = (one for one, _ in traceback.walk_stack(None) if one.f_code.co_name in methods)
        running = {frame.f_code.co_name for frame in frames if frame.f_locals.get("self") is model}
        for method, owner in itertools.product(methods, [model, *type(model).__mro__]):
            if owner is pipeline or not (package := _package(vars(owner).get(method))):
                continue
            is_patch = owner is not model and issubclass(keras.Model, owner)
            if (method in running and not is_patch) or (package == "mlflow" and has_mlflow):
                continue
            cure = "Move that into the step or into a callback."
            if package == "mlflow":
                cure = "For MLflow's autologging, pass `callbacks=[mlflow.keras.MlflowCallback()]`."
            elif method == "fit" and not is_patch:
                cure = "To keep it, call `kerasloop.replace_fit(model)` first, then `model.fit`."
            name = f"`{getattr(owner, '__name__', 'model')}.{method}`"
            message = f"`{caller}` does not run {name}, from `{package}`. {cure}"
            if message not in self._warned:
                self._warned.add(message)
                warn(message)


def state_of(model: keras.Model) -> MixinState:
    if "_kerasloop" not in vars(model):
        vars(model)["_kerasloop"] = MixinState(model)
    return vars(model)["_kerasloop"]


def _package(function: Any) -> str | None:
    """Returns where a function was written, unless in Keras or kerasloop.

    Its `__module__` cannot tell, since a patch copies that from the function that it wraps.
    """
    if function is None:
        return None
    function = getattr(function, "func", function)  # Of a partial.
    is_plain = type(function) in (types.FunctionType, types.MethodType)
    module = function.__globals__.get("__name__") if is_plain else type(function).__module__
    package = (module or "__main__").partition(".")[0]
    return None if package in ("keras", "kerasloop") else package
