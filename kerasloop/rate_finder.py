"""`find_learning_rate`, which tries many rates in a short run and then undoes it."""

import contextlib
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasloop import _keras, backend
from kerasloop.arguments import Arguments
from kerasloop.callbacks.manager import BatchHooks
from kerasloop.checkpoint.parts import StepVariables
from kerasloop.data.opening import open_source
from kerasloop.diagnostics.rate_sweep import LEAST_STEPS, RateSweep
from kerasloop.loop.steps import Call, Steps
from kerasloop.mixin_state import MixinState, state_of
from kerasloop.model import default_arguments
from kerasloop.updates.group import OptimizerGroup, has_group, optimizers_by_name
from kerasloop.updates.ownership import DEFAULT
from kerasloop.updates.variables import (
    all_optimizers,
    has_members,
    mark_built_if_without_call,
    members,
    preserved,
    weights_and_optimizer_state,
)
from kerasloop.utils.checks import check_int, error_message, filter_traceback, listed, warn
from kerasloop.utils.wrapping import attribute, patched

_MOST_IDLE_TURNS = 100


@filter_traceback
def find_learning_rate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    optimizer: str | None = None,
    start: float = 1e-7,
    stop: float = 10,
    steps: int = 100,
    verbose: int | str = "auto",
) -> RateSweep:
    """Trains briefly at a rising rate, and suggests a rate at which the loss falls fast.

    Afterwards the weights, the optimizers' state, the metrics and the seeds are as they were, even
    after an error. An iterator loses the batches that were drawn.

    Args:
        model: A compiled Keras model, with or without the mixin.
        x: Anything that `fit_custom` takes. It restarts as often as it must.
        y: Targets, if `x` is arrays.
        batch_size: Rows in a batch of arrays. Use the size that you will train with.
        optimizer: If the model has several, the name of the one to sweep. The others stand still.
        start: The first rate.
        stop: The last rate. The sweep ends sooner if the loss is no longer finite.
        steps: The number of rates, each a constant factor above the one before.
        verbose: 0 prints nothing.

    Returns:
        An object with `rates`, `losses`, `suggestion` and `plot()`. If the loss never falls, the
        suggestion is None, and a warning says so.

    Example:

    ```python
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    sweep = kerasloop.find_learning_rate(model, np.ones((64, 4)), np.ones((64, 1)))
    model.optimizer.learning_rate = sweep.suggestion
    ```
    """
    if not getattr(model, "compiled", False) or model.optimizer is None:
        raise ValueError("`find_learning_rate` needs a model that is compiled with an optimizer.")
    rates, name = _rates(start, stop, steps), _swept_name(model, optimizer)
    given = {"x": x, "y": y, "batch_size": batch_size, "verbose": verbose, "max_block_steps": 1}
    mixin, losses = state_of(model), []
    with mixin.trying(), contextlib.ExitStack() as cleanup:
        call = Call(mixin, Arguments(**default_arguments() | given), cleanup)
        reading = call.training_data()
        training = Steps(call, reading, open_source(reading, (x, y, None)), is_undone=True)
        with _sweeping(model, name) as rate, _undoing(mixin, training):
            call.display.begin("Sweeping", len(rates))
            for value, loss in zip(rates, _losses(mixin, name, rate, rates, training), strict=True):
                losses.append(loss)
                call.display.update(1, {"loss": loss, "learning_rate": value})
                call.agree(stop=False)
                if not math.isfinite(loss):
                    break
        call.cluster.barrier()
    sweep = RateSweep(rates[: len(losses)], np.array(losses))
    if sweep.suggestion is not None:
        call.display.say(f"Suggested learning rate: {sweep.suggestion:.2g}")
    elif call.cluster.is_chief:
        warn(
            f"The loss did not fall at any rate from {start:.2g} to {sweep.rates[-1]:.2g}, so no "
            "rate is suggested. Check the data and the loss, or try a wider range, more `steps` "
            "or a larger `batch_size`."
        )
    return sweep


def _rates(start: Any, stop: Any, steps: Any) -> np.ndarray:
    if not (isinstance(start, numbers.Real) and 0 < float(start) < math.inf):
        raise ValueError(error_message("start", "a positive number", start))
    if not (isinstance(stop, numbers.Real) and float(start) < float(stop) < math.inf):
        raise ValueError(error_message("stop", f"a number above `start`, {start}", stop))
    return np.geomspace(float(start), float(stop), check_int("steps", steps, LEAST_STEPS))


def _by_name(model: keras.Model) -> dict[str, keras.Optimizer]:
    is_single = not has_members(model.optimizer)
    return {DEFAULT if is_single else member.name: member for member in members(model.optimizer)}


def _swept_name(model: keras.Model, asked: Any) -> str:
    names = list(_by_name(model))
    if asked is None and len(names) == 1:
        return names[0]
    if asked not in names:
        expected = f"the name of one of the model's optimizers, {listed(names)}"
        raise ValueError(error_message("optimizer", expected, asked))
    return asked


@contextlib.contextmanager
def _sweeping(model: keras.Model, name: str) -> Iterator[keras.Variable]:
    """Yields a variable that sets one optimizer's rate, even in the place of a schedule."""
    others = _by_name(model)
    if has_members(swept := others.pop(name)):
        raise ValueError(f"The optimizer {name!r} holds several, and has no one rate to sweep.")
    if not isinstance(rate := attribute(swept, _keras.RATE), keras.Variable):
        with backend.outside_step(model):
            rate = keras.Variable(0.0, dtype=keras.config.floatx(), trainable=False)
    with (
        patched(swept, **{_keras.RATE: rate}),
        patched(model, stop_training=False),
        _only_building(others.values()),  # Or the loss would fall at any rate.
    ):
        yield rate


@contextlib.contextmanager
def _only_building(idle: Iterable[keras.Optimizer]) -> Iterator[None]:
    def apply(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> None:
        if not optimizer.built:
            optimizer.build(list(trainable_variables))

    with contextlib.ExitStack() as stack:
        for optimizer in idle:
            stack.enter_context(patched(optimizer, apply=functools.partial(apply, optimizer)))
        yield


@contextlib.contextmanager
def _undoing(mixin: MixinState, training: Steps) -> Iterator[None]:
    """First makes every variable that the steps will change, so that each has a value to keep."""
    model, runner, block = mixin.model, training.runner, training.first_block()
    runner.build(block)
    runner.share_weights()
    mark_built_if_without_call(model)
    if runner.runs_python and not model.built:
        raise ValueError(
            "Only a step could build this model, and would change its first weights. Build it "
            "before `find_learning_rate`, as by calling it on a batch."
        )
    held = all_optimizers(model) if runner.runs_python else []
    held = [one for one in held if not isinstance(one, OptimizerGroup)]  # It only hands on.
    with mixin.keeping_state(), _only_building(held):
        runner.dry_run(block)
    variables, extra = StepVariables(mixin, runner), backend.extra_state(model)
    with preserved([*weights_and_optimizer_state(model), *variables.by_key().values()]):
        try:
            with runner.training_mode():
                yield
        finally:
            backend.restore_extra_state(model, extra)


def _losses(
    mixin: MixinState, name: str, rate: keras.Variable, rates: np.ndarray, training: Steps
) -> Iterator[float]:
    """Yields the loss of the batches on which each rate is used, just before the update."""
    model, key = mixin.model, mixin.meter.loss_key(name)
    every = model.optimizer.updates[name].every if has_group(model) else 1
    every *= _by_name(model)[name].gradient_accumulation_steps or 1
    hooks, steps = BatchHooks([], "train", model), itertools.count()
    training.feed.begin_epoch(math.inf, wraps=True)
    for value in rates:
        rate.assign(value)
        before = _signs_of_use(model, name)
        for _ in range(_MOST_IDLE_TURNS):  # An update may wait for a batch of its own.
            model.reset_metrics()  # Which makes each log that of these steps alone.
            if not all(training.run_block(next(steps), hooks) for _ in range(every)):
                raise ValueError(
                    f"The sweep needs {len(rates) * every} batches, but the data ran out and "
                    "cannot restart. Pass a function that returns a new iterator, or fewer `steps`."
                )
            training.report()
            if (loss := training.logs.get(key, training.logs.get("loss"))) is None:
                raise ValueError(
                    f"The sweep needs the log 'loss'. Received {listed(training.logs)}."
                )
            if _signs_of_use(model, name) != before:
                break
        else:
            raise ValueError(
                f"The step never applied the optimizer {name!r}, so its rate has no effect. Pass "
                "the optimizers that the step uses to `compile`, and leave a layer of theirs "
                "trainable."
            )
        yield float(np.mean(loss))


def _signs_of_use(model: keras.Model, name: str) -> tuple[int, float]:
    """A step whose scaled loss overflows changes only the scale."""
    outer = optimizers_by_name(model).get(name, model.optimizer)
    scale = keras.ops.convert_to_numpy(outer.scale_loss(1.0))
    return _keras.applications(_by_name(model)[name]), float(scale)
