"""The runner for JAX."""

import time
from typing import Any

import jax
import keras
import numpy as np

from kerasloop import _keras
from kerasloop.backend.jax import tensors
from kerasloop.backend.jax.placement import Placement
from kerasloop.backend.jax.state import assign, flat, state_variables
from kerasloop.backend.jax.traced_step import Step, TracedStep
from kerasloop.backend.protocol import BlockLogs, Effects, Job, Readings
from kerasloop.backend.shared.runner import BaseRunner, sorted_effects
from kerasloop.data.block import Block, BlockSlice
from kerasloop.data.source import Source
from kerasloop.data.structure import unflatten
from kerasloop.mixin_state import MixinState
from kerasloop.updates import plain_numbers
from kerasloop.updates.building import mark_built
from kerasloop.utils.checks import warn

_QUIET_COMPILES = 5  # For one source in one call.
_MOST_TRACES = 4  # One may build layers, the next optimizers, and the next find outside variables.


class JaxRunner(BaseRunner):
    """A `Runner` that runs a block in one compiled loop, or one step at a time without a trace."""

    compiled_engine = "xla"
    step_arguments = ("state", "data")
    _read: list[keras.Variable] | None = None  # Outside the state, by the first step.
    _traced: TracedStep | None = None  # The last that ran.
    _compiles = 0

    def __init__(self, mixin: MixinState, method: str, engine: str, source: Source) -> None:
        super().__init__(mixin, method, engine, source)
        self._placement = Placement.of(self._model)
        self._state_ids = _state_ids(self._model)

    @property
    def engine(self) -> str:
        return "eager" if jax.config.jax_disable_jit and not self._asked else super().engine

    @property
    def runs_python(self) -> bool:
        return self.engine == "eager"

    def dry_run(self, block: Block) -> None:
        if self.runs_python:
            self._step_eagerly(block, 0)
        else:
            self._trace(block, 0)

    def prepare(self, batches: BlockSlice, halts_on_nan: bool) -> Job:
        block, start, _ = batches
        stop = tensors.end_of_usable(batches, self._source)
        if self.runs_python:
            self.step_seconds = 0.0  # Which keeps each block to one step, on the caller's thread.
            return Job(lambda: self._run_eagerly(block, start), 1, [])
        traced = self._traced = self._trace(block, start)
        is_new = not traced.is_compiled
        if not traced.loops and (halts_on_nan or not traced.has_brief_logs):
            stop = start + 1
        # Without a loop each step is a call, and the device runs one while the next is queued.
        calls = [
            traced.prepare(self._inputs(traced, block, first), first, stop, halts_on_nan)
            for first in ([start] if traced.loops else range(start, stop))
        ]
        results: list[Any] = []
        started = time.perf_counter()

        def run() -> BlockLogs:
            counts, rows = zip(*jax.tree.map(np.asarray, results), strict=True)
            table, values = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
            count, (weights, keys, _) = int(sum(counts)), traced.step.readings
            self.step_seconds = (time.perf_counter() - started) / count
            losses = table["loss"][:count] if isinstance(table.get("loss"), np.ndarray) else []
            readings = Readings(
                weights, keys, np.empty((count, 0)) if values is None else values[:count]
            )
            return BlockLogs(count, lambda index: _row(table, index), losses, readings)

        return Job(
            run,
            stop - start,
            traced.log_names,
            launch=lambda: results.extend(call() for call in calls),
            wait=lambda: jax.block_until_ready(results[:]),
            compiles=is_new,
        )

    def stage(self, block: Block) -> None:
        if self._traced:
            self._inputs(self._traced, block, 0)

    def effects(self, known: list[Any]) -> Effects:
        held = set(map(id, known))
        return sorted_effects([], [(v.path, v) for v in self._read or [] if id(v) not in held])

    def _batch_at(self, block: Block, index: int) -> Any:
        return unflatten(block.spec.structure, iter(self._leaves_at(block, index)))

    def _leaves_at(self, block: Block, index: int) -> list[Any]:
        return tensors.leaves_at(block, index, self._source, self._placement)

    def _inputs(self, traced: TracedStep, block: Block, index: int) -> list[Any]:
        if traced.loops:
            return tensors.stacked(block, self._source, self._placement)
        return self._leaves_at(block, index)

    def _trace(self, block: Block, index: int) -> TracedStep:
        """Returns the trace for such batches. One that made variables is thrown away."""
        cache = self._cache(block, index)
        entries = tuple(c[index].nse for c in block.columns if tensors.is_composite(c[index]))
        key = block.spec, entries, self.probe and self.probe.mode, self._placement
        traced: Any = cache.get(key)
        is_stale = traced is None or not traced.step.is_current()  # `fit` would trace again too.
        if is_stale or self._mixin.are_outdated(traced.numbers):
            traced = cache[key] = self._new_trace(block, index)
            traced.numbers = self._mixin.traced_numbers()
            if is_stale:
                self._warn_if_undivided(block)
                self._count_compile()
            self._renew_for_fit()
        self._note_read(traced.step.read)
        return traced

    def _new_trace(self, block: Block, index: int) -> TracedStep:
        leaves, read = self._leaves_at(block, index), self._read or []
        for _ in range(_MOST_TRACES):
            with self._checking_scaling(), self._mixin.stepping_on(block.spec):
                step = Step(self._model, self._method, self.probe, read)
                traced = TracedStep(step, block.spec, leaves, self._placement)
            mark_built(self._model)
            if step.is_current() and not step.unmapped:
                return traced
            self.build(None)
            read = read + step.unmapped
        raise ValueError(
            f"`{self._method}` makes new variables each time that it runs. Make them once, in "
            "`__init__` or `build`."
        )

    def _renew_for_fit(self) -> None:
        """Under a distribution, Keras's functions hold a layout for each variable of the state."""
        before, self._state_ids = self._state_ids, _state_ids(self._model)
        if before != self._state_ids:
            self._mixin.renew_functions()

    def _warn_if_undivided(self, block: Block) -> None:
        """Only the first batch of training shows that this is the rule, and not a short end."""
        is_usual = self._method == "train_step" and not self._compiles and self._source.length != 1
        if is_usual and block.spec.rows % (replicas := self._placement.replicas):
            warn(
                f"The {block.spec.rows} rows of a batch do not divide among {replicas} replicas, "
                f"so each computes all of them. For speed, use a multiple of {replicas}."
            )

    def _count_compile(self) -> None:
        self._compiles += 1
        if self._compiles > _QUIET_COMPILES and "compiling" not in self._mixin.warned:
            self._mixin.warned.add("compiling")
            warn(
                f"The shapes of {self._source.name} vary, and JAX compiles the step again for each "
                f"new one: {self._compiles} times so far. Pad the batches to a few shapes."
            )

    def _step_eagerly(self, block: Block, index: int) -> tuple[Step, Any, list[Any]]:
        """Returns the step and its results, and assigns nothing."""
        self._cache(block, index)
        restore_numbers = plain_numbers.snapshot(self._model)
        for _ in range(_MOST_TRACES):
            step = Step(self._model, self._method, self.probe, [])
            with self._checking_scaling(), self._mixin.stepping_on(block.spec):
                row, values = step(*step.values(), self._batch_at(block, index))
            mark_built(self._model)
            if step.is_current():
                break
            restore_numbers()
        self._note_read(step.unmapped)
        return step, row, values

    def _run_eagerly(self, block: Block, index: int) -> BlockLogs:
        step, (logs, numbers), values = self._step_eagerly(block, index)
        assign(step.variables, values)
        numbers = [] if numbers is None else numbers.tolist()
        return BlockLogs.of_one(logs, step.readings._replace(values=numbers))

    def _note_read(self, variables: list[keras.Variable]) -> None:
        if self._read is None:
            self._read = variables


def _state_ids(model: keras.Model) -> list[int]:
    is_distributed = keras.distribution.distribution() is not None
    return list(map(id, flat(state_variables(model, True)))) if is_distributed else []


def _row(table: dict[str, Any], index: int) -> dict[str, Any]:
    if all(getattr(column, "ndim", None) == 1 for column in table.values()):
        return {key: float(column[index]) for key, column in table.items()}  # Much quicker.
    return _keras.pythonify_logs(jax.tree.map(lambda column: column[index], table))
