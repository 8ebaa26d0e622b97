"""Putting the parts together for one call of `fit_custom`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.arguments import Arguments
from kerasloop.bypassed import warn_of_bypassed
from kerasloop.callbacks.roster import Roster
from kerasloop.checkpoint.saver import Saver
from kerasloop.checkpoint.settings import Script
from kerasloop.data.block import Block
from kerasloop.data.class_weights import ClassWeights
from kerasloop.data.narrowing import Narrowing
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.resumable import Leftover, ResumableFeed
from kerasloop.data.source import Source
from kerasloop.engine.cluster import Cluster
from kerasloop.engine.replicas import checked_strategy
from kerasloop.engine.runner import Runner
from kerasloop.engine.shared_feed import SharedFeed
from kerasloop.loop import Loop
from kerasloop.overrides import attributes_set
from kerasloop.position import Progress, TimeLimit
from kerasloop.preprocessing import Preprocessing, is_task
from kerasloop.progress import Display
from kerasloop.resuming import resume
from kerasloop.signals import Signals
from kerasloop.sources import open_sources, wants_floatx
from kerasloop.stepper import Stepper
from kerasloop.updates.building import mark_built_if_without_call
from kerasloop.validation import Validation, ValidationSet


def fit(model: keras.Model, arguments: Arguments) -> keras.callbacks.History:
    if not model.compiled:
        raise ValueError("You must call `compile()` before `fit_custom()`.")
    _keras.check_names()
    cluster = Cluster(checked_strategy(model))
    signals = Signals(
        hold_sigterm=arguments.checkpoint is not None or cluster.size > 1,
        breaks_into_sources=cluster.size == 1,
    )
    try:
        with signals, contextlib.ExitStack() as run:
            loop = _Assembly(model, arguments, cluster, signals, run).begun_loop()
            loop.run()
    except Exception as error:
        cluster.explain(error)
        raise
    return loop.callbacks.history


@dataclasses.dataclass
class _Assembly:
    """Makes the parts of the loop, and begins a new run or resumes a saved one."""

    model: Any
    arguments: Arguments
    cluster: Cluster
    signals: Signals
    run: contextlib.ExitStack  # Undoes everything, however the call ends.

    def begun_loop(self) -> Loop:
        model, arguments, cluster = self.model, self.arguments, self.cluster
        limits, sets = arguments.limits(), arguments.validation_sets()
        time_limit = TimeLimit(arguments.max_time)
        callbacks = self._callbacks()
        warn_of_bypassed(model, callbacks)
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
        if options := arguments.checkpoint:
            by_name = dict(zip(validation.names, set_sources, strict=True))
            script = Script(model, arguments.class_weight, source, by_name, options.directory)
            self.run.callback(script.close)
            saver = Saver(options, script, model, training, validation, callbacks, cluster)
            saved = saver.open(self.run)
            callbacks.keep_journals(saver.store.directory, resuming=saved is not None)

        attach = functools.partial(self._attach, callbacks, training, validation)
        parts = training, validation, callbacks, display, self.signals, cluster, saver
        loop = Loop(model, *parts, limits, time_limit, Progress(arguments.initial_epoch), attach)
        leftover = self._take_leftover(training.feed)
        mark_built_if_without_call(model)
        if saver and saved:
            resume(loop, saver, saved, leftover)
        else:
            self._begin(loop, leftover)
        return loop

    def _begin(self, loop: Loop, leftover: Leftover | None) -> None:
        if leftover:
            loop.training.feed.begin_with(leftover, None)
        self._build(loop.training)
        loop.begin_training(resuming=False)

    def _attach(self, callbacks: Roster, training: Stepper, validation: Validation) -> None:
        params = self.arguments.callback_params(training.feed.source.length)
        callbacks.attach(self.model, params, validation.names, self.run)
        callbacks.history.engine = training.runner.engine
        self.run.callback(lambda: setattr(callbacks.history, "engine", training.runner.engine))
        self.run.enter_context(attributes_set(self.model._kerasloop, is_training=True))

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
        parts = source, self.signals, randomness, transforms, self._preprocessing
        feed = ResumableFeed(*parts) if self.cluster.size == 1 else SharedFeed(self.cluster, *parts)
        runner = Runner(self.model, step, self.arguments.engine, source)
        stepper = Stepper(feed, runner, self.arguments.max_block_steps)
        self.run.callback(stepper.close)
        return stepper

    @functools.cached_property
    def _preprocessing(self) -> Preprocessing | None:
        """All sources share one, and so its trace."""
        if not is_task(self.model):
            return None
        return Preprocessing(self.model, self.arguments.checkpoint is not None)

    def _take_leftover(self, feed: ResumableFeed) -> Leftover | None:
        """What was read ahead of an iterator when a run stopped early is the next call's."""
        notes, x = self.model._kerasloop, self.arguments.x

        def keep() -> None:
            if leftover := feed.leftover():
                notes.leftover = x, leftover

        self.run.callback(keep)
        if notes.leftover and notes.leftover[0] is x:
            (_, taken), notes.leftover = notes.leftover, None
            return taken
        return None

    def _build(self, training: Stepper) -> None:
        """Callbacks may want the weights before the first step."""
        if _keras.strategy_of(self.model) or not self.model.built:
            block = training.first_block()
            try:
                training.runner.build(block)
            except Exception as error:
                training.explain(error, step=0)
                raise
