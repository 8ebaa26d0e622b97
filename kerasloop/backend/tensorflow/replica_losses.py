"""Keras's loss objects inside a replica.

Keras divides a mean by the number of replicas, which is right only if all count as many values. It
leaves a sum or a single number as it is. Here each becomes the replica's estimate of the batch's
loss, so that the estimates add up to that loss when each is weighed by its fraction of the rows.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from kerasloop import _keras
from kerasloop.updates.replicas import Shard
from kerasloop.utils.checks import warn
from kerasloop.utils.private import attribute
from kerasloop.utils.wrapping import wrapped

# Replicas take turns, each on a thread of its own. By thread, its shard and its trace.
_running: dict[int, tuple[Shard, tf.Graph]] = {}
_patches = contextlib.ExitStack()  # In place while any replica runs.


@contextlib.contextmanager
def losses_of(model: keras.Model, shard: Shard) -> Iterator[None]:
    _warn_of_differences(model)
    meeting = functools.partial(_keeping_added_losses, model)
    if not _running:
        module = _keras.losses_module.target
        for name, stand_in in _STAND_INS.items():
            attribute(module, name)
            _patches.enter_context(wrapped([module], name, functools.partial(_dispatch, stand_in)))
    _running[threading.get_ident()] = shard, tf.compat.v1.get_default_graph()
    try:
        with wrapped([tf.distribute.get_replica_context()], "merge_call", meeting):
            yield
    finally:
        del _running[threading.get_ident()]
        if not _running:
            _patches.close()


def _keeping_added_losses(model: keras.Model, merge_call: Any, *args: Any, **kwargs: Any) -> Any:
    """The other replicas run while this one waits for them, and all share the layers' lists."""
    lists = list(map(_keras.added_losses, _keras.all_layers(model)))
    copies = list(map(list, lists))
    result = merge_call(*args, **kwargs)
    for losses, copy in zip(lists, copies, strict=True):
        losses[:] = copy
    return result


def _warn_of_differences(model: keras.Model) -> None:
    """Warns of the built-in losses that depend on how a batch is split, and do not show it."""
    for loss in keras.tree.flatten(_keras.loss_as_given(model)[0]):
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        if isinstance(loss, keras.losses.Circle) or loss is keras.losses.circle:
            warn(
                "The circle loss compares each row only with those of its own replica, so training "
                "differs from that on one device."
            )
    is_regularized = any(layer.activity_regularizer for layer in _keras.all_layers(model))
    if is_regularized and not _keras.AVERAGES_ACTIVITY:
        warn(
            "Before Keras 3.14, an activity regularizer is weaker among replicas than on one "
            "device, by their number. Upgrade Keras."
        )


def _dispatch(stand_in: Callable[..., Any], usual: Any, *args: Any, **kwargs: Any) -> Any:
    if (running := _running.get(threading.get_ident())) is None:
        return usual(*args, **kwargs)
    return stand_in(usual, *running, *args, **kwargs)


def _reduced(
    usual: Callable[..., Any],
    shard: Shard,
    trace: tf.Graph,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    loss = usual(values, sample_weight, mask, reduction, dtype)
    is_single = ops.convert_to_tensor(values).shape.rank == 0
    if is_single and not shard.is_copy:
        warn(
            "A loss gives one number for all its rows, so the batch's loss is the mean of the "
            "replicas'. Unless that number is itself a mean over the rows, training differs from "
            "that on one device. Return a value for each row: for Dice and Tversky, pass `axis`."
        )
    if reduction in (None, "none") or (is_single and sample_weight is None and mask is None):
        return loss * shard.loss_scale
    loss = ops.sum(loss)  # Keras does not reduce an empty vector.
    fraction = ops.cast(shard.fraction, loss.dtype)
    if reduction == "sum":
        return shard.loss_scale * (loss if shard.is_copy else ops.divide_no_nan(loss, fraction))
    divisor = _divisor(sample_weight, mask, reduction, loss.dtype)
    # Replicas cannot meet inside a branch or a loop.
    if divisor is None or tf.compat.v1.get_default_graph() is not trace:
        return loss
    divisor = tf.zeros_like(divisor) if shard.is_empty else tf.stop_gradient(divisor)
    total = tf.distribute.get_replica_context().all_reduce("SUM", divisor)
    return loss * ops.divide_no_nan(divisor, total * fraction)


def _divisor(sample_weight: Any, mask: Any, reduction: str, dtype: Any) -> tf.Tensor | None:
    """Returns what a mean divides by, up to a constant, unless that is the number of rows."""
    if reduction == "mean_with_sample_weight":
        mask = _keras.masked_weights(sample_weight, mask, dtype, reduction)
    return None if mask is None else ops.sum(ops.cast(mask, dtype))


_STAND_INS: dict[str, Callable[..., Any]] = {
    _keras.REDUCE_LOSS: _reduced,
    _keras.SCALE_LOSS: lambda _, shard, __, value: value * shard.loss_scale,
    _keras.UNSCALE_LOSS: lambda _, shard, __, value: value / shard.loss_scale,
}
