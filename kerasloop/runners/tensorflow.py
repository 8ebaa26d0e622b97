"""The runner for TensorFlow, and its choice of an engine."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras, _tf, backend
from kerasloop.backend.tensorflow import build_by_tracing, outside_trace, strategy_scope
from kerasloop.data.batch import Batches, BatchSpec, Block, Shape, first_part
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.runners.base import Effects, Job, Runner, logger
from kerasloop.runners.tf_analysis import (
    Analysis,
    has_accelerator,
    is_stateful_random,
    trusting_keras,
)
from kerasloop.runners.tf_replicas import StrategyReplicas, make_cluster
from kerasloop.runners.tf_step import TracedStep, stacked, tensors_at, tuned_for_xla
from kerasloop.updates.group import has_group
from kerasloop.updates.variables import all_optimizers, forward_pass, has_call, mark_built
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State
from kerasloop.utils.nest import unflatten
from kerasloop.utils.wrapping import attribute, wrapped

# XLA saves the dispatch of every operation, but oneDNN is quicker at small products. With so many
# multiplications for each operation of the step, the two about cancel.
_MOST_RECURRENT = 20_000
_EXACT_BATCH_SIZES = 3

# Not a plain assignment, which also gives a new variable its first value.
_USES = {"AssignAddVariableOp", "AssignSubVariableOp", "ReadVariableOp", "ResourceGather"}


class TensorFlowRunner(Runner):
    """A `Runner` that runs the step eagerly, on the graph or with XLA.

    The clock has no part in the choice, so that a seeded run repeats.
    """

    engines = ("xla", "graph", "eager")
    cluster_of = staticmethod(make_cluster)

    def __init__(self, mixin: MixinState, method: str, source: Source, **options: Any) -> None:
        super().__init__(mixin, method, source, **options)
        self._strategy = _tf.strategy_of(self._model)
        self._device = attribute(_tf.eager_context(), "device_name")
        self._engine: str | None = None  # Not known before the first trace, unless it is eager.
        self._named: tuple[str, str] | None = None  # The engine that the user asks for, and how.
        self._is_restored = False
        self._first_trace: TracedStep | None = None
        self._looping: tuple[TracedStep, int] | None = None  # On the graph, and from which batch.
        self._loops = False  # The last job did.
        self._on_cpu = not has_accelerator()  # Elsewhere the graph notices no bad data either.
        self._eager_random: str | None = None
        self._eager_handles: dict[int, tf.Tensor] = {}  # Of variables, which they cannot save.
        inputs = getattr(self._model, "inputs", None) or []
        declared = any(None in getattr(tensor, "shape", ())[1:] for tensor in inputs)
        self._shapes_vary = declared if source.shapes_vary is None else source.shapes_vary
        self._read_options()

    @property
    def engine(self) -> str | None:
        return self._engine

    def needs_batch(self) -> bool:
        return self._strategy is not None or not self._model.built

    def build(self, block: Block | None) -> None:
        if block is None:
            return
        model, batch = self._model, self._batch_at(block, 0)
        if self._strategy:
            self._build_under_strategy(first_part(batch))
        elif not self._is_custom:
            updates = self._mixin.updates() if has_group(model) else None
            if self.runs_python and (not updates or updates.planner.has_compiled_loss):
                # Outside any trace, so that what a layer's `build` assigns takes effect.
                _keras.build_as_a_call_would(model, keras.utils.unpack_x_y_sample_weight(batch)[0])
            if updates:
                updates.build(batch)
            elif not model.built:
                backend.build_by_calling(model, functools.partial(forward_pass, model), batch)
        if not (self.runs_python or model.built):
            # The optimizers stay unbuilt, since a callback may still freeze a layer.
            idle = wrapped(all_optimizers(model), "apply", lambda *_, **__: None)
            with idle, _tf.outside_strategy():
                build_by_tracing(model, self._step, batch)
            mark_built(model)

    def dry_run(self, block: Block, keeps_weights: bool = True) -> None:
        if self.runs_python:
            super().dry_run(block, keeps_weights)
        else:
            self._refresh(block)
            self._traced(block.spec, block.spec, self._may_use_xla(is_usual=True))

    def steps_begun(self) -> int:
        """XLA stops before a bad batch, so only the graph's loop fails after its first step."""
        if not (self._begun and self._looping):
            return self._begun
        return max(self._looping[0].last_begun() - self._looping[1], 0) + 1

    def stage(self, block: Block) -> None:
        if self._loops:
            stacked(block, for_xla=self._engine == "xla")
            self._good_batches(block)  # It is cached.

    def effects(self, known: list[Any]) -> Effects:
        held = _by_handle(known + self._first_variables)
        if (traced := self._first_trace) is None:
            outside = (one for key, one in self._eager_handles.items() if key not in held)
            return Effects([], [(_tf.variable_name(x), None) for x in outside], self._eager_random)
        graph, effects = traced.graph, Effects([], [], traced.analysis.stateful_random)
        read_only, used = set(map(id, _tf.read_only_inputs(graph))), _by_handle(graph.variables)
        # Captures are in the order of first use, in every process. `graph.variables` is a set.
        for outer, inner in (pair for pair in graph.captures if id(pair[0]) in used.keys() - held):
            if id(inner) in read_only:
                effects.read.append((_tf.variable_name(outer), used[id(outer)]))
            else:
                effects.changed.append(used[id(outer)])
        return effects

    def state_dict(self) -> State:
        return {"engine": self._engine, "shapes": self._shapes().state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._shapes().load_state_dict(state["shapes"])
        saved, named = state["engine"], self._named and self._named[0]
        if saved and named not in (None, saved) and (named, saved) != ("xla", "graph"):
            self._warn_of_other_engine(saved, named)
        elif saved:
            self._is_restored = True
            self._choose(saved, "the checkpoint was made on it")

    # Steps

    def _begin_traces(self, block: Block) -> None:
        self._read_options()  # A callback may have compiled the model again.
        if self._strategy:
            self.build(block)  # Metrics that no step has used yet cannot be made in a replica.

    def _choose_step(self, block: Block, index: int) -> None:
        """Replicas never run Keras's step. A `tf.function` shows its effects at its first call."""
        watches = self._watches_effects and self.runs_python
        with _tf.watching_operations(self._note) if watches else contextlib.nullcontext():
            if not self._strategy:
                super()._choose_step(block, index)

    def _start_block(self, batches: Batches, halts_on_nan: bool) -> Job:
        block, start, stop = batches
        signature = self._shapes().add(block.spec)
        if self._engine != "graph":
            is_usual = signature is block.spec
            traced = self._traced(signature, block.spec, self._may_use_xla(is_usual))
            self._decide(traced, batches, is_usual)
        on_xla = self._engine == "xla"
        traced = self._traced(signature, block.spec, on_xla)
        if on_xla and not self._named:
            stop = min(stop, self._good_batches(block))
        job = traced.job(Batches(block, start, stop), on_xla, halts_on_nan)
        self._begun, self._looping = 1, (traced, start) if job.steps > 1 and not on_xla else None
        self._loops = traced.loops(on_xla)

        def placed(work: Callable[[], Any]) -> Any:
            try:  # Another thread would not be in the caller's `tf.device`.
                with tf.device(self._device) if self._device else contextlib.nullcontext():
                    return work()
            except tf.errors.InvalidArgumentError:
                if signature is not block.spec:  # Given the exact sizes, Keras names a wrong one.
                    self._trace(block.spec, for_xla=False)
                raise

        launch = job.launch and functools.partial(placed, job.launch)
        return job._replace(result=functools.partial(placed, job.result), launch=launch)

    def _traced_names(self, block: Block, index: int) -> list[str]:
        signature = self._shapes().add(block.spec)
        return self._traced(signature, block.spec, self._may_use_xla(signature is block.spec)).names

    def _step_eagerly(self, block: Block, index: int) -> dict[str, Any]:
        step = functools.partial(self._step, self._batch_at(block, index))
        watches, self._watches_effects, self._begun = self._watches_effects, False, 1
        with _tf.watching_operations(self._note) if watches else contextlib.nullcontext():
            logs = _keras.pythonify_logs(self._measured(block.spec, step))
        if watches:
            self._first_variables = self._variables()
        mark_built(self._model)
        return logs

    def _step(self, data: Any) -> Any:
        model, method = self._model, getattr(self._model, self._method)
        with _tf.outside_strategy(), backend.lifting_variables(model):
            if self._strategy is None:
                return method(data)
            replicas = StrategyReplicas(self._mixin, self._strategy, self._source)
            if self._is_custom:
                return replicas.on_first_device(replicas.run_custom_step(method, data))
            updates = self._mixin.updates()
            step = updates.train if self._method == "train_step" else updates.test
            with _tf.gradients_are_summed(all_optimizers(model)):
                return replicas.on_first_device(step(data, replicas))

    def _batch_at(self, block: Block, index: int) -> Any:
        return unflatten(block.spec.structure, iter(tensors_at(block, index)))

    def _note(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if is_stateful_random(kind):
            self._eager_random = kind
        elif kind in _USES:
            handle = _outside_any_trace(inputs[0])
            self._eager_handles[id(handle)] = handle

    def _build_under_strategy(self, batch: Any) -> None:
        mixin, model, is_custom = self._mixin, self._model, self._is_custom
        if has_call(model) or not is_custom:
            # A custom step may take batches that `call` does not. Its trace builds then.
            excused = (ValueError, RuntimeError) if is_custom else ()
            with contextlib.suppress(*excused), strategy_scope(model):
                _keras.symbolic_build(model, data_batch=batch)
        # A custom loss may be the first to use a metric, whose variables no replica can make.
        metrics = filter(None, [*model.metrics, _keras.compiled_metrics(model)])
        may_lack = model.loss or not all(metric.variables for metric in metrics)
        if may_lack and not is_custom and any(mixin.updates().planner.identities.values()):
            with contextlib.suppress(Exception):  # It may need a replica. Other errors come again.
                mixin.updates().planner.build_layers(batch)

    # Traces

    def _shapes(self) -> "ShapeHistory":
        histories = self._mixin.traces_of(self._method).shapes
        new = ShapeHistory(bool(self._strategy), self._source.is_distributed)
        return histories.setdefault(self._source.name, new)

    def _traced(self, signature: BatchSpec, exact: BatchSpec, for_xla: bool) -> TracedStep:
        """Returns the trace for `signature`, or for the `exact` shapes if the step needs them."""
        traces = self._mixin.traces_of(self._method)
        traced = traces.steps.get((signature, True, self._record_steps))
        if not traced or (traced.analysis.is_xla_only and not for_xla):
            if (key := (signature, for_xla, self._record_steps)) not in traces.steps:
                # A step that reads its sizes as Python numbers fails on a loose signature.
                with contextlib.suppress(*[Exception] * (signature != exact)):
                    traces.add(key, self._trace(signature, for_xla), self._model)
            traced = traces.steps.setdefault(key, None) or self._traced(exact, exact, for_xla)
        if self._first_trace is None:
            self._first_trace, self._first_variables = traced, self._variables()
        return traced

    def _trace(self, signature: BatchSpec, for_xla: bool) -> TracedStep:
        def step(data: Any) -> dict[str, Any]:
            return self._measured(signature, functools.partial(self._step, data))

        # The trace that builds an optimizer is thrown away, and `ScheduleFreeAdamW` copies the
        # weights in its `build`.
        model = self._model
        with (
            _tf.outside_strategy(),
            wrapped([] if self._strategy else all_optimizers(model), "build", outside_trace),
            trusting_keras(model),
            _keras.with_trainable_flags(model, self._mixin.traces_of(self._method).pinned),
            tuned_for_xla(_keras.sublayers(model)) if for_xla else contextlib.nullcontext(),
        ):
            traced = TracedStep(step, signature, for_xla)
        mark_built(model)
        return traced

    # The engine

    def _read_options(self) -> None:
        """Finds the engine that the user has named, here or in `compile`."""
        model, named = self._model, None
        # Keras keeps only its verdict. A value that the mixin did not see shows if it differs.
        is_stated = self._mixin.jit_compile not in (None, "auto")
        if self._asked:
            named = self._asked, f"engine={self._asked!r}"
        elif model.run_eagerly:
            named = "eager", "run_eagerly=True"
        elif tf.config.functions_run_eagerly():
            named = "eager", "run_functions_eagerly(True)"
        elif is_stated or model.jit_compile != _keras.automatic_jit_compile(model):
            named = "xla" if model.jit_compile else "graph", f"jit_compile={model.jit_compile}"
        if (named and named[0]) != (self._named and self._named[0]):
            self._named, self._engine = named, None
            if named and named[0] == "eager":
                self._choose(*named)

    def _may_use_xla(self, is_usual: bool) -> bool:
        if self._engine == "graph" or self._strategy:
            return False
        if self._named:
            return self._named[0] == "xla"
        return (is_usual and not self._shapes_vary) or not self._on_cpu

    def _good_batches(self, block: Block) -> int:
        return block.finite_batches if self._on_cpu else block.size

    def _decide(self, traced: TracedStep, batches: Batches, is_usual: bool) -> None:
        """Starts on XLA if that is best, and leaves it for good at a batch that it cannot run."""
        if self._named:
            engine, reason = self._named
        elif not self._on_cpu:
            engine, reason = "xla", "there is an accelerator, where Keras chooses XLA too"
        elif batches.start >= batches.block.finite_batches:
            engine, reason = "graph", "a batch holds NaN or an infinity, which XLA treats otherwise"
        elif self._engine == "xla" and is_usual:
            engine, reason = "xla", ""
        else:
            engine, reason = _faster_engine(traced.analysis, self._shapes_vary or not is_usual)
        if engine == "xla" and (refusal := self._refusal(traced, batches.block)):
            if self._named and self._method == "train_step":  # Validation would only repeat it.
                warn(f"In spite of {reason}, the step runs on the graph: {refusal}.")
            engine, reason = "graph", refusal
        self._choose(engine, reason)

    def _refusal(self, traced: TracedStep, block: Block) -> str | None:
        if self._strategy:
            return "XLA does not run a loop across replicas"
        if not (self._named or self._engine or _keras.supports_xla(self._model)):
            return "Keras allows no XLA with one of the layers, or with deterministic operations"
        is_careful = self._on_cpu and not (self._named or self._is_restored)
        if is_careful and not traced.obstacle() and traced.unchecked:
            return f"XLA would not notice a bad input to its {traced.unchecked} op"
        return traced.obstacle() or traced.compile_error(block)

    def _choose(self, engine: str, reason: str) -> None:
        if engine != self._engine:
            self._engine = engine
            logger.info("%s runs on the %s engine: %s.", self._method, engine, reason)


class ShapeHistory:
    """The shapes of a source's batches so far. It is saved, so that a resume traces alike."""

    def __init__(self, has_replicas: bool, is_distributed: bool) -> None:
        self._has_replicas = has_replicas
        self._exact_rows = has_replicas and not is_distributed  # They split a batch by its rows.
        self._exact: list[tuple[Shape, ...]] = []
        self._loose: tuple[Shape, ...] | None = None

    def add(self, spec: BatchSpec) -> BatchSpec:
        """Returns the spec to trace for: the very same, or a looser one once shapes have varied."""
        if (shapes := spec.shapes) in self._exact:
            return spec
        first = self._exact[0] if self._exact else shapes
        if list(map(len, first)) != list(map(len, shapes)):  # Batches of another kind.
            first, self._exact, self._loose = shapes, [], None
        has_room = self._exact_rows or len(self._exact) < _EXACT_BATCH_SIZES
        if has_room and _inner(shapes) == _inner(first) == _inner(self._loose or first):
            self._exact.append(shapes)
            return spec
        self._loose = tuple(map(_common, self._loose or first, shapes))
        loose = (  # A replica without rows runs otherwise, so that must show in the trace.
            shape[:1] + one[1:]
            if self._exact_rows or (self._has_replicas and 0 in shape[:1])
            else one
            for shape, one in zip(shapes, self._loose, strict=True)
        )
        return dataclasses.replace(spec, shapes=tuple(loose))

    def state_dict(self) -> State:
        return {"exact": list(self._exact), "loose": self._loose, "short": []}

    def load_state_dict(self, state: State) -> None:
        self._exact, self._loose = list(state["exact"]), state["loose"]


def _faster_engine(step: Analysis, shapes_vary: bool) -> tuple[str, str]:
    if shapes_vary:
        return "graph", "shapes vary, and XLA would compile again for each"
    if not step.suits_xla_loop and (_tf.uses_onednn() or not step.gains_by_fusing()):
        return "graph", "on this CPU, XLA is slower at such convolutions"
    if step.recurrent > _MOST_RECURRENT * step.operations and _tf.uses_onednn():
        return "graph", "with oneDNN, the graph is quick at recurrent layers of this size"
    return "xla", "it has no work at which XLA is slow"


def _inner(shapes: tuple[Shape, ...]) -> list[Shape]:
    return [shape[1:] for shape in shapes]


def _common(first: Shape, second: Shape) -> Shape:
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _by_handle(variables: Any) -> dict[int, tf.Variable]:
    return {id(copy.handle): copy for variable in variables for copy in backend.copies(variable)}


def _outside_any_trace(handle: tf.Tensor) -> tf.Tensor:
    """Returns the variable's own handle, of which a trace shows only a placeholder.

    An eager step may trace too, as Keras does to build a layer.
    """
    if tf.is_symbolic_tensor(handle):
        for outer, inner in handle.graph.captures:
            if inner is handle:
                return _outside_any_trace(outer)
    return handle
