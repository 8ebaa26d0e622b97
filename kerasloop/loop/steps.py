"""The steps on one source, a block at a time, and what all steps of one call share."""

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.arguments import Arguments
from kerasloop.callbacks.manager import BatchHooks, CallbackManager
from kerasloop.data.batch import MAX_BLOCK_STEPS, Batches, BatchSpec, Block
from kerasloop.data.opening import transforms_for
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.sharing import feed_class
from kerasloop.data.source import Reading, Replay, Source
from kerasloop.diagnostics.monitor import Stopwatch, TimePart
from kerasloop.loop.display import Display
from kerasloop.loop.signals import Signals
from kerasloop.mixin_state import MixinState
from kerasloop.runners import runner_class
from kerasloop.runners.base import BlockLogs, Job
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State
from kerasloop.utils.wrapping import check_names

# Short enough for the bar, the clock and Ctrl-C. Long enough for a large step under XLA, which
# allocates its working memory anew at each call.
BLOCK_SECONDS = 0.5

_LEAST_READ_SECONDS = 0.002  # Shorter reads would be mostly overhead.
_MOST_READ_SECONDS = 0.1  # Steps may be waiting for these batches.
_WORTH_OVERLAP_SECONDS = 0.001


class Call:
    """What a call needs, whether it trains, evaluates or sweeps."""

    def __init__(self, mixin: MixinState, arguments: Arguments, cleanup: contextlib.ExitStack):
        self.mixin = mixin
        self.model = mixin.model
        self.cluster = cluster = runner_class.cluster_of(mixin.model)
        cleanup.push(lambda _, error, __: cluster.explain(error))
        _keras.check_global_seed_generator()
        check_names()
        self.arguments = arguments
        self.cleanup = cleanup  # Undoes everything, however the call ends.
        self.folder = arguments.checkpoint and arguments.checkpoint.directory.resolve()
        self.launching = threading.Lock()  # Held while another thread has the model's variables.
        self.stopwatch = Stopwatch()
        cleanup.callback(self.stopwatch.lap)
        self.signals = cleanup.enter_context(Signals(bool(self.folder), is_alone=cluster.size == 1))
        if not cluster.is_chief and keras.utils.is_interactive_logging_enabled():
            keras.utils.disable_interactive_logging()
            cleanup.callback(keras.utils.enable_interactive_logging)
        self.callbacks = CallbackManager(arguments.callbacks, cluster.is_chief, self.stopwatch)
        is_silent = not cluster.is_chief or self.callbacks.has(keras.callbacks.ProgbarLogger)
        self.display = Display(0 if is_silent else arguments.verbose)
        cleanup.callback(self.display.end)
        self.preprocess = mixin.preprocessor(is_checkpointed=bool(self.folder))

    def reading(self, method: str, name: str, argument: str = "x", **terms: Any) -> Reading:
        terms |= {"interruptible": self.signals.interruptible, "folder": self.folder}
        terms |= {"cluster": self.cluster, "launching": self.launching}
        return Reading(model=self.model, method=method, name=name, argument=argument, **terms)

    def training_data(self) -> Reading:
        given = self.arguments
        return self.reading(
            "train_step",
            "the training data",
            batch_size=given.batch_size,
            steps=given.steps_per_epoch,
            shuffle=given.shuffle,
            class_weight=given.class_weight,
            first_epoch=given.initial_epoch,
        )

    def agree(self, stop: bool, save: Callable[[], None] = lambda: None) -> bool:
        """Lets a signal through, after a `save`. Returns whether any worker wants to stop."""
        stop, signal = self.cluster.all_max(stop, self.signals.pending)
        if signal:
            save()
            self.display.end()
            self.signals.deliver_to_all(signal, self.cluster)
        return stop


class Steps:
    """The steps of training, or of one validation set. A block is read, run and reported."""

    def __init__(
        self, call: Call, reading: Reading, source: Source, is_undone: bool = False
    ) -> None:
        """If the steps are saved or `is_undone`, the runner watches all that they change."""
        arguments, is_training = call.arguments, reading.method == "train_step"
        preprocess = call.preprocess if reading.is_task else None
        feed = feed_class(source, call.cluster)
        self.feed = feed(source, call.cluster, transforms_for(reading), preprocess)
        self.runner = runner_class(
            call.mixin,
            reading.method,
            source,
            cluster=call.cluster,
            engine=arguments.engine,
            record_steps=is_training and arguments.record_steps,
            watches_effects=is_undone or (is_training and bool(call.folder)),
        )
        self.logs: dict[str, Any] = {}  # Of the last step that was reported.
        self.is_whole = True  # No step is half done, so the run could be saved.
        self._is_announced = False  # The next step's first hook has been called.
        self._max_block_steps = arguments.max_block_steps or math.inf
        self._call, self._stopwatch = call, call.stopwatch
        self._reading: TimePart = "reading" if is_training else "validation"  # For the waiting.
        self._step_seconds = 0.0  # As last measured.
        self._ended = -math.inf  # When the last block that was reported did.
        self._steps_ahead = 0  # How many batches to read while the present ones run.
        # The blocks whose logs nothing has seen yet, each as its steps and its report.
        self._unreported: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        self._runs_on = False  # The last of them may wait until the next is launched.
        self._spent = 0  # The batches up to one whose step failed.
        self._constants: dict[Any, Any] | None = None  # What all the batches have had in common.
        call.cleanup.callback(lambda: source.close(self._spent))
        # One waits for the logs of a block, while the other launches the next.
        self._threads = call.cleanup.enter_context(ThreadPoolExecutor(2, "kerasloop"))

    def first_block(self) -> Block:
        """Returns the first batch without using it up."""
        self.feed.begin_epoch(1, wraps=False)
        with self._stopwatch.timing(self._reading):
            batches = self.feed.next(1, seconds=0)
        assert batches
        return batches.block.view(batches.start, 1)

    def build(self) -> None:
        """Makes the model's weights, which callbacks may want before the first step."""
        block = self.first_block() if self.runner.needs_batch() else None
        try:
            with self._stopwatch.timing("compiling"):
                self.runner.build(block)
                if not self._call.mixin.is_training:
                    self.runner.share_weights()
        except Exception as error:
            self._add_note(error, 0)
            raise

    def run_block(self, step: int, hooks: BatchHooks) -> int:
        """Makes steps from the epoch's step `step`. Returns how many, or 0 at the epoch's end."""
        if (batches := self.read(step, hooks, math.inf, math.inf)) is None:
            return 0
        steps = self.run(batches, step, hooks, lambda _: None)
        self.report(waits=False)
        return steps

    def read(self, step: int, hooks: BatchHooks, most: float, deadline: float) -> Batches | None:
        """Returns batches for `most` steps and until the `deadline`, or None at the epoch's end."""
        feed, source = self.feed, self.feed.source
        # A source that may depend on the run is read just before each step.
        may_depend = hooks.is_immediate or self.runner.runs_python or source.uses_model()
        in_lockstep = (may_depend and source.runs_user_code) or self._max_block_steps == 1
        most = min(most, self._max_block_steps, feed.steps_left, self._until_due(step, hooks))
        most = most if self.runner.may_make_several and not in_lockstep else 1
        left = deadline - time.monotonic() - self._unseen() * self._step_seconds
        count = steps_per_block(most, left, self._step_seconds)
        if feed.hooks_go_first(in_lockstep):
            self._announce(step, hooks)
        self._stopwatch.lap()
        reads_one = in_lockstep or not self._step_seconds
        batches = feed.next(count, 0 if reads_one else self._read_seconds(count))
        self._stopwatch.lap(self._reading)
        self._is_announced &= batches is not None
        self.is_whole = not (batches and feed.preprocesses)  # Its seeds have moved on.
        in_lockstep |= source.uses_model() and feed.buffered() == 1  # That read has shown it.
        self._steps_ahead = 0 if in_lockstep else count
        is_padded = source.runs_user_code and not self.runner.runs_python
        if batches and is_padded and feed.pads_little(in_lockstep):
            room = min(2, batches.block.spec.most_batches)  # Little padding, and still a loop.
            return Batches(batches.block.view(batches.start, 1, most_batches=room), 0, 1)
        return batches

    def run(self, batches: Batches, step: int, hooks: BatchHooks, look: Callable) -> int:
        """Makes the steps on these batches, or on the first of them, and returns how many.

        `report` will let `look` see their logs, before any hook does.
        """
        self._announce(step, hooks)
        self.is_whole, started = False, time.perf_counter()

        def result() -> tuple[BlockLogs, float]:
            return job.result(), time.perf_counter()

        def finish() -> tuple[BlockLogs, float]:
            if job.launch:
                job.launch()
            return result()

        outcome: Callable[[], tuple[BlockLogs, float]]
        try:
            job = self.runner.start(batches, hooks.halts_on_nan)
            self._runs_on = self._may_run_on(job, step, hooks)
            if job.launch and self._runs_on:
                self._beside_reading(job, job.launch)
                steps, outcome = job.steps, self._threads.submit(result).result
            else:
                made = self._beside_reading(job, finish)
                steps, outcome = made[0].steps, lambda: made
        except Exception as error:
            begun = self.runner.steps_begun()
            self.report()
            self.is_whole, self._spent = not (begun or self.feed.preprocesses), max(begun, 1)
            self._add_note(error, step + self._spent - 1)
            raise
        self._is_announced, self.is_whole = False, self._runs_on
        take = functools.partial(self._take, outcome, started, step, hooks, look)
        self._unreported.append((steps, take))
        if job.compiles:
            self._stopwatch.lap("compiling")
        self.feed.use(steps)
        if self._steps_ahead and self._reading == "reading" and self.feed.source.uses_model():
            warn(
                f"One batch of {self.feed.source.name} was read ahead of its step, and then turned "
                "out to use a Keras layer or variable. If that was the model's, the batch saw "
                "older weights. The later ones do not. To be exact, pass `max_block_steps=1`."
            )
        return steps

    def report(self, waits: bool = True) -> None:
        """Takes the logs and calls the batch hooks. Unless it `waits`, one block may run on."""
        while len(self._unreported) > (self._runs_on and not waits):
            self._unreported.popleft()[1]()

    def quiet_steps(self, hooks: BatchHooks, most: float, deadline: float) -> int:
        """Returns how many steps may pass, in any number of blocks, before the workers agree."""
        may_stop = (
            hooks.has_any or not self.runner.may_make_several or self.feed.source.uses_model()
        )
        return steps_per_block(
            1 if may_stop else most, deadline - time.monotonic(), self._step_seconds
        )

    def epoch_logs(self) -> dict[str, Any]:
        with self.runner.reading_metrics():
            return _keras.epoch_logs(self._call.model, self.logs)

    def is_new_form(self, spec: BatchSpec) -> bool:
        """Tells whether a dtype, a rank or a length other than the rows varies for a first time."""
        form: dict[Any, Any] = {}
        for leaf, (shape, dtype) in enumerate(zip(spec.shapes, spec.dtypes, strict=True)):
            form[leaf] = len(shape), getattr(dtype, "char", dtype)
            form |= {(leaf, axis): length for axis, length in enumerate(shape[1:])}
        before = form if self._constants is None else self._constants
        self._constants = {key: value for key, value in before.items() if form.get(key) == value}
        return len(self._constants) < len(before)

    def state_dict(self) -> State:
        states = {"data": self.feed.source.state_dict(), "runner": self.runner.state_dict()}
        return states | {"logs": self.logs, "is_announced": self._is_announced}

    def rewind(self, state: State, afresh: bool | None, replay: str) -> None:
        """Call before any batch is read. `replay` is the mode for `load_state_dict`."""
        self.feed.rewind(state["data"], afresh)
        self._replay = replay

    def load_state_dict(self, state: State) -> None:
        display = self._call.display

        def begin(name: str, total: int) -> None:
            display.say(f"Reading {total} batches of {name} again, without training.")
            display.begin("Replaying", total)

        def update(batches: int) -> None:
            display.update(batches)
            self._call.signals.deliver()

        self.logs, self._is_announced = state["logs"], state["is_announced"]
        self.runner.load_state_dict(state["runner"])
        self.feed.restore(state["data"], Replay(self._replay, begin, update))
        display.end()

    @functools.cached_property
    def _hook_randomness(self) -> SourceRandomness:
        """Hooks that run late get generators of their own, or they would race the source's."""
        return SourceRandomness(private="batch hooks")

    def _take(self, outcome: Any, started: float, first: int, hooks: BatchHooks, look: Any) -> None:
        made, ended = outcome()
        # It has waited for the block before, but that one's end may have been noticed late.
        seconds, self._ended = max(ended - max(started, self._ended), (ended - started) / 2), ended
        self.logs, self._step_seconds = made.logs(made.steps - 1), seconds / made.steps
        look(made)
        self.is_whole = True
        is_late = self._steps_ahead and hooks.needs_each_step and self.feed.source.runs_user_code
        with self._hook_randomness.active() if is_late else contextlib.nullcontext():
            hooks.after(first, made.steps, made.logs)

    def _unseen(self) -> int:
        return sum(steps for steps, _ in self._unreported)

    def _until_due(self, step: int, hooks: BatchHooks) -> float:
        return hooks.steps_until_due(step - self._unseen()) - self._unseen()

    def _may_run_on(self, job: Job, step: int, hooks: BatchHooks) -> bool:
        """Tells whether the job's logs can wait. Workers would not agree on that."""
        if hooks.needs_each_step or hooks.halts_on_nan or self._call.cluster.size > 1:
            return False
        return bool(job.launch) and self._is_long(job) and job.steps < self._until_due(step, hooks)

    def _is_long(self, job: Job) -> bool:
        return job.steps * self._step_seconds > _WORTH_OVERLAP_SECONDS

    def _beside_reading(self, job: Job, work: Callable[[], Any]) -> Any:
        """Returns the result of the work. Meanwhile, reads ahead on this thread."""
        reads = self._is_long(job) and not self.feed.source.uses_model()
        if not (reads and self.feed.wants_more(job.steps, self._steps_ahead)):
            return work()
        started, ended = threading.Event(), []

        def elsewhere() -> Any:
            with self._call.launching:
                started.set()
                result = work()
            ended.append(time.monotonic())
            return result

        waiting = self._threads.submit(elsewhere)
        started.wait()  # Otherwise reading could hold the interpreter before the steps begin.
        block = self.feed.read_ahead(self._read_seconds(self._steps_ahead))
        if ended:  # Only what outlasts the steps counts as time for reading.
            self._stopwatch.charge(self._reading, time.monotonic() - ended[0])
        with contextlib.suppress(Exception):  # A bad block raises again when its turn comes.
            if block and self._call.cluster.size == 1:  # Otherwise its form is not yet agreed.
                self.runner.stage(block)
        return waiting.result()

    def _announce(self, step: int, hooks: BatchHooks) -> None:
        if not self._is_announced:
            hooks.before(step)
            self._is_announced = True

    def _read_seconds(self, steps: int) -> float:
        """Reading should take about as long as the steps that it runs beside."""
        return min(_MOST_READ_SECONDS, max(_LEAST_READ_SECONDS, steps * self._step_seconds))

    def _add_note(self, error: Exception, step: int) -> None:
        name = self.feed.source.name
        error.add_note(f"Raised at batch {step} of {name}, counted from the epoch's start.")


def steps_per_block(most: float, seconds_left: float, step_seconds: float) -> int:
    """Returns how many steps to make before Python sees the model. Until one is timed, one."""
    if not step_seconds:
        return 1
    by_time = min(BLOCK_SECONDS / step_seconds + 1, seconds_left / step_seconds)
    return int(max(1, min(by_time, most, MAX_BLOCK_STEPS)))
