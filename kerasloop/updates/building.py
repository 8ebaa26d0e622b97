"""Making a model's weights before its first step, even if it has no `call`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.data.nesting import flatten, unflatten
from kerasloop.overrides import attributes_set, is_users
from kerasloop.variables import all_optimizers


def build_for_training(model: keras.Model, batch: Any, eagerly: bool) -> None:
    """Makes the weights, unless only a `train_step` of the user's own can."""
    strategy = _keras.strategy_of(model)
    if model._has_own_step("train_step"):
        if strategy and has_call(model):
            # The step may take batches that `call` does not. Its trace builds then.
            with contextlib.suppress(ValueError, RuntimeError):
                _keras.build_with_loss_and_metrics(model, batch)
        return
    if strategy:
        _keras.build_with_loss_and_metrics(model, batch)
        return
    if eagerly and (not model._has_group() or model._update_step().has_compiled_loss):
        # Outside any trace, so that what a layer's `build` assigns takes effect.
        _keras.build_as_a_call_would(model, keras.utils.unpack_x_y_sample_weight(batch)[0])
    if model._has_group():
        model._update_step().build(batch)
    elif not model.built:
        build_by_calling(model, functools.partial(forward_pass, model), batch)


@contextlib.contextmanager
def building_outside_trace(model: keras.Model) -> Iterator[None]:
    """Lets an optimizer's `build` take effect, though the trace that calls it is thrown away.

    `ScheduleFreeAdamW` copies the weights there.
    """
    with contextlib.ExitStack() as stack:
        for optimizer in [] if _keras.strategy_of(model) else all_optimizers(model):
            stack.enter_context(attributes_set(optimizer, build=_outside_trace(optimizer.build)))
        yield


def _outside_trace(function: Callable[..., Any]) -> Callable[..., Any]:
    def lifted(*args: Any, **kwargs: Any) -> Any:
        with tf.init_scope():
            return function(*args, **kwargs)

    return lifted


@contextlib.contextmanager
def optimizers_idle(model: keras.Model) -> Iterator[None]:
    """Keeps a step from building its optimizers, since a callback may still freeze a layer."""
    with contextlib.ExitStack() as stack:
        for optimizer in all_optimizers(model):
            stack.enter_context(attributes_set(optimizer, apply=lambda *_, **__: None))
        yield


def variables_outside_trace(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Gives new variables their values at once, even in a branch or a loop."""

    def lift(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        is_lazy = callable(arguments.get("initial_value"))
        return (_outside_trace(create) if is_lazy else create)(**arguments)

    is_mirrored = _keras.strategy_of(model) is not None
    return contextlib.nullcontext() if is_mirrored else tf.variable_creator_scope(lift)


@contextlib.contextmanager
def without_effect() -> Iterator[None]:
    """Lets variables be made but not changed. In a trace, the operations are thrown away."""
    graph = contextlib.nullcontext() if tf.executing_eagerly() else _keras.scratch_graph()
    with keras.StatelessScope(), graph:
        yield


def build_by_tracing(model: keras.Model, function: Callable[[Any], Any], batch: Any) -> None:
    """Builds the layers that the function calls, in a trace that is thrown away."""
    leaves: list[Any] = []
    skeleton = flatten(batch, leaves)
    done = False

    def traced(*leaves: Any) -> None:
        nonlocal done
        if not done:  # `tf.function` asks again after it has seen new variables.
            with variables_outside_trace(model):
                function(unflatten(skeleton, iter(leaves)))
        done = True

    specs = map(tf.type_spec_from_value, leaves)
    tf.function(traced, autograph=False).get_concrete_function(*specs)


def build_by_calling(model: keras.Model, function: Callable[[Any], Any], batch: Any) -> None:
    """Builds the layers that the function calls, and changes nothing."""
    # A trace builds as `fit` does; a stateless scope refuses variables made from values. But no
    # trace can follow Python's `if` on a tensor, nor update metrics outside the replicas.
    if _keras.strategy_of(model) is None:
        with (
            contextlib.suppress(Exception),
            warnings.catch_warnings(action="ignore"),
            tf.init_scope(),
        ):
            build_by_tracing(model, function, batch)
            return
    with _keras.scope_of(model), without_effect():
        function(batch)


def forward_pass(model: keras.Model, batch: Any) -> Any:
    return _keras.forward(model, keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)


def has_call(model: keras.Model) -> bool:
    return isinstance(model, keras.Sequential | keras.Function) or is_users(model, "call")


def mark_built(model: keras.Model) -> None:
    """Lets Keras save a model whose step has used its layers, but never through `call`."""
    needs_no_build = _keras.is_default(model.build) or not has_call(model)
    if not model.built and model.weights and needs_no_build:
        model.built = True


def mark_built_if_without_call(model: keras.Model) -> None:
    if not has_call(model) and all(layer.built for layer in _keras.sublayers(model)):
        mark_built(model)


def layer_build_configs(parent: keras.Layer) -> list[dict[str, Any]]:
    """Returns how to build each layer, since calling the model may not reach them all."""
    return [
        {"own": layer.get_build_config(), "layers": layer_build_configs(layer)}
        for layer in _keras.sublayers(parent, recursive=False)
    ]


def build_layers_from_config(parent: keras.Layer, configs: list[dict[str, Any]]) -> None:
    for layer, config in zip(_keras.sublayers(parent, recursive=False), configs, strict=False):
        if config["own"] and not layer.built:
            layer.build_from_config(config["own"])
        build_layers_from_config(layer, config["layers"])
