"""One block of training or of validation: read, run, tell the callbacks."""

import functools
import math
from collections.abc import Callable
from typing import Any

from kerasloop.callbacks.batch_hooks import BatchHooks
from kerasloop.checkpoint.schema import StepperState
from kerasloop.data.arrays import LIST_OF_BATCHES
from kerasloop.data.block import MAX_BLOCK_STEPS, Block
from kerasloop.data.resumable import ResumableFeed
from kerasloop.engine.runner import BLOCK_SECONDS, Runner
from kerasloop.lockstep import Lockstep

_LEAST_READ_SECONDS = 0.002  # Shorter reads would be mostly overhead.


class Stepper:
    """Advances one stream of batches, training's or a validation set's, a block at a time."""

    def __init__(self, feed: ResumableFeed, runner: Runner, max_block_steps: int | None) -> None:
        self.feed = feed
        self.runner = runner
        self.logs: dict[str, Any] = {}  # Of the last step.
        self.check_log_names: Callable[[list[str]], None] | None = None  # Before the first step.
        # If `advance` raises, the steps that it made before. None if it stopped inside one.
        self.steps_before_error: int | None = 0
        self._max_block_steps = min(max_block_steps or math.inf, MAX_BLOCK_STEPS)
        self._lockstep = Lockstep(feed, always=max_block_steps == 1)
        self._has_run = False

    def first_block(self) -> Block:
        """Returns the first batch without using it up."""
        self.feed.plan(1, wraps=False)
        span = self.feed.next(1, seconds=0)
        assert span
        return span.block.copy(span.start, span.stop)

    def advance(self, step: int, hooks: BatchHooks, room: float = math.inf) -> int:
        """Runs up to `room` steps, from the period's step `step`. Returns 0 at the period's end."""
        self.steps_before_error = 0
        room = min(room, hooks.room(step), self._max_block_steps, self.runner.comfortable_steps)
        is_eager = self.runner.engine == "eager"
        in_lockstep = self._lockstep.applies(hooks.hears_each_step or is_eager)
        room = 1 if in_lockstep else room
        # A source may depend on this hook, but no hook should announce a batch that never comes.
        hook_first = in_lockstep and self.feed.expects_more
        if hook_first:
            self._announce(step, hooks)
        seconds = 0 if in_lockstep or not self._has_run else self._read_seconds(room)
        span = self.feed.next(room, seconds)
        if span is None:
            return 0
        if self.feed.preprocessor and self.feed.preprocessor.is_random:
            self.steps_before_error = None  # Its seeds have moved on.
        if not hook_first:
            self._announce(step, hooks)
        self.steps_before_error = None
        try:
            job = self.runner.prepare(span, hooks.halts_on_nan)
            self._check_names(job.log_names)
            read = None if in_lockstep or is_eager else self.feed.read_ahead(job.steps, room)
            with self._lockstep.watching(is_eager):
                outcome = self.runner.run(
                    job, read and functools.partial(read, self._read_seconds(room))
                )
        except Exception as error:
            self.explain(error, step, job_steps=span.stop - span.start)
            raise
        self._has_run = True
        self.feed.use(outcome.steps)
        self.logs = outcome.logs(outcome.steps - 1)
        self._check_names(list(self.logs))
        self.steps_before_error = outcome.steps
        with self._lockstep.watching(hooks.hears_each_step):
            hooks.after(step, outcome.steps, outcome.logs)
        self._lockstep.end_block()
        return outcome.steps

    def explain(self, error: Exception, step: int, job_steps: int = 1) -> None:
        source = self.feed.source
        if not self._has_run and source.may_be_batches:
            raise ValueError(f"Cannot use {source.name}. {LIST_OF_BATCHES}\n{error}") from error
        batches = (
            f"batch {step}"
            if job_steps == 1
            else f"one of batches {step} to {step + job_steps - 1}"
        )
        error.add_note(f"Raised at {batches} of {source.name}, counted from the epoch's start.")

    def state(self) -> StepperState:
        return {"data": self.feed.state(), "runner": self.runner.state(), "logs": self.logs}

    def restore(self, state: StepperState) -> None:
        """Restores all but the position in the data."""
        self.logs = state["logs"]
        self.runner.restore(state["runner"])

    def close(self) -> None:
        self.runner.close()
        self.feed.close()

    def _announce(self, step: int, hooks: BatchHooks) -> None:
        with self._lockstep.watching(hooks.hears_each_step):
            hooks.before(step)

    def _read_seconds(self, room: float) -> float:
        """Reading should take about as long as the steps that it runs beside."""
        return min(BLOCK_SECONDS, max(_LEAST_READ_SECONDS, room * self.runner.step_seconds))

    def _check_names(self, names: list[str]) -> None:
        if self.check_log_names and names:
            check, self.check_log_names = self.check_log_names, None
            check(names)
