"""Warnings about code around Keras's `fit` or `evaluate` that this loop does not run."""

import inspect
import traceback
import types
from typing import Any

import keras

from kerasloop.callbacks.manager import CallbackManager
from kerasloop.mixin_state import MixinState
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import is_overridden, overrides_any, pipeline_class


def warn_of_bypassed(mixin: MixinState, callbacks: CallbackManager) -> None:
    """Warns of an overridden or patched `fit` once for each model, and of its helpers each time."""
    model = mixin.model
    for method in ("make_train_function", "make_test_function"):
        if is_overridden(model, method):
            warn(
                f"`fit_custom` does not run the function that your `{method}` makes. Move what it "
                "adds into the step or into a callback."
            )
    for message in (_overridden_fit(model), _patched_fit(callbacks)):
        _warn_once(mixin, message)


def warn_of_bypassed_evaluate(mixin: MixinState) -> None:
    model = mixin.model
    classes = [cls for cls in type(model).__mro__ if cls is not pipeline_class(type(model))]
    for method in ("evaluate", "make_test_function"):
        is_custom = method in vars(model) or overrides_any(classes, method)
        if is_custom and not _is_inside(model, method):
            message = (
                f"`evaluate_custom` does not run your `{method}`, and leaves out what it does."
            )
            _warn_once(mixin, message)


def _warn_once(mixin: MixinState, message: str | None) -> None:
    if message and message not in mixin.warned:
        mixin.warned.add(message)
        warn(message)


def _overridden_fit(model: keras.Model) -> str | None:
    if _is_inside(model, "fit"):
        return None
    if _package(vars(model).get("fit")):
        return (
            "`fit_custom` does not run the `fit` that was set on this model. Call "
            "`kerasloop.replace_fit(model)` before you wrap `model.fit`, and then call `model.fit`."
        )
    classes, pipeline = type(model).__mro__, pipeline_class(type(model))
    for cls in classes[: classes.index(keras.Model)]:
        if cls is not pipeline and _package(vars(cls).get("fit")):
            return (
                f"`fit_custom` does not run `{cls.__name__}.fit`, so whatever that does is left "
                "out. To keep it, call `kerasloop.replace_fit(model)` and then `model.fit`: its "
                "`super().fit` is then this loop."
            )
    return None


def _patched_fit(callbacks: CallbackManager) -> str | None:
    package = _package(inspect.getattr_static(keras.Model, "fit"))
    if not package or (package == "mlflow" and callbacks.has_tool(package)):
        return None
    if package == "mlflow":
        return (
            "MLflow's autologging patches `keras.Model.fit`, which this loop does not run, "
            "so nothing is logged. Pass `callbacks=[mlflow.keras.MlflowCallback()]`."
        )
    return (
        f"`{package}` has patched `keras.Model.fit`, which this loop does not run, so whatever "
        "the patch does is left out. Use a callback in its place, or override `fit` in the "
        "model's class and call `kerasloop.replace_fit(model)`."
    )


def _is_inside(model: keras.Model, method: str) -> bool:
    """Tells whether that method of the model has called this loop, and so is not bypassed."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == method)
    return any(frame.f_locals.get("self") is model for frame in frames)


def _package(fit: Any) -> str | None:
    """Returns where a function was written, unless in Keras or kerasloop.

    Its `__module__` cannot tell, since a patch copies that from the function that it wraps.
    """
    if fit is None:
        return None
    fit = getattr(fit, "func", fit)  # Of a partial.
    is_plain = type(fit) in (types.FunctionType, types.MethodType)
    module = fit.__globals__.get("__name__", "__main__") if is_plain else type(fit).__module__
    package = module.partition(".")[0]
    return None if package in ("keras", "kerasloop") else package
