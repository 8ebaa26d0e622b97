"""Wrappers that stand in front of a callback, or of the model that a callback sees."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.updates.group import OptimizerGroup
from kerasloop.updates.variables import learning_rates
from kerasloop.utils.wrapping import patched

_HOOKS = tuple(name for name in vars(keras.callbacks.Callback) if name.startswith("on_"))

_builtin = keras.callbacks
_ACT_ON_ONE = (_builtin.LearningRateScheduler, _builtin.ReduceLROnPlateau, _builtin.SwapEMAWeights)


class Forwarder(keras.callbacks.Callback):
    """A callback that passes every hook on to the one that it wraps."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        super().__init__()
        self.callback = callback

    def __init_subclass__(cls) -> None:
        """Sends each hook that the subclass does not define through its `forward`."""
        for name in _HOOKS:
            if getattr(cls, name) is getattr(keras.callbacks.Callback, name):
                setattr(cls, name, _forwarding(name))

    def forward(self, hook: str, *args: Any, **kwargs: Any) -> None:
        # Looked up at each call, since some callbacks rebind their hooks as they run.
        getattr(self.callback, hook)(*args, **kwargs)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        self.callback.set_params(params)

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self.callback.set_model(model)


def _forwarding(name: str) -> Any:
    def hook(self: Forwarder, *args: Any, **kwargs: Any) -> None:
        self.forward(name, *args, **kwargs)

    return hook


def innermost(callback: keras.callbacks.Callback) -> keras.callbacks.Callback:
    while isinstance(callback, Forwarder):
        callback = callback.callback
    return callback


class ModelView:
    """A model with some attributes replaced. Each of those is read from its function."""

    def __init__(self, model: keras.Model, **getters: Callable[[], Any]) -> None:
        vars(self).update(_viewed=model, _getters=getters)

    def __getattr__(self, name: str) -> Any:
        return self._getters[name]() if name in self._getters else getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._viewed(*args, **kwargs)


# For the built-in callbacks of Keras before 3.15, which expect one optimizer


def adapted(callback: Any) -> Any:
    """Returns a callback or a list, wrapped where it needs that to act as in later versions."""
    if _keras.CALLBACKS_KNOW_SEVERAL_OPTIMIZERS:
        return callback
    if isinstance(callback, list | tuple):
        return list(map(adapted, callback))
    if isinstance(callback, _builtin.TensorBoard):
        return _WithEveryRate(callback)
    return _ForEachOptimizer(callback) if isinstance(callback, _ACT_ON_ONE) else callback


def with_adapted_callbacks(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a model's bound `fit`, `evaluate` or `predict`, adapting its `callbacks`."""
    if _keras.CALLBACKS_KNOW_SEVERAL_OPTIMIZERS:
        return method

    def call(*args: Any, **kwargs: Any) -> Any:
        places = inspect.signature(method).bind_partial(*args).arguments
        positional = (adapted(v) if k == "callbacks" else v for k, v in places.items())
        if "callbacks" in kwargs:
            kwargs["callbacks"] = adapted(kwargs["callbacks"])
        return method(*(positional if "callbacks" in places else args), **kwargs)

    return call


def each_optimizer(callback: keras.callbacks.Callback) -> Generator[Any, None, None]:
    """Shows the callback each optimizer in turn. Yields None, once, if there is no need."""
    model = callback.model
    members = []
    if not _keras.CALLBACKS_KNOW_SEVERAL_OPTIMIZERS and isinstance(model.optimizer, OptimizerGroup):
        members = list(model.optimizer.optimizers)
    if isinstance(callback, _builtin.SwapEMAWeights):
        members = [member for member in members if member.use_ema]
    if not members:
        yield None
    for member in members:
        variables = functools.partial(_keras.trained_variables, member)
        only = functools.partial(lambda one: one, member)
        callback.set_model(ModelView(model, optimizer=only, trainable_variables=variables))
        try:
            yield member
        finally:
            callback.set_model(model)


class _ForEachOptimizer(Forwarder):
    """A wrapper that runs a built-in hook once for each optimizer, from the same state."""

    def forward(self, hook: str, *args: Any, **kwargs: Any) -> None:
        if not self._acts_on_optimizer(hook):
            super().forward(hook, *args, **kwargs)
            return
        callback, names = self.callback, _keras.state_attributes(self.callback).values()
        before = {name: getattr(callback, name) for name in names}
        kept = None
        with contextlib.closing(each_optimizer(callback)) as members:
            for member in members:
                vars(callback).update(before)
                rates = member and learning_rates(member)
                self._run(hook, member, *args, **kwargs)
                # A plateau ends if any rate was reduced, though another is at its minimum.
                if member and rates != learning_rates(member):
                    kept = {name: getattr(callback, name) for name in names}
        vars(callback).update(kept or {})

    def _run(self, hook: str, member: keras.Optimizer | None, *args: Any, **kwargs: Any) -> None:
        super().forward(hook, *args, **kwargs)
        logs = kwargs.get("logs", args[-1] if args else None) or {}
        if member and hook == "on_epoch_end" and "learning_rate" in logs:
            logs[f"learning_rate_{member.name}"] = logs.pop("learning_rate")

    def _acts_on_optimizer(self, hook: str) -> bool:
        """A custom hook is not run twice. It sees the model as it is."""
        builtin = next(kind for kind in _ACT_ON_ONE if isinstance(self.callback, kind))
        return getattr(getattr(self.callback, hook), "__func__", None) is vars(builtin).get(hook, 0)


class _WithEveryRate(Forwarder):
    """A wrapper that has TensorBoard write the rate of each optimizer."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        def collect(logs: dict[str, Any]) -> dict[str, Any]:
            return logs | learning_rates(self.model.optimizer)

        has_group = isinstance(self.model.optimizer, OptimizerGroup)
        with patched(self.callback, **{_keras.BOARD_RATES: collect} if has_group else {}):
            self.forward("on_epoch_end", epoch, logs)
