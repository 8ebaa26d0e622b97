"""What all runners have in common, and what they hand to the loop."""

import contextlib
import functools
import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasloop import _keras, backend
from kerasloop.backend.base import Context
from kerasloop.data import randomness
from kerasloop.data.batch import Batches, BatchSpec, Block
from kerasloop.data.cluster import Cluster
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState, Traces
from kerasloop.updates.variables import (
    all_optimizers,
    forward_pass,
    has_call,
    keeping_numbers,
    mark_built,
    preserved,
    unwrapped,
    weights_and_optimizer_state,
)
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import wrapped

logger = logging.getLogger("kerasloop")

RECORDED = "record:"  # A step returns its measures among its logs, under keys that begin so.
# A larger variable that the step only reads is likely of a frozen network, which needs no saving.
_MOST_READ_ONLY_NUMBERS = 16_384


class BlockLogs(NamedTuple):
    """How many steps were made, and what they returned."""

    steps: int
    row: Callable[[int], dict[str, Any]]  # All of one step.
    columns: dict[str, Any]  # The loss and the measures, each with an entry for each step.

    @classmethod
    def of_rows(cls, rows: list[dict[str, Any]]) -> "BlockLogs":
        """Python's `if` may give the steps other keys."""
        keys = dict.fromkeys(key for row in rows for key in row if key.startswith(RECORDED))
        columns = {key: [row.get(key, math.nan) for row in rows] for key in keys}
        columns["loss"] = [row.get("loss") for row in rows]
        return cls(len(rows), lambda index: _keras.pythonify_logs(rows[index]), columns)

    def logs(self, index: int) -> dict[str, Any]:
        return {key: log for key, log in self.row(index).items() if not key.startswith(RECORDED)}


class Job(NamedTuple):
    """Steps that are ready to run. Any thread may launch them, or wait for their result."""

    steps: int
    result: Callable[[], BlockLogs]  # It may have fewer steps.
    compiles: bool = False  # It is the first to run a new trace.
    # If there is one, call it first. Once it returns, later work sees the steps' effects, and only
    # a halt at NaN can leave any of them out.
    launch: Callable[[], Any] | None = None


class Effects(NamedTuple):
    """The state that a step uses, as far as a checkpoint must know. Its order never varies."""

    changed: list[Any]
    read: list[tuple[str, Any]]  # With their names. None stands for one that cannot be saved.
    stateful_random: str | None = None  # An operation that no checkpoint can rewind.

    def small_reads(self) -> list[Any]:
        return [one for _, one in self.read if one is not None and _is_small(one)]

    def unsaved(self) -> list[str]:
        return [name for name, one in self.read if one is None or not _is_small(one)]


class Runner:
    """What runs the model's step on the blocks of one source, eagerly or on a compiled engine.

    Between blocks, the Keras variables hold the current values.
    """

    engines: tuple[str, ...] = ()  # The first is the one that `jit_compile` stands for.
    step_arguments: tuple[str, ...] = ("data",)  # Those of Keras's own steps on this backend.

    def __init__(
        self,
        mixin: MixinState,
        method: str,
        source: Source,
        *,
        cluster: Cluster,
        engine: str,
        record_steps: bool | str = False,
        watches_effects: bool = False,
    ) -> None:
        self._mixin = mixin
        self._model = mixin.model
        self._method = method
        self._source = source
        self._cluster = cluster
        self._asked = None if engine == "auto" else engine
        self._record_steps = record_steps
        self._watches_effects = watches_effects
        self._traces: Traces | None = None
        self._begun = 0
        self._first_variables: list[Any] = []  # The watched step's. A `compile` may replace some.
        self._is_custom = is_overridden(self._model, method)
        self._checks_scaling = self._is_custom and method == "train_step"
        try:
            inspect.signature(getattr(self._model, method)).bind(*self.step_arguments)
        except TypeError:
            raise TypeError(
                f"On the backend {keras.config.backend()}, a custom step must be "
                f"`{method}(self, {', '.join(self.step_arguments)})`, as for `fit`. To train "
                "with the same code on every backend, write its losses as `kerasloop.Update`s."
            ) from None

    @classmethod
    def cluster_of(cls, model: keras.Model) -> Cluster:
        """Returns the workers that train the model, or refuses its kind of distribution."""
        name = keras.config.backend()
        raise RuntimeError(f"kerasloop trains on TensorFlow, JAX and PyTorch; Keras uses {name}.")

    @classmethod
    def build_before_fit(cls, mixin: MixinState, iterator: Any) -> Any:
        """Builds a model with updates for Keras's `fit`. Returns any batch that it has read."""
        planner = mixin.updates().planner
        if planner.is_testing in planner.built_for_fit:
            return None
        batch = next(iter(iterator.data_adapter.get_numpy_iterator()), None)
        if batch is None:
            raise ValueError("Cannot build the model: the data is empty, and gave no batch.")
        batch = keras.tree.map_structure(_as_tensor, batch)
        _build(mixin.model, batch, "train_step", eagerly=False)
        _build_optimizer(mixin.model)
        planner.built_for_fit.add(planner.is_testing)
        return batch

    @property
    def engine(self) -> str | None:
        """The engine's name, once it is chosen."""
        compiles = self._model.jit_compile and not self._model.run_eagerly
        return self._asked or (self.engines[0] if compiles else "eager")

    @property
    def shown_engine(self) -> str | None:
        """The name that the user sees, where two engines give the same bits."""
        return self.engine

    @property
    def runs_python(self) -> bool:
        """Whether the step's Python code runs for each batch, and not only in a trace."""
        return self.engine == "eager"

    @property
    def runs_blocks(self) -> bool:
        return not self.runs_python

    @property
    def may_make_several(self) -> bool:
        """Whether it may make several steps before the workers next agree."""
        return self.runs_blocks

    def needs_batch(self) -> bool:
        """Tells whether `build` needs one."""
        return not _is_built(self._model)

    def build(self, block: Block | None) -> None:
        """Makes the variables that `fit` makes before its callbacks begin, and changes nothing."""
        if block:
            _build(self._model, self._batch_at(block, 0), self._method, self.engine == "eager")
        _build_optimizer(self._model)

    def dry_run(self, block: Block, keeps_weights: bool = True) -> None:
        """Makes all that the first step would make: optimizer state, metrics, seeds."""
        self._refresh(block)
        with self._undoing(keeps_weights):
            self._step_eagerly(block.copy(0), 0)

    def log_names(self, block: Block, index: int) -> list[str]:
        """Prepares the step for that batch. Returns the names of its logs, if it is traced."""
        self._refresh(block, index)
        return [] if self.runs_python else self._traced_names(block, index)

    def start(self, batches: Batches, halts_on_nan: bool) -> Job:
        """Traces and compiles whatever is missing, and prepares the steps on these batches."""
        self._begun = 0
        self._refresh(batches.block, batches.start)
        if self.runs_blocks:
            return self._start_block(batches, halts_on_nan)
        made = BlockLogs.of_rows([self._step_eagerly(batches.block, batches.start)])
        return Job(1, lambda: made)

    def steps_begun(self) -> int:
        """After an error, the last of these has failed. With none, the model is as it was."""
        return self._begun

    def stage(self, block: Block) -> None:
        """Starts to copy a later block to the device, while a job runs."""

    def effects(self, known: list[Any]) -> Effects:
        """Returns those of the step on the first batch, without the `known` variables."""
        raise NotImplementedError

    def training_mode(self) -> Context:
        """Surrounds the training steps of one epoch."""
        return contextlib.nullcontext()

    def share_weights(self) -> None:
        """Gives every worker the chief's weights, unless the backend has seen to that."""

    def reading_metrics(self) -> Context:
        """Returns a context in which the metrics hold the rows of all workers."""
        return contextlib.nullcontext()

    def own_accumulators(self) -> dict[str, Any]:
        """Returns those that differ among the workers now. Their mean is that of one process."""
        return {}

    def close(self) -> None:
        """Called after the last save. Leaves every worker with the same optimizer."""

    def state_dict(self) -> State:
        return {"engine": self.engine, "shapes": {"exact": [], "loose": None, "short": []}}

    def load_state_dict(self, state: State) -> None:
        """Goes on with the saved engine, unless the user names another."""
        is_stated = self._model.run_eagerly or self._mixin.jit_compile not in (None, "auto")
        if state["engine"] != self.engine and not (self._asked or is_stated):
            self._asked = state["engine"]
        self._warn_of_other_engine(state["engine"], self.engine)

    # What each backend does in its own way

    def _batch_at(self, block: Block, index: int) -> Any:
        """Returns one batch as the step takes it."""
        raise NotImplementedError

    def _step_eagerly(self, block: Block, index: int) -> dict[str, Any]:
        raise NotImplementedError

    def _start_block(self, batches: Batches, halts_on_nan: bool) -> Job:
        raise NotImplementedError

    def _traced_names(self, block: Block, index: int) -> list[str]:
        raise NotImplementedError

    def _begin_traces(self, block: Block) -> None:
        """Builds what a new `compile` has left unbuilt."""
        self.build(None if self._mixin.traces_of(self._method).steps else block)
        logger.info("%s runs on the %s engine.", self._method, self.engine)

    def _choose_step(self, block: Block, index: int) -> None:
        self._mixin.choose_step(self._method, block.spec, self._batch_at(block, index))

    # Helpers

    def _refresh(self, block: Block, index: int = 0) -> None:
        """Catches up with a new `compile`, or with a plain number that has changed."""
        if (traces := self._mixin.traces_of(self._method)) is not self._traces:
            self._begin_traces(block.view(index, 1))
            self._traces = traces
        traces.drop_if_outdated()
        if not self._mixin.has_chosen_step(self._method, block.spec):
            self._choose_step(block, index)

    def _measured(self, spec: BatchSpec, step: Callable[[], Any]) -> dict[str, Any]:
        """Calls or traces a step. Returns its logs, and any measures for the step record."""
        if self._checks_scaling:
            self._checks_scaling = False
            step = functools.partial(_with_scaling_checked, self._model, step)
        with self._mixin.stepping_on(self._method, spec):
            if not self._record_steps:
                return _flat_logs(step())
            logs, measures = self._mixin.meter.around(step, self._record_steps)
        return _flat_logs(logs) | {RECORDED + key: value for key, value in measures.items()}

    @contextlib.contextmanager
    def _undoing(self, keeps_weights: bool = True) -> Iterator[None]:
        variables = self._variables() if keeps_weights else self._mixin.step_variables().values()
        extra, generators = backend.extra_state(self._model), randomness.capture()
        try:
            with preserved(variables), keeping_numbers(self._model):
                yield
        finally:
            backend.restore_extra_state(self._model, extra)
            randomness.restore(generators)

    def _variables(self) -> list[Any]:
        return [*weights_and_optimizer_state(self._model), *self._mixin.step_variables().values()]

    def _warn_of_other_engine(self, saved: str | None, engine: str | None) -> None:
        if saved != engine and self._method == "train_step":  # Validation would only repeat it.
            warn(
                f"This resume is not exact: the run began on the {saved} engine and goes on with "
                f"{engine}, which rounds and draws differently. Pass engine={saved!r}."
            )

    def _refuse_strings(self, block: Block) -> None:
        if any(isinstance(dtype, np.dtype) and dtype.kind == "O" for dtype in block.spec.dtypes):
            raise TypeError(
                f"The batches of {self._source.name} hold strings, and the backend "
                f"{keras.config.backend()} has no tensors of strings. Encode or drop them in the "
                "source, or use the backend tensorflow."
            )


def _build(model: keras.Model, batch: Any, method: str, eagerly: bool) -> None:
    if not is_overridden(model, method):
        try:
            _keras.symbolic_build(model, data_batch=batch)
        except RuntimeError:  # Without values, Keras cannot follow Python's `if` on a tensor.
            if not (eagerly and has_call(model)):
                raise
            backend.build_by_calling(model, functools.partial(forward_pass, model), batch)
    elif has_call(model):
        # A custom step may take batches that `call` does not, and then builds what it uses.
        with contextlib.suppress(Exception):
            _keras.symbolic_build(model, data_batch=batch)


def _build_optimizer(model: keras.Model) -> None:
    if _is_built(model) or not has_call(model):
        mark_built(model)
    if model.optimizer is not None and not model.optimizer.built and _is_built(model):
        model.optimizer.build(model.trainable_variables)


def _is_built(model: keras.Model) -> bool:
    return all(layer.built for layer in _keras.all_layers(model))


def _as_tensor(leaf: Any) -> Any:
    dense = leaf.toarray() if hasattr(leaf, "toarray") else leaf
    return None if leaf is None else ops.convert_to_tensor(dense)


def _is_small(variable: Any) -> bool:
    return math.prod(length or 0 for length in variable.shape) <= _MOST_READ_ONLY_NUMBERS


def _flat_logs(logs: Any) -> dict[str, Any]:
    if logs is None:
        return {}
    if not isinstance(logs, Mapping):
        raise TypeError(f"A step must return a dict of logs. It returned a {type(logs).__name__}.")
    flat: dict[str, Any] = {}
    for key, value in sorted(logs.items()):
        flat |= _flat_logs(value) if isinstance(value, Mapping) else {key: value}
    return flat


def _with_scaling_checked(model: keras.Model, step: Callable[[], Any]) -> Any:
    """Watches a custom step for a loss that it forgets to scale."""
    scalers = [one for one in all_optimizers(model) if unwrapped(one) is not one]
    called: list[Callable[..., Any]] = []

    def noted(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        called.append(method)
        return method(*args, **kwargs)

    apply_name = "stateless_apply" if backend.IS_STATELESS else "apply"
    methods = [(getattr(scaler, apply_name), scaler.scale_loss) for scaler in scalers]
    with wrapped(scalers, apply_name, noted), wrapped(scalers, "scale_loss", noted):
        result = step()
    if any(apply in called and scale_loss not in called for apply, scale_loss in methods):
        warn(
            "`train_step` applies gradients with a `LossScaleOptimizer`, but never calls its "
            "`scale_loss`. The optimizer divides the gradients by the scale all the same, so the "
            "model learns thousands of times too slowly. Take the gradients of "
            "`optimizer.scale_loss(loss)`, computed where the loss is."
        )
    return result
