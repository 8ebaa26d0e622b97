"""The variables and the functions that belong to each update."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.updates.update import FUNCTIONS, Update
from kerasloop.utils.checks import listed
from kerasloop.utils.introspection import is_overridden, overrides_any

DEFAULT = "default"


@dataclasses.dataclass(frozen=True)
class WeightAt:
    """An index in `model.weights`, by which a saved model names a variable."""

    index: int


def method_name(model: keras.Model, given: Any) -> str | None:
    """Returns the name of the model's method, in whichever way an update refers to it."""
    if isinstance(given, str):
        return given
    name = getattr(given, "__name__", "")
    function = given.__func__ if getattr(given, "__self__", None) is model else given
    return name if getattr(type(model), name, None) is function else None


def loss_identity(model: keras.Model, update: Update) -> Any:
    """Returns what is equal for two updates with the same loss. None is the compiled loss."""
    return update.loss and (method_name(model, update.loss) or update.loss)


def function_of(model: keras.Model, name: str, update: Update, field: str) -> Any:
    """Returns any method or function in a field of the update, with the model filled in."""
    subject = f"{'The loss' if field == 'loss' else f'`{field}`'} of the update {name!r}"
    arguments = FUNCTIONS[field]
    if not (given := getattr(update, field)):
        return None
    if method := method_name(model, given):
        function = getattr(model, method, None)
        if not callable(function):
            own = [n for n in dir(type(model)) if n[0] != "_" and is_overridden(model, n)]
            raise ValueError(
                f"{subject} is {method!r}, which is no method of the model. Its own methods: "
                f"{listed(sorted(own, key=lambda n: field not in n))}."
            )
    else:
        is_bound = getattr(given, "__self__", None) is model
        function = given if is_bound else functools.partial(given, model)
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        raise TypeError(
            f"{subject} must take `({', '.join(['model', *arguments])})`, or be a method that "
            f"takes `({', '.join(arguments)})`. Received: {field}={given!r}"
        ) from None
    return function


def owned_variables(
    model: keras.Model, updates: Mapping[str, Update]
) -> dict[str, list[keras.Variable]]:
    """Returns the trainable variables of each update, in the model's order."""
    claims = {
        name: _claim(model, name, name if update.variables is None else update.variables)
        for name, update in updates.items()
        if name != DEFAULT or update.variables is not None
    }
    trainable = model.trainable_weights
    claimed = set().union(*claims.values())
    unclaimed = [variable for variable in trainable if id(variable) not in claimed]
    if DEFAULT in updates and DEFAULT not in claims:
        claims[DEFAULT] = set(map(id, unclaimed))
    elif unclaimed:
        raise ValueError(
            f"No optimizer claims the trainable variables {_paths(unclaimed)}. Freeze them, add "
            f"the key {DEFAULT!r}, or add a key for them. {_on_offer(model)}"
        )
    owned = {name: [v for v in trainable if id(v) in claims[name]] for name in updates}
    for first, second in itertools.combinations(updates, 2):
        shared = [variable for variable in owned[first] if id(variable) in claims[second]]
        if shared and loss_identity(model, updates[first]) == loss_identity(model, updates[second]):
            raise ValueError(
                f"The updates {first!r} and {second!r} have the same loss, and both claim the "
                f"variables {_paths(shared)}. {_on_offer(model)}"
            )
    return owned


def selectors(variables: Any) -> list[Any]:
    if isinstance(variables, list | tuple | set):
        return [selector for item in variables for selector in selectors(item)]
    return [variables]


def _claim(model: keras.Model, name: str, variables: Any) -> set[int]:
    claim: set[int] = set()
    for selector in selectors(variables):
        if isinstance(selector, str):
            claim |= _claim_by_name(model, name, selector)
        elif isinstance(selector, WeightAt):
            claim.add(id(model.weights[selector.index]))
        elif isinstance(selector, keras.Layer | keras.Variable):
            claim |= _weight_ids(selector)
        else:
            raise TypeError(
                f"The `variables` of the update {name!r} must be layers, Keras variables or "
                f"names. Received: {selector!r}"
            )
    if claim - set(map(id, model.weights)):
        raise ValueError(
            f"The update {name!r} claims variables that are not the model's: "
            f"variables={variables!r}. {_on_offer(model)}"
        )
    return claim


def _claim_by_name(model: keras.Model, name: str, selector: str) -> set[int]:
    parts = [part for key, part in _named_parts(model) if key == selector]
    parts = parts or [part for _, part in _properties(model, selector)]
    matches = {frozenset(_weight_ids(part)) for part in parts}
    subject = repr(name) if name == selector else f"{selector!r}, in the update {name!r},"
    if not matches:
        raise ValueError(
            f"The name {subject} matches no layer or attribute with variables. {_on_offer(model)}"
        )
    if len(matches) > 1:
        candidates = [[w.path for w in model.weights if id(w) in match] for match in matches]
        raise ValueError(
            f"The name {subject} is ambiguous: it could mean "
            f"{' or '.join(map(listed, candidates))}. "
            f"Pass the layer itself as `Update(..., variables=layer)`. {_on_offer(model)}"
        )
    return set(matches.pop())


def _named_parts(model: keras.Model) -> list[tuple[str, Any]]:
    layers = _keras.sublayers(model)
    parts = [(layer.name, layer) for layer in layers]
    for layer in [model, *layers]:  # Torch keeps the attributes that are layers apart.
        parts += (vars(layer) | vars(layer).get("_modules", {})).items()
    return [(name, part) for name, part in parts if _weight_ids(part)]


def _properties(model: keras.Model, only: str | None = None) -> list[tuple[str, Any]]:
    """Returns the values with weights of the properties that Keras's own layers do not have."""
    parts = []
    for layer in _keras.all_layers(model):
        for name in [only] if only else dir(type(layer)):
            member = getattr(type(layer), name, None)
            is_property = isinstance(member, property | functools.cached_property)
            if is_property and overrides_any(type(layer).__mro__, name):
                with contextlib.suppress(Exception):  # It may have no value yet.
                    parts.append((name, getattr(layer, name)))
    return [(name, part) for name, part in parts if _weight_ids(part)]


def _weight_ids(part: Any) -> set[int]:
    if isinstance(part, keras.Variable):
        return {id(part)}
    if isinstance(part, keras.Layer):
        return set(map(id, part.weights))
    if isinstance(part, list | tuple | dict):
        return set().union(*map(_weight_ids, part.values() if isinstance(part, dict) else part))
    return set()


def _on_offer(model: keras.Model) -> str:
    parts = [*_properties(model), *_named_parts(model)]
    names = dict.fromkeys(name for name, _ in parts if not name.startswith("_"))
    return f"Names on offer: {listed(names, most=60)}."


def _paths(variables: list[keras.Variable]) -> str:
    return listed(variable.path for variable in variables)
