"""What kerasloop keeps on a model between calls."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras

from kerasloop import _keras
from kerasloop.data import randomness
from kerasloop.data.block import BatchSpec
from kerasloop.updates import plain_numbers, variables
from kerasloop.updates.group import has_group
from kerasloop.updates.meter import Meter
from kerasloop.updates.step import UpdateStep
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import patched

T = TypeVar("T")

_QUIET_RETRACES = 10


@dataclasses.dataclass
class MixinState:
    """The mixin's state on one model, which it passes down to the parts that need it.

    It is a plain object, so that Keras neither tracks nor saves it.
    """

    model: keras.Model
    jit_compile: Any = None  # As the user last gave it; Keras keeps only its verdict.
    update_step: UpdateStep | None = None  # Made by `updates`.
    traces: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    retraces: int = 0  # For plain numbers that had changed.
    is_training: bool = False
    fit_options: dict[str, Any] | None = None  # Those of `replace_fit`, once it was called.
    warned: set[str] = dataclasses.field(default_factory=set)  # What is said only once.
    checked: set[Any] = dataclasses.field(default_factory=set)  # Validation batches that fit.

    def __post_init__(self) -> None:
        self.meter = Meter(self.model)

    def updates(self) -> UpdateStep:
        """Returns the step for the model's present optimizers."""
        if self.update_step is None or self.update_step.optimizer is not self.model.optimizer:
            self.update_step = UpdateStep(self.model, self.meter)
        return self.update_step

    def traces_of(self, method: str, make: Callable[[], T]) -> T:
        """Returns the backend's cache for a step. It lasts as long as Keras's function for it."""
        model, name = self.model, method.replace("step", "function")
        if getattr(model, name) is None:
            getattr(model, f"make_{name}")()
        function = getattr(model, name)  # Never called. It only shows when `fit` would trace again.
        if method not in self.traces or self.traces[method][0] is not function:
            self.traces[method] = function, make()
        return self.traces[method][1]

    def traced_numbers(self) -> plain_numbers.Numbers:
        """Returns the plain numbers whose changes a new trace must follow."""
        follows = plain_numbers.has_own_code(self.model)
        return plain_numbers.numbers_of(self.model) if follows else {}

    def are_outdated(self, traced: plain_numbers.Numbers) -> bool:
        """Tells whether any of those has changed, so that the step must be traced again."""
        if not (changed := plain_numbers.changed_since(traced)):
            return False
        self.retraces += 1
        if self.retraces == _QUIET_RETRACES:
            layer, name = changed[0]
            warn(
                f"The steps are compiled again whenever `{name}` of {layer.name!r} changes, which "
                "is slow. Make it a `keras.Variable`, and change it with `assign`."
            )
        return True

    def stepping_on(self, spec: BatchSpec) -> contextlib.AbstractContextManager[None]:
        """Surrounds the call or the trace of a step, and tells it what the batch does not show."""
        if spec.leaders and has_group(self.model):
            return self.updates().led_by(spec.leaders)
        return contextlib.nullcontext()

    def renew_functions(self) -> None:
        """Makes Keras's functions again for the present variables, and keeps the caches."""
        for method, (function, cache) in self.traces.items():
            if getattr(self.model, name := method.replace("step", "function")) is function:
                getattr(self.model, f"make_{name}")(force=True)
                self.traces[method] = getattr(self.model, name), cache

    def trackers(self) -> list[keras.Metric]:
        """Returns the means of what custom losses log, which `model.metrics` lacks."""
        return list(self.update_step.logs.trackers.values()) if self.update_step else []

    def metrics(self) -> list[keras.Metric]:
        return [*self.model.metrics, *self.trackers()]

    def step_variables(self) -> dict[str, Any]:
        return variables.step_variables(self.model, self.metrics())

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
            with patched(self, traces={}), plain_numbers.keeping_numbers(self.model):
                yield
        finally:
            randomness.restore(generators)
            _keras.swap_global_seed_generator(seeds)

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Puts back the metrics and the seeds."""
        metrics = variables.metric_variables(self.metrics()).values()
        with variables.preserved([*metrics, *variables.seed_variables(self.model).values()]):
            try:
                yield
            finally:
                self.model.reset_metrics()  # For those that the evaluation made.


def state_of(model: keras.Model) -> MixinState:
    if "_kerasloop" not in vars(model):
        vars(model)["_kerasloop"] = MixinState(model)
    return vars(model)["_kerasloop"]
