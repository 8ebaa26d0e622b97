"""A step that TensorFlow traces once, and the compiled loops that run it over a block."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasloop import _keras, _tf
from kerasloop.backend.tensorflow import as_tensor, probing, type_spec
from kerasloop.data.batch import MAX_BLOCK_STEPS, Batches, BatchSpec, Block, has_parts, padded
from kerasloop.runners.base import BlockLogs, Job
from kerasloop.runners.tf_analysis import Analysis, checks_of, has_accelerator
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.nest import unflatten
from kerasloop.utils.wrapping import wrapped

_BUILTIN_CELLS = keras.layers.GRUCell, keras.layers.LSTMCell, keras.layers.SimpleRNNCell


class TracedStep:
    """One trace of a step, and the loops that call it."""

    def __init__(self, step: Callable[[Any], Any], signature: BatchSpec, for_xla: bool) -> None:
        self.names: list[str] = []  # Of the logs that are single numbers.
        self._signature = signature
        self._on_cpu = not has_accelerator()
        self._specs = list(map(type_spec, signature.shapes, signature.dtypes))
        self._loops: dict[bool, Any] = {}  # By whether they are for XLA.
        self._refusals: dict[BatchSpec, str | None] = {}
        self._has_run: set[bool] = set()  # Likewise.
        self._begun = _tf.plain_variable(tf.constant(0, tf.int64))  # It outlasts an error.
        # To make a tensor takes as long as a small step, and blocks of one step repeat theirs.
        self._control = functools.lru_cache(MAX_BLOCK_STEPS)(lambda *x: tf.constant(x, tf.int64))

        def traced(*leaves: Any) -> tuple[tf.Tensor, dict[str, Any]]:
            with _tf.xla_context() if for_xla else contextlib.nullcontext():
                logs = step(unflatten(signature.structure, iter(leaves)))
            with probing():
                logs = tf.nest.map_structure(as_tensor, logs)
                self.names = [key for key, value in logs.items() if _is_number(value)]
                numbers = [tf.cast(logs.pop(key), tf.float64) for key in self.names]
                return tf.stack(numbers) if numbers else tf.zeros(0, tf.float64), logs

        # As in `fit`, `tf.function` throws away a trace that made variables, and traces again.
        self._step = tf.function(traced, autograph=False).get_concrete_function(*self._specs)
        self._others = self._step.structured_outputs[1]
        self.graph = self._step.graph
        self.analysis = Analysis(self.graph)
        # For XLA without a loop. The check is a call of its own, since a branch is as slow.
        function = functools.partial(tf.function, autograph=False, input_signature=self._specs)
        self._compiled = function(lambda *leaves: self._step(*leaves), jit_compile=True)
        self._compiled_check = function(lambda *leaves: self._is_good(leaves))

    @functools.cached_property
    def unchecked(self) -> str | None:
        """An operation that would take bad data without a word under XLA."""
        with _tf.scratch_graph():
            batch = [tf.raw_ops.Placeholder(dtype=x.dtype, shape=x.shape) for x in self._specs]
            return next((kind for kind, one in checks_of(self._step, batch) if one is None), None)

    def loops(self, xla: bool) -> bool:
        """Tells whether a block is one call. Otherwise each step is."""
        # Where lengths vary, a block seldom has a second batch, and a loop is only overhead.
        # But lengths may vary on one worker alone, and all must make the same calls.
        varies = any(None in shape[1:] for shape in self._signature.shapes)
        varies &= not has_parts(self._signature)
        on_graph = self._signature.stacks and not (varies or self._others)
        return self.analysis.suits_xla_loop if xla else on_graph

    def obstacle(self) -> str | None:
        """Returns why XLA cannot run this step, as far as its trace shows."""
        if not self._signature.stacks:
            return "its batches hold strings, or ragged or sparse tensors"
        others = tf.nest.flatten(self._others)
        if not all(isinstance(t, tf.Tensor) and t.shape.is_fully_defined() for t in others):
            return "it returns a log of no fixed shape"
        return self.analysis.obstacle

    def compile_error(self, block: Block) -> str | None:
        """Compiles without running a step, so that a failure changes nothing."""
        if block.spec not in self._refusals:
            self._refusals[block.spec] = None
            try:
                if self.loops(xla=True):
                    self._looped(Batches(block, 0, 0), xla=True, halts=False)()
                else:
                    self._compiled.experimental_get_compiler_ir(*tensors_at(block, 0))()
            except (tf.errors.OpError, ValueError) as error:
                message = str(getattr(error, "message", error))
                self._refusals[block.spec] = f"XLA cannot compile it: {message[:300]}"
        return self._refusals[block.spec]

    def job(self, batches: Batches, xla: bool, halts: bool) -> Job:
        """Its `result` makes the steps. One that `halts` ends at a loss that is not finite."""
        block, start, stop = batches
        is_new = xla not in self._has_run
        self._has_run.add(xla)

        @functools.cache
        def once(xla: bool = xla) -> Any:
            # A batch with a bad value goes to the graph, which says what is wrong.
            leaves = tensors_at(block, start)
            step = self._compiled if xla and self._compiled_check(*leaves) else self._step
            return step(*leaves)

        def run_one(*xla: bool) -> BlockLogs:
            numbers, others = once(*xla)
            return self._block_logs(numbers.numpy()[None], others)

        if not self.loops(xla):
            return Job(1, run_one, is_new, None if self._on_cpu else once)
        stop = start + 1 if self._others else stop
        loop = functools.cache(self._looped(Batches(block, start, stop), xla, halts))

        def run() -> BlockLogs:
            reached, table, others = loop()
            if (end := int(reached)) == start:  # XLA has stopped before a bad value.
                return run_one(False)
            return self._block_logs(np.asarray(table)[start:end], others)

        return Job(stop - start, run, is_new, None if self._on_cpu else loop)

    def last_begun(self) -> int:
        """Returns the index in its block of the last batch that the graph's loop began."""
        return int(self._begun)

    def _block_logs(self, rows: np.ndarray, others: dict[str, Any]) -> BlockLogs:
        """`others` are the last step's logs that are no single number."""

        def row(step: int) -> dict[str, Any]:
            numbers = dict(zip(self.names, rows[step].tolist(), strict=True))
            return _keras.pythonify_logs(numbers | others) if others else numbers

        columns = {"loss": [others.get("loss")]} | dict(zip(self.names, rows.T, strict=True))
        return BlockLogs(len(rows), row, columns)

    def _is_good(self, batch: Sequence[tf.Tensor]) -> tf.Tensor:
        checks = checks_of(self._step, batch) if self._on_cpu else ()
        found = (check for _, check in checks if check is not None)
        return functools.reduce(tf.logical_and, found, tf.constant(True))

    def _looped(self, batches: Batches, xla: bool, halts: bool) -> Callable[[], Any]:
        if xla not in self._loops:
            self._loops[xla] = self._trace_loop(xla)
        loop, control = self._loops[xla], self._control(batches.start, batches.stop, int(halts))
        inputs = [control, *stacked(batches.block, for_xla=xla)]
        return lambda: _tf.call_flat(loop, inputs, loop.captured_inputs)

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
                return (index < stop) & self._is_good(batch(within))

            def body(_: Any, index: tf.Tensor, table: tf.Tensor, others: Any) -> tuple[Any, ...]:
                noted = [] if xla else [self._begun.assign(index, read_value=False)]
                with tf.control_dependencies(noted):
                    numbers, others = self._step(*batch(index))
                if self.names:  # TensorFlow refuses to write to an empty table.
                    table = tf.tensor_scatter_nd_update(table, [[index]], numbers[None])
                goes_on = may_run(index + 1)
                if "loss" in self.names:
                    loss = numbers[self.names.index("loss")]
                    goes_on &= (halts_on_nan == 0) | tf.math.is_finite(loss)
                return goes_on, index + 1, table, others

            table = tf.zeros((MAX_BLOCK_STEPS, len(self.names)), tf.float64)
            others = tf.nest.map_structure(lambda log: tf.zeros(log.shape, log.dtype), self._others)
            state = (may_run(start), start, table, others)
            state = tf.while_loop(lambda goes_on, *_: goes_on, body, state, parallel_iterations=1)
            return state[1:]

        columns = [tf.TensorSpec((None, *spec.shape), spec.dtype) for spec in self._specs]
        function = tf.function(loop, autograph=False, jit_compile=xla)
        return function.get_concrete_function(tf.TensorSpec((3,), tf.int64), *columns)


def tensors_at(block: Block, index: int) -> list[Any]:
    return list(map(as_tensor, block.leaves(index)))


def stacked(block: Block, for_xla: bool) -> list[tf.Tensor]:
    """Returns the block's columns. For XLA they have the length of its capacity."""
    if for_xla not in block.tensors:  # A block with batch hooks is run a step at a time.
        length = block.spec.capacity if for_xla else block.size
        block.tensors[for_xla] = [_column(c[: block.size], length) for c in block.columns]
    return block.tensors[for_xla]


def _column(batches: np.ndarray, length: int) -> tf.Tensor:
    if not has_accelerator():
        return tf.constant(padded(batches, length))
    # The op runs on the device, so the batches are sent now, and without their padding.
    return tf.pad(batches, [(0, length - len(batches))] + [(0, 0)] * (batches.ndim - 1))


def _is_number(value: Any) -> bool:
    if not isinstance(value, tf.Tensor):
        return False
    return value.shape.rank == 0 and not (value.dtype == tf.string or value.dtype.is_complex)


# Sparing XLA work that can cost more than all the arithmetic. None of it changes a number.


@contextlib.contextmanager
def tuned_for_xla(layers: list[keras.Layer]) -> Iterator[None]:
    """Surrounds a trace. A model with convolutions will want the graph, which takes no barrier."""
    is_spared = has_accelerator() or any("Conv" in type(layer).__name__ for layer in layers)
    with (
        wrapped(filter(_has_builtin_loop, layers), "inner_loop", _lean_loop),
        contextlib.nullcontext() if is_spared else _tf.watching_operations(_behind_barrier),
    ):
        yield


def _behind_barrier(kind: str, _: Any, outputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor] | None:
    """On a CPU, XLA would derive the key of a dropout mask anew for each of its numbers."""
    if kind != "StatelessRandomGetKeyCounter" or tf.executing_eagerly():
        return None
    return _tf.optimization_barrier(*outputs)


def _lean_loop(inner_loop: Any, *args: Any, **kwargs: Any) -> Any:
    layer = inner_loop.__self__
    with contextlib.ExitStack() as stack:
        # A user's code might assign to a variable, which `StatelessScope` would drop.
        if all(map(_is_builtin_cell, _cells(layer))):
            stack.enter_context(_weights_read_once(layer))
        if layer.return_sequences:
            stack.enter_context(_outputs_written_once())
        return inner_loop(*args, **kwargs)


def _weights_read_once(layer: keras.layers.RNN) -> keras.StatelessScope:
    """A loop's gradient keeps whatever each turn has read: under XLA, a copy of every weight."""
    values = [
        (weight, tf.convert_to_tensor(weight))
        for cell in _cells(layer)
        for weight in _keras.direct_weights(cell)
        if weight.dtype == cell.variable_dtype  # Mixed precision would round the gradient's sum.
    ]
    return keras.StatelessScope(values, initialize_variables=False)


@contextlib.contextmanager
def _outputs_written_once() -> Iterator[None]:
    """The gradient of a write clears its place in the list, for the sake of earlier writes there.

    XLA copies the whole list to do so, and the time grows with the square of the sequence's length.
    """
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    yield
    loops = (made for made in graph.get_operations()[earlier:] if "While" in made.type)
    for body in (body for loop in loops for body in _tf.called_graphs(loop)):
        # Each output is an `Identity`. A list that is not handed to the next turn is a cell's own.
        for carried in (tensor for output in body.outputs for tensor in output.op.inputs):
            if carried.op.type == "TensorListSetItem":
                _tf.wrap_gradient(carried.op, _without_clearing)


def _without_clearing(usual: Callable[..., Any], write: tf.Operation, gradients: tf.Tensor) -> Any:
    _, of_index, of_item = usual(write, gradients)
    return gradients, of_index, of_item


def _has_builtin_loop(layer: keras.Layer) -> bool:
    is_loop = isinstance(layer, keras.layers.RNN) and not layer.unroll
    return is_loop and not is_overridden(layer, "inner_loop")


def _cells(layer: keras.layers.RNN) -> list[Any]:
    return layer.cell.cells if type(layer.cell) is keras.layers.StackedRNNCells else [layer.cell]


def _is_builtin_cell(cell: Any) -> bool:
    if type(cell) not in _BUILTIN_CELLS or is_overridden(cell, "call"):
        return False
    activations = cell.activation, getattr(cell, "recurrent_activation", cell.activation)
    return all(activation in vars(keras.activations).values() for activation in activations)
