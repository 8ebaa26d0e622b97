"""Communication between the workers of one run."""

from collections.abc import Callable
from typing import Any

from kerasloop.data.batch import Block


class Cluster:
    """The processes that train one model. This base class is a single one.

    All workers must make the same calls, in the same order. What they send is plain data, as in a
    checkpoint.
    """

    size = 1
    rank = 0

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas  # On all workers.

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def local_replicas(self) -> range:
        count = self.replicas // self.size
        return range(self.rank * count, (self.rank + 1) * count)

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every worker's value, the chief's first."""
        return self._exchange(self._encoded(value))

    def all_max(self, *values: Any) -> list[Any]:
        """Returns the greatest that any worker has of each value. None counts as 0."""
        votes = self.all_gather([int(value or 0) for value in values])
        return list(map(max, zip(*votes, strict=True)))

    def barrier(self) -> None:
        """Waits until all workers have every message so far. After that, any may exit."""

    def explain(self, error: BaseException) -> None:
        """Raises a clearer error if `error` means that another worker is gone."""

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

    def broadcast_block(self, read: Callable[[], Block | None]) -> Block | None:
        """Gives all workers the batches that only the chief reads."""
        return read()

    def _encoded(self, value: Any) -> Any:
        return value

    def _exchange(self, encoded: Any) -> list[Any]:
        return [encoded]
