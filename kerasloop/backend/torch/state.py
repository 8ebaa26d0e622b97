"""The state that torch keeps outside Keras's variables: generators, buffers and optimizers."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from kerasloop import _keras
from kerasloop.backend.protocol import Effects
from kerasloop.backend.shared.runner import sorted_effects
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import held_by, is_overridden

_GRADIENTS = "gradients"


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
        with torch.no_grad():
            (self._write or self.value.copy_)(torch.as_tensor(value))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return _plain(self.value).numpy()


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    values = [(variable, variable.value.detach().clone()) for variable in variables]

    def restore() -> None:
        for variable, value in values:
            variable.assign(value)

    return restore


def generator_variables(model: keras.Model) -> list[TorchVariable]:
    """Includes the global generators, from which dropout without a seed draws."""
    generators = [*held_by(_keras.all_layers(model), torch.Generator), torch.default_generator]
    found = [TorchVariable(generator.get_state, generator.set_state) for generator in generators]
    if (device := keras.ops.zeros(()).device).type != "cpu":
        module = torch.get_device_module(device)
        calls = module.get_rng_state, module.set_rng_state
        found.append(TorchVariable(*(functools.partial(call, device=device) for call in calls)))
    return found


def extra_variables(model: keras.Model) -> dict[str, Any]:
    """Returns the buffers of torch's modules, such as the means of its batch normalization."""
    modules = {id(m): m for layer in _keras.all_layers(model) for m in layer.modules()}
    places = [(m, name) for m in modules.values() for name, _ in m.named_buffers(recurse=False)]
    return {
        f"buffer/{index}": TorchVariable(functools.partial(getattr, *place))
        for index, place in enumerate(places)
    }


def extra_state(model: keras.Model) -> dict[str, Any]:
    state = {key: _plain(holder.state_dict()) for key, holder in _stateful(model).items()}
    if is_overridden(model, "train_step"):  # It may add up the gradients of several batches.
        state[_GRADIENTS] = [_plain(_dense(weight.value.grad)) for weight in model.weights]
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


def _dense(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient.to_dense()


def _stateful(model: keras.Model) -> dict[str, Any]:
    """Returns what a custom step may drive in the place of Keras's optimizers."""
    kinds = torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler
    held = held_by(_keras.all_layers(model), kinds)
    return {f"{index}/{type(holder).__name__}": holder for index, holder in enumerate(held)}


def _plain(value: Any) -> Any:
    """Copies nested tensors to the CPU, in dtypes that NumPy has."""
    if isinstance(value, torch.Tensor):
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        return value.detach().to("cpu", dtype, copy=True)
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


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
        return sorted_effects(changed, read)
