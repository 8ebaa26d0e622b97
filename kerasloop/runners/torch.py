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
from kerasloop.data.batch import OPAQUE, Batches, BatchSpec, Block, arrays_in, checksum
from kerasloop.data.convert import is_finite
from kerasloop.runners.base import BlockLogs, Effects, Job, Runner, logger
from kerasloop.runners.torch_graph import Recordings, form_of
from kerasloop.runners.torch_holdings import Unrecordable
from kerasloop.runners.torch_workers import (
    ProcessReplicas,
    Unwrapped,
    average,
    copy_chiefs,
    make_cluster,
    metric_totals,
)
from kerasloop.updates.variables import (
    accumulators,
    has_own_code,
    innermost_optimizers,
    mark_built,
)
from kerasloop.utils.checks import warn
from kerasloop.utils.nest import unflatten
from kerasloop.utils.wrapping import patched


class TorchRunner(Runner):
    """A `Runner` that calls the step for each batch, as it is, replayed or compiled.

    A replay gives the bits of the eager step. So a checkpoint knows both as one engine.
    """

    engines = ("compile", "graph", "eager")
    runs_python = True  # Between its graphs, a compiled step does too.
    runs_blocks = True  # The logs of a block come from the device at once.
    _watch: "ParameterWatch | None" = None
    _recordings: Recordings | None = None  # Of the last block.
    _shared: int | None = None  # How many weights were shared, if a step may yet make more.
    cluster_of = staticmethod(make_cluster)

    def __init__(self, *args: Any, engine: str, **options: Any) -> None:
        super().__init__(*args, engine=engine.replace("graph", "eager"), **options)
        self._named = engine
        self._device = backend.device()
        if engine == "graph" and self._cluster.size > 1:
            raise ValueError('The engine "graph" cannot serve several workers. Use "eager".')

    @property
    def shown_engine(self) -> str | None:
        found = self._recordings
        replays = self._named == "graph" or (found and found.has_proven)
        return "graph" if replays and not (found and found.is_refused) else self.engine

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
        with self._undoing(keeps_weights), self._watching(undo=True):
            self._step_eagerly(block.copy(0), 0)
        mark_built(self._model)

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
            step = cache["step"] = cache.get("step") or self._compiled(step)
            # It compiles at the first call with a shape, and often again at the second.
            if is_new := cache.get(block.spec, 0) < 2:
                cache[block.spec] = cache.get(block.spec, 0) + 1
        made, was_stopped = [], self._stop_is_asked()
        recordings = self._recordings = self._find_recordings()
        replay = None
        for index in range(start, stop):
            if self._watches_effects and not self._watch:
                with self._watching():
                    made.append(self._step_eagerly(block, index, step))
            elif replay:  # Since the last one, nothing can have changed the model.
                self._begun += 1
                made.append(replay(self._leaves(block, index)))
            elif recordings and not recordings.is_refused:
                logs, replay = self._step_on_graph(recordings, block, index)
                made.append(logs)
            else:
                made.append(self._step_eagerly(block, index, step))
            if halts_on_nan and not is_finite(made[-1].get("loss")):  # It waits for the device.
                break
            if self._stop_is_asked() and not was_stopped and self._cluster.size == 1:
                break  # The step itself has asked. Workers can only stop together.
        mark_built(model)
        if self._shared is not None and self._shared < len(model.weights):
            self.share_weights()
        self._shared = None
        job = Job(len(made), lambda: BlockLogs.of_rows(_with_numbers(made)), is_new)
        return job if self._device.type == "cpu" else job._replace(launch=lambda: None)

    def _step_eagerly(self, block: Block, index: int, step: Any = None) -> dict[str, Any]:
        leaves = self._leaves(block, index)
        self._begun += 1
        return self._call(block.spec, leaves, step)

    def _call(self, spec: BatchSpec, leaves: list[Any], step: Any = None) -> dict[str, Any]:
        model, batch = self._model, unflatten(spec.structure, iter(leaves))
        step, stand_in = step or self._step(), {}
        if self._cluster.size > 1:
            workers = ProcessReplicas(self._mixin, self._cluster, self._source, spec.fraction)
            run = workers.run_custom_step if self._is_custom else workers.run
            step = functools.partial(run, step)
        if self._is_custom and has_process_group():
            stand_in["ddp_model"] = Unwrapped(model)
        with torch.set_grad_enabled(self._method == "train_step"), patched(model, **stand_in):
            logs = self._measured(spec, functools.partial(step, batch))
            return {key: _kept(log) for key, log in logs.items()}

    def _step(self) -> Any:
        """Among workers, Keras's own step never runs."""
        if self._cluster.size == 1 or self._is_custom:
            return getattr(self._model, self._method)
        return getattr(self._mixin.updates(), self._method.removesuffix("_step"))

    def _compiled(self, step: Any) -> Any:
        compiled = backend.in_one_graph(self._model, torch.compile(step))

        def call(batch: Any) -> Any:
            with patched(self._model, **_keras.COMPILED):
                return compiled(batch)

        return compiled if self._is_custom else call

    def _choose_step(self, block: Block, index: int) -> None:
        if self._cluster.size == 1:
            super()._choose_step(block, index)

    def _refresh(self, block: Block, index: int = 0) -> None:
        super()._refresh(block, index)
        if self._model.training != (is_training := self._method == "train_step"):
            self._model.train(is_training)  # A batch hook may have called `predict`.

    # The graph

    def _find_recordings(self) -> Recordings | None:
        """Returns None unless the step may be recorded. On an accelerator, `fit` is eager."""
        is_chosen = self._named == "auto" and self.engine == "eager" and self._device.type == "cpu"
        is_chosen &= not (self._model.run_eagerly or self._is_custom or self._cluster.size > 1)
        if not (is_chosen or self._named == "graph"):
            return None
        steps = self._mixin.traces_of(self._method).steps
        return steps.setdefault((self._named, self._record_steps), Recordings())

    def _step_on_graph(self, recordings: Recordings, block: Block, index: int) -> tuple[Any, Any]:
        """Returns the logs, and any replay that made them.

        One step is recorded, and the next tries the recording. Both are undone, and made eagerly.
        """
        recordings.drop_if_outdated()
        leaves, outcome = self._leaves(block, index), None
        form = block.spec, form_of(leaves), len(self._mixin.made_variables())
        if replay := recordings.proven.get(form):
            self._begun += 1
            return replay(leaves), replay
        if replay := recordings.untried.pop(form, None):
            with self._undoing(), contextlib.suppress(Exception):
                outcome = self._outcome(replay(leaves))
        elif recordings.is_due(form):
            self._record(recordings, form, leaves)
        logs = self._step_eagerly(block, index)
        if replay and outcome == self._outcome(logs):
            recordings.prove(form, replay)
            logger.info("%s runs on the graph engine, with the same bits.", self._method)
        elif replay:
            self._refuse(recordings, "a replay did not give the bits of the eager step")
        return logs, None

    def _record(self, recordings: Recordings, form: Any, leaves: list[Any]) -> None:
        try:
            recorder = recordings.recorder(self._model, self._variables(), self._named == "graph")
            with self._undoing():
                step = functools.partial(self._call, form[0])
                recordings.untried[form] = recorder.record(step, leaves)
        except (Unrecordable, Exception) as reason:  # The eager step raises an error again.
            self._refuse(recordings, str(reason))

    def _refuse(self, recordings: Recordings, reason: str) -> None:
        recordings.refuse()
        say = warn if self._named == "graph" else logger.info
        say(f"`{self._method}` runs eagerly, and not on the graph: {reason}.")

    def _outcome(self, logs: dict[str, Any]) -> list[int]:
        return [*map(backend.checksum, self._variables()), checksum(arrays_in(logs))]

    # Batches

    def _batch_at(self, block: Block, index: int) -> Any:
        """Keras builds from shapes, and sends to the device what it calls."""
        find = self._leaves if has_own_code(self._model) else self._unsent
        return unflatten(block.spec.structure, iter(find(block, index)))

    def _leaves(self, block: Block, index: int) -> list[Any]:
        """Only one batch at a time is on the device, as in `fit`."""
        return list(map(self._sent, self._unsent(block, index), block.spec.dtypes))

    def _unsent(self, block: Block, index: int) -> list[Any]:
        if "columns" not in block.tensors:
            if not (block.spec.stacks or has_own_code(self._model) or self._is_custom):
                self._refuse_strings(block)
            block.tensors["columns"] = [_column(column[: block.size]) for column in block.columns]
        return [column[index] for column in block.tensors["columns"]]

    def _sent(self, leaf: Any, dtype: Any) -> Any:
        if dtype is OPAQUE or not isinstance(leaf, torch.Tensor):
            return leaf
        if not isinstance(dtype, np.dtype):  # The source's own tensor.
            leaf = leaf if self._is_custom else backend.dense_if_needed(leaf)
            # As in `fit`, Keras then sends a loader's, and frees it before the update.
            is_left = self._source.is_loader and not has_own_code(self._model)
            return leaf if is_left and not self._is_custom else leaf.to(self._device)
        if self._device.type == "cuda":  # The copy is queued, and the host goes on.
            return leaf.pin_memory().to(self._device, non_blocking=True)
        # A copy has the same alignment wherever it was in its block, and so rounds alike.
        return leaf.to(self._device, copy=True)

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


def _column(batches: Any) -> Any:
    if not isinstance(batches, np.ndarray) or batches.dtype.kind == "O":
        return batches
    if batches.dtype.kind in "bfi":  # Much quicker.
        return torch.from_numpy(batches)
    # Without a dtype, Keras would narrow uint64, which loses digits.
    with keras.device("cpu"):
        return ops.convert_to_tensor(batches, batches.dtype.name.replace("uint64", "int64"))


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
