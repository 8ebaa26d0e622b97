"""A step that is traced once, and the compiled loops that run it over a block."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop import _keras
from kerasloop.data.block import MAX_BLOCK_STEPS, Block, Layout
from kerasloop.data.feed import Span
from kerasloop.data.nesting import unflatten
from kerasloop.engine.analysis import Analysis, analyse
from kerasloop.engine.effects import Effects
from kerasloop.engine.guards import is_good_batch, unchecked_operation

Step = Callable[[Any], Any]


@dataclasses.dataclass
class Outcome:
    """The logs of the steps that ran."""

    names: list[str]
    numbers: np.ndarray  # A row for each step.
    others: dict[str, Any]  # The last step's logs that are no single number.

    @property
    def steps(self) -> int:
        return len(self.numbers)

    def logs(self, step: int) -> dict[str, Any]:
        logs = dict(zip(self.names, self.numbers[step].tolist(), strict=True))
        return _keras.pythonify_logs(logs | self.others) if self.others else logs


def flat_logs(logs: Any) -> dict[str, Any]:
    if logs is None:
        return {}
    if not isinstance(logs, Mapping):
        raise TypeError(f"A step must return a dict of logs. It returned a {type(logs).__name__}.")
    flat: dict[str, Any] = {}
    for key, value in sorted(logs.items()):
        flat |= flat_logs(value) if isinstance(value, Mapping) else {key: value}
    return flat


class Program:
    """One trace of a step, and the loops that call it."""

    def __init__(self, step: Step, signature: Layout, for_xla: bool) -> None:
        self._for_xla = for_xla
        self.names: list[str] = []  # Of the logs that are single numbers.
        self.step_seconds: dict[str, float] = {}  # As last measured, by engine.
        self._signature = signature
        self._loops: dict[str, Any] = {}
        self._refusals: dict[Layout, str | None] = {}

        def traced(*leaves: Any) -> tuple[tf.Tensor, dict[str, Any]]:
            with _keras.xla_context() if for_xla else contextlib.nullcontext():
                logs = flat_logs(step(unflatten(signature.skeleton, iter(leaves))))
            logs = {
                k: v if v is None else tf.nest.map_structure(_tensor, v) for k, v in logs.items()
            }
            self.names = [key for key, value in logs.items() if _is_number(value)]
            numbers = [tf.cast(logs.pop(key), tf.float64) for key in self.names]
            return tf.stack(numbers) if numbers else tf.zeros(0, tf.float64), logs

        # As in `fit`, `tf.function` throws away a trace that made variables, and traces again.
        self._step = tf.function(traced, autograph=False).get_concrete_function(*signature.specs())
        self.other_names = list(self._step.structured_outputs[1])
        self.log_names = self.names + self.other_names

    @functools.cached_property
    def analysis(self) -> Analysis:
        return analyse(self._step.graph)

    @functools.cached_property
    def effects(self) -> Effects:
        return Effects.of_trace(self._step.graph, self.analysis.stateful_random)

    @functools.cached_property
    def unchecked(self) -> str | None:
        """An operation that would take bad data without a word under XLA."""
        return unchecked_operation(self._step, self._signature.specs())

    @property
    def suits_graph(self) -> bool:
        """Whether the trace is the one that `fit` would make without XLA."""
        return not (self._for_xla and self.analysis.has_control_flow)

    @property
    def loops(self) -> bool:
        """Whether a block is one call on the graph. Otherwise each step is."""
        # Where lengths vary, a block seldom has a second batch, and a loop is only overhead.
        varies = any(None in shape[1:] for shape in self._signature.shapes)
        return self._signature.stacks and not (varies or self.other_names)

    def xla_refusal(self, block: Block) -> str | None:
        """Returns why XLA cannot run this step on such batches, or None."""
        if block.layout not in self._refusals:
            self._refusals[block.layout] = self.obstacle() or self._compile_error(block)
        return self._refusals[block.layout]

    def prepare(self, span: Span, engine: str, halts_on_nan: bool) -> Callable[[], Outcome]:
        """Returns a call that any thread can make."""
        block, start, stop = span
        if engine == "graph" and not self.loops:
            return self.prepare_one(span)
        if engine not in self._loops:
            self._loops[engine] = self._trace_loop(xla=engine == "xla")
        if self.other_names:
            stop = min(stop, start + 1)
        control = np.array([start, stop, halts_on_nan], np.int64)
        inputs = [tf.constant(control), *block.stacked(padded=engine == "xla")]
        return functools.partial(self._run_loop, self._loops[engine], inputs, start)

    def prepare_one(self, span: Span) -> Callable[[], Outcome]:
        """Returns a call that runs the first step alone, on the graph."""
        return functools.partial(self._run_one, span.block.tensors(span.start))

    def obstacle(self) -> str | None:
        """Returns why XLA cannot run this step, as far as its trace shows."""
        if not self._signature.stacks:
            return "its batches hold strings, or ragged or sparse tensors"
        others = tf.nest.flatten(self._step.structured_outputs[1])
        if not all(isinstance(t, tf.Tensor) and t.shape.is_fully_defined() for t in others):
            return "it returns a log of no fixed shape"
        return self.analysis.obstacle

    def _compile_error(self, block: Block) -> str | None:
        """Compiles the loop by running no step of it, so that a failure changes nothing."""
        try:
            self.prepare(Span(block, 0, 0), "xla", halts_on_nan=False)()
        except tf.errors.OpError as error:
            return f"XLA cannot compile it: {error.message[:300]}"
        return None

    def _run_one(self, leaves: list[Any]) -> Outcome:
        numbers, others = self._step(*leaves)
        return Outcome(self.names, numbers.numpy()[None], others)

    def _run_loop(self, loop: Any, inputs: list[tf.Tensor], start: int) -> Outcome:
        reached, table, others = _keras.call_flat(loop, inputs)
        return Outcome(self.names, np.asarray(table)[start : int(reached)], others)

    def _trace_loop(self, xla: bool) -> Any:
        def loop(control: tf.Tensor, *columns: tf.Tensor) -> tuple[Any, ...]:
            # The bounds are tensors: XLA would compile again for each value of a constant.
            start, stop, halts_on_nan = tf.unstack(control)

            def batch(index: tf.Tensor) -> list[tf.Tensor]:
                return [tf.gather(column, index) for column in columns]

            def may_run(index: tf.Tensor) -> tf.Tensor:
                if not xla:
                    return index < stop
                return (index < stop) & is_good_batch(
                    self._step, batch(tf.maximum(tf.minimum(index, stop - 1), 0))
                )

            def body(_: Any, index: tf.Tensor, table: tf.Tensor, others: Any) -> tuple[Any, ...]:
                numbers, others = self._step(*batch(index))
                table = tf.tensor_scatter_nd_update(table, [[index]], numbers[None])
                goes_on = may_run(index + 1)
                if "loss" in self.names:
                    goes_on &= (halts_on_nan == 0) | tf.math.is_finite(
                        numbers[self.names.index("loss")]
                    )
                return goes_on, index + 1, table, others

            table = tf.zeros((MAX_BLOCK_STEPS, len(self.names)), tf.float64)
            others = tf.nest.map_structure(_placeholder_value, self._step.structured_outputs[1])
            state = (may_run(start), start, table, others)
            return tf.while_loop(lambda goes_on, *_: goes_on, body, state, parallel_iterations=1)[
                1:
            ]

        columns = [
            tf.TensorSpec((None, *spec.shape), spec.dtype) for spec in self._signature.specs()
        ]
        function = tf.function(loop, autograph=False, jit_compile=xla)
        return function.get_concrete_function(tf.TensorSpec((3,), tf.int64), *columns)


def _tensor(value: Any) -> Any:
    return (
        value
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor)
        else tf.convert_to_tensor(value)
    )


def _is_number(value: Any) -> bool:
    if not isinstance(value, tf.Tensor):
        return False
    return value.shape.rank == 0 and not (value.dtype == tf.string or value.dtype.is_complex)


def _placeholder_value(tensor: tf.Tensor) -> tf.Tensor:
    return tf.zeros(tensor.shape, tensor.dtype)
