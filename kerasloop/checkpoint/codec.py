"""Plain data as JSON and raw bytes, without pickle."""

import collections
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

_PLAIN = (bool, int, float, str, type(None))


def encode(value: Any) -> tuple[bytes, bytes]:
    """Returns the JSON, in which every object is a tag, and the bytes to which some tags point."""
    parts: list[bytes] = []
    size = 0

    def stored(data: bytes) -> list[int]:
        nonlocal size
        parts.append(data)
        size += len(data)
        return [size - len(data), size]

    def convert(value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, bytes):
            return {"bytes": stored(value)}
        if isinstance(value, Mapping):
            return {
                "dict": [[convert(k, path), convert(v, f"{path}[{k!r}]")] for k, v in value.items()]
            }
        if isinstance(value, list):
            return [item if type(item) in _PLAIN else convert(item, path) for item in value]
        if isinstance(value, collections.deque):
            return {"deque": convert(list(value), path), "maxlen": value.maxlen}
        if isinstance(value, tuple | set):
            return {"tuple" if isinstance(value, tuple) else "set": convert(list(value), path)}
        if not hasattr(value, "__array__"):
            raise TypeError(
                f"Cannot save {path}, a {type(value).__name__}. A checkpoint holds numbers, "
                "strings, bytes, arrays, and lists, tuples, sets and dicts of them."
            )
        array = np.asarray(value)
        if array.dtype.kind == "O":
            return {"objects": convert(array.ravel().tolist(), path), "shape": array.shape}
        # Types such as bfloat16 are known by name only.
        dtype = array.dtype.str if np.dtype(array.dtype.str) == array.dtype else array.dtype.name
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return {tag: stored(array.tobytes()), "dtype": dtype, "shape": array.shape}

    return json.dumps(convert(value, "state")).encode(), b"".join(parts)


def decode(text: bytes, data: bytes) -> Any:
    def revive(tagged: dict[str, Any]) -> Any:
        tag, content = next(iter(tagged.items()))
        if tag == "dict":
            return dict(content)
        if tag == "deque":
            return collections.deque(content, tagged["maxlen"])
        if tag in ("tuple", "set"):
            return tuple(content) if tag == "tuple" else set(content)
        if tag == "objects":
            return np.fromiter(content, object).reshape(tagged["shape"])
        chunk = data[slice(*content)]
        if tag == "bytes":
            return chunk
        array = np.frombuffer(chunk, tagged["dtype"]).reshape(tagged["shape"]).copy()
        return array[()] if tag == "scalar" else array

    return json.loads(text, object_hook=revive)
