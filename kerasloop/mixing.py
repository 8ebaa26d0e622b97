"""`mix_in`, which gives the mixin to a model that exists. Saved files name this module."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from kerasloop.mixin_state import state_of
from kerasloop.model import CustomFitModel
from kerasloop.updates.group import has_group
from kerasloop.utils.checks import error_message

ModelT = TypeVar("ModelT")

_ORIGINAL = "kerasloop_original_class"
# Before kerasloop is imported, Keras cannot load a mixed class. Its error gives only the class's
# name, such as "Sequential", unless the module is one of its own that cannot be imported.
_MISSING_MODULE = "keras.<import kerasloop first>"


def mix_in(model: ModelT) -> ModelT:
    """Gives any Keras model `fit_custom` and the rest of `CustomFitModel`.

    With one optimizer the model is still saved as its original class, so that the file loads
    where kerasloop is not installed.

    Args:
        model: A `keras.Model`, compiled or not. It is changed in place. Twice is harmless.

    Returns:
        The same model.

    Example:

    ```python
    model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1)]))
    model.compile("adam", "mse")
    model.fit_custom(np.ones((64, 4)), np.ones((64, 1)))
    ```
    """
    if not isinstance(model, keras.Model):
        raise TypeError(error_message("model", "an instance of `keras.Model`", model))
    if not isinstance(model, CustomFitModel):
        original: type = type(model)
        object.__setattr__(model, "__class__", _mixed_class(original))
    return model


class _Loader:
    """The loader that Keras finds under the name with which every mixed class is saved."""

    @staticmethod
    def from_config(config: dict[str, Any]) -> keras.Model:
        kept = {key: value for key, value in config.items() if key != _ORIGINAL}
        return mix_in(keras.saving.deserialize_keras_object({**config[_ORIGINAL], "config": kept}))


def _register_loader() -> None:
    keras.saving.get_custom_objects()["kerasloop>MixedIn"] = _Loader


_register_loader()


@functools.cache
def _mixed_class(original: Any) -> type:
    # The mixin goes just above `keras.Model`, so that `super()` in the user's class reaches it.
    bases: tuple[type, ...] = (CustomFitModel, keras.Model)
    if original is not keras.Model:
        bases = original, type("Mixin", bases, {"__module__": __name__})

    def saved_class(self: Any) -> type:
        """Keras saves the class that `__class__` names."""
        return saved if has_group(self) else original

    @functools.wraps(original.get_config)  # Keras marks the method that it may generate.
    def get_config(self: Any) -> dict[str, Any]:
        config = original.get_config(self)
        if has_group(self):
            config[_ORIGINAL] = {
                "module": original.__module__,
                "class_name": original.__name__,
                "registered_name": keras.saving.get_registered_name(original),
            }
        return config

    def from_config(_: type, config: dict[str, Any], **options: Any) -> keras.Model:
        kept = {key: value for key, value in config.items() if key != _ORIGINAL}
        return mix_in(original.from_config(kept, **options))

    def reduce(self: Any) -> tuple[Any, ...]:
        return _unpickle, (*reduced_as(original, self), state_of(self).jit_compile)

    members = {
        "__module__": __name__,
        "__doc__": original.__doc__,
        "__class__": property(saved_class),
        "__dir__": lambda self: {*original.__dir__(self), *dir(type(self))},
        "__reduce__": reduce,
        "get_config": get_config,
        "from_config": classmethod(from_config),
    }
    mixed = type(original.__name__, bases, members)
    saved = type(original.__name__, (mixed,), {"__module__": _MISSING_MODULE})
    keras.saving.register_keras_serializable(package="kerasloop", name="MixedIn")(saved)
    _register_loader()  # Takes the name back for loading.
    return mixed


def reduced_as(base: Any, model: keras.Model) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Returns how `base` pickles the model, whose own class pickle could not find."""
    load, arguments = base.__reduce__(model)
    if getattr(load, "__self__", None) is type(model):
        load = getattr(base, load.__name__)
    return load, arguments


def _unpickle(load: Callable[..., Any], arguments: tuple[Any, ...], jit_compile: Any) -> Any:
    model = mix_in(load(*arguments))
    state_of(model).jit_compile = jit_compile
    return model
