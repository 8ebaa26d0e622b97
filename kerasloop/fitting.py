"""Putting the parts together for one call of `fit_custom`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.arguments import Arguments
from kerasloop.callbacks.roster import Roster
from kerasloop.checkpoint.saver import Saver
from kerasloop.data.block import Block
from kerasloop.data.class_weights import ClassWeights
from kerasloop.data.feed import Feed
from kerasloop.data.narrowing import Narrowing
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.source import Source
from kerasloop.engine.cluster import Cluster
from kerasloop.engine.replicas import checked_strategy
from kerasloop.engine.runner import Runner
from kerasloop.engine.shared_feed import SharedFeed
from kerasloop.loop import Loop
from kerasloop.overrides import attributes_set, is_users
from kerasloop.position import Progress
from kerasloop.progress import Display
from kerasloop.signals import Signals
from kerasloop.sources import open_sources, wants_floatx
from kerasloop.stepper import Stepper
from kerasloop.updates.building import mark_built_if_without_call
from kerasloop.validation import Validation, ValidationSet


def fit(model: keras.Model, arguments: Arguments) -> keras.callbacks.History:
    if not model.compiled:
        raise ValueError("You must call `compile()` before `fit_custom()`.")
    _keras.check_names()
    for method in ("make_train_function", "make_test_function"):
        if is_users(model, method):
            warnings.warn(
                f"`fit_custom` does not run the function that your `{method}` makes. Move what "
                "it adds into the step or into a callback.",
                stacklevel=3,
            )
    cluster = Cluster(checked_strategy(model))
    signals = Signals(
        hold_sigterm=arguments.checkpoint is not None or cluster.size > 1,
        breaks_into_sources=cluster.size == 1,
    )
    try:
        with signals, contextlib.ExitStack() as run:
            loop = _Assembly(model, arguments, cluster, signals, run).loop()
            loop.run()
    except Exception as error:
        cluster.explain(error)
        raise
    return loop.callbacks.history


@dataclasses.dataclass
class _Assembly:
    """Makes the parts of the loop."""

    model: Any
    arguments: Arguments
    cluster: Cluster
    signals: Signals
    run: contextlib.ExitStack  # Undoes everything, however the call ends.

    def loop(self) -> Loop:
        model, arguments, cluster = self.model, self.arguments, self.cluster
        limits, sets = arguments.limits(), arguments.validation_sets()
        callbacks = self._callbacks()
        silent = not cluster.is_chief or callbacks.has(keras.callbacks.ProgbarLogger)
        display = Display(0 if silent else arguments.verbose)
        self.run.callback(display.end)

        source, set_sources = open_sources(model, arguments, sets)
        weights = None if arguments.class_weight is None else ClassWeights(arguments.class_weight)
        training = self._stepper("train_step", source, weights)
        validation_sets = [
            ValidationSet(one.name, self._stepper("test_step", data), one.steps, one.frequency)
            for one, data in zip(sets, set_sources, strict=True)
        ]
        validation = Validation(model, validation_sets, callbacks, display)
        training.check_log_names = validation.check_names

        saver = saved = None
        if arguments.checkpoint:
            saver = Saver(arguments.checkpoint, model, training, validation, callbacks, cluster)
            saved = saver.open(self.run)
        self._carry_over_batches(training.feed, saved)
        mark_built_if_without_call(model)
        if saver and saved:
            training.feed.rewind_randomness(saved)
            progress = saver.check_and_prepare()
        else:
            self._build(training)
            progress = Progress(epoch=arguments.initial_epoch)

        callbacks.attach(
            model, arguments.callback_params(source.length), validation.names, self.run
        )
        callbacks.history.engine = training.runner.engine
        self.run.callback(lambda: setattr(callbacks.history, "engine", training.runner.engine))
        self.run.enter_context(attributes_set(model._kerasloop, is_training=True))
        parts = training, validation, callbacks, display, self.signals, cluster, saver
        return Loop(model, *parts, limits, progress, resuming=saved is not None)

    def _callbacks(self) -> Roster:
        callbacks = Roster(self.arguments.callbacks, self.cluster.is_chief)
        if self.cluster.size > 1 and callbacks.has(keras.callbacks.BackupAndRestore):
            raise ValueError("`BackupAndRestore` cannot serve several workers. Use `checkpoint=`.")
        if not self.cluster.is_chief and keras.utils.is_interactive_logging_enabled():
            keras.utils.disable_interactive_logging()
            self.run.callback(keras.utils.enable_interactive_logging)
        return callbacks

    def _stepper(self, step: str, source: Source, weights: ClassWeights | None = None) -> Stepper:
        randomness = None
        if source.runs_user_code:
            randomness = SourceRandomness(private=source.name if step == "test_step" else None)
        transforms: list[Callable[[Block], Block]] = [weights] if weights else []
        if wants_floatx(self.model, step):
            transforms.append(Narrowing(source.name))
        parts = source, self.signals, randomness, transforms
        feed = Feed(*parts) if self.cluster.size == 1 else SharedFeed(self.cluster, *parts)
        runner = Runner(self.model, step, self.arguments.engine, source)
        stepper = Stepper(feed, runner, self.arguments.max_block_steps)
        self.run.callback(stepper.close)
        return stepper

    def _carry_over_batches(self, feed: Feed, saved: dict[str, Any] | None) -> None:
        """What was read ahead of an iterator when a run stopped early is the next call's."""
        notes, x = self.model._kerasloop, self.arguments.x
        if notes.leftover and notes.leftover[0] is x:
            feed.begin_with(notes.leftover[1], saved)
            notes.leftover = None

        def keep() -> None:
            if leftover := feed.leftover():
                notes.leftover = x, leftover

        self.run.callback(keep)

    def _build(self, training: Stepper) -> None:
        """Callbacks may want the weights before the first step."""
        if _keras.strategy_of(self.model) or not self.model.built:
            block = training.first_block()
            try:
                training.runner.build(block)
            except Exception as error:
                training.explain(error, step=0)
                raise
