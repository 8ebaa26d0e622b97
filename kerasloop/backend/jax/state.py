"""The state that Keras's steps take and return on JAX, and stateful code run on it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import keras

from kerasloop import _keras
from kerasloop.updates.building import has_call
from kerasloop.updates.optimizers import all_optimizers
from kerasloop.utils.checks import listed
from kerasloop.utils.introspection import held_by
from kerasloop.utils.scopes import Scope
from kerasloop.utils.wrapping import wrapped

Groups = list[list[keras.Variable]]


def state_variables(model: keras.Model, is_training: bool) -> Groups:
    """Returns the variables of a step's `state`: four lists for training, and three otherwise."""
    optimizer = [model.optimizer.variables if model.optimizer else []] if is_training else []
    weights = [model.trainable_variables, model.non_trainable_variables]
    return [*weights, *optimizer, model.metrics_variables]


def flat(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


def assign(variables: Iterable[keras.Variable], values: Iterable[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def copied(arrays: Any) -> Any:
    return jax.device_put(arrays, may_alias=False)


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    """Copies both ways, since a step deletes the arrays that are donated to it."""
    variables = list(variables)
    values = copied([variable.value for variable in variables])
    return lambda: assign(variables, copied(values))


def call_step(model: keras.Model, step: Callable, state: Any, data: Any) -> tuple[Any, Any]:
    """A step that makes variables returns longer lists than it took."""
    is_training = len(state) == 4
    with JaxScope(
        zip(flat(state_variables(model, is_training)), flat(state), strict=True)
    ) as scope:
        logs = step(data)
        logs = jax.tree.map(lambda log: getattr(log, "value", log), logs)
        groups = state_variables(model, is_training)
        state = tuple([variable.value for variable in group] for group in groups)
    refuse_outsiders(model, scope.assigned.values(), flat(groups))
    return logs, state


def refuse_outsiders(model: keras.Model, assigned: Iterable[Any], state: list[Any]) -> None:
    held = set(map(id, state))
    if not (outside := [variable for variable in assigned if id(variable) not in held]):
        return
    # Keras leaves the metrics of an inner model out of the state, and never reads them.
    metrics = held_by(_keras.all_layers(model), keras.Metric)
    held = {id(variable) for metric in metrics for variable in metric.variables}
    if paths := [variable.path for variable in outside if id(variable) not in held]:
        raise ValueError(
            f"The step changes variables that are outside the model's state: {listed(paths, 5)}. "
            "On JAX the change would be lost, and a seed generator would give the same numbers at "
            "every step. Make each of them, or its layer or `SeedGenerator`, an attribute of the "
            "model, and pass optimizers to `compile`."
        )


class JaxScope(Scope):
    """A scope that gives real values to the variables made in it, even within a trace."""

    def __exit__(self, *error: Any) -> None:
        with jax.ensure_compile_time_eval():
            super().__exit__(*error)


class Watch(JaxScope):
    """The scope around a whole step, which learns what the scopes inside it read and assign.

    Keras's `stateless_call` and its like open scopes that inherit nothing. In those, a variable
    that is not mapped would be a constant of the trace, and a change to it would be dropped.
    """

    def __init__(self, mapping: Iterable[tuple[keras.Variable, Any]]) -> None:
        super().__init__(mapping)
        self.unmapped: dict[int, keras.Variable] = {}  # That were read, in order.
        self.assigned_inside: dict[int, keras.Variable] = {}

    def inherited_value(self, variable: keras.Variable) -> Any:
        self.unmapped[id(variable)] = variable
        return super().inherited_value(variable)

    @contextlib.contextmanager
    def over(self, model: keras.Model) -> Iterator[None]:
        """Enters the scope, and meets the inner ones wherever they call into the model."""
        layers = [layer for layer in _keras.sublayers(model) if layer.built]
        with (
            self,
            wrapped(layers + [model] * has_call(model), "call", self._call),
            wrapped([model], "_compute_loss", self._call),
            wrapped([model], "compute_metrics", self._call),
            wrapped(all_optimizers(model), "apply", self._call),
        ):
            yield

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scope = _keras.current_scope()
        if type(scope) is keras.StatelessScope and "add_update" not in vars(scope):
            self._adopt(scope)
        return method(*args, **kwargs)

    def _adopt(self, scope: keras.StatelessScope) -> None:
        read, write = scope.get_current_value, scope.add_update

        def get_current_value(variable: keras.Variable) -> Any:
            value = read(variable)
            return self.get_current_value(variable) if value is None else value

        def add_update(update: tuple[keras.Variable, Any]) -> None:
            self.assigned_inside[id(update[0])] = update[0]
            write(update)

        vars(scope).update(get_current_value=get_current_value, add_update=add_update)
