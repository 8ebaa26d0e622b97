"""One replica's rows of a batch, and how much they count."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import keras
import tensorflow as tf

from kerasloop import _keras


class Replicas(Protocol):
    def sum(self, function: Callable[["Shard"], Any], data: Any) -> Any:
        """Calls `function` on each replica's rows of `data`, and adds up the results."""


class Here:
    """Runs where the step is: on one device, or inside one replica of Keras's own `fit`."""

    def sum(self, function: Callable[["Shard"], Any], data: Any) -> Any:
        return function(Shard(data))


@dataclasses.dataclass
class Shard:
    data: Any
    share: float | None = None  # Of the batch's rows. None if Keras, or nobody, split the batch.
    is_copy: bool = False  # The batch was too short to split, and every replica has all of it.

    @property
    def rows(self) -> tf.Tensor:
        leaves = (leaf for leaf in keras.tree.flatten(self.data) if leaf is not None)
        first = next(leaf for leaf in leaves if leaf.shape != ())
        return tf.shape(first)[0]

    def weigh_mean(self, mean: tf.Tensor) -> tf.Tensor:
        share = self.share or 1 / tf.distribute.get_strategy().num_replicas_in_sync
        return mean if share == 1 else mean * share

    def weigh_compiled(
        self, model: keras.Model, loss: tf.Tensor, y_pred: Any, sample_weight: Any
    ) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """Returns the objective, and the value and weight for the mean loss.

        Keras has divided the loss by the number of replicas, as if their parts were equal.
        """
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        if replicas == 1:
            return loss, loss, self.rows
        if self.share is None:
            return loss, loss * replicas, self.rows
        reductions = _keras.loss_reductions(model)
        masks = [
            mask for mask in map(_keras.mask_of, keras.tree.flatten(y_pred)) if mask is not None
        ]
        if reductions == {"sum"} and not self.is_copy:
            return loss, loss * replicas, tf.cast(self.rows, loss.dtype) / self.share / replicas
        if reductions == {"sum"}:
            added = sum(map(keras.ops.sum, model.losses)) * (replicas - 1) / replicas
            return (loss + added) / replicas, loss + added, self.rows
        if self.is_copy:
            return loss, loss * replicas, self.rows
        share: Any = self.share
        weighted = "mean_with_sample_weight" in reductions and sample_weight is not None
        if len(keras.tree.flatten(y_pred)) > 1:
            if masks or weighted or "sum" in reductions:
                warnings.warn(
                    "With several outputs, each replica averages masked and weighted losses over "
                    "its own rows, so the result differs a little from that of one device.",
                    stacklevel=2,
                )
        elif masks or weighted:
            share = tf.cast(
                _share_of_weight(masks, sample_weight if weighted else None), loss.dtype
            )
        batch_rows = tf.cast(self.rows, loss.dtype) / self.share
        return loss * replicas * share, loss * replicas, batch_rows * share


def _share_of_weight(masks: list[tf.Tensor], sample_weight: Any) -> tf.Tensor:
    """Returns this replica's part of what the loss divides by: positions or sample weights."""
    weight = tf.cast(masks[0], "float32") if masks else tf.ones(())
    if sample_weight is not None:
        sample_weight = tf.cast(keras.tree.flatten(sample_weight)[0], "float32")
        missing = max(0, weight.shape.rank - sample_weight.shape.rank)
        weight = weight * sample_weight[(..., *[None] * missing)]
    own = tf.reduce_sum(weight)
    total = tf.distribute.get_replica_context().all_reduce("SUM", own)
    return tf.math.divide_no_nan(own, tf.stop_gradient(total))
