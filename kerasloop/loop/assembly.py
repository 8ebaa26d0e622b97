"""The parts that every call needs, whether it trains, evaluates or sweeps."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.backend.cluster import Cluster
from kerasloop.callbacks.manager import CallbackManager
from kerasloop.data.block import Block
from kerasloop.data.buffer import Preprocessor
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.source import Source
from kerasloop.data.transforms import Narrowing, dense_targets
from kerasloop.data.zip_blocks import preprocessor_for
from kerasloop.diagnostics.stopwatch import READING, VALIDATION, Stopwatch
from kerasloop.loop.display import Display
from kerasloop.loop.feeds import make_feed
from kerasloop.loop.inner import InnerLoop
from kerasloop.loop.signals import Signals
from kerasloop.loop.sources import wants_dense_targets, wants_floatx
from kerasloop.mixin_state import MixinState
from kerasloop.utils.introspection import is_task


@dataclasses.dataclass
class Assembly:
    """The maker of one call's callbacks, display and inner loops."""

    mixin: MixinState
    cluster: Cluster
    signals: Signals
    stopwatch: Stopwatch
    cleanup: contextlib.ExitStack  # Undoes everything, however the call ends.
    _engine: str
    _has_checkpoint: bool

    def callbacks(self, given: Any) -> CallbackManager:
        if not self.cluster.is_chief and keras.utils.is_interactive_logging_enabled():
            keras.utils.disable_interactive_logging()
            self.cleanup.callback(keras.utils.enable_interactive_logging)
        return CallbackManager(given, self.cluster.is_chief, self.stopwatch)

    def display(self, verbose: int | str, callbacks: CallbackManager) -> Display:
        silent = not self.cluster.is_chief or callbacks.has(keras.callbacks.ProgbarLogger)
        display = Display(0 if silent else verbose)
        self.cleanup.callback(display.end)
        return display

    def inner_loop(
        self,
        method: str,
        source: Source,
        max_block_steps: int | None = None,
        transforms: Sequence[Callable[[Block], Block]] = (),
        is_private: bool = False,
    ) -> InnerLoop:
        """A source that `is_private` leaves the global random generators alone."""
        randomness = None
        if source.runs_user_code:
            randomness = SourceRandomness(private=source.name if is_private else None)
        if wants_dense_targets(self.mixin.model, method):
            transforms = [dense_targets, *transforms]
        if wants_floatx(self.mixin.model, method):
            transforms = [*transforms, Narrowing(source.name)]
        preprocessor = self._preprocessor and preprocessor_for(source, self._preprocessor)
        feed = make_feed(source, transforms, preprocessor, randomness, self.cluster)
        for one, _ in feed.with_members():
            if not one.source.members:  # A signal would leave a `Zip` between two of its members.
                one.interruptible = self.signals.interruptible
        runner = backend().make_runner(self.mixin, method, self._engine, source)
        reading = READING if method == "train_step" else VALIDATION
        inner = InnerLoop(feed, runner, max_block_steps, self.stopwatch, reading)
        self.cleanup.callback(inner.close)
        return inner

    def between_blocks(self, display: Display, stop: bool = False) -> bool:
        """Lets a signal through, in a call that saves nothing. Returns whether any worker stops."""
        stop, signal = self.cluster.all_max(stop, self.signals.pending)
        if signal:
            display.end()
            self.signals.deliver_to_all(signal, self.cluster)
        return stop

    @functools.cached_property
    def _preprocessor(self) -> Preprocessor | None:
        """All sources share one, and so its trace."""
        if not is_task(self.mixin.model):
            return None
        return backend().make_preprocessor(self.mixin, self._has_checkpoint)


@contextlib.contextmanager
def assembling(mixin: MixinState, engine: str, has_checkpoint: bool) -> Iterator[Assembly]:
    """Surrounds a whole call."""
    stopwatch = Stopwatch()
    _keras.check_global_seed_generator()
    cluster = backend().make_cluster(mixin.model)
    signals = Signals(has_checkpoint, is_alone=cluster.size == 1)
    try:
        with signals, contextlib.ExitStack() as cleanup:
            yield Assembly(mixin, cluster, signals, stopwatch, cleanup, engine, has_checkpoint)
    except Exception as error:
        cluster.explain(error)
        raise
    finally:
        stopwatch.lap()
