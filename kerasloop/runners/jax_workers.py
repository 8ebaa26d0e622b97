"""The workers of `jax.distributed`. XLA runs one step on the devices of all."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from kerasloop import _keras
from kerasloop.backend.jax import is_spread
from kerasloop.data.batch import bounds
from kerasloop.data.cluster import Workers
from kerasloop.runners.jax_step import Placement
from kerasloop.utils.wrapping import patched

# Messages pass through the devices, and each length is compiled. So they go in pieces.
_SMALL_PIECE, _LARGE_PIECE = 1 << 14, 1 << 20


class JaxWorkers(Workers):
    """The processes of a mesh. Those whose devices hold the same rows of a batch have one share."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement.replicas, jax.process_count(), jax.process_index())
        shape, firsts = (placement.replicas,), dict[int, int]()
        sharding: Any = placement.of_batch(shape, is_stacked=False)
        for device, (rows,) in sharding.devices_indices_map(shape).items():
            firsts.setdefault(device.process_index, rows.start or 0)
        starts = sorted(set(firsts.values()))
        self.shares, self.share = len(starts), starts.index(firsts[self.rank])
        _keras.prepare_saves()  # The chief saves alone, and a new variable needs all workers.

    def own_rows(self, rows: int) -> list[list[int]]:
        return [] if rows % self.replicas else [bounds(rows, self.share, self.shares)]

    @contextlib.contextmanager
    def on_chiefs_host(self, variables: list[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for variable in filter(is_spread, variables):
                whole = self._gathered(variable.value)
                if self.is_chief:
                    stack.enter_context(patched(variable, **{_keras.STORAGE: whole}))
            yield

    def _gathered(self, value: jax.Array) -> np.ndarray:
        shards = (shard for shard in value.addressable_shards if shard.replica_id == 0)
        own = [([(one.start, one.stop) for one in s.index], np.array(s.data)) for s in shards]
        whole = np.empty(value.shape, value.dtype)
        for index, part in (pair for pairs in self.all_gather(own) for pair in pairs):
            whole[tuple(slice(*ends) for ends in index)] = part
        return whole

    def _gather(self, data: np.ndarray) -> np.ndarray:
        return multihost_utils.process_allgather(data)

    def _broadcast(self, data: np.ndarray, sender: int) -> np.ndarray:
        size = _SMALL_PIECE if len(data) < 8 * _SMALL_PIECE else _LARGE_PIECE
        pieces = np.pad(data, (0, -len(data) % size)).view(np.int32).reshape(-1, size // 4)
        send = multihost_utils.broadcast_one_to_all
        return np.concatenate([send(piece, is_source=sender == self.rank) for piece in pieces])
