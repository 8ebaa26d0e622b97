"""How the step sees the replicas among which a batch is split."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import keras

from kerasloop.backend import backend


@dataclasses.dataclass
class Shard:
    """One replica's rows of a batch that Keras has split evenly, or has not split at all."""

    data: Any
    replicas: int = 1

    @property
    def rows(self) -> Any:
        leaves = (leaf for leaf in keras.tree.flatten(self.data) if leaf is not None)
        return backend().row_count(next(leaf for leaf in leaves if leaf.shape != ()))

    @property
    def share(self) -> float:
        return 1 / self.replicas

    def weigh_mean(self, mean: Any) -> Any:
        return mean if self.share == 1 else mean * self.share

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return logs

    def weigh_compiled(self, model: keras.Model, loss: Any, y_pred: Any, weights: Any) -> Any:
        """Returns the objective, and the value and weight for the mean loss."""
        return loss, loss if self.replicas == 1 else loss * self.replicas, self.rows


class Replicas(Protocol):
    """The copies of the model that each take some rows of a batch."""

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        """Calls `function` on each replica's rows of `data`, and adds up the results."""


class SingleReplica:
    """The replica in which the step already runs: the only device, or one under Keras's `fit`."""

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        return function(Shard(data, backend().replica_count()))
