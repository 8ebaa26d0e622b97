"""Choosing the source for what the user passed."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from kerasloop.data.grain import GrainSource
from kerasloop.data.huggingface import HuggingFaceSource
from kerasloop.data.leaves import is_array
from kerasloop.data.pydataset import PyDatasetSource
from kerasloop.data.source import Source
from kerasloop.data.streams import Expectations, StreamSource
from kerasloop.data.tfdata import DatasetSource
from kerasloop.data.torchdata import StatefulLoaderSource


def is_stream(data: Any) -> bool:
    if isinstance(data, list | tuple | Mapping | str | bytes) or is_array(data):
        return False
    return hasattr(data, "__iter__") or callable(data)


def open_stream(name: str, data: Any, expectations: Expectations, shuffle: bool = False) -> Source:
    source: Source
    packages = {cls.__module__.partition(".")[0] for cls in type(data).__mro__}
    if isinstance(data, tf.distribute.DistributedDataset):
        raise TypeError(
            f"Received a distributed dataset as {name}. Pass the dataset of global batches "
            "itself: `fit_custom` shares each batch among the replicas."
        )
    if isinstance(data, tf.data.Dataset):
        source = DatasetSource(name, data, expectations)
    elif isinstance(data, keras.utils.PyDataset):
        source = PyDatasetSource(name, data, expectations, shuffle)
    elif "grain" in packages:
        source = GrainSource(name, data, expectations)
    elif "datasets" in packages and hasattr(data, "set_epoch") and hasattr(data, "epoch"):
        source = HuggingFaceSource(name, data, expectations)
    elif "torchdata" in packages and hasattr(data, "next_iter_state"):
        source = StatefulLoaderSource(name, data, expectations)
    else:
        source = StreamSource(name, data, expectations)
    if source.length == 0:
        raise ValueError(f"Cannot use {name}: it is empty, with a length of 0.")
    return source
