"""The source for the datasets that a `tf.distribute` strategy has distributed."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop.data.block import BatchSpec, Block
from kerasloop.data.parts import parts_structure
from kerasloop.data.streams import BatchRules, StreamSource
from kerasloop.data.structure import Structure
from kerasloop.utils.private import Private, attribute

_without_rows = Private("tensorflow.python.distribute.input_lib:_dummy_tensor_fn")


class DistributedSource(StreamSource):
    """This worker's share of a distributed dataset. A batch has a part for each of its replicas.

    It reads the worker's pipeline directly. TensorFlow's iterator talks to the other workers at
    each batch, so it could be neither read ahead nor replayed.
    """

    is_distributed = reads_in_background = True

    def __init__(self, name: str, data: Any, rules: BatchRules, strategy: Any) -> None:
        if attribute(data, "_strategy") is not strategy:
            raise ValueError(
                f"Cannot use {name}: it was distributed by a strategy, and the model was not made "
                "in the scope of that strategy."
            )
        is_from_function = type(data).__name__.endswith("FromFunction")
        self._pipelines = attribute(data, "_datasets" if is_from_function else "_cloned_datasets")
        # One pipeline serves all local replicas in turn, unless each has its own.
        self._turns = len(strategy.extended.worker_devices) // len(self._pipelines)
        self._last_part: Any = None
        super().__init__(name, data, rules)
        self.may_hold_position = False

    def empty_batch(self) -> Block:
        structure, leaves = self._take_apart([None] * self._turns * len(self._pipelines))
        block = Block.empty(BatchSpec.of(structure, leaves), 0, 1)
        block.append(leaves)
        return block

    def _measure(self) -> tuple[int | None, bool]:
        lengths = [int(pipeline.cardinality()) for pipeline in self._pipelines]
        is_endless = tf.data.INFINITE_CARDINALITY in (self.data.cardinality, *lengths)
        return None if min(lengths) < 0 else math.ceil(max(lengths) / self._turns), is_endless

    def _open(self) -> Iterator[Any]:
        iterators = [one for one in map(iter, self._pipelines) for _ in range(self._turns)]
        return itertools.zip_longest(*iterators)

    def _take_apart(self, batch: Any) -> tuple[Structure, list[Any]]:
        structures, leaves = [], [np.zeros((), np.int64)]
        for part in batch:
            self._last_part = self._last_part if part is None else part
            structure, more = super()._take_apart(self._empty_part() if part is None else part)
            structures.append(structure)
            leaves += more
        return parts_structure(structures), leaves

    def _empty_part(self) -> Any:
        """Takes its other sizes from the last part, since a layer may refuse a size of 0."""

        def empty(spec: tf.TypeSpec, like: Any = None) -> Any:
            if spec.value_type is type(None):
                return None
            return _without_rows(spec if like is None else tf.type_spec_from_value(like))

        last = [] if self._last_part is None else [self._last_part]
        return tf.nest.map_structure(empty, self._pipelines[0].element_spec, *last)
