"""Runs the steps of one stream of batches, training's or a validation set's, on its engine."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasloop import _keras
from kerasloop.checkpoint.schema import RunnerState
from kerasloop.data.block import Block, Layout
from kerasloop.data.feed import Span
from kerasloop.data.source import Source
from kerasloop.engine.analysis import RANDOM_NUMBERS
from kerasloop.engine.choice import Choice, asked_engine, faster_engine
from kerasloop.engine.effects import Effects
from kerasloop.engine.guards import trusting_optimizers
from kerasloop.engine.program import Outcome, Program, flat_logs
from kerasloop.engine.recurrence import lean_loops
from kerasloop.engine.replicas import StrategyReplicas
from kerasloop.engine.scaling import warning_if_unscaled
from kerasloop.engine.shapes import ShapeHistory
from kerasloop.engine.traces import Traces, traces_of
from kerasloop.updates.building import (
    build_by_tracing,
    build_for_training,
    building_outside_trace,
    mark_built,
    optimizers_idle,
    variables_outside_trace,
)
from kerasloop.variables import attribute_optimizers, preserved, unsaved_variables

logger = logging.getLogger("kerasloop")

BLOCK_SECONDS = 0.1  # Keeps the bar, the clock and Ctrl-C lively.
_WORTH_A_THREAD_SECONDS = 0.001


@dataclasses.dataclass
class Job:
    """Steps that are ready to run."""

    call: Callable[[], Outcome]
    steps: int
    log_names: list[str]
    program: Program | None = None
    engine: str = "eager"
    exact_layout: Layout | None = None  # If the program was traced for looser shapes.


class Runner:
    """Chooses the engine, finds or makes the trace, and times the steps."""

    def __init__(self, model: keras.Model, step: str, engine: str, source: Source) -> None:
        self.engine: str | None = None  # Not known before the first trace, unless it is eager.
        self.step_seconds = 0.0  # Not known before the first step.
        self.watches_eager_step = False  # Set when a checkpoint will ask for `effects`.
        self._first_program: Program | None = None
        self._eager_effects = Effects()
        self._model = model
        self._step_name = step
        self._source = source
        self._engine_argument = engine
        self._asked: Choice | None = None
        self._last_traces: Traces | None = None
        self._strategy = _keras.strategy_of(model)
        declared = source.shapes_vary
        self._shapes_vary = _declares_varying_shapes(model) if declared is None else declared
        self._checks_scaling = step == "train_step" and model._has_own_step(step)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "kerasloop")
        self._device = _keras.device_scope()
        self._ask()

    @property
    def comfortable_steps(self) -> int:
        if self.engine == "eager" or not self.step_seconds:
            return 1
        return int(BLOCK_SECONDS / self.step_seconds) + 1

    @property
    def effects(self) -> Effects:
        """Those of the step on the first batch, which a resume traces too."""
        return self._first_program.effects if self._first_program else self._eager_effects

    def prepare(self, span: Span, halts_on_nan: bool) -> Job:
        """Traces and compiles whatever is missing, and moves nothing."""
        if (traces := traces_of(self._model, self._step_name)) is not self._last_traces:
            self._last_traces = traces
            self._ask()  # A callback may have compiled the model again.
        if self.engine == "eager":
            run = self._run_watched if self.watches_eager_step else self._run_eagerly
            return Job(lambda: run(span.block.batch(span.start)), 1, [])
        layout, shapes = span.block.layout, self._shapes
        is_last = span.block.first + span.start + 1 == self._source.length
        signature = shapes.signature(layout, is_last and self._may_mix_engines())
        exact = shapes.is_usual(layout)
        if self.engine == "xla" and is_last and not (self._asked or exact):
            # One step an epoch is worth neither compiling nor leaving XLA for.
            program = self._program(signature, layout, for_xla=False)
            return Job(program.prepare_one(span), 1, program.log_names, program, "graph")
        if self.engine != "graph":
            self._decide(self._program(signature, layout, self._may_use_xla(exact)), span, exact)
        assert self.engine
        engine = self.engine
        program = self._program(signature, layout, engine == "xla")
        if engine == "xla" and not self._asked:
            span = span._replace(stop=min(span.stop, span.block.finite_batches))
        call = program.prepare(span, engine, halts_on_nan)
        if engine == "xla":
            call = _or_on_graph(call, program, span)
        steps = span.stop - span.start if program.loops or engine == "xla" else 1
        exact_layout = None if signature == layout else layout
        return Job(call, steps, program.log_names, program, engine, exact_layout)

    def run(self, job: Job, meanwhile: Callable[[], None] | None = None) -> Outcome:
        """Runs the steps, and `meanwhile` beside them."""
        try:
            return self._run_beside(job, meanwhile)
        except tf.errors.InvalidArgumentError:
            try:
                if job.exact_layout:  # Given the sizes, Keras says which one is wrong.
                    self._trace(job.exact_layout, for_xla=False)
            except ValueError as clearer:
                raise clearer from None
            raise

    def _run_beside(self, job: Job, meanwhile: Callable[[], None] | None) -> Outcome:
        """The steps go to another thread, so that the user's source stays on this one."""
        worth_it = job.steps * self.step_seconds > _WORTH_A_THREAD_SECONDS
        if meanwhile is None or not worth_it or self.engine == "eager":
            return self._timed(job)
        started = threading.Event()
        running = self._thread.submit(self._timed_elsewhere, job, started)
        started.wait()  # Otherwise reading could hold the interpreter before the steps begin.
        meanwhile()
        return running.result()

    def build(self, block: Block) -> None:
        """Makes the model's weights, and changes nothing else."""
        build_for_training(self._model, block.batch(0), eagerly=self.engine == "eager")
        if self.engine != "eager" and not self._model.built:
            with optimizers_idle(self._model), _keras.outside_strategy():
                build_by_tracing(self._model, self._step, block.batch(0))
            mark_built(self._model)

    def rehearse(self, block: Block) -> None:
        """Makes all that the first step would make: optimizer state, metrics, seeds."""
        if self.engine != "eager":
            self._first_program = self._trace(block.layout, self._may_use_xla(exact=True))
        else:
            held = [v for o in attribute_optimizers(self._model) for v in o.variables]
            with preserved([*self._model.weights, *held, *unsaved_variables(self._model).values()]):
                self._run_eagerly(block.batch(0))

    def close(self) -> None:
        self._thread.shutdown()

    def state(self) -> RunnerState:
        return {"engine": self.engine, "shapes": self._shapes.state()}

    def restore(self, state: RunnerState) -> None:
        self._shapes.restore(state["shapes"])
        saved, asked = state["engine"], self._asked and self._asked.engine
        if saved is None or saved == self.engine:
            return
        if asked in (None, saved) or (asked, saved) == ("xla", "graph"):
            self._choose(Choice(saved, "the checkpoint was made on it"))
        elif self._step_name == "train_step":
            warnings.warn(
                f"This resume is not exact: the run began on the {saved} engine and goes on with "
                f"{asked}, which rounds and draws differently. Pass engine={saved!r}.",
                stacklevel=2,
            )

    @property
    def _shapes(self) -> ShapeHistory:
        histories = traces_of(self._model, self._step_name).shapes
        return histories.setdefault(self._source.name, ShapeHistory(self._strategy is not None))

    def _ask(self) -> None:
        asked = asked_engine(self._model, self._engine_argument)
        if (asked and asked.engine) != (self._asked and self._asked.engine):
            self._asked, self.engine = asked, None
            if asked and asked.engine == "eager":
                self._choose(asked)

    def _step(self, data: Any) -> Any:
        model, name = self._model, self._step_name
        with (
            _keras.outside_strategy(),
            variables_outside_trace(model),
            contextlib.ExitStack() as stack,
        ):
            if self._checks_scaling:
                self._checks_scaling = False
                stack.enter_context(warning_if_unscaled(model))
            if self._strategy is None:
                return getattr(model, name)(data)
            replicas = StrategyReplicas(model, self._strategy)
            if model._has_own_step(name):
                return replicas.run_own_step(getattr(model, name), data)
            step = model._update_step()
            return (step.train if name == "train_step" else step.test)(data, replicas)

    def _run_eagerly(self, batch: Any) -> Outcome:
        logs = _keras.pythonify_logs(flat_logs(self._step(batch)))
        mark_built(self._model)
        return Outcome([], np.zeros((1, 0)), logs)

    def _run_watched(self, batch: Any) -> Outcome:
        self.watches_eager_step = False
        with _keras.watching_operations(self._eager_effects.note):
            return self._run_eagerly(batch)

    def _may_mix_engines(self) -> bool:
        """Tells whether a step on the graph, among steps on XLA, would change only rounding."""
        is_random = self._first_program and self._first_program.analysis.work[RANDOM_NUMBERS]
        return not (self._asked or is_random)

    def _may_use_xla(self, exact: bool) -> bool:
        if self.engine == "graph" or self._strategy is not None:
            return False
        return self._asked.engine == "xla" if self._asked else exact and not self._shapes_vary

    def _program(self, signature: Layout, layout: Layout, for_xla: bool) -> Program:
        programs = traces_of(self._model, self._step_name).programs
        program = programs.get((signature, True))
        if program is None or not (for_xla or program.suits_graph):
            key = signature, for_xla
            if key not in programs:
                try:
                    programs[key] = self._trace(signature, for_xla)
                except Exception:
                    if signature == layout:
                        raise
                    programs[key] = None  # The step reads its sizes as Python numbers.
            program = programs[key] or self._program(layout, layout, for_xla)
        self._first_program = self._first_program or program
        return program

    def _trace(self, signature: Layout, for_xla: bool) -> Program:
        with (
            _keras.outside_strategy(),
            building_outside_trace(self._model),
            trusting_optimizers(self._model),
            lean_loops(self._model) if for_xla else contextlib.nullcontext(),
        ):
            program = Program(self._step, signature, for_xla)
        mark_built(self._model)
        return program

    def _decide(self, program: Program, span: Span, exact: bool) -> None:
        """Starts on XLA if that is best, and leaves it for good at a batch that it cannot run."""
        if self._asked:
            choice = self._asked
        elif span.start >= span.block.finite_batches:
            choice = Choice("graph", "a batch holds NaN or an infinity, which XLA treats otherwise")
        elif self.engine == "xla" and exact:
            choice = Choice("xla", "")
        else:
            choice = faster_engine(program.analysis, self._shapes_vary or not exact)
        if choice.engine == "xla" and (refusal := self._refusal(program, span.block)):
            if self._asked and self._step_name == "train_step":
                warnings.warn(
                    f"In spite of {self._asked.reason}, the step runs on the graph: {refusal}.",
                    stacklevel=2,
                )
            choice = Choice("graph", refusal)
        if choice.engine != self.engine:
            self._choose(choice)
            self.step_seconds = program.step_seconds.get(choice.engine, 0.0)

    def _refusal(self, program: Program, block: Block) -> str | None:
        if self._strategy is not None:
            return "XLA does not run a loop across replicas"
        if not (self._asked or self.engine or _keras.supports_xla(self._model)):
            return "Keras allows no XLA with one of the layers, or with deterministic operations"
        if not (self._asked or program.obstacle()) and program.unchecked:
            return f"XLA would not notice a bad input to its {program.unchecked} op"
        return program.xla_refusal(block)

    def _choose(self, choice: Choice) -> None:
        self.engine = choice.engine
        logger.info("%s runs on the %s engine: %s.", self._step_name, *choice)

    def _timed(self, job: Job) -> Outcome:
        started = time.perf_counter()
        outcome = job.call()
        seconds = (time.perf_counter() - started) / outcome.steps
        if job.engine == self.engine:  # A short last batch may not be on it.
            self.step_seconds = seconds
            if job.program:
                job.program.step_seconds[job.engine] = seconds
        return outcome

    def _timed_elsewhere(self, job: Job, started: threading.Event) -> Outcome:
        with tf.device(self._device) if self._device else contextlib.nullcontext():
            started.set()
            return self._timed(job)


def _or_on_graph(
    call: Callable[[], Outcome], program: Program, span: Span
) -> Callable[[], Outcome]:
    """XLA stops before a batch with a bad value. The graph then says what is wrong."""

    def run() -> Outcome:
        outcome = call()
        return outcome if outcome.steps else program.prepare_one(span)()

    return run


def _declares_varying_shapes(model: keras.Model) -> bool:
    inputs = getattr(model, "inputs", None) or []
    return any(None in getattr(tensor, "shape", ())[1:] for tensor in inputs)
