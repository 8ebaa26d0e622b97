"""The compiled loss and metrics, on batches that weigh by a count or label only some outputs."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops, tree

from kerasloop import _keras, backend
from kerasloop.backend.base import Shard
from kerasloop.updates.losses import MAIN, Evaluation, Logs, UpdateLogs, rows_of
from kerasloop.updates.replicas import count_in_batch
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import patched, wrapped_in_thread


class Output:
    """One output's loss on one batch. It stands in for that loss, and for the mean that logs it."""

    def __init__(self, compiled: Any, mean: keras.Metric | None, shard: Shard) -> None:
        self.term: Any = None  # What it adds to the loss.
        self.count: Any = None  # Unless it is a plain mean over the rows.
        self.unlabelled: Any = None  # The prediction, if the batch has no labels for it.
        self._compiled, self._mean, self._shard = compiled, mean, shard

    def __call__(self, y: Any, y_pred: Any, sample_weight: Any) -> Any:
        if y is None:
            self.unlabelled = y_pred
            return 0.0
        counts = []  # A loss function may itself call a loss object.

        def reduce(usual: Callable[..., Any], values: Any, **terms: Any) -> Any:
            if (count := _keras.loss_count(values, **terms)) is not None or len(values.shape):
                counts.append(count)
            return usual(values, **terms)

        with wrapped_in_thread(_keras.losses_module.target, _keras.REDUCE_LOSS, reduce):
            value = self._compiled.loss(y, y_pred, sample_weight)
        if counts and all(count is not None for count in counts):
            self.count = count_in_batch(self._shard, counts[-1])
        weight = self._compiled.loss_weights
        self.term = ops.cast(value, keras.config.floatx()) * (1 if weight is None else weight)
        return value

    def update_state(self, value: Any, sample_weight: Any) -> None:
        if self._mean and self.unlabelled is None:
            self._mean.update_state(value, sample_weight if self.count is None else self.count)


def evaluate(logs: UpdateLogs, names: list[str], shard: Shard, training: bool) -> Evaluation:
    """Calls the model and its compiled loss, which is the objective of the updates `names`."""
    model, (x, y, weights) = logs.model, keras.utils.unpack_x_y_sample_weight(shard.data)
    y_pred, rows = _keras.forward(model, x, training), rows_of(shard.data, None)
    compute = functools.partial(_keras.compiled_loss, model, x, y, y_pred, weights, training)
    if shard.replicas > 1 and backend.replica_count() > 1 and is_overridden(model, "compute_loss"):
        compute = functools.partial(_as_mean_of_replica, compute, shard)
    has_mask = any(_keras.mask_of(one) is not None for one in tree.flatten(y_pred))
    is_plain = not (has_mask or may_be_special(model, y))
    loss, outputs = (compute(), []) if is_plain else _by_output(model, shard, compute)
    terms, counts = _terms(model, loss, outputs, rows)
    logged = {key: (terms.get(key, 0.0), n) for key, n in (counts or {MAIN: rows}).items()}

    def record(found: Any) -> Logs:
        values, y_pred = found
        for key, (value, count) in values.items():
            logs.term_tracker(key).update_state(value, sample_weight=count)
        with contextlib.nullcontext() if is_plain else watching(model, shard, []):
            return model.compute_metrics(x, y, y_pred, sample_weight=weights)

    # The gradient of a loss without a reduction is that of its sum, which needs no weight.
    objective = loss if len(loss.shape) and not shard.is_copy else shard.weigh(loss)
    return Evaluation(
        objectives=dict.fromkeys(names, objective),
        outputs=(logged, y_pred),
        record=record,
        counts=counts,
        terms={key: shard.weigh(term) for key, term in terms.items()} if len(counts) > 1 else None,
        sides=_sides(model, outputs),
    )


def may_be_special(model: keras.Model, y: Any) -> bool:
    """Tells whether labels may be missing, or a loss may count even where no layer has a mask."""

    def may_count(loss: Any) -> bool:
        if isinstance(loss, str | None):
            return keras.saving.get_registered_object(loss) is not None
        is_keras = all(f.__module__.startswith("keras.") for f in (loss, getattr(loss, "fn", loss)))
        ignores = _keras.loss_arguments(loss).get("ignore_class") is not None
        weighs = getattr(loss, "reduction", None) == "mean_with_sample_weight"
        return ignores or weighs or not is_keras

    has_gaps = tree.is_nested(y) and any(one is None for one in tree.flatten(y))
    return has_gaps or isinstance(y, Mapping) or any(map(may_count, tree.flatten(model.loss)))


def suits_keras_step(model: keras.Model, batch: Any, training: bool) -> bool:
    """Tells whether Keras's own step is right for such batches. If in doubt, it calls the loss."""
    has_mask = any(
        getattr(layer, "mask_zero", isinstance(layer, keras.layers.Masking))
        or is_overridden(layer, "compute_mask")
        for layer in _keras.all_layers(model)
    )
    if not (has_mask or may_be_special(model, keras.utils.unpack_x_y_sample_weight(batch)[1])):
        return True
    found = []

    def call(batch: Any) -> None:
        evaluation = evaluate(UpdateLogs(model), [], Shard(batch), training)
        found.append(not evaluation.counts and evaluation.sides is None)

    with contextlib.suppress(Exception):  # The step raises it again.
        backend.build_by_calling(model, call, batch)
    return any(found)


def watching(model: keras.Model, shard: Shard, outputs: list[Output]) -> contextlib.ExitStack:
    """Lets the compiled loss and metrics skip what has no labels, and fills `outputs`."""

    def loss(_: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        def stand_ins(labels: Any, y_pred: Any) -> list[Output]:
            _keras.build_without_labels(compiled, labels, y_pred)
            own = [Output(*pair, shard) for pair in _keras.output_losses(compiled)]
            outputs.extend(own)
            return own

        given = model.loss if isinstance(model.loss, Mapping) else {}
        keys = [key for key in given if given[key] is not None] or _output_keys(model, y_pred)
        view = _keras.loss_with(compiled, stand_ins)
        total = view.call(_filled(y, keys), y_pred, _filled(sample_weight, keys))
        if all(output.term is None for output in outputs):
            raise ValueError("The compiled loss needs labels. The batch has them for no output.")
        return total

    def update(usual: Callable[..., Any], y: Any, y_pred: Any, sample_weight: Any = None) -> None:
        keys = _output_keys(model, y_pred)
        _keras.build_without_labels(metrics, y := _filled(y, keys), y_pred)
        with _keras.labelled_metrics(metrics, y):
            usual(y, y_pred, _filled(sample_weight, keys))

    stack = contextlib.ExitStack()
    if compiled := _keras.loss_object(model):
        stack.enter_context(wrapped_in_thread(compiled, "call", loss))
    if metrics := _keras.compiled_metrics(model):
        stack.enter_context(wrapped_in_thread(metrics, "update_state", update))
    return stack


def unlabelled_keys(model: keras.Model) -> set[str]:
    """Returns the logs of the outputs that have had no label since the metrics were reset."""

    def is_unfed(metric: keras.Metric) -> bool:
        return not any(variable.numpy().any() for variable in metric.variables)

    means = getattr(_keras.loss_object(model), "metrics", [])
    keys = {mean.name for mean in means if is_unfed(mean)}
    if keys and (metrics := [m for _, some in _keras.compiled_metric_groups(model) for m in some]):
        named = zip(_keras.compiled_metrics(model).result(), metrics, strict=False)
        keys |= {key for key, metric in named if is_unfed(metric)}
    return keys


@backend.untraceable
def _by_output(model: keras.Model, shard: Shard, compute: Callable[[], Any]) -> tuple[Any, Any]:
    with watching(model, shard, outputs := list[Output]()):
        return compute(), outputs


def _as_mean_of_replica(compute: Callable[[], Any], shard: Shard) -> Any:
    # One that was written for `fit` has divided by the number of replicas, and no trace shows that.
    warn(
        "Among replicas, your `compute_loss` follows the rule of `fit`: Keras's loss objects and "
        "`super().compute_loss` are right, but any other term must be divided by the number of "
        "replicas. A loss given as `kerasloop.Update(loss=...)` needs no such care."
    )
    with patched(shard, loss_scale=1 / shard.replicas):
        return compute() * shard.replicas


def _terms(model: keras.Model, loss: Any, outputs: list[Output], rows: Any) -> tuple[Logs, Logs]:
    """Splits the loss into terms, each with its count. A loss without any count stays whole."""
    if all(output.count is None for output in outputs):
        return {MAIN: loss}, {}
    rows = ops.cast(rows, "float32")
    if is_overridden(model, "compute_loss"):  # What it does with the outputs' losses is unknown.
        labelled = (output for output in outputs if output.term is not None)
        return {MAIN: loss}, {MAIN: sum(rows if o.count is None else o.count for o in labelled)}
    keys = [MAIN] if len(outputs) == 1 else map(str, range(len(outputs)))
    counted = {key: one for key, one in zip(keys, outputs, strict=True) if one.count is not None}
    terms = {key: output.term for key, output in counted.items()}
    counts = {MAIN: rows} | {key: output.count for key, output in counted.items()}
    plain = [one.term for one in outputs if one.term is not None and one.count is None]
    if plain := plain + [ops.cast(ops.sum(one), keras.config.floatx()) for one in model.losses]:
        key = "added" if MAIN in terms else MAIN
        terms[key], counts[key] = sum(plain), rows
    return terms, counts


def _sides(model: keras.Model, outputs: list[Output]) -> list[Any] | None:
    """Returns those of an `Evaluation`."""
    unlabelled = tree.flatten([one.unlabelled for one in outputs if one.term is None])
    if not (unlabelled and (model.losses or is_overridden(model, "compute_loss"))):
        return [] if unlabelled else None
    labelled = [output.term for output in outputs if output.term is not None]
    return [sum(ops.sum(ops.cast(x, "float32")) for x in side) for side in (labelled, unlabelled)]


def _output_keys(model: keras.Model, y_pred: Any) -> list[str]:
    return list(y_pred if isinstance(y_pred, Mapping) else getattr(model, "output_names", ()))


def _filled(y: Any, keys: list[str]) -> Any:
    """Gives a dict None for each key that it lacks. An unknown key stays an error of Keras's."""
    return {**dict.fromkeys(keys), **y} if isinstance(y, Mapping) and y.keys() < set(keys) else y
