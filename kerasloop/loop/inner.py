"""The inner loop, which reads a block, runs its steps and calls the batch hooks."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from kerasloop.backend.protocol import BlockLogs, Job, Runner
from kerasloop.callbacks.batch_hooks import BatchHooks
from kerasloop.checkpoint.schema import InnerLoopState
from kerasloop.data.arrays import LIST_OF_BATCHES
from kerasloop.data.block import BatchSpec, Block, BlockSlice
from kerasloop.data.parts import part_specs
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.resumable import ResumableFeed
from kerasloop.diagnostics.stopwatch import COMPILING, READING, Stopwatch
from kerasloop.loop.block_length import steps_per_loop
from kerasloop.utils.checks import warn

T = TypeVar("T")

_LEAST_READ_SECONDS = 0.002  # Shorter reads would be mostly overhead.
_MOST_READ_SECONDS = 0.1  # Steps may be waiting for these batches.
_WORTH_OVERLAP_SECONDS = 0.001


class InnerLoop:
    """The steps of training, or of one validation set, made a block at a time."""

    def __init__(
        self,
        feed: ResumableFeed,
        runner: Runner,
        max_block_steps: int | None,
        stopwatch: Stopwatch,
        reading: str,
    ) -> None:
        """`reading` is the part of the stopwatch that gets the wait for batches."""
        self.feed = feed
        self.runner = runner
        self.logs: dict[str, Any] = {}  # Of the last step.
        self.check_log_names: Callable[[list[str]], None] | None = None  # Before the first step.
        self.check_spec: Callable[[BatchSpec], None] | None = None  # Likewise.
        self.observe: Callable[[BlockSlice, BlockLogs], None] | None = None  # Before the hooks.
        # If `run_block` raises, the steps that it made before. None if it stopped inside one.
        self.steps_before_error: int | None = 0
        self._is_announced = False  # The next step's first hook has been called.
        self._max_block_steps = max_block_steps
        self._stopwatch = stopwatch
        self._reading = reading
        self._hook_randomness: SourceRandomness | None = None
        self._constants: dict[Any, Any] | None = None  # What all the batches have had in common.
        self._thread = ThreadPoolExecutor(1, "kerasloop")
        self._has_run = False
        self._last_read_seconds = math.inf  # Beside the device.

    def first_block(self) -> Block:
        """Returns the first batch without using it up."""
        self.feed.begin_epoch(1, wraps=False)
        with self._stopwatch.timing(self._reading):
            batches = self.feed.next(1, seconds=0)
        assert batches
        return batches.block.copy(batches.start, batches.stop)

    def build(self) -> None:
        """Makes the model's weights, which callbacks may want before the first step."""
        block = self.first_block() if self.runner.needs_batch() else None
        with self._explaining(lambda: range(1)), self._stopwatch.timing(COMPILING):
            self.runner.build(block)

    def run_block(
        self,
        step: int,
        hooks: BatchHooks,
        until_save: float = math.inf,
        seconds: float = math.inf,
        save: Callable[[], None] | None = None,
    ) -> int:
        """Makes steps from the epoch's step `step`. Returns how many, or 0 at the epoch's end.

        A step that fails leaves no whole state. So `save` is called before a batch of a new form.
        """
        self.steps_before_error = 0
        feed, in_lockstep = self.feed, self._is_in_lockstep(hooks)
        max_steps = steps_per_loop(
            max_block_steps=self._max_block_steps,
            one_at_a_time=in_lockstep,
            steps_left=feed.steps_left,
            steps_until_hook=hooks.steps_until_due(step),
            steps_until_save=until_save,
            seconds_left=seconds,
            step_seconds=self.runner.step_seconds,
        )
        if feed.hooks_go_first(in_lockstep):
            self._announce(step, hooks)
        reading = 0 if in_lockstep or not self._has_run else self._read_seconds(max_steps)
        self._stopwatch.lap()
        batches = feed.next(max_steps, reading)
        self._stopwatch.lap(self._reading)
        if batches is None:
            self._is_announced = False
            return 0
        if feed.buffer.preprocessor and feed.buffer.preprocessor.is_random:
            self.steps_before_error = None  # Its seeds have moved on.
        elif save and self._is_new_form(batches.block.spec):
            save()
        self._announce(step, hooks)
        # That read may have shown that the source uses the model.
        may_read_ahead = not (in_lockstep or (feed.uses_model and len(feed.buffer) == 1))
        if feed.source.runs_user_code and not (may_read_ahead or self.runner.runs_python):
            batches = batches.alone()
        made = self._make_steps(step, batches, hooks.halts_on_nan, max_steps * may_read_ahead)
        if may_read_ahead and feed.uses_model and self._reading == READING:
            warn(
                f"One batch of {feed.source.name} was read ahead of its step, and then turned out "
                "to use a Keras layer or variable. If that was the model's, the batch saw older "
                "weights. The later ones do not. To be exact, pass `max_block_steps=1`."
            )
        self.steps_before_error = made.steps
        with self._around_hooks(hooks, in_lockstep):
            hooks.after(step, made.steps, made.logs)
        return made.steps

    def state(self) -> InnerLoopState:
        return {
            "data": self.feed.state(),
            "runner": self.runner.state(),
            "logs": self.logs,
            "is_announced": self._is_announced,
        }

    def restore(self, state: InnerLoopState) -> None:
        """Restores all but the position in the data."""
        self.logs, self._is_announced = state["logs"], state["is_announced"]
        self.runner.restore(state["runner"])

    def close(self) -> None:
        self._thread.shutdown()
        self.feed.source.close()

    def _is_in_lockstep(self, hooks: BatchHooks) -> bool:
        """Tells whether the source may depend on the run, and so is read just before each step."""
        runs_python = hooks.is_immediate or self.runner.runs_python
        depends = self.feed.source.runs_user_code and (runs_python or self.feed.uses_model)
        return depends or self._max_block_steps == 1

    def _is_new_form(self, spec: BatchSpec) -> bool:
        """Tells whether a dtype, a rank or a length other than the rows varies for a first time."""
        form: dict[Any, Any] = {}
        for leaf, (shape, dtype) in enumerate(zip(spec.shapes, spec.dtypes, strict=True)):
            form[leaf] = len(shape), dtype
            form |= {(leaf, axis): length for axis, length in enumerate(shape[1:])}
        before = form if self._constants is None else self._constants
        self._constants = {key: value for key, value in before.items() if form.get(key) == value}
        return len(self._constants) < len(before)

    def _make_steps(self, step: int, batches: BlockSlice, halts: bool, ahead: int) -> BlockLogs:
        """Runs the batches or the first of them, and meanwhile reads those of `ahead` steps."""
        feed, steps = self.feed, range(step, step + batches.stop - batches.start)
        with self._spending(lambda: steps[:1], step):
            job = self.runner.prepare(batches, halts)
        self._check_names(job.log_names)
        if self.check_spec and not feed.source.is_distributed:  # The workers' specs may differ.
            check, self.check_spec = self.check_spec, None
            self._stopwatch.lap(COMPILING)
            check(part_specs(batches.block.spec)[0])
        self.steps_before_error, steps = None, steps[: job.steps]
        with self._spending(lambda: steps[job.failed_step() :][:1] or steps, step):
            read = feed.read_ahead(job.steps, ahead) if ahead and not feed.uses_model else None
            made = self._run(job, read, self._read_seconds(ahead))
        if job.compiles:
            self._stopwatch.lap(COMPILING)
        self._has_run, self._is_announced = True, False
        feed.use(made.steps)
        self.logs = made.logs(made.steps - 1)
        self._check_names(list(self.logs))
        if self.observe:
            self.observe(batches, made)
        return made

    def _run(self, job: Job, read: Callable[[float], None] | None, seconds: float) -> BlockLogs:
        """Reads while the device or another thread makes the steps. The source stays on this."""
        expected = job.steps * self.runner.step_seconds
        read = read if expected > _WORTH_OVERLAP_SECONDS else None
        try:
            if job.launch:
                job.launch()
                if read:
                    self._read_beside_device(job, functools.partial(read, seconds), expected)
                self._stage()
                return job.run()
            if read is None:
                return job.run()
            running = self._read_beside(job.run, functools.partial(read, seconds))
            self._stage()
            return running.result()
        except Exception as error:
            if job.explain:
                job.explain(error)
            raise

    def _read_beside(self, steps: Callable[[], T], read: Callable[[], None]) -> Future[T]:
        """Calls `steps` on the helper thread. Only what outlasts it counts as time for reading."""
        started, ended = threading.Event(), []

        def run() -> T:
            started.set()
            result = steps()
            ended.append(time.monotonic())
            return result

        running = self._thread.submit(run)
        started.wait()  # Otherwise reading could hold the interpreter before the steps begin.
        read()
        if ended:
            self._stopwatch.charge(self._reading, time.monotonic() - ended[0])
        return running

    def _read_beside_device(self, job: Job, read: Callable[[], None], expected: float) -> None:
        """Only a thread can tell when the device is done, and a quick source is not worth one."""
        started = time.monotonic()
        if self._last_read_seconds > expected / 2:
            self._read_beside(job.wait, read)
        else:
            read()
            self._stopwatch.charge(self._reading, max(0, time.monotonic() - started - expected))
        self._last_read_seconds = time.monotonic() - started

    def _stage(self) -> None:
        with contextlib.suppress(Exception):  # A bad block raises again when its turn comes.
            if block := self.feed.buffer.second():
                self.runner.stage(block)

    @contextlib.contextmanager
    def _spending(self, suspects: Callable[[], range], first: int) -> Iterator[None]:
        """Keeps the batch at which a step fails, and those before it, from the next call."""
        try:
            with self._explaining(suspects):
                yield
        except Exception:
            self.feed.spent = suspects()[-1] + 1 - first
            raise

    @contextlib.contextmanager
    def _explaining(self, suspects: Callable[[], range]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name, first, last = self.feed.source.name, suspects()[0], suspects()[-1]
            if not self._has_run and self.feed.source.may_be_batches:
                raise ValueError(f"Cannot use {name}. {LIST_OF_BATCHES}\n{error}") from error
            batches = f"batch {first}" if first == last else f"one of batches {first} to {last}"
            error.add_note(f"Raised at {batches} of {name}, counted from the epoch's start.")
            raise

    def _announce(self, step: int, hooks: BatchHooks) -> None:
        if not self._is_announced:
            hooks.before(step)
            self._is_announced = True

    def _around_hooks(self, hooks: BatchHooks, in_lockstep: bool) -> Any:
        """Hooks that run late get generators of their own, or they would race the source's."""
        if in_lockstep or not (hooks.needs_each_step and self.feed.source.runs_user_code):
            return contextlib.nullcontext()
        self._hook_randomness = self._hook_randomness or SourceRandomness(private="batch hooks")
        return self._hook_randomness.active()

    def _read_seconds(self, steps: int) -> float:
        """Reading should take about as long as the steps that it runs beside."""
        return min(_MOST_READ_SECONDS, max(_LEAST_READ_SECONDS, steps * self.runner.step_seconds))

    def _check_names(self, names: list[str]) -> None:
        if self.check_log_names and names:
            check, self.check_log_names = self.check_log_names, None
            check(names)
