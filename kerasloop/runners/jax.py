"""The runner for JAX."""

import contextlib
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from kerasloop import _keras
from kerasloop.backend.jax import assign, is_on_device, state_variables
from kerasloop.data.batch import ALIGNMENT, Batches, BatchSpec, Block, padded
from kerasloop.data.cluster import Cluster
from kerasloop.mixin_state import MixinState
from kerasloop.runners.base import BlockLogs, Effects, Job, Runner
from kerasloop.runners.jax_step import Placement, Step, TracedStep
from kerasloop.runners.jax_workers import JaxWorkers
from kerasloop.updates.variables import mark_built, numbers_of, restore_numbers
from kerasloop.utils.nest import unflatten

_MOST_TRACES = 4  # One may build layers, the next optimizers, and the next find outside variables.


class JaxRunner(Runner):
    """A `Runner` that runs a block in one compiled loop, or one step at a time without a trace."""

    engines = ("xla", "eager")
    step_arguments = ("state", "data")
    _read: list[keras.Variable] | None = None  # Outside the state, by the first step.
    _traced: TracedStep | None = None  # The last that ran.

    @classmethod
    def cluster_of(cls, model: keras.Model) -> Cluster:
        if _keras.JAX_STEP_NEEDS_FIT:
            raise RuntimeError(
                f"On JAX, `fit_custom` needs Keras 3.12. This is {keras.__version__}."
            )
        if keras.config.is_nnx_enabled():
            raise ValueError("`fit_custom` does not support Flax NNX. Unset `KERAS_NNX_ENABLED`.")
        placement = Placement.of(model)
        placed = model.weights if placement.distribution else []
        if strays := [w for w in placed if w.value.sharding.device_set != placement.devices]:
            raise ValueError(
                f"The weight {strays[0].path!r} is not on the devices of the distribution. Call "
                "`keras.distribution.set_distribution` before you make or load the model."
            )
        return JaxWorkers(placement) if placement.spans_workers else Cluster(placement.replicas)

    @classmethod
    def build_before_fit(cls, mixin: MixinState, iterator: Any) -> None:
        """Also makes what the steps would, so that the state which `fit` takes is complete."""
        model, planner = mixin.model, mixin.updates().planner
        if (batch := super().build_before_fit(mixin, iterator)) is None:
            return
        for is_training in [not planner.is_testing] if planner.differ else [True, False]:
            step = model.train_step if is_training else model.test_step
            state = [[v.value for v in group] for group in state_variables(model, is_training)]
            # The batch may be meant for the other step. If not, `fit` meets the same error.
            with contextlib.suppress(Exception):
                jax.eval_shape(functools.partial(step), tuple(state), batch)

    @property
    def engine(self) -> str | None:
        return "eager" if jax.config.jax_disable_jit and not self._asked else super().engine

    def dry_run(self, block: Block, keeps_weights: bool = True) -> None:
        self._refresh(block)
        if self.runs_python:
            self._called(block, 0)
        else:
            self._trace(block, 0)

    def stage(self, block: Block) -> None:
        if self._traced:
            self._inputs(block, None if self._traced.loops else 0)

    def effects(self, known: list[Any]) -> Effects:
        held = set(map(id, known))
        return Effects([], [(one.path, one) for one in self._read or [] if id(one) not in held])

    def _start_block(self, batches: Batches, halts_on_nan: bool) -> Job:
        block, start, stop = batches
        stop = self._end_of_usable(block, start, stop)
        traced = self._traced = self._trace(block, start)
        if not traced.loops and (halts_on_nan or not traced.has_brief_logs):
            stop = start + 1
        # Without a loop each step is a call, and the device runs one while the next is queued.
        places = [None] if traced.loops else list(range(start, stop))
        inputs = [self._inputs(block, place) for place in places]
        control = np.array([start, stop, halts_on_nan], np.int32)
        is_new = traced.compile_once(inputs[0], control)
        self._begun = 1
        launch = functools.cache(lambda: [traced.launch(one, control) for one in inputs])

        def result() -> BlockLogs:
            counts, tables = zip(*jax.tree.map(np.asarray, launch()), strict=True)
            count = int(sum(counts))
            table = jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *tables)
            keys = (key for key in traced.step.log_names if table[key] is not None)  # Not sorted.
            return BlockLogs(count, functools.partial(_row, table), {k: table[k] for k in keys})

        return Job(stop - start, result, is_new, launch)

    def _traced_names(self, block: Block, index: int) -> list[str]:
        return self._trace(block, index).step.log_names

    def _step_eagerly(self, block: Block, index: int) -> dict[str, Any]:
        self._end_of_usable(block, index, index + 1)
        self._begun = 1
        step, logs, values = self._called(block, index)
        assign(step.variables, values)
        return logs

    def _called(self, block: Block, index: int) -> tuple[Step, Any, list[Any]]:
        """Returns a step and its results, and assigns nothing."""
        for _ in range(_MOST_TRACES):
            step, numbers = self._step(block.spec, []), numbers_of(self._model)
            logs, values = step(*step.values(), self._batch_at(block, index))
            mark_built(self._model)
            if step.is_current():
                break
            restore_numbers(numbers, keeps_flags=True)
        self._read = step.unmapped if self._read is None else self._read
        return step, logs, values

    def _step(self, spec: BatchSpec, read: list[keras.Variable]) -> Step:
        return Step(self._model, self._method, functools.partial(self._measured, spec), read)

    def _trace(self, block: Block, index: int) -> TracedStep:
        """Returns the trace for such batches. One that made variables is thrown away."""
        traces, read = self._mixin.traces_of(self._method), self._read or []
        entries = tuple(getattr(c[0], "nse", 0) for c in block.columns if isinstance(c, list))
        key = block.spec, entries, self._record_steps, self._placement
        for _ in range(_MOST_TRACES + 1):
            traced = traces.steps.get(key)
            if traced and traced.step.is_current() and not traced.step.unmapped:
                self._read = traced.step.read if self._read is None else self._read
                return traced
            self.build(None)
            step = self._step(block.spec, read)
            traced = TracedStep(step, block.spec, self._inputs(block, index), self._placement)
            traces.add(key, traced, self._model)
            mark_built(self._model)
            read = read + step.unmapped
            if keras.distribution.distribution() is not None:
                self._mixin.renew_functions()  # They hold a layout for each variable of the state.
        raise ValueError(
            f"`{self._method}` makes new variables each time that it runs. Make them once, in "
            "`__init__` or `build`."
        )

    @functools.cached_property
    def _placement(self) -> Placement:
        return Placement.of(self._model)

    def _batch_at(self, block: Block, index: int) -> Any:
        return unflatten(block.spec.structure, iter(self._inputs(block, index)))

    def _inputs(self, block: Block, index: int | None) -> list[Any]:
        """Returns on the device one batch's leaves, or with None all the block's columns."""
        if (inputs := block.tensors.get(index)) is None:
            self._refuse_strings(block)
            if index is None:
                inputs = self._columns(block)
            else:
                inputs = [self._put(leaf, False, block.spec) for leaf in block.leaves(index)]
        if index in (None, 0):  # The others are used once.
            block.tensors[index] = inputs
        return inputs

    def _columns(self, block: Block) -> list[Any]:
        """Sends only the batches. They go in powers of two, since each length is compiled."""
        spec, columns, start = block.spec, None, 0
        is_free = all(len(column) == spec.capacity for column in block.columns)
        is_free &= jax.default_backend() == "cpu"  # Which shares the host's memory.
        if is_free or block.size == spec.capacity or self._placement.mesh is not None:
            return [self._put(_whole(column, block), True, spec) for column in block.columns]
        while start < block.size:
            stop = start + (1 << (block.size - start).bit_length() - 1)
            pieces = [self._put(column[start:stop], True, spec) for column in block.columns]
            columns, start = _written(columns, pieces, start, spec.capacity), stop
        return columns or []

    def _put(self, array: Any, is_stacked: bool, spec: BatchSpec) -> Any:
        if not (isinstance(array, np.ndarray) or is_on_device(array)):
            return array
        array, shape = _narrowed(array), list(array.shape)
        if spec.fraction:
            shape[is_stacked] *= self._cluster.shares
        sharding: Any = self._placement.of_batch(shape[is_stacked:], is_stacked)
        if self._cluster.size > 1:
            local = array if array.itemsize < 8 else jnp.asarray(array, array.dtype)
            return jax.make_array_from_process_local_data(sharding, local, tuple(shape))
        if array.itemsize < 8:
            is_local = is_stacked and sharding is None and jax.default_backend() == "cpu"
            if is_local and not array.ctypes.data % ALIGNMENT:
                return array  # The compiled call takes it sooner than `device_put` does.
            return jax.device_put(array, sharding)
        return jnp.asarray(array, array.dtype, device=sharding)

    def _end_of_usable(self, block: Block, start: int, stop: int) -> int:
        """Returns where the batches end whose integers JAX can hold, or refuses the first."""
        for column in block.columns:
            if isinstance(column, np.ndarray) and column.dtype.kind in "iu" and column.itemsize > 4:
                wide = column[start:stop]
                lost = np.argwhere(_narrowed(wide) != wide)
                if len(lost) and (self._cluster.size > 1 or not lost[0, 0]):  # All stop alike.
                    raise ValueError(
                        f"The batches of {self._source.name} hold the integer {wide[*lost[0]]}, "
                        "which JAX would cut to 32 bits. Make it smaller or drop it, or set "
                        "`JAX_ENABLE_X64=1`."
                    )
                stop = start + int(lost[0, 0]) if len(lost) else stop
        return stop


def _whole(column: np.ndarray, block: Block) -> np.ndarray:
    """Returns a column with the length of the block's capacity, and copies only if it must."""
    batches = _narrowed(column[: block.size])
    is_whole = (len(column), column.dtype) == (block.spec.capacity, batches.dtype)
    return column if is_whole else padded(batches, block.spec.capacity)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _written(columns: Any, pieces: list[Any], start: int, length: int) -> list[Any]:
    """Returns the columns, or new ones of that length, with these batches in them."""
    columns = columns or [jnp.zeros((length, *piece.shape[1:]), piece.dtype) for piece in pieces]
    pairs = zip(columns, pieces, strict=True)
    return [jax.lax.dynamic_update_slice_in_dim(column, piece, start, 0) for column, piece in pairs]


def _narrowed(batches: np.ndarray) -> np.ndarray:
    """Returns the batches in the dtype that JAX gives them, which as a rule has 32 bits."""
    if batches.dtype.itemsize < 8:
        return batches
    settings = jax.config.jax_enable_x64, getattr(jax.config, "jax_explicit_x64_dtypes", None)
    return batches.astype(_jax_dtype(batches.dtype, settings), copy=False)


@functools.cache  # Asking takes as long as a small step.
def _jax_dtype(dtype: np.dtype, _settings: Any) -> np.dtype:
    with warnings.catch_warnings(action="ignore"):
        return jnp.asarray(np.empty(0), dtype).dtype


def _row(table: dict[str, Any], index: int) -> dict[str, Any]:
    if all(getattr(column, "ndim", None) == 1 for column in table.values()):
        return {key: float(column[index]) for key, column in table.items()}  # Much quicker.
    return _keras.pythonify_logs(jax.tree.map(lambda column: column[index], table))
