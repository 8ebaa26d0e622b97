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
from kerasloop.data.resumable import ResumableFeed
from kerasloop.diagnostics.stopwatch import COMPILING, Stopwatch
from kerasloop.loop.block_length import steps_per_loop
from kerasloop.loop.lockstep import Lockstep
from kerasloop.utils.wrapping import patched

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
        self._max_block_steps = max_block_steps
        self._stopwatch = stopwatch
        self._reading = reading
        self._lockstep = Lockstep(feed, always=max_block_steps == 1)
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
        self, step: int, hooks: BatchHooks, until_save: float = math.inf, seconds: float = math.inf
    ) -> int:
        """Makes steps from the epoch's step `step`. Returns how many, or 0 at the epoch's end."""
        self.steps_before_error = 0
        feed = self.feed
        in_lockstep = self._lockstep.applies(hooks.needs_each_step or self.runner.runs_python)
        max_steps = steps_per_loop(
            max_block_steps=self._max_block_steps,
            one_at_a_time=in_lockstep,
            steps_left=feed.steps_left,
            steps_until_hook=hooks.steps_until_due(step),
            steps_until_save=until_save,
            seconds_left=seconds,
            step_seconds=self.runner.step_seconds,
        )
        # A source may depend on this hook, but no hook should announce a batch that never comes.
        hook_first = in_lockstep and feed.expects_more
        if hook_first:
            self._announce(step, hooks)
        reading = 0 if in_lockstep or not self._has_run else self._read_seconds(max_steps)
        self._stopwatch.lap()
        # Once a hook has acted for this step, there is no whole state to save until after it.
        with contextlib.ExitStack() as stack:
            for one, _ in () if hooks.in_sync else feed.with_members():
                stack.enter_context(patched(one, interruptible=contextlib.nullcontext))
            batches = feed.next(max_steps, reading)
        self._stopwatch.lap(self._reading)
        if batches is None:
            return 0
        if feed.buffer.preprocessor and feed.buffer.preprocessor.is_random:
            self.steps_before_error = None  # Its seeds have moved on.
        if not hook_first:
            self._announce(step, hooks)
        self.steps_before_error = None
        steps = range(step, step + batches.stop - batches.start)
        with self._explaining(lambda: steps):
            job = self.runner.prepare(batches, hooks.halts_on_nan)
            self._check_names(job.log_names)
        if self.check_spec and not feed.source.is_distributed:  # The workers' specs may differ.
            check, self.check_spec = self.check_spec, None
            self._stopwatch.lap(COMPILING)
            check(part_specs(batches.block.spec)[0])
        with self._explaining(lambda: steps[job.failed_step() :][:1] if job.failed_step else steps):
            read = None if in_lockstep else feed.read_ahead(job.steps, max_steps)
            made = self._run(job, read, self._read_seconds(max_steps))
        if job.compiles:
            self._stopwatch.lap(COMPILING)
        self._has_run = True
        feed.use(made.steps)
        self.logs = made.logs(made.steps - 1)
        self._check_names(list(self.logs))
        if self.observe:
            self.observe(batches, made)
        self.steps_before_error = made.steps
        with self._lockstep.watching(hooks.needs_each_step):
            hooks.after(step, made.steps, made.logs)
        self._lockstep.end_block()
        return made.steps

    def state(self) -> InnerLoopState:
        return {"data": self.feed.state(), "runner": self.runner.state(), "logs": self.logs}

    def restore(self, state: InnerLoopState) -> None:
        """Restores all but the position in the data."""
        self.logs = state["logs"]
        self.runner.restore(state["runner"])

    def close(self) -> None:
        self._thread.shutdown()
        self.feed.source.close()

    def _run(self, job: Job, read: Callable[[float], None] | None, seconds: float) -> BlockLogs:
        """Reads while the device or another thread makes the steps. The source stays on this."""
        expected = job.steps * self.runner.step_seconds
        read = read if expected > _WORTH_OVERLAP_SECONDS else None
        watching = self._lockstep.watching(self.runner.runs_python)
        try:
            if job.launch:
                with watching:
                    job.launch()
                if read:
                    self._read_beside_device(job, functools.partial(read, seconds), expected)
                self._stage()
                return job.run()
            if read is None:
                with watching:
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
        with self._lockstep.watching(hooks.needs_each_step):
            hooks.before(step)

    def _read_seconds(self, steps: int) -> float:
        """Reading should take about as long as the steps that it runs beside."""
        return min(_MOST_READ_SECONDS, max(_LEAST_READ_SECONDS, steps * self.runner.step_seconds))

    def _check_names(self, names: list[str]) -> None:
        if self.check_log_names and names:
            check, self.check_log_names = self.check_log_names, None
            check(names)
