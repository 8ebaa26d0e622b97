"""A step that is traced once, and the compiled loops that run it over a block."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop import _keras
from kerasloop.backend.protocol import NO_READINGS, BlockLogs, Readings
from kerasloop.backend.tensorflow import _tf, tensors
from kerasloop.backend.tensorflow.analysis import Analysis, analyse
from kerasloop.backend.tensorflow.guards import is_good_batch, unchecked_operation
from kerasloop.backend.tensorflow.probing import probing
from kerasloop.data.block import MAX_BLOCK_STEPS, BatchSpec, Block, BlockSlice
from kerasloop.data.parts import has_parts
from kerasloop.data.structure import unflatten

Step = Callable[[Any], tuple[dict[str, Any], Readings]]


class TracedStep:
    """One trace of a step, and the loops that call it."""

    def __init__(self, step: Step, signature: BatchSpec, for_xla: bool) -> None:
        self._for_xla = for_xla
        self.names: list[str] = []  # Of the logs that are single numbers.
        self.step_seconds: dict[str | None, float] = {}  # As last measured, by engine.
        self._signature = signature
        self._specs = tensors.type_specs(signature)
        self._loops: dict[bool, Any] = {}  # By whether they are for XLA.
        self._refusals: dict[BatchSpec, str | None] = {}
        self._readings = NO_READINGS  # Their values follow the logs in a row of numbers.
        self._has_run: set[Any] = set()
        self._begun = _tf.plain_variable(tf.constant(0, tf.int64))  # It outlasts an error.
        # To make a tensor takes as long as a small step, and blocks of one step repeat theirs.
        self._control = functools.lru_cache(MAX_BLOCK_STEPS)(lambda *x: tf.constant(x, tf.int64))

        def traced(*leaves: Any) -> tuple[tf.Tensor, dict[str, Any]]:
            with _tf.xla_context() if for_xla else contextlib.nullcontext():
                logs, readings = step(unflatten(signature.structure, iter(leaves)))
            logs = tf.nest.map_structure(_tensor, logs)
            self.names = [key for key, value in logs.items() if _is_number(value)]
            numbers = [tf.cast(logs.pop(key), tf.float64) for key in self.names]
            with probing():
                numbers += [tf.cast(value, tf.float64) for value in readings.values]
            self._readings, self._width = readings._replace(values=None), len(numbers)
            return tf.stack(numbers) if numbers else tf.zeros(0, tf.float64), logs

        # As in `fit`, `tf.function` throws away a trace that made variables, and traces again.
        self._step = tf.function(traced, autograph=False).get_concrete_function(*self._specs)
        self.graph = self._step.graph
        # For XLA without a loop. The check is a call of its own, since a branch is as slow.
        function = functools.partial(tf.function, autograph=False, input_signature=self._specs)
        self._compiled = function(lambda *leaves: self._step(*leaves), jit_compile=True)
        self._is_good = function(lambda *leaves: is_good_batch(self._step, leaves))
        self.other_names = list(self._step.structured_outputs[1])
        self.log_names = self.names + self.other_names

    @functools.cached_property
    def analysis(self) -> Analysis:
        return analyse(self.graph)

    @functools.cached_property
    def unchecked(self) -> str | None:
        """An operation that would take bad data without a word under XLA."""
        return unchecked_operation(self._step, self._specs)

    @property
    def suits_graph(self) -> bool:
        """Whether the trace is the one that `fit` would make without XLA."""
        return not (self._for_xla and (self.analysis.has_control_flow or self.analysis.has_barrier))

    @property
    def loops(self) -> bool:
        """Whether a block is one call on the graph. Otherwise each step is."""
        # Where lengths vary, a block seldom has a second batch, and a loop is only overhead.
        # But lengths may vary on one worker alone, and all must make the same calls.
        varies = any(None in shape[1:] for shape in self._signature.shapes)
        varies &= not has_parts(self._signature)
        return self._signature.stacks and not (varies or self.other_names)

    def runs_blocks(self, xla: bool) -> bool:
        return self.analysis.suits_xla_loop if xla else self.loops

    def xla_refusal(self, block: Block) -> str | None:
        """Returns why XLA cannot run this step on such batches, or None."""
        if block.spec not in self._refusals:
            self._refusals[block.spec] = self.obstacle() or self._compile_error(block)
        return self._refusals[block.spec]

    def is_first_run(self, xla_shapes: Any) -> bool:
        """Tells, once, that the graph is yet to be optimized, or XLA to compile these shapes."""
        is_first = xla_shapes not in self._has_run
        self._has_run.add(xla_shapes)
        return is_first

    def prepare(self, batches: BlockSlice, xla: bool, halts: bool) -> Callable[[], BlockLogs]:
        """Returns a call for any thread. One that `halts` ends at a loss that is not finite."""
        if not self.runs_blocks(xla):
            return self.prepare_one(batches, xla)
        loop, inputs = self._loop_and_inputs(batches, xla, halts)

        def run() -> BlockLogs:
            reached, table, others = _tf.call_flat(loop, inputs)
            if (stop := int(reached)) == batches.start:
                # XLA stops before a batch with a bad value. The graph then says what is wrong.
                return self.prepare_one(batches)()
            return self._block_logs(np.asarray(table)[batches.start : stop], others)

        return run

    def prepare_one(self, batches: BlockSlice, xla: bool = False) -> Callable[[], BlockLogs]:
        """Returns a call that runs the first step alone."""
        leaves = tensors.leaves_at(batches.block, batches.start)
        return functools.partial(self._run_one, leaves, xla)

    def last_begun(self) -> int:
        """Returns the index in its block of the last batch that the graph's loop began."""
        return int(self._begun)

    def obstacle(self) -> str | None:
        """Returns why XLA cannot run this step, as far as its trace shows."""
        if not self._signature.stacks:
            return "its batches hold strings, or ragged or sparse tensors"
        others = tf.nest.flatten(self._step.structured_outputs[1])
        if not all(isinstance(t, tf.Tensor) and t.shape.is_fully_defined() for t in others):
            return "it returns a log of no fixed shape"
        return self.analysis.obstacle

    def _compile_error(self, block: Block) -> str | None:
        """Compiles without running a step, so that a failure changes nothing."""
        try:
            if self.runs_blocks(xla=True):
                _tf.call_flat(*self._loop_and_inputs(BlockSlice(block, 0, 0), True, False))
            else:
                self._compiled.experimental_get_compiler_ir(*tensors.leaves_at(block, 0))()
        except (tf.errors.OpError, ValueError) as error:
            return f"XLA cannot compile it: {str(getattr(error, 'message', error))[:300]}"
        return None

    def _run_one(self, leaves: list[Any], xla: bool) -> BlockLogs:
        # A batch with a bad value goes to the graph, which says what is wrong.
        step = self._compiled if xla and self._is_good(*leaves) else self._step
        numbers, others = step(*leaves)
        return self._block_logs(numbers.numpy()[None], others)

    def _block_logs(self, rows: np.ndarray, others: dict[str, Any]) -> BlockLogs:
        """`others` are the last step's logs that are no single number."""

        def logs(step: int) -> dict[str, Any]:
            numbers = dict(zip(self.names, rows[step].tolist(), strict=False))
            return _keras.pythonify_logs(numbers | others) if others else numbers

        weights, keys, _ = self._readings
        losses = rows[:, self.names.index("loss")] if "loss" in self.names else [others.get("loss")]
        readings = Readings(weights, keys, rows[:, len(self.names) :])
        return BlockLogs(len(rows), logs, losses, readings)

    def _loop_and_inputs(self, batches: BlockSlice, xla: bool, halts: bool) -> tuple[Any, Any]:
        block, start, stop = batches
        if xla not in self._loops:
            self._loops[xla] = self._trace_loop(xla)
        stop = min(stop, start + 1) if self.other_names else stop
        control = self._control(start, stop, int(halts))
        return self._loops[xla], [control, *tensors.stacked(block, padded=xla)]

    def _trace_loop(self, xla: bool) -> Any:
        def loop(control: tf.Tensor, *columns: tf.Tensor) -> tuple[Any, ...]:
            # The bounds are tensors: XLA would compile again for each value of a constant.
            start, stop, halts_on_nan = tf.unstack(control)

            def batch(index: tf.Tensor) -> list[tf.Tensor]:
                return [tf.gather(column, index) for column in columns]

            def may_run(index: tf.Tensor) -> tf.Tensor:
                if not xla:
                    return index < stop
                within = tf.maximum(tf.minimum(index, stop - 1), 0)
                return (index < stop) & is_good_batch(self._step, batch(within))

            def body(_: Any, index: tf.Tensor, table: tf.Tensor, others: Any) -> tuple[Any, ...]:
                noted = [] if xla else [self._begun.assign(index, read_value=False)]
                with tf.control_dependencies(noted):
                    numbers, others = self._step(*batch(index))
                if self._width:  # TensorFlow refuses to write to an empty table.
                    table = tf.tensor_scatter_nd_update(table, [[index]], numbers[None])
                goes_on = may_run(index + 1)
                if "loss" in self.names:
                    loss = numbers[self.names.index("loss")]
                    goes_on &= (halts_on_nan == 0) | tf.math.is_finite(loss)
                return goes_on, index + 1, table, others

            table = tf.zeros((MAX_BLOCK_STEPS, self._width), tf.float64)
            others = tf.nest.map_structure(_placeholder_value, self._step.structured_outputs[1])
            state = (may_run(start), start, table, others)
            state = tf.while_loop(lambda goes_on, *_: goes_on, body, state, parallel_iterations=1)
            return state[1:]

        columns = [tf.TensorSpec((None, *spec.shape), spec.dtype) for spec in self._specs]
        function = tf.function(loop, autograph=False, jit_compile=xla)
        return function.get_concrete_function(tf.TensorSpec((3,), tf.int64), *columns)


def _tensor(value: Any) -> Any:
    return value if value is None or tensors.is_composite(value) else tf.convert_to_tensor(value)


def _is_number(value: Any) -> bool:
    if not isinstance(value, tf.Tensor):
        return False
    return value.shape.rank == 0 and not (value.dtype == tf.string or value.dtype.is_complex)


def _placeholder_value(tensor: tf.Tensor) -> tf.Tensor:
    return tf.zeros(tensor.shape, tensor.dtype)
