"""The variables that a step uses and that are no weights: metrics, seeds, and any outside."""

import re
import warnings
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.checkpoint.schema import Variables
from kerasloop.checks import listed
from kerasloop.engine.effects import Effects
from kerasloop.variables import (
    GLOBAL_SEED,
    all_optimizers,
    copies,
    metric_variables,
    unsaved_variables,
)

# A larger variable that the step only reads is likely of a frozen network, which needs no saving.
_MOST_READ_ONLY_NUMBERS = 16_384


def read(model: keras.Model, effects: Effects) -> Variables:
    variables = _by_key(model, effects).items()
    return {key: [np.asarray(copy) for copy in copies(variable)] for key, variable in variables}


def lacks_any(model: keras.Model, effects: Effects, saved: Variables) -> bool:
    return not saved.keys() <= _targets(model, effects).keys()


def assign(model: keras.Model, effects: Effects, saved: Variables) -> None:
    if f"seed/{GLOBAL_SEED}" in saved:
        with _keras.scope_of(model):
            _keras.global_seed_generator()
    targets, lost = _targets(model, effects), []
    for key, values in saved.items():
        if key in targets and tuple(targets[key].shape) == values[0].shape:
            for copy, value in zip(copies(targets[key]), values, strict=False):
                copy.assign(value)
        elif key in targets or key.startswith(("outside/", "read/")):
            lost.append(key)
    if lost:
        warnings.warn(
            f"This resume is not exact: the saved variables {listed(lost, most=5)} no longer fit "
            "those that the step uses, which keep the values that the script gave them.",
            stacklevel=2,
        )


def warn_of_unsaved(model: keras.Model, effects: Effects) -> None:
    if effects.stateful_random:
        warnings.warn(
            "A resume will not be exact: the step draws from TensorFlow's "
            f"{effects.stateful_random} op, whose state cannot be saved. Use `keras.random` "
            "with a `SeedGenerator`.",
            stacklevel=2,
        )
    known = _known_handles(model, unsaved_variables(model))
    large = [variable.handle for variable in effects.read_only if not _is_small(variable)]
    if unsaved := [h for h in [*effects.handles.values(), *large] if id(h) not in known]:
        cure = "Make them attributes of the model"
        cure += ", or use a compiled engine" if effects.handles else ""
        warnings.warn(
            "The step uses variables that the model does not hold, and that are not saved: "
            f"{listed(map(_keras.variable_name, unsaved), most=5)}. A resume is exact only if "
            f"they never change. {cure}.",
            stacklevel=2,
        )


def _by_key(model: keras.Model, effects: Effects) -> dict[str, Any]:
    unsaved = unsaved_variables(model)
    known = _known_handles(model, unsaved)
    changed = [v for v in effects.variables if id(v.handle) not in known]
    only_read = [v for v in effects.read_only if id(v.handle) not in known and _is_small(v)]
    return (
        {key: v for key, v in unsaved.items() if not key.startswith("metric/")}
        | _metrics_by_name(model)
        | {f"outside/{index}": variable for index, variable in enumerate(changed)}
        # With their count, so that none gets another's value after an edit.
        | {f"read/{index}/{len(only_read)}": v for index, v in enumerate(only_read)}
    )


def _targets(model: keras.Model, effects: Effects) -> dict[str, Any]:
    """Adds the keys of version 1, which knew the compiled metrics only by their order."""
    ordered = {f"ordered-metric/{key}": v for key, v in metric_variables(model).items()}
    return _by_key(model, effects) | ordered


def _metrics_by_name(model: keras.Model) -> dict[str, keras.Variable]:
    compiled = _keras.compiled_metrics(model)
    own = [m for m in [*model.metrics, *model._update_trackers()] if m is not compiled]
    found: dict[str, keras.Variable] = {}
    for group, metrics in [("model", own), *_keras.compiled_metric_groups(model)]:
        names: list[str] = []
        for metric in sorted(dict.fromkeys(metrics), key=_name_and_number):
            name = _name_and_number(metric)[0]
            key = f"metric/{group}/{name}/{names.count(name)}"
            found |= {f"{key}/{index}": v for index, v in enumerate(metric.variables)}
            names.append(name)
    return found


def _name_and_number(metric: keras.Metric) -> tuple[str, int]:
    """Splits off the number that Keras gives a metric without a name, across the process."""
    match = re.fullmatch(r"(.*)_(\d+)", metric.name)
    if match and match[1].replace("_", "") == type(metric).__name__.lower():
        return match[1], int(match[2])
    return metric.name, 0


def _known_handles(model: keras.Model, unsaved: dict[str, Any]) -> set[int]:
    """Returns the ids of the handles of all the variables that the model leads to."""
    of_optimizers = [v for optimizer in all_optimizers(model) for v in optimizer.variables]
    known = [*model.weights, *of_optimizers, *unsaved.values()]
    return {id(copy.handle) for variable in known for copy in copies(variable)}


def _is_small(variable: Any) -> bool:
    return (variable.shape.num_elements() or 0) <= _MOST_READ_ONLY_NUMBERS
