"""The workers of a `tf.distribute` strategy."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasloop.backend.cluster import Cluster
from kerasloop.backend.tensorflow import _tf, messages
from kerasloop.data.block import Block
from kerasloop.utils import codec

_STRATEGIES = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy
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
    if strategy is None:
        return Cluster(1)
    if not isinstance(strategy, _STRATEGIES):
        raise ValueError(
            "`fit_custom` supports `MirroredStrategy` and `MultiWorkerMirroredStrategy`. The "
            f"model was made under `{type(strategy).__name__}`."
        )
    if isinstance(strategy, tf.distribute.MirroredStrategy):
        _tf.give_own_collective_group(strategy)
    size = strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)
    return Cluster(strategy.num_replicas_in_sync) if size == 1 else _Workers(strategy, size)


class _Workers(Cluster):
    """The workers of a `MultiWorkerMirroredStrategy`, if there are several."""

    def __init__(self, strategy: tf.distribute.Strategy, size: int) -> None:
        super().__init__(strategy.num_replicas_in_sync)
        ids = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.size = size
        self.rank = int(strategy.experimental_local_results(ids)[0]) * size // self.replicas

    def broadcast_block(self, read: Callable[[], Block | None]) -> Block | None:
        packed = self.broadcast(lambda: (block := read()) and messages.packed(block))
        return packed and messages.unpacked(*packed)

    def barrier(self) -> None:
        # A call can return here before its last message has left the socket. So the last message
        # must be one whose loss does no harm.
        with contextlib.suppress(tf.errors.OpError):
            self.all_gather(None)

    def explain(self, error: BaseException) -> None:
        if not isinstance(error, tf.errors.OpError):
            return
        if isinstance(error, _PEER_ERRORS) or "collective" in error.message.lower():
            raise ConnectionError(
                "Training stopped because another worker died or cannot be reached. Start all "
                "workers again; with `checkpoint=`, they go on from the last save."
            ) from error

    def _encoded(self, value: Any) -> bytes:
        return codec.to_bytes(value)

    def _exchange(self, encoded: bytes) -> list[Any]:
        return list(map(codec.from_bytes, messages.all_gather(encoded, self.rank, self.size)))
