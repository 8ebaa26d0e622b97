"""`replace_fit`, which makes a model's `fit` run this loop. Pickles name this module."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasloop.arguments import Arguments
from kerasloop.mixin_state import state_of
from kerasloop.mixing import ModelT, mix_in, reduced_as
from kerasloop.model import CustomFitModel, default_arguments
from kerasloop.utils.checks import filter_traceback, listed
from kerasloop.utils.introspection import overrides_any, pipeline_class

_DATA = ("x", "y", "sample_weight")


def replace_fit(model: ModelT, **options: Any) -> ModelT:
    """Makes `model.fit` run the loop of `fit_custom`, and take its arguments.

    A `fit` that the model's class overrides still runs, and its `super().fit` is this loop. The
    change survives `compile`, `pickle` and `copy.deepcopy`. It is not saved in a `.keras` file.

    Args:
        model: A `keras.Model`, compiled or not. It is changed in place, as by `mix_in`.
        **options: Arguments of `fit_custom`, other than the data, for every call of `fit`. They
            replace any earlier options. A call's own argument wins, but `callbacks` add up.

    Returns:
        The same model.

    Example:

    ```python
    model = kerasloop.replace_fit(keras.Sequential([keras.layers.Dense(1)]), max_steps=5)
    model.compile("adam", "mse")
    model.fit(np.ones((64, 4)), np.ones((64, 1)))
    ```
    """
    _check(options)
    mixed: Any = mix_in(model)
    if state_of(mixed).fit_options is None:
        model_class: type = type(mixed)
        # Past the property of that name, which a mixed class has.
        vars(object)["__class__"].__set__(mixed, _replaced_class(model_class))
    state_of(mixed).fit_options = options
    return model


def _check(options: dict[str, Any]) -> None:
    offered = [name for name in default_arguments() if name not in _DATA]
    if unknown := [name for name in options if name not in offered]:
        raise TypeError(
            f"`replace_fit` has no option {listed(unknown)}. It takes "
            f"{listed(offered, most=len(offered))}."
        )
    Arguments(**default_arguments() | options)


@functools.cache
def _replaced_class(mixed: Any) -> type:
    # KerasHub's `fit` is replaced too. It would refuse generators and named sets, and the loop
    # does its preprocessing.
    owners = filter(None, (pipeline_class(mixed), keras.Model))
    # Each of these lands just above its base in the method order, and so below the user's `fit`.
    stand_ins = [
        type("ReplacedFit", (owner,), {"__module__": __name__, "fit": _fit_in_place_of(owner)})
        for owner in owners
    ]

    def reduce(self: Any) -> tuple[Any, ...]:
        return _unpickle, (*reduced_as(mixed, self), state_of(self).fit_options)

    members = {"__module__": __name__, "__doc__": mixed.__doc__, "__reduce__": reduce}
    if not any("__class__" in vars(cls) for cls in mixed.__mro__[:-1]):
        members["__class__"] = property(lambda _: mixed)  # Keras saves the class that this names.
    return type(mixed.__name__, (mixed, *stand_ins), members)


def _fit_in_place_of(owner: Any) -> Callable[..., Any]:
    # KerasHub orders its arguments otherwise.
    signature = inspect.signature(CustomFitModel.fit_custom if owner is keras.Model else owner.fit)

    @filter_traceback
    def fit(self: Any, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Trains with `fit_custom`, and the options that `replace_fit` received."""
        _, *positional = signature.bind_partial(self, *args).arguments.items()
        given, options = dict(**dict(positional), **kwargs), state_of(self).fit_options or {}
        defaulted = _names_of_overriding_fits(type(self))
        given = {k: v for k, v in given.items() if v is not None or k not in defaulted}
        if given.get("validation_split") or "validation_data" in given:
            options = {k: v for k, v in options.items() if not _is_of_other_sets(k, v)}
        arguments = options | given
        if "callbacks" in options:
            arguments["callbacks"] = [given.get("callbacks"), options["callbacks"]]
        return self.fit_custom(**arguments)

    vars(fit)["__signature__"] = signature  # Wrappers choose what to pass by it.
    return fit


def _names_of_overriding_fits(model_class: type) -> set[str]:
    """Returns the arguments for which such a `fit` passes on None if it was not given them."""
    above = itertools.takewhile(lambda cls: cls.__name__ != "ReplacedFit", model_class.__mro__)
    fits = [vars(cls)["fit"] for cls in above if overrides_any([cls], "fit")]
    return {name for fit in fits for name in inspect.signature(fit).parameters}


def _is_of_other_sets(option: str, value: Any) -> bool:
    """Tells the options that do not apply to a call which brings its own validation."""
    is_by_name = option.startswith("validation_") and isinstance(value, Mapping)
    return is_by_name or option in ("validation_data", "validation_split")


def _unpickle(load: Callable[..., Any], arguments: tuple[Any, ...], options: Any) -> Any:
    return replace_fit(load(*arguments), **options)
