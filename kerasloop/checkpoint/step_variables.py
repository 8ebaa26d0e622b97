"""The variables in a checkpoint that are no weights: metrics, seeds, and any outside the model."""

import dataclasses
import re
from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.backend.protocol import Effects, Runner
from kerasloop.checkpoint.schema import Variables
from kerasloop.mixin_state import MixinState
from kerasloop.updates.optimizers import untracked_variables, weights_and_optimizer_state
from kerasloop.updates.variables import GLOBAL_SEED, metric_variables
from kerasloop.utils.checks import listed, warn


@dataclasses.dataclass
class StepVariables:
    """The variables that the training step uses beside the weights, by their keys."""

    _mixin: MixinState
    _runner: Runner

    def all(self) -> list[Any]:
        return list(self._by_key().values())

    def read(self) -> Variables:
        variables = self._by_key().items()
        return {key: list(map(np.asarray, backend().copies(v))) for key, v in variables}

    def lacks_any(self, saved: Variables) -> bool:
        return not saved.keys() <= self._targets().keys()

    def assign(self, saved: Variables) -> None:
        if f"seed/{GLOBAL_SEED}" in saved:
            with backend().outside_step(self._mixin.model):
                _keras.global_seed_generator()
        targets, lost = self._targets(), []
        for key, values in saved.items():
            if key in targets and tuple(targets[key].shape) == values[0].shape:
                for copy, value in zip(backend().copies(targets[key]), values, strict=False):
                    copy.assign(value)
            elif key in targets or key.startswith(("outside/", "read/")):
                lost.append(key)
        if lost:
            warn(
                f"This resume is not exact: the saved variables {listed(lost, most=5)} no longer "
                "fit those that the step uses, which keep the values that the script gave them."
            )

    def warn_of_unsaved(self) -> None:
        effects = self._effects(self._held())
        if effects.stateful_random:
            warn(
                "A resume will not be exact: the step draws from TensorFlow's "
                f"{effects.stateful_random} op, whose state cannot be saved. Use `keras.random` "
                "with a `SeedGenerator`."
            )
        if effects.unsaved:
            is_untraced = (keras.config.backend(), self._runner.engine) == ("tensorflow", "eager")
            or_compile = ", or use a compiled engine" * is_untraced
            warn(
                "The step uses variables that the model does not hold, and that are not saved: "
                f"{listed(effects.unsaved, most=5)}. A resume is exact only if they never change. "
                f"Make them attributes of the model{or_compile}."
            )

    def _held(self) -> dict[str, Any]:
        # A trace shows these among its effects. A watched step does not, if it overflows.
        untracked = untracked_variables(self._mixin.model) if self._runner.runs_python else []
        return self._mixin.step_variables() | {f"optimizer/{i}": v for i, v in enumerate(untracked)}

    def _effects(self, held: dict[str, Any]) -> Effects:
        weights = weights_and_optimizer_state(self._mixin.model)
        return self._runner.effects(known=[*weights, *held.values()])

    def _by_key(self) -> dict[str, Any]:
        held = self._held()
        _, changed, read_only, _ = self._effects(held)
        return (
            {key: v for key, v in held.items() if not key.startswith("metric/")}
            | _metrics_by_name(self._mixin)
            | {f"outside/{index}": variable for index, variable in enumerate(changed)}
            # With their count, so that none gets another's value after an edit.
            | {f"read/{index}/{len(read_only)}": v for index, v in enumerate(read_only)}
        )

    def _targets(self) -> dict[str, Any]:
        """Adds the keys of version 1, which knew the compiled metrics only by their order."""
        ordered = metric_variables(self._mixin.metrics())
        return self._by_key() | {f"ordered-metric/{key}": v for key, v in ordered.items()}


def _metrics_by_name(mixin: MixinState) -> dict[str, keras.Variable]:
    compiled = _keras.compiled_metrics(mixin.model)
    others = [metric for metric in mixin.metrics() if metric is not compiled]
    found: dict[str, keras.Variable] = {}
    for group, metrics in [("model", others), *_keras.compiled_metric_groups(mixin.model)]:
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
