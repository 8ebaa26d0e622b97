"""All that a model holds, at any depth: whether it is Keras's own, and whether it has changed."""

import functools
import inspect
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from kerasloop.utils.introspection import closed_over

_LIBRARIES = {"keras", "kerasloop", "ml_dtypes", "numpy", "optree", "torch"}
_BASES = {"abc", "builtins", "enum", "typing"}
# No step depends on these attributes, and calls change them.
_IGNORED = {"history", "stop_training", "stop_evaluating", "_eval_epoch_iterator", "_kerasloop"}
_IGNORED |= {"train_function", "test_function", "predict_function", "_losses", "_loss_ids"}
_IGNORED |= {"_inbound_nodes", "_outbound_nodes", "_tracker", "_auto_config", "_compile_config"}
_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_FLAGS = operator.attrgetter("requires_grad", *_HOOKS)


class Holdings:
    """The objects that can be reached from a model on PyTorch, as they were at one time."""

    def __init__(self, model: keras.Model, others: list[Any]) -> None:
        self.own_code: str | None = None  # The name of a class or a function of the user's.
        self.tensors: list[Any] = []
        self._model = model
        self._arrays: list[np.ndarray] = []
        self._containers: list[Iterable[Any]] = []  # Live views.
        seen, pending = {}, [model, *others]
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)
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
        if isinstance(value, np.ndarray):
            self._arrays.append(value)
        elif keras.ops.is_tensor(value):
            self.tensors.append(value)
            return _FLAGS(value)
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif inspect.ismethod(value):
            return value.__self__, value.__func__
        elif inspect.isroutine(value):
            self.own_code = self.own_code if _is_library(_home(value)) else value.__qualname__
            return closed_over(value) if inspect.isfunction(value) else ()
        elif hasattr(value, "__dict__") and not (inspect.ismodule(value) or inspect.isclass(value)):
            self.own_code = _own_class(type(value)) or self.own_code
            self._containers += [vars(value).values()] * (value is not self._model)
            return _attributes(value)
        return ()


def _attributes(holder: Any) -> list[Any]:
    return [value for name, value in vars(holder).items() if name not in _IGNORED]


def _home(routine: Any) -> str:
    """A wrapper copies the `__module__` of another function, and a built-in method has none."""
    if inspect.isfunction(routine):
        return routine.__globals__.get("__name__", "")
    return routine.__module__ or type(routine.__self__).__module__


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _own_class(kind: type) -> str | None:
    own = (k for k in kind.__mro__ if not (_is_library(k.__module__) or k.__module__ in _BASES))
    return next((one.__name__ for one in own if any(map(callable, vars(one).values()))), None)
