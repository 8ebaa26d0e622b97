"""All that a model holds, at any depth: whether it is Keras's own, and whether it has changed."""

import functools
import inspect
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import torch

from kerasloop.utils.introspection import closed_over

_LIBRARIES = {"keras", "kerasloop", "ml_dtypes", "numpy", "optree", "torch"}
# The classes of these modules bring no code of the user's.
_BASES = {"abc", "builtins", "collections", "collections.abc", "enum", "typing", "weakref"}
# No step depends on these attributes, and most calls change some.
_IGNORED = {"history", "stop_training", "stop_evaluating", "_eval_epoch_iterator", "_kerasloop"}
_IGNORED |= {"train_function", "test_function", "predict_function", "_losses", "_loss_ids"}
_IGNORED |= {"_inbound_nodes", "_outbound_nodes", "_tracker", "_auto_config", "_call_signature"}
_FLAGS = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_MOST_ITEMS = 500_000  # All are compared before each block.


class Unrecordable(BaseException):
    """The reason why a step stays eager. No `except Exception` in the step may take it."""


class Holdings:
    """The objects that a step can reach from its model, as they were at one time."""

    def __init__(self, model: keras.Model, variables: list[Any], allows_own_code: bool) -> None:
        self.tensors: list[torch.Tensor] = []
        self._model, self._allows_own_code = model, allows_own_code
        self._arrays: list[np.ndarray] = []
        self._containers: list[Iterable[Any]] = []  # Live views.
        hooks = [v for k, v in vars(torch.nn.modules.module).items() if k.startswith("_global_")]
        seen, pending, items = {}, [model, *variables, *hooks], 0
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += (parts := list(self._visit(value)))
                items += value.size if isinstance(value, np.ndarray) else len(parts)
            if items > _MOST_ITEMS:
                raise Unrecordable("the model holds too much data in its attributes")
        self._items, self._contents = self._present()

    def have_changed(self) -> bool:
        (items, contents), before = self._present(), self._items
        is_same = len(items) == len(before) and all(map(operator.is_, items, before))
        return not (is_same and contents == self._contents)

    def _present(self) -> tuple[list[Any], list[Any]]:
        own = _attributes(self._model), *map(_FLAGS, self.tensors)
        contents = [*(one.data_ptr() for one in self.tensors), *(a.tobytes() for a in self._arrays)]
        return list(itertools.chain(*own, *self._containers)), contents

    def _visit(self, value: Any) -> Iterable[Any]:
        """Notes one object, and returns those that it refers to."""
        if isinstance(value, dict | list | set | tuple):
            self._containers.append(items := value.values() if isinstance(value, dict) else value)
            return items
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if inspect.ismethod(value):
            return value.__self__, value.__func__
        if not self._allows_own_code and (name := _own_code(value)):
            raise Unrecordable(f"`{name}` is not Keras's own code")
        if isinstance(value, np.ndarray):
            self._arrays.append(value)
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return _FLAGS(value)
        elif inspect.isfunction(value):
            return closed_over(value)
        elif hasattr(value, "__dict__") and not (inspect.ismodule(value) or inspect.isclass(value)):
            self._containers += [vars(value).values()] * (value is not self._model)
            return _attributes(value)
        return ()


def _attributes(holder: Any) -> list[Any]:
    return [value for name, value in vars(holder).items() if name not in _IGNORED]


def _own_code(value: Any) -> str | None:
    """Returns the name of the user's function that it is, or of the user's class that it has."""
    homes: list[tuple[Any, str]]
    if inspect.isfunction(value):  # A wrapper copies the `__module__` of another.
        homes = [(value, value.__globals__.get("__name__", ""))]
    elif inspect.isbuiltin(value):
        homes = [(value, value.__module__ or type(value.__self__).__module__)]
    else:
        kinds = (kind for kind in type(value).__mro__ if kind.__module__ not in _BASES)
        homes = [(kind, kind.__module__) for kind in kinds]
    own = (code for code, home in homes if home.partition(".")[0] not in _LIBRARIES)
    # A class that only puts the mixin before a model has no methods.
    return next(
        (c.__qualname__ for c in own if c is value or any(map(callable, vars(c).values()))), None
    )
