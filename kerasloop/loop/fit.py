"""One call of `fit_custom`, from its arguments to its history."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import keras

from kerasloop import _keras
from kerasloop.arguments import Arguments
from kerasloop.backend import backend
from kerasloop.backend.cluster import Cluster
from kerasloop.callbacks.manager import CallbackManager
from kerasloop.checkpoint.settings import ScriptSettings
from kerasloop.data.block import Block
from kerasloop.data.buffer import BlockBuffer, Preprocessor
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.resumable import Leftover, ResumableFeed
from kerasloop.data.shared_feed import SharedFeed
from kerasloop.data.source import Source
from kerasloop.data.transforms import ClassWeights, Narrowing
from kerasloop.loop.bypassed import warn_of_bypassed
from kerasloop.loop.display import Display
from kerasloop.loop.inner import InnerLoop
from kerasloop.loop.outer import OuterLoop
from kerasloop.loop.progress import TimeLimit
from kerasloop.loop.resume import resume
from kerasloop.loop.saver import Saver
from kerasloop.loop.signals import Signals
from kerasloop.loop.sources import open_sources, wants_floatx
from kerasloop.loop.validation import Validation
from kerasloop.mixin_state import MixinState
from kerasloop.updates.building import mark_built_if_without_call
from kerasloop.utils.introspection import is_task
from kerasloop.utils.private import check_names


def fit(mixin: MixinState, arguments: Arguments) -> keras.callbacks.History:
    if not mixin.model.compiled:
        raise ValueError("You must call `compile()` before `fit_custom()`.")
    _keras.check_global_seed_generator()
    cluster = backend().make_cluster(mixin.model)
    signals = Signals(has_checkpoint=arguments.checkpoint is not None, is_alone=cluster.size == 1)
    try:
        with signals, contextlib.ExitStack() as cleanup:
            loop = _Assembly(mixin, arguments, cluster, signals, cleanup).begun_loop()
            loop.run()
    except Exception as error:
        cluster.explain(error)
        raise
    return loop.callbacks.history


@dataclasses.dataclass
class _Assembly:
    """The maker of the loop's parts. It begins a new run, or resumes a saved one."""

    mixin: MixinState
    arguments: Arguments
    cluster: Cluster
    signals: Signals
    cleanup: contextlib.ExitStack  # Undoes everything, however the call ends.

    def begun_loop(self) -> OuterLoop:
        mixin, arguments, cluster = self.mixin, self.arguments, self.cluster
        sets, time_limit = arguments.validation_sets(), TimeLimit(arguments.max_time)
        callbacks = self._callbacks()
        warn_of_bypassed(mixin, callbacks)
        silent = not cluster.is_chief or callbacks.has(keras.callbacks.ProgbarLogger)
        display = Display(0 if silent else arguments.verbose)
        self.cleanup.callback(display.end)

        source, set_sources = open_sources(mixin.model, arguments, sets)
        check_names()
        training = self._inner_loop("train_step", source)
        loops = {name: self._inner_loop("test_step", one) for name, one in set_sources.items()}
        validation = Validation(mixin, sets, loops, callbacks, display)
        training.check_log_names = validation.check_names

        saver = saved = None
        if options := arguments.checkpoint:
            data = arguments.class_weight, source, set_sources
            script = ScriptSettings(mixin.model, *data, options.directory)
            self.cleanup.callback(script.close)
            saver = Saver(options, script, mixin, training, validation, callbacks, cluster)
            saved = saver.open(self.cleanup)
            callbacks.keep_journals(saver.store.directory, resuming=saved is not None)

        parts = training, validation, callbacks, display, self.signals, cluster, saver
        loop = OuterLoop(mixin, arguments, *parts, time_limit, self.cleanup)
        leftover = self._take_leftover(training.feed)
        mark_built_if_without_call(mixin.model)
        if saver and saved:
            resume(loop, saver, saved, leftover)
        else:
            if leftover:
                training.feed.begin_with(leftover, None)
            training.build()
            loop.begin_training(resuming=False)
        return loop

    def _callbacks(self) -> CallbackManager:
        callbacks = CallbackManager(self.arguments.callbacks, self.cluster.is_chief)
        if self.cluster.size > 1 and callbacks.has(keras.callbacks.BackupAndRestore):
            raise ValueError("`BackupAndRestore` cannot serve several workers. Use `checkpoint=`.")
        if not self.cluster.is_chief and keras.utils.is_interactive_logging_enabled():
            keras.utils.disable_interactive_logging()
            self.cleanup.callback(keras.utils.enable_interactive_logging)
        return callbacks

    def _inner_loop(self, method: str, source: Source) -> InnerLoop:
        randomness = None
        if source.runs_user_code:
            randomness = SourceRandomness(private=source.name if method == "test_step" else None)
        transforms: list[Callable[[Block], Block]] = []
        if method == "train_step" and self.arguments.class_weight is not None:
            transforms.append(ClassWeights(self.arguments.class_weight))
        if wants_floatx(self.mixin.model, method):
            transforms.append(Narrowing(source.name))
        buffer = BlockBuffer(source.name, transforms, self._preprocessor)
        parts = source, buffer, randomness, self.signals.interruptible
        feed = ResumableFeed(*parts) if self.cluster.size == 1 else SharedFeed(*parts, self.cluster)
        runner = backend().make_runner(self.mixin, method, self.arguments.engine, source)
        inner = InnerLoop(feed, runner, self.arguments.max_block_steps)
        self.cleanup.callback(inner.close)
        return inner

    @functools.cached_property
    def _preprocessor(self) -> Preprocessor | None:
        """All sources share one, and so its trace."""
        if not is_task(self.mixin.model):
            return None
        return backend().make_preprocessor(self.mixin, self.arguments.checkpoint is not None)

    def _take_leftover(self, feed: ResumableFeed) -> Leftover | None:
        """What was read ahead of an iterator when a run stopped early is the next call's."""
        mixin, x = self.mixin, self.arguments.x

        def keep() -> None:
            if leftover := feed.leftover():
                mixin.leftover = x, leftover

        self.cleanup.callback(keep)
        if mixin.leftover and mixin.leftover[0] is x:
            (_, taken), mixin.leftover = mixin.leftover, None
            return taken
        return None
