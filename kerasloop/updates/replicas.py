"""How the step sees the replicas among which a batch is split."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import keras
from keras import ops

from kerasloop.backend import backend


@dataclasses.dataclass
class Shard:
    """One replica's rows of a batch. The batch's loss is the sum of theirs, each by its `share`."""

    data: Any
    replicas: int = 1
    share: Any = 1  # Of the batch's rows. A number, or a float64 tensor.
    is_copy: bool = False  # The batch could not be split, and every replica has all of it.
    loss_scale: float = 1  # By which Keras's losses are multiplied.

    @property
    def rows(self) -> Any:
        leaves = (leaf for leaf in keras.tree.flatten(self.data) if leaf is not None)
        return backend().row_count(next(leaf for leaf in leaves if leaf.shape != ()))

    def weigh(self, mean: Any) -> Any:
        """Returns this replica's term of a mean over the batch."""
        return mean if self.replicas == 1 else mean * ops.cast(self.share, mean.dtype)

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Returns what `Replicas.sum` turns into the batch's logs."""
        return logs

    def weigh_compiled(self, loss: Any) -> tuple[Any, Any]:
        """Returns the objective, and the loss's weight in the epoch's mean."""
        if self.replicas == 1 or self.is_copy or not len(loss.shape):
            return self.weigh(loss), self.rows
        # The gradient of an unreduced loss is that of its sum, and each entry weighs a batch.
        rows, share = (ops.cast(value, loss.dtype) for value in (self.rows, self.share))
        return loss, ops.divide_no_nan(rows, share)


class Replicas(Protocol):
    """The copies of the model that each take some rows of a batch."""

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        """Calls `function` on each replica's rows of `data`, and adds up the results."""

    def metric_results(self, model: keras.Model) -> dict[str, Any]:
        """Returns what the metrics say of all the rows so far."""


class SingleReplica:
    """The replica in which the step already runs: the only device, or one under Keras's `fit`."""

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        if (count := backend().replica_count()) == 1:
            return function(Shard(data))
        with backend().losses_of(shard := Shard(data, count, 1 / count)):
            return function(shard)

    def metric_results(self, model: keras.Model) -> dict[str, Any]:
        return model.get_metrics_result()
