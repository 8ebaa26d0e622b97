"""The workers that train one model, and the messages between them."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasloop import backend
from kerasloop.backend.base import Context
from kerasloop.data.batch import BatchSpec, Block, bounds
from kerasloop.utils import codec
from kerasloop.utils.nest import flatten, has_record, unflatten

_SHORT_BYTES = 112  # Such a message travels with its length, in one operation.


class Cluster:
    """The processes that train one model. This base class is a single one.

    All workers must make the same calls, in the same order. What they send is plain data, as in a
    checkpoint.
    """

    size, rank = 1, 0
    # Into how many parts the workers divide a batch, and which is this one's. Workers that hold one
    # replica together have the same.
    shares, share = 1, 0
    auto_shards = False  # Whether a distribution's `auto_shard_dataset` applies.

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas  # On all workers.

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def local_replicas(self) -> range:
        count = self.replicas // self.size
        return range(self.rank * count, (self.rank + 1) * count)

    def own_rows(self, rows: int) -> list[list[int]]:
        """Returns the bounds of this worker's parts of a batch, or none if it takes the whole."""
        local = self.local_replicas if rows >= self.replicas else ()
        return [bounds(rows, replica, self.replicas) for replica in local]

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every worker's value, the chief's first."""
        return self._exchange(self._encoded(value))

    def all_max(self, *values: Any) -> list[Any]:
        """Returns the greatest that any worker has of each value. None counts as 0."""
        votes = self.all_gather([int(value or 0) for value in values])
        return list(map(max, zip(*votes, strict=True)))

    def barrier(self) -> None:
        """Waits until all workers have every message so far. After that, any may exit."""

    def explain(self, error: BaseException | None) -> None:
        """Raises a clearer error if `error` means that another worker is gone."""

    def on_chiefs_host(self, variables: list[Any]) -> Context:
        """Returns a context in which the chief can read what the workers hold in parts."""
        return contextlib.nullcontext()

    def gather_results(self, action: Callable[[], Any]) -> list[Any]:
        """Returns every worker's result of `action`, or raises on all if it fails on one."""
        try:
            encoded = self._encoded((action(), None))
        except Exception as error:
            self.all_gather((None, f"{type(error).__name__}: {error}"))
            self.barrier()
            raise
        results, errors = zip(*self._exchange(encoded), strict=True)
        for rank, message in enumerate(errors):
            if message is not None:
                self.barrier()
                raise RuntimeError(f"Worker {rank} failed with {message}")
        return list(results)

    def broadcast(self, action: Callable[[], Any]) -> Any:
        """Gives all workers the result of what only the chief does."""
        return self.gather_results(action if self.is_chief else lambda: None)[0]

    def _encoded(self, value: Any) -> Any:
        return value

    def _exchange(self, encoded: Any) -> list[Any]:
        return [encoded]


class Workers(Cluster):
    """Several processes. A backend supplies two collective operations on arrays of bytes."""

    def __init__(self, replicas: int, size: int, rank: int) -> None:
        super().__init__(replicas)
        self.size, self.rank, self.shares, self.share = size, rank, size, rank
        distribution = keras.distribution.distribution()
        self.auto_shards = getattr(distribution, "auto_shard_dataset", False)

    def barrier(self) -> None:
        # A call can return here before its last message has left the socket. So the last message
        # must be one whose loss does no harm.
        with contextlib.suppress(Exception):
            self.all_gather(None)

    def explain(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and self._is_of_transport(error):
            raise ConnectionError(
                "Training stopped because another worker died or cannot be reached. Start all "
                "workers again; with `checkpoint=`, they go on from the last save."
            ) from error

    def _is_of_transport(self, error: Exception) -> bool:
        """PyTorch and JAX raise plain errors, which name the library."""
        return bool(re.search(r"\b(gloo|nccl)\b", str(error), re.IGNORECASE))

    def _gather(self, data: np.ndarray) -> np.ndarray:
        """Returns a row for each worker, in any order."""
        raise NotImplementedError

    def _broadcast(self, data: np.ndarray, sender: int) -> np.ndarray:
        """Returns the sender's data. That of the others only shows its length."""
        raise NotImplementedError

    def _encoded(self, value: Any) -> bytes:
        return codec.to_bytes(value)

    def _exchange(self, encoded: bytes) -> list[Any]:
        """A long message is broadcast, so that no other is padded."""
        header = np.array([self.rank, len(encoded)], np.int64).tobytes() + encoded[:_SHORT_BYTES]
        messages = {}
        headers = np.asarray(self._gather(_padded(header, _SHORT_BYTES + 16))).view(np.int64)
        for row in sorted(headers, key=lambda row: row[0]):
            (sender, length), data = row[:2].tolist(), row[2:]
            if length > _SHORT_BYTES:
                data = self._broadcast(_padded(encoded * (sender == self.rank), length), sender)
            messages[sender] = codec.from_bytes(data.view(np.uint8)[:length].tobytes())
        return list(messages.values())


def _padded(message: bytes, length: int) -> np.ndarray:
    """Fills whole words, since not every collective operation takes bytes."""
    return np.frombuffer(bytearray(message.ljust(length + -length % 8, b"\0")), np.uint8)


def packed(block: Block) -> tuple[Any, ...]:
    """Returns a block as plain data. Its nesting is a batch with 0 for each leaf."""
    if has_record(block.spec.structure):
        raise TypeError(
            "A worker can send the others only tuples and dicts of arrays, and a batch holds "
            "another class. Use those, or on TensorFlow pass a distributed dataset."
        )
    used = (column[: block.size] for column in block.columns)
    columns = [c if isinstance(c, np.ndarray) else list(map(backend.as_plain, c)) for c in used]
    nesting = unflatten(block.spec.structure, itertools.repeat(0))
    return nesting, columns, block.spec.leaders


def unpacked(nesting: Any, columns: list[Any], leaders: Any) -> Block:
    columns = [c if isinstance(c, np.ndarray) else [*map(backend.from_plain, c)] for c in columns]
    leaves = [c[0, ...] if isinstance(c, np.ndarray) else c[0] for c in columns]
    spec = BatchSpec.of(flatten(nesting, sequence=None, joins_scalars=False)[0], leaves)
    return Block(
        dataclasses.replace(spec, leaders=leaders), columns, max(map(len, columns), default=1)
    )
