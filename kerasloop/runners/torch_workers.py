"""The workers of `torch.distributed`, each of which is one replica."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from keras import ops, tree
from torch import distributed

from kerasloop import _keras, backend
from kerasloop.backend.base import Scope, Shard
from kerasloop.backend.torch import (
    averaging_gradients,
    has_process_group,
    summed_gradients,
    sums_over_workers,
)
from kerasloop.data.cluster import Cluster, Workers
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.updates.accumulation import accumulated
from kerasloop.updates.losses import Logs, Member
from kerasloop.updates.replicas import Replicas, SummedShard, cut_shard, own_seeds, uncounted
from kerasloop.updates.variables import is_overwritten, members, metric_variables
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import patched, wrapped, wrapped_in_thread


def make_cluster(model: keras.Model) -> Cluster:
    distribution = keras.distribution.distribution()
    is_sharded = any(hasattr(weight.value, "placements") for weight in model.weights)
    if is_sharded or isinstance(distribution, keras.distribution.ModelParallel):
        raise ValueError(
            "On PyTorch, `fit_custom` cannot train or save a model under `ModelParallel`. "
            "Use `DataParallel`, `fit`, or the backend jax."
        )
    if has_process_group():
        size = distributed.get_world_size()
        return _Workers(size, size, distributed.get_rank()) if size > 1 else Cluster(1)
    if (processes := os.environ.get("WORLD_SIZE", "1")) not in ("", "1"):  # As `torchrun` sets it.
        raise ValueError(
            f"WORLD_SIZE={processes} announces several processes, and each would train a model of "
            "its own. Call `keras.distribution.initialize()` first."
        )
    return Cluster(1)


class _Workers(Workers):
    """Messages travel on Keras's device, which the process group is sure to serve."""

    def _gather(self, data: np.ndarray) -> np.ndarray:
        """Through the chief, that takes two hops. A ring would take one for each worker."""
        rows = ops.convert_to_tensor(data).repeat(self.size, 1)
        distributed.gather(rows[0].clone(), list(rows) if self.is_chief else None, 0)
        distributed.broadcast(rows, 0)
        return rows.cpu().numpy()

    def _broadcast(self, data: np.ndarray, sender: int) -> np.ndarray:
        distributed.broadcast(tensor := ops.convert_to_tensor(data), sender)
        return tensor.cpu().numpy()


class Unwrapped:
    """A stand-in for `model.ddp_model`. A step's gradients are averaged without it."""

    no_sync = contextlib.nullcontext

    def __init__(self, model: keras.Model) -> None:
        self.module = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


class ProcessReplicas(Replicas):
    """The workers in one step, of whose batch this one has a `fraction`, or with None the whole.

    While an optimizer accumulates, no gradient travels. Each worker's accumulators hold its own,
    scaled so that their mean is what one process would hold.
    """

    def __init__(self, mixin: MixinState, cluster: Cluster, source: Source, fraction: Any) -> None:
        self._mixin, self._cluster, self._source, self._fraction = mixin, cluster, source, fraction
        self._read_metrics = mixin.model.get_metrics_result
        self._uncount: Callable[[], None] = lambda: None  # Forgets rows that do not count.
        self._metric_totals: list[Any] | None = None  # If they came with the last gradients.

    def run(self, step: Callable[..., Any], data: Any) -> Logs:
        """Runs a step of `UpdateStep`, in which the metrics are this worker's until `logs`."""
        model = self._mixin.model
        read = _alone if is_overridden(model, "compute_metrics") else lambda _: {}
        with self._drawing(), wrapped([model], "get_metrics_result", read):
            return step(data, self)

    def run_custom_step(self, step: Callable[[Any], Any], data: Any) -> Logs:
        """Runs the user's step, and averages its gradients and what it returns."""
        model = self._mixin.model

        def in_replica(shard: Shard) -> Logs:
            with averaging_gradients(model, shard.fraction):
                return shard.weigh_logs(step(shard.data) or {})

        with self._drawing(), patched(model, get_metrics_result=lambda: self.logs(model, {})):
            return _totals(self.sum(in_replica, data))

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        cluster, mixin, self._metric_totals = self._cluster, self._mixin, None
        if self._fraction is None:
            shard = cut_shard(data, cluster.rank, cluster.size, self._source)
        else:
            shard = SummedShard(data, cluster.size, self._fraction, is_empty=not self._fraction)
        with contextlib.ExitStack() as stack:
            if shard.is_empty or (shard.is_copy and cluster.rank):
                # Other state, such as that of spectral normalization, must move as on the others.
                layers = _keras.all_layers(mixin.model) if shard.is_empty else []
                norms = [layer for layer in layers if hasattr(layer, "moving_mean")]
                self._uncount = stack.enter_context(uncounted(mixin.metrics, norms))
            found = function(shard)
        self._uncount = lambda: None
        if shard.is_empty:
            found = tree.map_structure(ops.zeros_like, found, none_is_leaf=False)
        if not isinstance(found, tuple):  # Logs alone.
            return found
        objectives, gradients, counts, logs = found
        if objectives or counts:
            objectives, counts = _totals((objectives, counts))
        return objectives, gradients, counts, logs

    def holds(self, condition: Callable[[Any], Any], data: Any) -> Any:
        if self._fraction is None:
            return condition(data)
        return any(self._cluster.all_gather(bool(condition(data) and self._fraction)))

    @backend.untraceable
    def gradients(self, member: Member, by_term: Any) -> tuple[Any, Any]:
        places = [(term, at) for term in by_term for at in range(len(member.variables))]
        like = [member.variables[at].value for _, at in places]

        def nested(gradients: list[Any], scale: int = 1) -> Any:
            found = {term: dict(one) for term, one in by_term.items()}
            for (term, at), gradient in zip(places, gradients, strict=True):
                if gradient is not None:
                    found[term][at] = gradient if scale == 1 else gradient * scale
            return found

        own, waits = [by_term[term].get(at) for term, at in places], _waits_apart(member)
        metrics = [variable.value for variable in _metric_variables(self._mixin)]
        found = summed_gradients(own + metrics, like + metrics, kept=len(own) * waits)
        found, self._metric_totals = found[: len(own)], None if member.after else found[len(own) :]
        if not waits:
            return (totals := nested(found)), totals
        used = {at for (_, at), gradient in zip(places, found, strict=True) if gradient is not None}
        # All must agree on whether an idle variable has a gradient from an earlier batch.
        average([held for at, held in _due_accumulators(member).items() if at not in used])
        measured = nested(summed_gradients(own, like)) if self._mixin.meter.mode else None
        return measured, nested(found, self._cluster.size)

    @backend.untraceable
    def apply(self, member: Member, gradients: list[Any]) -> None:
        for at, held in (due := _due_accumulators(member)).items():
            held.assign_add(gradients[at].detach().to_dense())
            gradients[at] = torch.zeros_like(held.value)
        average(list(due.values()))
        super().apply(member, gradients)

    @backend.untraceable
    def logs(self, model: keras.Model, computed: Logs) -> Logs:
        self._uncount()
        with metric_totals(self._mixin, self._metric_totals):
            return (computed and _totals(computed)) | _alone(self._read_metrics)

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        """Each worker draws numbers of its own, and their global generators stay in step."""
        seed, device = int(torch.randint(2**31, ())) + self._cluster.rank, backend.device()
        with torch.random.fork_rng(devices=[]), own_seeds(lambda: self._cluster.rank):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield


@contextlib.contextmanager
def metric_totals(mixin: MixinState, totals: list[Any] | None = None) -> Iterator[None]:
    """Adds up the metrics at once. Keras would send each variable by itself, at each read."""
    variables = _metric_variables(mixin)
    totals = totals or sums_over_workers([variable.value for variable in variables])
    alone = wrapped([mixin.model], "get_metrics_result", _alone)
    with Scope(zip(variables, totals, strict=True)), alone:
        yield


def copy_chiefs(variables: list[Any]) -> None:
    for variable in variables:
        distributed.broadcast(variable.value.detach(), 0)


def average(variables: list[keras.Variable]) -> None:
    totals = sums_over_workers([variable.value for variable in variables])
    for variable, total in zip(variables, totals, strict=True):
        variable.assign(total / distributed.get_world_size())


def _metric_variables(mixin: MixinState) -> list[keras.Variable]:
    return list(metric_variables(mixin.metrics()).values())


@backend.untraceable
def _alone(read_metrics: Callable[[], Logs]) -> Logs:
    with wrapped_in_thread(distributed, "is_initialized", lambda _: False):
        return read_metrics()


@backend.untraceable
def _totals(values: Any) -> Any:
    return tree.pack_sequence_as(values, sums_over_workers(tree.flatten(values)))


def _waits_apart(member: Member) -> bool:
    """A loss scaler must see the sum at each step, to find an overflow."""
    is_plain = members(member.optimizer) == [member.optimizer]
    steps = is_plain and member.optimizer.gradient_accumulation_steps
    return bool(steps) and not any(map(is_overwritten, member.variables))


def _due_accumulators(member: Member) -> dict[int, keras.Variable]:
    """Returns them by place, if they wait apart and the next gradients complete an update."""
    optimizer = member.optimizer
    if not _waits_apart(member):
        return {}
    is_due = (_keras.applications(optimizer) + 1) % optimizer.gradient_accumulation_steps == 0
    return {at: held for at, (_, held) in accumulated(member, optimizer).items() if is_due}
