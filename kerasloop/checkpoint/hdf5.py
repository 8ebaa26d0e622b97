"""Keras's weights file, without HDF5 meeting the disk.

There it would take locks, write out of order, and crash the process when space runs out.
"""

import io
import mmap
import pathlib
from typing import Any

import h5py
import keras
import numpy as np

from kerasloop.checkpoint.store import LARGE_BYTES
from kerasloop.utils.wrapping import patched

Group = tuple[str, dict[str, str], dict[str, Any]]  # A path, its metadata, and its arrays by key.


class _Image(mmap.mmap):
    """A file in memory. Its pages take none until they are written."""

    size_in_use = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> Any:
        return super().seek(offset + self.size_in_use * (whence == io.SEEK_END))

    def truncate(self, size: int) -> None:
        self.size_in_use = size


def file_pieces(groups: list[Group]) -> list[Any]:
    """Returns the buffers that make up the file. The large arrays are among them, not copied."""
    # Far more room than it needs, also for strings.
    sizes = (a.nbytes * 1024**a.dtype.hasobject for *_, one in groups for a in one.values())
    image = _Image(-1, sum(size + LARGE_BYTES for size in sizes) + (len(groups) + 1) * LARGE_BYTES)
    gaps: dict[int, np.ndarray] = {}
    early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(image, "w") as file:
        for path, metadata, arrays in groups:
            group = file.create_group(f"{path}/vars")
            group.attrs.update(metadata)
            for key, array in arrays.items():
                if array.nbytes < LARGE_BYTES or array.dtype.hasobject:
                    dataset = group.create_dataset(key, data=array)
                else:
                    dataset = group.create_dataset(key, array.shape, array.dtype, dcpl=early)
                    gaps[dataset.id.get_offset()] = array
                if array.dtype.kind == "V":
                    dataset.attrs["dtype"] = array.dtype.name  # By this Keras knows bfloat16.
    pieces, start = list[Any](), 0
    for offset, array in sorted(gaps.items()):
        pieces += [image[start:offset], array]
        start = offset + array.nbytes
    return [*pieces, image[start : image.size_in_use]]


class _Reader(io.BytesIO):
    """The one kind of file object that Keras takes. It chooses the format by the name."""

    def __str__(self) -> str:
        return ".weights.h5"


def load_file(model: keras.Model, path: pathlib.Path, skipped: list[Any]) -> None:
    """Reads one variable at a time. A user may have made the model's own method load a part."""
    reader = _Reader()
    with open(path, "rb") as file, patched(model, built=True):
        vars(reader).update(readinto=file.readinto, seek=file.seek, tell=file.tell)
        keras.saving.load_weights(model, reader, objects_to_skip=skipped)
