"""Building a model that may have no `call`, so that Keras can save and load it."""

from typing import Any

import keras

from kerasloop import _keras
from kerasloop.utils.introspection import is_overridden


def forward_pass(model: keras.Model, batch: Any) -> Any:
    return _keras.forward(model, keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)


def has_call(model: keras.Model) -> bool:
    return isinstance(model, keras.Sequential | keras.Function) or is_overridden(model, "call")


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
