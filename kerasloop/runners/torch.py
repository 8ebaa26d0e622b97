"""The runner for PyTorch."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from keras import ops

from kerasloop import _keras, backend
from kerasloop.backend.base import Context
from kerasloop.backend.torch import TorchVariable, has_process_group
from kerasloop.data.batch import OPAQUE, Batches, Block
from kerasloop.data.convert import is_finite
from kerasloop.runners.base import BlockLogs, Effects, Job, Runner
from kerasloop.runners.torch_workers import (
    ProcessReplicas,
    Unwrapped,
    average,
    copy_chiefs,
    make_cluster,
    metric_totals,
)
from kerasloop.updates.variables import accumulators, has_own_code, innermost_optimizers, mark_built
from kerasloop.utils.nest import unflatten
from kerasloop.utils.wrapping import patched


class TorchRunner(Runner):
    """A `Runner` that calls the step for each batch, as it is or through `torch.compile`."""

    engines = ("compile", "eager")
    runs_python = True  # Between its graphs, a compiled step does too.
    runs_blocks = True  # The logs of a block come from the device at once.
    _watch: "ParameterWatch | None" = None
    _shared: int | None = None  # How many weights were shared, if a step may yet make more.
    cluster_of = staticmethod(make_cluster)

    @property
    def may_make_several(self) -> bool:
        """The user's code may ask one worker to stop."""
        return self._cluster.size == 1 or not (self._is_custom or has_own_code(self._model))

    def share_weights(self) -> None:
        if self._cluster.size > 1:
            self._shared = len(self._model.weights)
            copy_chiefs([*self._model.weights, *backend.extra_variables(self._model).values()])

    def reading_metrics(self) -> Context:
        return metric_totals(self._mixin) if self._cluster.size > 1 else super().reading_metrics()

    def own_accumulators(self) -> dict[str, Any]:
        optimizers = innermost_optimizers(self._model) if self._cluster.size > 1 else []
        waits = (_keras.applications(o) % (o.gradient_accumulation_steps or 1) for o in optimizers)
        return accumulators(self._model) if any(waits) else {}

    def close(self) -> None:
        average(list(self.own_accumulators().values()))

    def dry_run(self, block: Block, keeps_weights: bool = True) -> None:
        self._refresh(block)
        extra = backend.extra_state(self._model)
        with self._watching(undo=True):
            super().dry_run(block, keeps_weights)
        backend.restore_extra_state(self._model, extra)
        mark_built(self._model)

    def stage(self, block: Block) -> None:
        self._on_device(block)

    def effects(self, known: list[Any]) -> Effects:
        watch = self._watch
        return watch.effects(known + self._first_variables) if watch else Effects([], [])

    @contextlib.contextmanager
    def training_mode(self) -> Iterator[None]:
        self._model.train()
        yield
        self._model.eval()

    def _start_block(self, batches: Batches, halts_on_nan: bool) -> Job:
        (block, start, stop), model = batches, self._model
        step, is_new = self._step(), False
        if self.engine == "compile":
            if self._watches_effects and not self._watch:  # The watch would be compiled in.
                self.dry_run(block.view(start, 1))
            cache = self._mixin.traces_of(self._method).steps
            step = cache["step"] = cache.get("step") or torch.compile(step)
            # It compiles at the first call with a shape, and often again at the second.
            if is_new := cache.get(block.spec, 0) < 2:
                cache[block.spec] = cache.get(block.spec, 0) + 1
        made, was_stopped = [], self._stop_is_asked()
        for index in range(start, stop):
            is_watched = self._watches_effects and not self._watch
            with self._watching() if is_watched else contextlib.nullcontext():
                made.append(self._step_eagerly(block, index, step))
            if halts_on_nan and not is_finite(made[-1].get("loss")):  # It waits for the device.
                break
            if self._stop_is_asked() and not was_stopped and self._cluster.size == 1:
                break  # The step itself has asked. Workers can only stop together.
        mark_built(model)
        if self._shared is not None and self._shared < len(model.weights):
            self.share_weights()
        self._shared = None
        return Job(len(made), lambda: BlockLogs.of_rows(_with_numbers(made)), is_new)

    def _step_eagerly(self, block: Block, index: int, step: Any = None) -> dict[str, Any]:
        model, batch = self._model, self._batch_at(block, index)
        if model.training != (is_training := self._method == "train_step"):
            model.train(is_training)  # A batch hook may have called `predict`.
        self._begun += 1
        step, stand_in = step or self._step(), {}
        if self._cluster.size > 1:
            workers = ProcessReplicas(self._mixin, self._cluster, self._source, block.spec.fraction)
            run = workers.run_custom_step if self._is_custom else workers.run
            step = functools.partial(run, step)
        if self._is_custom and has_process_group():
            stand_in["ddp_model"] = Unwrapped(model)
        with torch.set_grad_enabled(is_training), patched(model, **stand_in):
            logs = self._measured(block.spec, functools.partial(step, batch))
            return {key: _kept(log) for key, log in logs.items()}

    def _step(self) -> Any:
        """Among workers, Keras's own step never runs."""
        if self._cluster.size == 1 or self._is_custom:
            return getattr(self._model, self._method)
        return getattr(self._mixin.updates(), self._method.removesuffix("_step"))

    def _choose_step(self, block: Block, index: int) -> None:
        if self._cluster.size == 1:
            super()._choose_step(block, index)

    def _batch_at(self, block: Block, index: int) -> Any:
        model = self._model
        if not (block.spec.stacks or has_own_code(model) or self._is_custom):
            self._refuse_strings(block)
        # A copy has the same alignment wherever it was in its block, and so rounds alike.
        columns = self._on_device(block)
        leaves = (c[index].clone() if isinstance(c, torch.Tensor) else c[index] for c in columns)
        return unflatten(block.spec.structure, leaves)

    def _on_device(self, block: Block) -> list[Any]:
        """Returns the block's columns, each copied to Keras's device in one piece."""
        if "columns" not in block.tensors:
            columns = (column[: block.size] for column in block.columns)
            block.tensors["columns"] = list(map(self._column, columns, block.spec.dtypes))
        return block.tensors["columns"]

    def _column(self, batches: Any, dtype: Any) -> Any:
        if isinstance(dtype, np.dtype):
            # Without a dtype, Keras would narrow int64, which loses digits and which losses need.
            name = dtype.name.replace("uint64", "int64")
            return batches if dtype.kind == "O" else ops.convert_to_tensor(batches, name)
        if dtype is OPAQUE:
            return batches
        tensor = batches[0] if self._is_custom else backend.dense_if_needed(batches[0])
        return [tensor.to(ops.zeros(()).device)]

    def _stop_is_asked(self) -> bool:
        model = self._model
        return model.stop_training if self._method == "train_step" else model.stop_evaluating

    @contextlib.contextmanager
    def _watching(self, undo: bool = False) -> Iterator[None]:
        with ParameterWatch(self._variables()) as watch:
            yield
        watch.finish(undo)
        self._watch, self._first_variables = watch, self._variables()


class ParameterWatch(torch.overrides.TorchFunctionMode):
    """A record of the parameters that one step uses, in order. A Keras variable's value is one."""

    def __init__(self, held: Iterable[Any]) -> None:
        super().__init__()
        self._held = {id(variable.value) for variable in held}
        self._before: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._changed: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in [*args, *(kwargs or {}).values()]:
            for value in argument if isinstance(argument, list | tuple) else [argument]:
                is_new = id(value) not in self._held and id(value) not in self._before
                if is_new and isinstance(value, torch.nn.Parameter) and not value.is_meta:
                    self._before[id(value)] = value, value.detach().clone()
        return function(*args, **(kwargs or {}))

    def finish(self, undo: bool) -> None:
        """Notes which parameters have changed, and lets go of their copies."""
        for key, (parameter, before) in self._before.items():
            if not torch.equal(parameter, before):
                self._changed.add(key)
                if undo:
                    parameter.detach().copy_(before)
            self._before[key] = parameter, parameter

    def effects(self, known: list[Any]) -> Effects:
        held, changed, read = {id(variable.value) for variable in known}, [], []
        for key, (parameter, _) in self._before.items():
            variable = TorchVariable(parameter.detach)
            if key in held:
                continue
            if key in self._changed:
                changed.append(variable)
            else:
                read.append((f"a parameter of the shape {variable.shape}", variable))
        return Effects(changed, read)


def _kept(log: Any) -> Any:
    """Returns the log's present value. It may be a variable, which later steps change in place."""
    log = log.value if isinstance(log, keras.Variable) else log
    return log.detach().clone() if isinstance(log, torch.Tensor) else log


def _with_numbers(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replaces the scalar tensors by numbers, in one copy from the device for each dtype."""
    groups: dict[Any, list[tuple[dict[str, Any], str]]] = {}
    for logs in steps:
        for key, log in logs.items():
            if isinstance(log, torch.Tensor) and not log.ndim:
                groups.setdefault((log.dtype, log.device), []).append((logs, key))
    for places in groups.values():
        numbers = torch.stack([logs[key] for logs, key in places]).tolist()
        for (logs, key), number in zip(places, numbers, strict=True):
            logs[key] = number
    return steps
