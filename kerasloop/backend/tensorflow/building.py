"""Making a model's variables before its first step, or outside the trace that asks for them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.backend.tensorflow import _tf
from kerasloop.data.structure import flatten, unflatten
from kerasloop.mixin_state import MixinState
from kerasloop.updates.building import forward_pass, has_call
from kerasloop.updates.group import has_group
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.scopes import Scope


def build(mixin: MixinState, batch: Any, method: str, eagerly: bool) -> None:
    """Makes the weights, unless only a custom step can."""
    model, is_custom = mixin.model, is_overridden(mixin.model, method)
    if _tf.strategy_of(model) and (has_call(model) or not is_custom):
        # A custom step may take batches that `call` does not. Its trace builds then.
        excused = (ValueError, RuntimeError) if is_custom else ()
        with contextlib.suppress(*excused), _strategy_scope(model):
            _keras.symbolic_build(model, data_batch=batch)
        if has_group(model) and not is_custom:
            _build_what_losses_use(mixin, batch)
    elif not is_custom:
        if eagerly and (not has_group(model) or mixin.updates().planner.has_compiled_loss):
            # Outside any trace, so that what a layer's `build` assigns takes effect.
            _keras.build_as_a_call_would(model, keras.utils.unpack_x_y_sample_weight(batch)[0])
        if has_group(model):
            mixin.updates().build(batch)
        elif not model.built:
            build_by_calling(model, functools.partial(forward_pass, model), batch)


def _build_what_losses_use(mixin: MixinState, batch: Any) -> None:
    """A custom loss may be the first to use a metric, whose variables no replica can make."""
    model, planner = mixin.model, mixin.updates().planner
    metrics = filter(None, [*model.metrics, _keras.compiled_metrics(model)])
    may_lack = model.loss or not all(metric.variables for metric in metrics)
    if may_lack and any(planner.identities.values()):
        with contextlib.suppress(Exception):  # It may need a replica. Other errors come again.
            planner.build_layers(batch)


def build_before_fit(mixin: MixinState, iterator: Any) -> bool:
    return False  # The first trace builds.


def build_by_calling(model: keras.Model, function: Callable, batch: Any) -> None:
    # A trace builds as `fit` does; a stateless scope refuses variables made from values. But no
    # trace can follow Python's `if` on a tensor, nor update metrics outside the replicas.
    if _tf.strategy_of(model) is None:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            outside_trace(build_by_tracing, model, function, batch)
            return
    graph = contextlib.nullcontext() if tf.executing_eagerly() else _tf.scratch_graph()
    with _strategy_scope(model), Scope(), graph:
        function(batch)


def build_by_tracing(model: keras.Model, function: Callable[[Any], Any], batch: Any) -> None:
    """Builds the layers that the function calls, in a trace that is thrown away."""
    leaves: list[Any] = []
    structure = flatten(batch, leaves)
    done = False

    def traced(*leaves: Any) -> None:
        nonlocal done
        if not done:  # `tf.function` asks again after it has seen new variables.
            with lifting_variables(model):
                function(unflatten(structure, iter(leaves)))
        done = True

    specs = map(tf.type_spec_from_value, leaves)
    tf.function(traced, autograph=False).get_concrete_function(*specs)


def outside_trace(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with tf.init_scope():
        return function(*args, **kwargs)


@contextlib.contextmanager
def outside_step(model: keras.Model) -> Iterator[None]:
    with tf.init_scope(), _strategy_scope(model):
        yield


def lifting_variables(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    def lift(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        is_lazy = callable(arguments.get("initial_value"))
        return outside_trace(create, **arguments) if is_lazy else create(**arguments)

    return contextlib.nullcontext() if _tf.strategy_of(model) else tf.variable_creator_scope(lift)


def _strategy_scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    if tf.distribute.has_strategy() or model.distribute_strategy is tf.distribute.get_strategy():
        return contextlib.nullcontext()
    return model.distribute_strategy.scope()
