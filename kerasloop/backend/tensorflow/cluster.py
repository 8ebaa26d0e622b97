"""The workers of a `tf.distribute` strategy."""

import contextlib
import itertools
import pickle
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasloop.backend.cluster import Cluster
from kerasloop.backend.tensorflow import _tf

_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


def make_cluster(model: keras.Model) -> Cluster:
    strategy = _tf.strategy_of(model)
    if strategy is None and tf.distribute.has_strategy():
        raise ValueError("To train under a strategy, make and compile the model in its scope.")
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return _Workers(strategy)
    if strategy is not None and not isinstance(strategy, tf.distribute.MirroredStrategy):
        raise ValueError(
            "`fit_custom` supports `MirroredStrategy` and `MultiWorkerMirroredStrategy`. The "
            f"model was made under `{type(strategy).__name__}`."
        )
    return Cluster(model.distribute_strategy.num_replicas_in_sync)


class _Workers(Cluster):
    """The workers of a `MultiWorkerMirroredStrategy`, whose messages travel as sums."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy.num_replicas_in_sync)
        local = len(strategy.extended.worker_devices)
        ids = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.size = self.replicas // local
        self.rank = int(strategy.experimental_local_results(ids)[0]) // local
        self._strategy = strategy
        signature = [tf.TensorSpec([None], tf.int64)]
        self._sum = tf.function(self._sum_over_workers, signature, autograph=False)

    def all_gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        # Workers already run any operation that a peer sends, so pickle asks for no more trust.
        message = pickle.dumps(value)
        words = np.frombuffer(message + bytes(-len(message) % 8), np.int64)
        lengths = self._placed(np.array([len(words)]), self.rank, self.size)
        edges = [0, *itertools.accumulate(lengths.tolist())]
        everything = self._placed(words, edges[self.rank], edges[-1])
        return [pickle.loads(everything[a:b].tobytes()) for a, b in itertools.pairwise(edges)]

    def barrier(self) -> None:
        # A call can return here before its last message has left the socket. So the last message
        # must be one whose loss does no harm.
        with contextlib.suppress(tf.errors.OpError):
            self.all_gather(None)

    def explain(self, error: BaseException) -> None:
        if self.size == 1 or not isinstance(error, tf.errors.OpError):
            return
        if isinstance(error, _PEER_ERRORS) or "collective" in error.message.lower():
            raise ConnectionError(
                "Training stopped because another worker died or cannot be reached. Start all "
                "workers again; with `checkpoint=`, they go on from the last save."
            ) from error

    def _placed(self, words: np.ndarray, start: int, total: int) -> np.ndarray:
        spread = np.zeros(total, np.int64)
        spread[start : start + len(words)] = words
        with _tf.outside_strategy():
            return self._sum(spread).numpy()

    def _sum_over_workers(self, words: tf.Tensor) -> tf.Tensor:
        local = len(self._strategy.extended.worker_devices)
        parts = self._strategy.experimental_distribute_values_from_function(
            lambda context: words * int(context.replica_id_in_sync_group % local == 0)
        )
        return self._strategy.reduce("SUM", self._strategy.run(tf.identity, (parts,)), axis=None)
