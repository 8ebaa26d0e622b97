"""The optimizer that `compile` makes of a dict. Saved files name this module."""

import collections
import contextlib
import re
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasloop import _keras, backend
from kerasloop.updates.ownership import DEFAULT, WeightAt, method_name, owned_variables, selectors
from kerasloop.updates.update import Update
from kerasloop.updates.variables import build_for_indices, has_own_code, unwrapped, weight_indices
from kerasloop.utils.checks import error_message, listed, warn
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.nest import LazyDict

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")  # What TensorFlow accepts as a scope's name.


@keras.saving.register_keras_serializable(package="kerasloop")
class OptimizerGroup(keras.optimizers.Optimizer):
    """A Keras optimizer that holds the optimizers of several updates, and counts the steps.

    Its containers are no lists or dicts, so that Keras's saving does not walk into them: the
    group stores its members itself, by name, with the weights that each was built for.
    """

    def __init__(self, updates: Mapping[str, Any], scales_losses: bool = False) -> None:
        super().__init__(learning_rate=0.0, name="optimizers")
        self.updates = types.MappingProxyType(_checked(updates))
        self.scales_losses = scales_losses
        self._model: Any = lambda: None  # Until `attach`.
        for name, update in self.updates.items():
            unwrapped(update.optimizer).name = name  # The built-in callbacks log rates by it.
        self.by_name = types.MappingProxyType(
            {name: self._scaled(update.optimizer) for name, update in self.updates.items()}
        )
        # Where the built-in callbacks look for rates and moving averages.
        self.optimizers = collections.UserList(map(unwrapped, self.by_name.values()))

    def attach(self, model: keras.Model) -> None:
        self._model = weakref.ref(model)

    def _scaled(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        if self.scales_losses and unwrapped(optimizer) is optimizer:
            return keras.optimizers.LossScaleOptimizer(optimizer, name=f"{optimizer.name}_scale")
        return optimizer

    @property
    def variables(self) -> list[keras.Variable]:
        return super().variables + [v for member in self.by_name.values() for v in member.variables]

    @property
    def learning_rate(self) -> Any:
        raise AttributeError(self._no_single_rate())

    @learning_rate.setter
    def learning_rate(self, _: Any) -> None:
        raise AttributeError(self._no_single_rate())

    def _no_single_rate(self) -> str:
        return (
            f"The model has the optimizers {listed(self.updates)}, and no single rate. Use "
            "`model.optimizers[name]`, or wrap the callback in `kerasloop.callbacks.ForOptimizer`."
        )

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Each member is built at its first step, unless a custom step needs its state first."""
        self.built = True
        model = self._model()
        if model is not None and is_overridden(model, "train_step") and backend.IS_STATELESS:
            with contextlib.suppress(ValueError):  # Such a step may share out variables otherwise.
                for name, owned in owned_variables(model, self.updates).items():
                    if owned and not self.by_name[name].built:
                        self.by_name[name].build(owned)

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Hands each gradient to its owner, for a `train_step` written for one optimizer."""
        model = self._model()
        if has_own_code(model) or any(u.every > 1 or u.repeat > 1 for u in self.updates.values()):
            raise ValueError(
                "`model.optimizer.apply` cannot run updates with `loss`, `every`, `repeat`, "
                "`after` or `when`. Use `model.optimizers[name]`, or the mixin's `train_step`."
            )
        variables = trainable_variables or model.trainable_weights
        gradient_of = dict(zip(map(id, variables), grads, strict=True))
        for name, owned in owned_variables(model, self.updates).items():
            if owned:
                backend.apply(self.by_name[name], [gradient_of.get(id(v)) for v in owned], owned)
        self.iterations.assign_add(1)

    def stateless_apply(
        self, optimizer_variables: Sequence[Any], grads: Sequence[Any], trainable_variables: Any
    ) -> tuple[list[Any], list[Any]]:
        """Is `apply` in the form that a custom step has on JAX."""
        weights, state = self._model().trainable_variables, self.variables
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope(list(zip(weights + state, values, strict=True))) as scope:
            self.apply(grads, weights)
        current = scope.get_current_value
        return list(map(current, weights)), list(map(current, state))

    def scale_loss(self, loss: Any) -> Any:
        members = self.by_name.values()
        if any(member.scale_loss(loss) is not loss for member in members):
            raise ValueError(
                "Each optimizer has its own loss scale. Call `model.optimizers[name].scale_loss`."
            )
        return loss

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        for member in self.by_name.values():
            if member.built:
                member.finalize_variable_values(_keras.trained_variables(member))

    def set_weights(self, weights: Sequence[Any]) -> None:
        for variable, weight in zip(self.variables, weights, strict=True):
            variable.assign(weight)

    def save_own_variables(self, store: Any) -> None:
        store["steps"] = self.iterations.numpy()
        for name, member in self.by_name.items():
            if indices := weight_indices(self._model(), member):
                store[f"{name}:weights"] = np.array(indices)
            for index, variable in enumerate(member.variables):
                store[f"{name}:{index}"] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if "steps" in keys:
            self.iterations.assign(store["steps"][()])
        for name, member in self.by_name.items():
            if f"{name}:weights" in keys:
                build_for_indices(self._model(), member, store[f"{name}:weights"][()])
            count = sum(bool(re.fullmatch(rf"{re.escape(name)}:\d+", key)) for key in keys)
            own_keys = {str(index): f"{name}:{index}" for index in range(count)}
            member.load_own_variables(LazyDict(store.__getitem__, own_keys))

    def get_config(self) -> dict[str, Any]:
        model = self._model()
        updates = [_update_config(model, name, update) for name, update in self.updates.items()]
        return {"updates": updates, "scales_losses": self.scales_losses}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "OptimizerGroup":
        updates = {entry["name"]: _update_from_config(entry) for entry in config["updates"]}
        return cls(updates, config["scales_losses"])


def has_group(model: keras.Model) -> bool:
    return isinstance(getattr(model, "optimizer", None), OptimizerGroup)


def optimizers_by_name(model: keras.Model) -> Mapping[str, keras.Optimizer]:
    """Returns what `model.optimizers` does, unless the user has taken that name."""
    optimizer = getattr(model, "optimizer", None)
    if isinstance(optimizer, OptimizerGroup):
        return optimizer.by_name
    return {} if optimizer is None else {DEFAULT: optimizer}


def _checked(optimizers: Mapping[str, Any]) -> dict[str, Update]:
    if not optimizers:
        expected = "a dict with at least one optimizer"
        raise ValueError(error_message("optimizer", expected, optimizers))
    updates: dict[str, Update] = {}
    for name, value in optimizers.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(
                "The keys of `optimizer` must be made of ASCII letters, digits, '_', '.' and '-'. "
                f"Received: {name!r}. To choose a layer of that name, use `Update(variables=...)`."
            )
        update = value if isinstance(value, Update) else Update(value)
        for other, earlier in updates.items():
            if unwrapped(earlier.optimizer) is unwrapped(update.optimizer):
                raise ValueError(
                    f"The keys {other!r} and {name!r} have the same optimizer. Give each its own, "
                    "or list both parts in one `Update(optimizer, variables=[...])`."
                )
        updates[name] = update
    return updates


def _update_config(model: keras.Model, name: str, update: Update) -> dict[str, Any]:
    config = {
        "name": name,
        "optimizer": keras.optimizers.serialize(update.optimizer),
        "every": update.every,
        "repeat": update.repeat,
        "validate": update.validate,
    }
    if update.variables is not None:
        config["variables"] = _saved_selectors(model, update.variables)
    for field in ("after", "when"):
        if (function := getattr(update, field)) is not None:
            config[field] = _function_config(model, name, f"`{field}` function", function)
    if update.loss is not None:
        config |= _function_config(model, name, "loss", update.loss)
    return config


def _function_config(model: keras.Model, update: str, role: str, function: Any) -> dict[str, str]:
    if method := method_name(model, function):
        return {"method": method}
    named = function if hasattr(function, "__name__") else type(function)
    name = keras.saving.get_registered_name(named)
    if keras.saving.get_registered_object(name) is not function:
        warn(_unregistered(update, role, name))
    return {"function": name}


def _saved_selectors(model: keras.Model, variables: Any) -> list[str | int]:
    indices = {id(weight): index for index, weight in enumerate(model.weights)}
    saved: list[str | int] = []
    for selector in selectors(variables):
        if isinstance(selector, str | WeightAt):
            saved.append(selector.index if isinstance(selector, WeightAt) else selector)
        else:
            weights = selector.weights if isinstance(selector, keras.Layer) else [selector]
            saved.extend(indices[id(weight)] for weight in weights)
    return saved


def _update_from_config(config: dict[str, Any]) -> Update:
    loss = _function_from_config(config, config["name"], "loss")
    options = {"validate": config.get("validate", True)}
    for key in ("after", "when"):
        options[key] = _function_from_config(
            config.get(key, {}), config["name"], f"`{key}` function"
        )
    if (variables := config.get("variables")) is not None:
        variables = [name if isinstance(name, str) else WeightAt(name) for name in variables]
    optimizer = keras.optimizers.deserialize(config["optimizer"])
    return Update(optimizer, variables, loss, config["every"], config["repeat"], **options)


def _function_from_config(config: dict[str, Any], update: str, role: str) -> Any:
    if "function" not in config:
        return config.get("method")
    if (function := keras.saving.get_registered_object(config["function"])) is None:
        raise ValueError(_unregistered(update, role, config["function"]))
    return function


def _unregistered(update: str, role: str, function: str) -> str:
    return (
        f"The {role} {function!r} of the update {update!r} is not registered. To load the model, "
        "decorate the function with `keras.saving.register_keras_serializable()`, pass it in "
        "`custom_objects`, or load with `compile=False`."
    )
