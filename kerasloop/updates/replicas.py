"""How the step sees the replicas among which a batch is split."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import keras
from keras import ops

from kerasloop.backend import backend
from kerasloop.data.block import Leaders


@dataclasses.dataclass
class Shard:
    """One replica's rows of a batch. The batch's loss is the weighted mean of theirs."""

    data: Any
    replicas: int = 1
    fraction: Any = 1  # Of the batch's rows. A number, or a float64 tensor.
    is_copy: bool = False  # The batch could not be split, and every replica has all of it.
    is_empty: bool = False  # It has no rows of the batch, and `data` may be made up.
    loss_scale: float = 1  # By which Keras's losses are multiplied.
    leaders: Leaders | None = None  # Of a `Zip`.

    @property
    def rows(self) -> Any:
        """The weight of these rows in the means of the logs."""
        return _rows(self.data, self.leaders)

    def weigh(self, mean: Any) -> Any:
        """Returns this replica's term of a mean over the batch."""
        return mean if self.replicas == 1 else mean * ops.cast(self.fraction, mean.dtype)

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Returns what `Replicas.sum` turns into the batch's logs."""
        return logs

    def weigh_compiled(self, loss: Any) -> Any:
        """The gradient of a loss without a reduction is that of its sum, which needs no weight."""
        return loss if len(loss.shape) and not self.is_copy else self.weigh(loss)

    def losses(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Surrounds whatever computes the model's losses on these rows."""
        return contextlib.nullcontext() if self.replicas == 1 else backend().losses_of(model, self)


def _rows(data: Any, leaders: Leaders | None) -> Any:
    # A step of the user's may pass on another batch than the one that it got.
    if leaders and isinstance(data, dict) and all(key in data for key, _, _ in leaders.members):
        each = [ops.divide(_rows(data[key], inner), unit) for key, unit, inner in leaders.members]
        return functools.reduce(ops.minimum if leaders.is_shortest else ops.maximum, each)
    leaves = (leaf for leaf in keras.tree.flatten(data) if leaf is not None)
    return backend().row_count(next(leaf for leaf in leaves if leaf.shape != ()))


class Replicas(Protocol):
    """The copies of the model that each take some rows of a batch."""

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        """Calls `function` on each replica's rows of `data`, and adds up the results."""

    def metric_results(self, model: keras.Model) -> dict[str, Any]:
        """Returns what the metrics say of all the rows so far."""


class SingleReplica:
    """The replica in which the step already runs: the only device, or one under Keras's `fit`."""

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        count = backend().replica_count()
        return function(Shard(data, count, 1 / count))

    def metric_results(self, model: keras.Model) -> dict[str, Any]:
        return model.get_metrics_result()
