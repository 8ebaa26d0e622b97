"""One call of `fit_custom`, from its arguments to its history."""

import functools

import keras

from kerasloop.arguments import Arguments
from kerasloop.checkpoint.descriptions import call_options
from kerasloop.checkpoint.settings import ScriptSettings
from kerasloop.data.transforms import ClassWeights
from kerasloop.diagnostics.stopwatch import READING, SAVING
from kerasloop.loop.assembly import Assembly, assembling
from kerasloop.loop.bypassed import warn_of_bypassed
from kerasloop.loop.evaluator import Evaluator
from kerasloop.loop.leftovers import keep_leftovers, take_leftovers
from kerasloop.loop.monitor import Monitor
from kerasloop.loop.outer import OuterLoop
from kerasloop.loop.progress import TimeLimit
from kerasloop.loop.resume import resume
from kerasloop.loop.saver import Saver
from kerasloop.loop.sources import open_sources
from kerasloop.loop.validation import Validation
from kerasloop.mixin_state import MixinState
from kerasloop.updates.building import mark_built_if_without_call
from kerasloop.updates.probe import Probe
from kerasloop.utils.private import check_names


def fit(mixin: MixinState, arguments: Arguments) -> keras.callbacks.History:
    if not mixin.model.compiled:
        raise ValueError("You must call `compile()` before `fit_custom()`.")
    with assembling(mixin, arguments.engine, arguments.checkpoint is not None) as assembly:
        loop = _begun_loop(assembly, arguments)
        loop.run()
    return loop.callbacks.history


def _begun_loop(assembly: Assembly, arguments: Arguments) -> OuterLoop:
    """Makes the loop's parts, and begins a new run or resumes a saved one."""
    mixin, cluster, cleanup = assembly.mixin, assembly.cluster, assembly.cleanup
    sets, time_limit = arguments.validation_sets(), TimeLimit(arguments.max_time)
    stopwatch, callbacks = assembly.stopwatch, assembly.callbacks(arguments.callbacks)
    if cluster.size > 1 and callbacks.has(keras.callbacks.BackupAndRestore):
        raise ValueError("`BackupAndRestore` cannot serve several workers. Use `checkpoint=`.")
    warn_of_bypassed(mixin, callbacks)
    display = assembly.display(arguments.verbose, callbacks)

    with stopwatch.timing(READING):
        source, set_sources = open_sources(mixin.model, arguments, sets)
    check_names()
    if sets:
        mixin.check_testable()
    most, class_weight = arguments.max_block_steps, arguments.class_weight
    weighing = [] if class_weight is None else [ClassWeights(class_weight)]
    training = assembly.inner_loop("train_step", source, most, weighing)
    training.runner.probe = Probe(mixin.model, mixin.meter, arguments.record_steps)
    monitor = Monitor(mixin, callbacks, bool(arguments.record_steps), cluster)
    loops = {
        name: assembly.inner_loop("test_step", one, most, is_private=True)
        for name, one in set_sources.items()
    }
    evaluator = Evaluator(mixin.model, callbacks, display)
    validation = Validation(mixin, sets, loops, evaluator, stopwatch)
    training.check_spec = functools.partial(validation.check_sets, engine=arguments.engine)
    training.check_log_names = validation.check_names

    for feed, _ in training.feed.with_members():
        feed.source.first_epoch = arguments.initial_epoch

    saver = saved = folder = None
    if options := arguments.checkpoint:
        folder = options.directory.resolve()
        given = call_options(arguments.steps_per_epoch, class_weight)
        script = ScriptSettings(
            mixin.model, source, set_sources, folder, call_options=given, callbacks=callbacks.given
        )
        cleanup.callback(script.close)
        sources = training, validation, callbacks, monitor.record
        saver = Saver(options, script, mixin, *sources, cluster, stopwatch)
        with stopwatch.timing(SAVING):
            saved = saver.open(cleanup)
        callbacks.keep_journals(saver.store.directory, resuming=saved is not None)

    parts = training, validation, callbacks, display, assembly.signals, cluster, saver
    loop = OuterLoop(mixin, arguments, *parts, time_limit, monitor, stopwatch, cleanup)
    cleanup.callback(keep_leftovers, training.feed, folder)
    mark_built_if_without_call(mixin.model)
    if saver and saved:
        with stopwatch.timing(SAVING):
            resume(loop, saver, saved)
    else:
        take_leftovers(training.feed, None, folder)
        training.build()
        if saver:
            saver.script.settings()  # Before a callback can change a layer.
        loop.begin_training(resuming=False)
    return loop
