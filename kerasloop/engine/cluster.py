"""How the workers of one training tell each other things."""

import contextlib
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop import _keras

_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


class Cluster:
    """All workers must make the same calls, in the same order. A lone worker pays nothing."""

    def __init__(self, strategy: tf.distribute.Strategy | None) -> None:
        self.size, self.rank = 1, 0
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            local = len(strategy.extended.worker_devices)
            ids = strategy.experimental_distribute_values_from_function(
                lambda context: context.replica_id_in_sync_group
            )
            self.size = strategy.num_replicas_in_sync // local
            self.rank = int(strategy.experimental_local_results(ids)[0]) // local
            self._strategy = strategy
            self._sum = tf.function(
                self._sum_over_workers,
                input_signature=[tf.TensorSpec([None], tf.int64)],
                autograph=False,
            )

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def exchange(self, value: Any) -> list[Any]:
        """Returns every worker's value, the chief's first."""
        if self.size == 1:
            return [value]
        # Workers already run any operation that a peer sends, so pickle asks for no more trust.
        message = pickle.dumps(value)
        words = np.frombuffer(message + bytes(-len(message) % 8), np.int64)
        lengths = self._placed(np.array([len(words)]), self.rank, self.size)
        edges = [0, *itertools.accumulate(lengths.tolist())]
        everything = self._placed(words, edges[self.rank], edges[-1])
        return [pickle.loads(everything[a:b].tobytes()) for a, b in itertools.pairwise(edges)]

    def together(self, action: Callable[[], Any]) -> list[Any]:
        """Returns every worker's result of `action`, or raises on all if it fails on one."""
        if self.size == 1:
            return [action()]
        try:
            result = action()
        except Exception as error:
            self.exchange((None, f"{type(error).__name__}: {error}"))
            self.take_leave()
            raise
        results, errors = zip(*self.exchange((result, None)), strict=True)
        for rank, message in enumerate(errors):
            if message is not None:
                self.take_leave()
                raise RuntimeError(f"Worker {rank} failed with {message}")
        return list(results)

    def on_chief(self, action: Callable[[], Any]) -> Any:
        """Gives all workers the result of what only the chief does."""
        return self.together(action if self.is_chief else lambda: None)[0]

    def take_leave(self) -> None:
        """Waits until all workers have heard everything so far. After that, any may exit.

        An exchange can return here before its last message has left the socket. So the last one
        must be one whose loss does no harm.
        """
        with contextlib.suppress(tf.errors.OpError):
            self.exchange(None)

    def explain(self, error: BaseException) -> None:
        """Raises a clear error if `error` is how TensorFlow says that a peer is gone."""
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
        with _keras.outside_strategy():
            return self._sum(spread).numpy()

    def _sum_over_workers(self, words: tf.Tensor) -> tf.Tensor:
        local = len(self._strategy.extended.worker_devices)
        parts = self._strategy.experimental_distribute_values_from_function(
            lambda context: words * int(context.replica_id_in_sync_group % local == 0)
        )
        return self._strategy.reduce("SUM", self._strategy.run(tf.identity, (parts,)), axis=None)
