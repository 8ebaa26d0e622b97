"""The operations inside a step that `keras.ops` cannot do alike on every backend."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import torch

from kerasloop.backend.protocol import Objectives
from kerasloop.utils.scopes import GradientScope


def gradients(function: Objectives, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Takes one backward pass for each distinct objective, and leaves every `.grad` alone."""
    with torch.enable_grad():
        # `assign` works in place, and would spoil a value that the backward pass still needs.
        with GradientScope() as scope:
            objectives, rest = function()
        distinct = list({id(value): value for value in objectives.values()}.values())
        found: dict[str, Any] = {}
        for objective in distinct:
            names = [name for name in variables if objectives[name] is objective]
            inputs = [variable.value for name in names for variable in variables[name]]
            each = iter(_backward(objective, inputs, retain_graph=objective is not distinct[-1]))
            found |= {name: [next(each) for _ in variables[name]] for name in names}
    # All are copied first, since one variable's new value may be another's old one.
    changes = [value.detach().clone() for value in scope.assigned_values()]
    for variable, value in zip(scope.assigned.values(), changes, strict=True):
        variable.assign(value)
    return found, rest


# A compiled graph hides from autograd how its outputs depend on each other, and has no second
# derivative.
@torch.compiler.disable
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


def squared_norms(tensors: list[Any]) -> list[Any]:
    flat = [(t.to_dense() if t.is_sparse else t).detach().float().reshape(-1) for t in tensors]
    return [torch.dot(vector, vector) for vector in flat]


def is_eager(model: keras.Model) -> bool:
    return True
