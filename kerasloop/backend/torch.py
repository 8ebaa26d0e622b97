"""The functions of `base.py` on PyTorch, which keeps some state outside Keras's variables."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from kerasloop import _keras
from kerasloop.backend.base import (
    GradientScope,
    Objectives,
    Scope,
    array_checksum,
    crc_of,
    folded,
    replica_states,
)
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import held_by, is_overridden, updates_of
from kerasloop.utils.wrapping import wrapped

_GRADIENTS = "gradients"
_MOST_ON_DEVICE = 16_384  # The snapshot of more numbers waits on the host.
_BUCKET_BYTES = 25 << 20  # As in `DistributedDataParallel`.

untraceable = torch.compiler.disable


def call_step(model: keras.Model, step: Callable, *args: Any, **kwargs: Any) -> Any:
    """Among workers, `fit` averages only the gradients of what goes through its wrapper."""
    if not isinstance(getattr(model, "ddp_model", None), DistributedDataParallel):
        return step(*args, **kwargs)
    with averaging_gradients(model, 1 / torch.distributed.get_world_size()):
        return step(*args, **kwargs)


def in_one_graph(model: keras.Model, function: Callable) -> Callable:
    """Keras does this for its own step, but not once a class has the mixin's."""
    config = torch._dynamo.config
    is_keras = not (is_overridden(model, "train_step") or updates_of(model) or has_process_group())
    may_trace = is_keras and _keras.TRACES_GRADIENTS and hasattr(config, "trace_autograd_ops")
    return config.patch(trace_autograd_ops=True)(function) if may_trace else function


def device() -> torch.device:
    return keras.ops.zeros(()).device


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_cpu


def gradients(function: Objectives, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Takes one backward pass for each distinct objective, and leaves every `.grad` alone."""
    with torch.enable_grad():
        # `assign` works in place, and would spoil a value that the backward pass still needs.
        with GradientScope() as scope:
            objectives, rest = function()
        distinct = list({id(value): value for value in objectives.values()}.values())
        found: dict[Any, Any] = {}
        for objective in distinct:
            keys = [key for key in objectives if objectives[key] is objective]
            inputs = [variable.value for name, _ in keys for variable in variables[name]]
            each = iter(_backward(objective, inputs, retain_graph=objective is not distinct[-1]))
            found |= {key: [next(each) for _ in variables[key[0]]] for key in keys}
    # All are copied first, since one variable's new value may be another's old one.
    changes = [value.detach().clone() for value in scope.assigned_values()]
    for variable, value in zip(scope.assigned.values(), changes, strict=True):
        variable.assign(value)
    return found, rest


# A compiled graph hides from autograd how its outputs depend on each other, and has no second
# derivative.
@untraceable
def input_gradients(function: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
    is_recorded = torch.is_grad_enabled()  # Keras validates without.
    with torch.enable_grad(), contextlib.ExitStack() as stack:
        # A tensor is a new node, since the function may also close over the original.
        inputs = [x if isinstance(x, keras.Variable) else _new_node(x) for x in inputs]
        nodes = [x.value if isinstance(x, keras.Variable) else x for x in inputs]
        for frozen in [node for node in nodes if not node.requires_grad]:
            stack.callback(frozen.requires_grad_().requires_grad_, False)
        found = _backward(function(inputs), nodes, create_graph=is_recorded)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(nodes, found, strict=True)]


def _new_node(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if x.requires_grad else x.detach().requires_grad_()


def _backward(objective: torch.Tensor, inputs: list[torch.Tensor], **options: bool) -> Any:
    if not objective.requires_grad:
        return [None] * len(inputs)
    return torch.autograd.grad(objective.sum(), inputs, allow_unused=True, **options)


def apply(optimizer: keras.Optimizer, gradients: Any, variables: Any) -> None:
    with torch.no_grad():
        optimizer.apply(gradients, variables)


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@untraceable
def sums_over_workers(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Adds them up in buckets. One travels while the next is filled."""
    buckets: dict[Any, list[int]] = {}
    filled: collections.Counter[torch.dtype] = collections.Counter()
    for place, tensor in enumerate(tensors):
        buckets.setdefault((tensor.dtype, filled[tensor.dtype] // _BUCKET_BYTES), []).append(place)
        filled[tensor.dtype] += tensor.numel() * tensor.element_size()
    sums, sending = dict[int, Any](), []
    for places in buckets.values():
        flat = [tensors[place].detach().to_dense().reshape(-1) for place in places]
        sending.append(torch.distributed.all_reduce(bucket := torch.cat(flat), async_op=True))
        sums.update(zip(places, bucket.split(list(map(len, flat))), strict=True))
    for work in sending:
        work.wait()
    return [sums[place].view(tensor.shape) for place, tensor in enumerate(tensors)]


def sum_over_replicas(value: torch.Tensor) -> torch.Tensor:
    return sums_over_workers([value])[0]


def summed_gradients(gradients: list[Any], like: list[Any], kept: int = 0) -> list[Any]:
    """Returns their sums, though the first are `kept` apart. What no worker has stays None."""
    pairs = zip(gradients, like, strict=True)
    own = [torch.zeros_like(tensor) if one is None else one for one, tensor in pairs]
    has = keras.ops.convert_to_tensor([one is not None for one in gradients], "float32")
    *sums, counts = sums_over_workers([*own[kept:], has])
    found = enumerate(own[:kept] + sums)
    return [total if gradients[at] is not None or counts[at] else None for at, total in found]


@untraceable
def averaging_gradients(model: keras.Model, fraction: float) -> contextlib.ExitStack:
    """Makes each backward pass give the model's parameters the workers' weighted mean."""

    def mean(gradients: list[Any], like: list[Any]) -> list[Any]:
        return summed_gradients([None if g is None else g * fraction for g in gradients], like)

    @untraceable
    def backward(usual: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        usual(*args, **kwargs)
        trained = [one for one in model.parameters() if one.requires_grad]
        for parameter, total in zip(trained, mean([p.grad for p in trained], trained), strict=True):
            parameter.grad = total

    @untraceable
    def grad(
        usual: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **options: Any
    ) -> Any:
        inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        found = usual(outputs, inputs, *args, **options)
        is_final = all(isinstance(one, torch.nn.Parameter) for one in inputs)
        return (
            tuple(mean([*found], inputs)) if is_final and not options.get("create_graph") else found
        )

    stack = contextlib.ExitStack()
    stack.enter_context(wrapped([torch.autograd], "backward", backward))
    stack.enter_context(wrapped([torch.autograd], "grad", grad))
    return stack


def squared_norms(tensors: list[Any]) -> list[Any]:
    flat = [(t.to_dense() if t.is_sparse else t).detach().float().reshape(-1) for t in tensors]
    return [torch.dot(vector, vector) for vector in flat]


def build_by_calling(model: keras.Model, function: Callable, batch: Any) -> None:
    # The scope holds back only what is assigned to Keras's variables.
    restore = snapshot([*generator_variables(model), *extra_variables(model).values()])
    try:
        with Scope():
            function(batch)
    finally:
        restore()


@dataclasses.dataclass
class TorchVariable:
    """A tensor or a generator's state, with as much of a Keras variable as a checkpoint uses."""

    _read: Callable[[], torch.Tensor]
    _write: Callable[[torch.Tensor], Any] | None = None  # By default, in place.

    @property
    def value(self) -> torch.Tensor:
        return self._read()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    def assign(self, value: Any) -> None:
        """A buffer that has grown since stays as it is: its module may have noted its length."""
        if tuple(value.shape) == self.shape:
            with torch.no_grad():
                (self._write or self.value.copy_)(torch.as_tensor(value))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return _plain(self.value).numpy()


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    def copied(value: torch.Tensor) -> torch.Tensor:
        return value.to("cpu" if value.numel() > _MOST_ON_DEVICE else value.device, copy=True)

    values = [(variable, copied(variable.value.detach())) for variable in variables]

    def restore() -> None:
        for variable, value in values:
            variable.assign(value)

    return restore


def host_view(variable: keras.Variable) -> np.ndarray:
    value = variable.value.detach().cpu()
    dtype = str(value.dtype).removeprefix("torch.")  # Torch would not convert bfloat16.
    return value.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(value.shape)


def checksum(variable: keras.Variable) -> int:
    if variable.value.is_cpu:  # NumPy is quicker.
        return array_checksum(host_view(variable))
    return device_checksum(variable.value)


def device_checksum(value: torch.Tensor) -> int:
    data = value.detach().reshape(-1).view(torch.uint8)
    return crc_of([part.cpu() for part in folded(data, lambda part: part.view(torch.int32))])


def generator_variables(model: keras.Model) -> list[TorchVariable]:
    """Includes the global generators, from which dropout without a seed draws."""
    generators = [*held_by(_keras.all_layers(model), torch.Generator), torch.default_generator]
    found = [TorchVariable(generator.get_state, generator.set_state) for generator in generators]
    return [*found, *filter(None, [device_generator()])]


def device_generator() -> TorchVariable | None:
    if (own := device()).type == "cpu":
        return None
    module = torch.get_device_module(own)
    calls = module.get_rng_state, module.set_rng_state
    return TorchVariable(*(functools.partial(call, device=own) for call in calls))


def extra_variables(model: keras.Model) -> dict[str, Any]:
    """Returns the buffers of torch's modules, such as the means of its batch normalization."""
    modules = {id(m): m for layer in _keras.all_layers(model) for m in layer.modules()}
    places = [(m, name) for m in modules.values() for name, _ in m.named_buffers(recurse=False)]
    return {
        f"buffer/{index}": TorchVariable(functools.partial(getattr, *place))
        for index, place in enumerate(places)
    } | (replica_states(model) if has_process_group() else {})


def extra_state(model: keras.Model) -> dict[str, Any]:
    state = {key: _plain(holder.state_dict()) for key, holder in _stateful(model).items()}
    if is_overridden(model, "train_step"):  # It may add up the gradients of several batches.
        state[_GRADIENTS] = [_plain(weight.value.grad) for weight in model.weights]
    return state


def restore_extra_state(model: keras.Model, state: dict[str, Any]) -> None:
    holders = _stateful(model)
    if holders.keys() != state.keys() - {_GRADIENTS}:
        warn("This resume is not exact: the model holds other `torch.optim` objects than before.")
    for key in holders.keys() & state.keys():
        holders[key].load_state_dict(state[key])
    gradients = dict(enumerate(state.get(_GRADIENTS, ())))
    for index, parameter in enumerate(weight.value for weight in model.weights):
        gradient = gradients.get(index)
        parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)


def _stateful(model: keras.Model) -> dict[str, Any]:
    """Returns what a custom step may drive in the place of Keras's optimizers."""
    kinds = torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler
    held = held_by(_keras.all_layers(model), kinds)
    return {f"{index}/{type(holder).__name__}": holder for index, holder in enumerate(held)}


def _plain(value: Any) -> Any:
    """Copies nested tensors to the CPU, in dtypes that NumPy has."""
    if isinstance(value, torch.Tensor):
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        return value.detach().to_dense().to("cpu", dtype, copy=True)
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def composite_dtype(value: Any) -> Any:
    return ("sparse", value.dtype) if isinstance(value, torch.Tensor) and value.is_sparse else None


def sparse_tensor(indices: np.ndarray, values: np.ndarray, shape: Any) -> torch.Tensor:
    places = torch.tensor(indices.T, dtype=torch.int64)
    return torch.sparse_coo_tensor(places, torch.tensor(values), [*shape], check_invariants=True)


def dense_if_needed(value: Any) -> Any:
    return value.to_dense() if "sparse" in str(getattr(value, "layout", "")) else value


def to_components(value: Any) -> list[Any]:
    if not composite_dtype(value):
        return [value.cpu() if is_on_device(value) else value]
    entries = value.coalesce().cpu()
    return [entries.indices(), entries.values()]
