"""The runner for TensorFlow."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kerasloop.backend.protocol import BlockLogs, Effects, Job, Readings, flat_logs
from kerasloop.backend.tensorflow import _tf, building
from kerasloop.backend.tensorflow.engines import EngineSelector
from kerasloop.backend.tensorflow.replicas import StrategyReplicas
from kerasloop.backend.tensorflow.state import EagerEffects, effects_of_trace
from kerasloop.backend.tensorflow.tensors import batch_at, stacked
from kerasloop.backend.tensorflow.traced_step import TracedStep
from kerasloop.backend.tensorflow.traces import ShapeHistory, TraceCache, trace
from kerasloop.checkpoint.schema import RunnerState
from kerasloop.data.block import BatchSpec, Block, BlockSlice
from kerasloop.data.parts import first_part
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.updates import optimizers
from kerasloop.updates.building import mark_built
from kerasloop.updates.probe import Probe, no_probe
from kerasloop.updates.variables import preserved
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import wrapped


class TensorFlowRunner:
    """A `Runner` that runs the step eagerly, on the graph or with XLA."""

    def __init__(self, mixin: MixinState, method: str, engine: str, source: Source) -> None:
        self.step_seconds = 0.0
        self.watches_effects = False
        self.probe: Probe | None = None
        self._mixin = mixin
        self._model = mixin.model
        self._method = method
        self._source = source
        self._selector = EngineSelector(mixin, method, engine, source)
        self._last_cache: TraceCache | None = None
        self._first_trace: TracedStep | None = None
        self._eager_effects = EagerEffects()
        self._strategy = _tf.strategy_of(self._model)
        self._device = _tf.device_scope()
        self._checks_scaling = method == "train_step" and is_overridden(self._model, method)

    @property
    def engine(self) -> str | None:
        return self._selector.engine

    @property
    def runs_python(self) -> bool:
        return self.engine == "eager"

    def needs_batch(self) -> bool:
        return self._strategy is not None or not self._model.built

    def build(self, block: Block | None) -> None:
        if block is None:
            return
        model, batch = self._model, batch_at(block, 0)
        building.build(self._mixin, first_part(batch), self._method, eagerly=self.engine == "eager")
        if self.engine != "eager" and not model.built:
            # The optimizers stay unbuilt, since a callback may still freeze a layer.
            idle = wrapped(optimizers.all_optimizers(model), "apply", lambda *_, **__: None)
            with idle, _tf.outside_strategy():
                building.build_by_tracing(model, self._step, batch)
            mark_built(model)

    def dry_run(self, block: Block) -> None:
        if self.engine != "eager":
            for_xla = self._selector.may_use_xla(is_usual=True)
            self._first_trace = trace(self._mixin, self._probed_step, block.spec, for_xla)
        else:
            others = self._mixin.step_variables().values()
            with preserved([*optimizers.weights_and_optimizer_state(self._model), *others]):
                self._run_eagerly(block, 0)

    def prepare(self, batches: BlockSlice, halts_on_nan: bool) -> Job:
        selector, (block, start, stop) = self._selector, batches
        if (cache := TraceCache.of(self._mixin, self._method)) is not self._last_cache:
            self._last_cache = cache
            selector.read_options()  # A callback may have compiled the model again.
            if self._strategy:
                self.build(block)  # Metrics that no step has used yet cannot be made in a replica.
        if self.engine == "eager":
            self.step_seconds = 0.0  # Which keeps each block to one step, on the caller's thread.
            run = self._run_watched if self.watches_effects else self._run_eagerly
            return Job(lambda: run(block, start), 1, [])
        cache.drop_if_outdated()
        shapes, is_last = self._shapes(), block.first + start + 1 == self._source.length
        signature = shapes.signature(
            block.spec, is_last and self._may_mix_engines(), self._source.is_distributed
        )
        is_usual = shapes.is_usual(block.spec)
        traced_for = functools.partial(self._traced, signature, block.spec)
        if self.engine == "xla" and is_last and not (selector.asked or is_usual):
            # One step an epoch is worth neither compiling nor leaving XLA for.
            traced = traced_for(False)
            run_one = functools.partial(self._run, traced.prepare_one(batches), None)
            return Job(run_one, 1, traced.log_names, compiles=traced.is_first_run(None))
        if (before := self.engine) != "graph":
            traced = traced_for(selector.may_use_xla(is_usual))
            selector.decide(traced, batches, is_usual)
            if self.engine != before:
                self.step_seconds = traced.step_seconds.get(self.engine, 0.0)
        on_xla = self.engine == "xla"
        traced = traced_for(on_xla)
        if on_xla and not selector.asked:
            stop = min(stop, block.finite_batches)
        call = traced.prepare(BlockSlice(block, start, stop), on_xla, halts_on_nan)
        steps = stop - start if traced.runs_blocks(on_xla) else 1
        explain = None if signature == block.spec else functools.partial(self._explain, block.spec)
        is_new = traced.is_first_run(block.spec.shapes if on_xla else None)
        run_all = functools.partial(self._run, call, traced)
        # XLA stops before a bad batch, so only the graph's loop fails after its first step.
        is_looped = not on_xla and traced.loops
        failed_step = (lambda: max(traced.last_begun() - start, 0)) if is_looped else (lambda: 0)
        return Job(
            run_all, steps, traced.log_names, explain, failed_step=failed_step, compiles=is_new
        )

    def stage(self, block: Block) -> None:
        if block.size > 1 and block.spec.stacks and self.engine in ("xla", "graph"):
            stacked(block, padded=self.engine == "xla")
            block.finite_batches  # noqa: B018 (It is cached.)

    def effects(self, known: list[Any]) -> Effects:
        if (traced := self._first_trace) is None:
            return self._eager_effects.effects(known)
        return effects_of_trace(traced.graph, traced.analysis.stateful_random, known)

    def state(self) -> RunnerState:
        return {"engine": self.engine, "shapes": self._shapes().state()}

    def restore(self, state: RunnerState) -> None:
        self._shapes().restore(state["shapes"])
        self._selector.restore(state["engine"])

    def _step(self, data: Any) -> Any:
        model, method = self._model, getattr(self._model, self._method)
        check = optimizers.warning_if_unscaled(
            optimizers.all_optimizers(model) if self._checks_scaling else []
        )
        self._checks_scaling = False
        with _tf.outside_strategy(), building.lifting_variables(model), check:
            if self._strategy is None:
                return method(data)
            replicas = StrategyReplicas(self._mixin, self._strategy, self._source)
            if is_overridden(model, self._method):
                return replicas.on_first_device(replicas.run_custom_step(method, data))
            updates = self._mixin.updates()
            step = updates.train if self._method == "train_step" else updates.test
            with _tf.gradients_are_summed(optimizers.all_optimizers(model)):
                return replicas.on_first_device(step(data, replicas))

    def _probed_step(self, data: Any) -> tuple[dict[str, Any], Readings]:
        return (self.probe or no_probe)(lambda: flat_logs(self._step(data)))

    def _run_eagerly(self, block: Block, index: int) -> BlockLogs:
        with self._mixin.stepping_on(block.spec):
            made = BlockLogs.of_one(*self._probed_step(batch_at(block, index)))
        mark_built(self._model)
        return made

    def _run_watched(self, block: Block, index: int) -> BlockLogs:
        self.watches_effects = False
        with _tf.watching_operations(self._eager_effects.note):
            return self._run_eagerly(block, index)

    def _shapes(self) -> ShapeHistory:
        histories = TraceCache.of(self._mixin, self._method).shapes
        return histories.setdefault(self._source.name, ShapeHistory(self._strategy is not None))

    def _traced(self, signature: BatchSpec, exact: BatchSpec, for_xla: bool) -> TracedStep:
        cache, mode = TraceCache.of(self._mixin, self._method), self.probe and self.probe.mode
        traced = cache.get(self._probed_step, mode, signature, exact, for_xla)
        self._first_trace = self._first_trace or traced
        return traced

    def _may_mix_engines(self) -> bool:
        """Tells whether a step on the graph, among steps on XLA, would change only rounding."""
        is_random = self._first_trace and self._first_trace.analysis.draws_numbers
        return not (self._selector.asked or is_random)

    def _run(self, call: Callable[[], BlockLogs], timed: TracedStep | None) -> BlockLogs:
        started = time.perf_counter()
        # Another thread would not be in the caller's `tf.device`.
        with tf.device(self._device) if self._device else contextlib.nullcontext():
            logs = call()
        if timed:
            self.step_seconds = (time.perf_counter() - started) / logs.steps
            timed.step_seconds[self.engine] = self.step_seconds
        return logs

    def _explain(self, exact: BatchSpec, error: Exception) -> None:
        """Given the exact sizes, which a loose trace lacks, Keras says which one is wrong."""
        try:
            if isinstance(error, tf.errors.InvalidArgumentError):
                trace(self._mixin, self._probed_step, exact, for_xla=False)
        except ValueError as clearer:
            raise clearer from None
