"""The runner for PyTorch."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from kerasloop import _keras
from kerasloop.backend.cluster import Cluster
from kerasloop.backend.protocol import BlockLogs, Effects, Job, Readings, flat_logs
from kerasloop.backend.shared.runner import BaseRunner, has_strings, strings_error
from kerasloop.backend.torch import state, tensors
from kerasloop.data.block import BatchSpec, Block, BlockSlice
from kerasloop.diagnostics.log_values import is_finite
from kerasloop.updates.building import mark_built
from kerasloop.updates.optimizers import weights_and_optimizer_state
from kerasloop.updates.plain_numbers import keeping_numbers
from kerasloop.updates.probe import no_probe
from kerasloop.updates.variables import preserved
from kerasloop.utils.introspection import is_overridden


def make_cluster(model: keras.Model) -> Cluster:
    # `torchrun` sets this. Without a process group, each process would train a model of its own.
    if (processes := os.environ.get("WORLD_SIZE", "1")) not in ("", "1"):
        cause = f"as one of several PyTorch processes, which WORLD_SIZE={processes} announces"
    elif torch.distributed.is_available() and torch.distributed.is_initialized():
        cause = "under `torch.distributed`, whose processes it would not keep in step"
    elif keras.distribution.distribution() is not None:
        cause = "under `keras.distribution`"
    else:
        return Cluster(1)
    raise ValueError(
        f"On PyTorch, `fit_custom` trains in one process on one device. It cannot run {cause}. "
        "Use `fit`, or the backend tensorflow or jax."
    )


@contextlib.contextmanager
def training_mode(model: keras.Model) -> Iterator[None]:
    model.train()
    yield
    model.eval()


class TorchRunner(BaseRunner):
    """A `Runner` that calls the step for each batch, as it is or through `torch.compile`."""

    compiled_engine = "compile"
    step_arguments = ("data",)
    runs_python = True  # Between its graphs, a compiled step does too.
    _watch: state.ParameterWatch | None = None

    def dry_run(self, block: Block, index: int = 0) -> None:
        self._cache(block, index)
        extra = state.extra_state(self._model)
        with preserved(self._variables()), keeping_numbers(self._model), self._watching(undo=True):
            self._step(getattr(self._model, self._method), block.spec, self._batch_at(block, index))
        state.restore_extra_state(self._model, extra)
        mark_built(self._model)

    def prepare(self, batches: BlockSlice, halts_on_nan: bool) -> Job:
        (block, start, stop), model = batches, self._model
        cache, step = self._cache(block, start), getattr(model, self._method)
        if model.training != (is_training := self._method == "train_step"):
            model.train(is_training)  # A batch hook may have called `predict`.
        if self.engine == "compile":
            if self.watches_effects and not self._watch:  # The watch would be compiled in.
                self.dry_run(block, start)
            step = cache["step"] = cache.get("step") or torch.compile(step)
        # `torch.compile` compiles at the first call with a shape, and often again at the second.
        is_new = self.engine == "compile" and cache.get(block.spec, 0) < 2
        if is_new:
            cache[block.spec] = cache.get(block.spec, 0) + 1
        made: list[dict[str, Any]] = []
        seen: list[Readings] = []
        probe = self.probe or no_probe
        was_stopped, started = self._stop_is_asked(), time.perf_counter()

        def launch() -> None:
            for index in range(start, stop):
                batch, is_watched = self._batch_at(block, index), self.watches_effects
                with self._watching() if is_watched and not self._watch else _UNWATCHED:
                    logs, readings = probe(functools.partial(self._step, step, block.spec, batch))
                made.append(logs)
                seen.append(readings)
                # Only this check waits for the device.
                if halts_on_nan and not is_finite(logs.get("loss")):
                    break
                if self._stop_is_asked() and not was_stopped:  # By the step itself.
                    break
            mark_built(model)

        def run() -> BlockLogs:
            _fetch_numbers(made)
            self.step_seconds = (time.perf_counter() - started) / len(made)
            losses = [logs.get("loss") for logs in made]
            return BlockLogs(
                len(made), lambda index: _keras.pythonify_logs(made[index]), losses, _table(seen)
            )

        return Job(
            run,
            stop - start,
            [],
            launch=launch,
            failed_step=lambda: min(len(made), stop - start - 1),
            wait=lambda: _wait_for(made[-1].values()),
            compiles=is_new,
        )

    def stage(self, block: Block) -> None:
        tensors.on_device(block)

    def effects(self, known: list[Any]) -> Effects:
        return self._watch.effects(known) if self._watch else Effects(None, [], [], [])

    def _batch_at(self, block: Block, index: int) -> Any:
        # A custom step may take the strings of a `DataLoader`, as it does in `fit`.
        if any(map(has_strings, block.columns)) and not is_overridden(self._model, self._method):
            raise strings_error(self._source)
        return tensors.batch_at(block, index)

    def _step(self, step: Callable[[Any], Any], spec: BatchSpec, batch: Any) -> dict[str, Any]:
        check = self._checking_scaling() if self._checks_scaling else _UNWATCHED
        gradients = torch.set_grad_enabled(self._method == "train_step")
        with gradients, check, self._mixin.stepping_on(spec):
            return {key: _kept(log) for key, log in flat_logs(step(batch)).items()}

    def _stop_is_asked(self) -> bool:
        model = self._model
        return model.stop_training if self._method == "train_step" else model.stop_evaluating

    def _variables(self) -> list[Any]:
        return [*weights_and_optimizer_state(self._model), *self._mixin.step_variables().values()]

    @contextlib.contextmanager
    def _watching(self, undo: bool = False) -> Iterator[None]:
        with state.ParameterWatch(self._variables()) as watch:
            yield
        watch.finish(undo)
        self._watch = watch


_UNWATCHED = contextlib.nullcontext()


def _kept(log: Any) -> Any:
    """Returns the log's present value. It may be a variable, which later steps change in place."""
    log = log.value if isinstance(log, keras.Variable) else log
    return log.detach().clone() if isinstance(log, torch.Tensor) else log


def _wait_for(logs: Iterable[Any]) -> None:
    for device in {log.device for log in logs if getattr(log, "is_cuda", False)}:
        torch.cuda.synchronize(device)


def _table(steps: list[Readings]) -> Readings:
    """Copies the values from the device at once. Python's `if` may give the steps other keys."""
    weights, keys = steps[-1].weights, list(dict.fromkeys(k for step in steps for k in step.keys))
    values = (value for step in steps for value in step.values)
    scalars = [x if torch.is_tensor(x) else keras.ops.convert_to_tensor(x) for x in values]
    numbers = np.array(torch.stack(scalars).tolist() if scalars else [])
    if all(step[:2] == (weights, keys) for step in steps):
        return Readings(weights, keys, numbers.reshape(len(steps), -1))
    table, each = np.zeros((len(steps), len(weights) + len(keys))), iter(numbers)
    for row, step in zip(table, steps, strict=True):
        row[: len(step.weights)] = [next(each) for _ in step.weights]
        measures = {key: next(each) for key in step.keys}
        row[len(weights) :] = [measures.get(key, np.nan) for key in keys]
    return Readings(weights, keys, table)


def _fetch_numbers(steps: list[dict[str, Any]]) -> None:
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
