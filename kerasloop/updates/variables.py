"""All that a model holds and a step may change: optimizers, variables and plain numbers."""

import collections
import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from kerasloop import _keras, backend
from kerasloop.utils.introspection import (
    Values,
    assign_plain,
    held_by,
    is_overridden,
    plain_numbers,
    updates_of,
)

Numbers = dict[keras.Layer, Values]

RATE = "learning_rate"
GLOBAL_SEED = "global"


# Building a model that may have no `call`, so that Keras can save and load it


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


# Optimizers


def attribute_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the optimizers that the model or its layers hold, `model.optimizer` among them."""
    return held_by(_keras.all_layers(model), keras.Optimizer)


def all_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns those, and the members of a dict of optimizers, each once."""
    held = attribute_optimizers(model)
    members = [member for group in held for member in getattr(group, "by_name", {}).values()]
    return list(dict.fromkeys(held + members))


def weights_and_optimizer_state(model: keras.Model) -> list[keras.Variable]:
    return [*model.weights, *(v for one in attribute_optimizers(model) for v in one.variables)]


def untracked_variables(model: keras.Model) -> list[keras.Variable]:
    """Returns the variables that optimizers hold and do not list: Nadam's, inside a loss scaler."""
    known = set(map(id, weights_and_optimizer_state(model)))
    inner = map(unwrapped, innermost_optimizers(model))
    held = (value for one in inner for _, value in sorted(vars(one).items()))
    found = {id(value): value for value in held if isinstance(value, keras.Variable)}
    return [variable for key, variable in found.items() if key not in known]


def accumulators(model: keras.Model) -> dict[str, keras.Variable]:
    """Returns the gradients that wait for an update, by their keys in a checkpoint."""
    lists = (_keras.accumulators(optimizer)[1] for optimizer in innermost_optimizers(model))
    return {f"waiting/{n}/{at}": one for n, own in enumerate(lists) for at, one in enumerate(own)}


def is_overwritten(variable: Any) -> bool:
    """In float8 training, some "gradients" are new values for their variables."""
    return getattr(variable, "overwrite_with_gradient", False)


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def has_members(optimizer: keras.Optimizer) -> bool:
    """Tells whether the optimizer holds several: a group, or Keras's `MultiOptimizer`."""
    return hasattr(unwrapped(optimizer), "optimizers")


def members(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers of a group, or the single one, without any loss scaler."""
    optimizer = unwrapped(optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def innermost_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns those that have a rate, each once."""
    return list(dict.fromkeys(one for held in all_optimizers(model) for one in members(held)))


def by_rate_key(optimizer: keras.Optimizer, key: str = RATE) -> dict[str, keras.Optimizer]:
    """Returns the members, each under the key that Keras's callbacks log its rate with."""
    is_group = has_members(optimizer)
    return {key + f"_{one.name}" * is_group: one for one in members(optimizer)}


def learning_rates(optimizer: keras.Optimizer) -> dict[str, float]:
    to_numpy = keras.ops.convert_to_numpy
    return {key: float(to_numpy(one.learning_rate)) for key, one in by_rate_key(optimizer).items()}


def weight_indices(model: keras.Model, optimizer: keras.Optimizer) -> list[int] | None:
    """Returns which weights the optimizer was built for, if they are all the model's."""
    indices = {id(weight): index for index, weight in enumerate(model.weights)}
    found = [indices.get(id(variable), -1) for variable in _keras.trained_variables(optimizer)]
    return found if found and -1 not in found else None


def build_for_indices(model: keras.Model, optimizer: keras.Optimizer, indices: Any) -> None:
    if not optimizer.built:
        weights = model.weights
        with backend.outside_step(model):
            optimizer.build([weights[index] for index in indices])


# The variables that Keras does not save


def metric_variables(metrics: list[keras.Metric]) -> dict[str, keras.Variable]:
    found: dict[str, keras.Variable] = {}
    for metric in metrics:
        for index, variable in enumerate(metric.variables):
            key = f"{metric.name}/{index}"
            while found.setdefault(key, variable) is not variable:  # Names may repeat.
                key += "+"
    return found


def seed_variables(model: keras.Model) -> dict[str, Any]:
    weights = {id(weight) for weight in model.weights}
    seeds = [variable for variable in model.variables if id(variable) not in weights]
    seeds += backend.generator_variables(model)
    found = {str(index): variable for index, variable in enumerate(seeds)}
    # A KerasHub task keeps this layer out of Keras's sight.
    if isinstance(preprocessor := vars(model).get("_preprocessor"), keras.Layer):
        known = {*weights, *map(id, [*seeds, *preprocessor.weights])}
        hidden = (variable for variable in preprocessor.variables if id(variable) not in known)
        found |= {f"preprocessor/{index}": variable for index, variable in enumerate(hidden)}
    if (generator := _keras.existing_global_seed_generator()) is not None:
        found[GLOBAL_SEED] = generator.state
    return found


def recurrent_states(model: keras.Model) -> list[keras.Variable]:
    stateful = (layer for layer in _keras.sublayers(model) if getattr(layer, "stateful", False))
    states = keras.tree.flatten([getattr(layer, "states", None) for layer in stateful])
    return [state for state in states if isinstance(state, keras.Variable)]


def weights_by_layer(model: keras.Model) -> dict[str, list[keras.Variable]]:
    """Looks into inner models, but not into layers. A name that repeats gets its models' names."""
    paths: dict[int, tuple[str, ...]] = {}  # By the id of a layer.
    owners: dict[int, tuple[int, keras.Variable]] = {}  # A shared weight counts once.

    def visit(layer: keras.Layer, path: tuple[str, ...]) -> None:
        is_model = isinstance(layer, keras.Model)
        for weight in _keras.direct_weights(layer) if is_model else layer.weights:
            owners.setdefault(id(weight), (id(layer), weight))
            paths.setdefault(id(layer), path or (layer.name,))
        for inner in _keras.sublayers(layer, recursive=False) if is_model else ():
            visit(inner, (*path, inner.name))

    visit(model, ())
    counts = collections.Counter(path[-1] for path in paths.values())
    names: dict[int, str] = {}
    found: dict[str, list[keras.Variable]] = {}
    for key, path in paths.items():
        name = path[-1] if counts[path[-1]] == 1 else "/".join(path)
        names[key] = f"{name} ({len(found)})" if name in found else name
        found[names[key]] = []
    for key, weight in owners.values():
        found[names[key]].append(weight)
    return found


def step_variables(model: keras.Model, metrics: list[keras.Metric]) -> dict[str, Any]:
    """Returns all of them, by their keys in a checkpoint."""
    groups: dict[str, dict[Any, Any]] = {
        "metric": metric_variables(metrics),
        "seed": seed_variables(model),
        "recurrent": dict(enumerate(recurrent_states(model))),
    }
    found = {f"{kind}/{key}": v for kind, group in groups.items() for key, v in group.items()}
    return found | backend.extra_variables(model)


@contextlib.contextmanager
def preserved(variables: Iterable[Any]) -> Iterator[None]:
    restore = backend.snapshot(variables)
    try:
        yield
    finally:
        restore()


# The Python numbers on a model and its layers, which a trace holds as constants


def has_own_code(model: keras.Model) -> bool:
    """Tells whether an update has a function. Any other step keeps the rules of `fit`."""
    return any(update.loss or update.after or update.when for update in updates_of(model).values())


def numbers_of(model: keras.Model) -> Numbers:
    """Leaves out the layers that are not built, since building sets numbers."""
    layers = [model, *(layer for layer in _keras.sublayers(model) if layer.built)]
    return {layer: plain_numbers(layer) for layer in layers}


def changed_since(before: Numbers) -> list[tuple[keras.Layer, str, Any]]:
    """Returns the attributes that have another value now, each with the earlier one."""
    return [
        (layer, name, old.get((name,), getattr(type(layer), name, None)))
        for layer, old in before.items()
        for new in [plain_numbers(layer)]
        for (name,) in old | new
        if [old.get((name,))] != [new.get((name,))]  # In a list, NaN equals itself.
    ]


def restore_numbers(before: Numbers, keeps_flags: bool) -> None:
    for layer, name, old in changed_since(before):
        if isinstance(old, numbers.Number) and not (keeps_flags and isinstance(old, bool)):
            assign_plain(layer, {(name,): old})


@contextlib.contextmanager
def keeping_numbers(model: keras.Model) -> Iterator[None]:
    """Surrounds calls that are no part of a run. A flag that may mark new weights stays set."""
    before, count = numbers_of(model), len(model.weights)
    try:
        yield
    finally:
        restore_numbers(before, keeps_flags=len(model.weights) > count)


@contextlib.contextmanager
def refusing_changes(model: keras.Model) -> Iterator[None]:
    """Surrounds a trace, in which a change is made once and not at each step."""
    before = numbers_of(model)
    yield
    for layer, name, old in changed_since(before):
        is_ours = layer is model or not type(layer).__module__.startswith("keras.")
        if is_ours and isinstance(old, numbers.Number) and not isinstance(old, bool):
            raise ValueError(
                f"The step changes the plain number `{name}` of {layer.name!r}. A compiled step "
                "would do that only once, when it is traced. Make it a `keras.Variable`, and "
                "change it with `assign`."
            )
