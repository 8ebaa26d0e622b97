"""Plain data as JSON and raw bytes, without pickle."""

import collections
import functools
import json
import operator
import pkgutil
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

State = dict[str, Any]  # What a `state_dict` gives.


_PLAIN = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, list, tuple, set, collections.deque}
# By package and class, the types that are stored as a plainer one, and what makes them from it.
_MAKERS = {
    ("builtins", "bytearray"): "builtins:bytearray",
    ("builtins", "frozenset"): "builtins:frozenset",
    ("collections", "Counter"): "collections:Counter",
    ("collections", "OrderedDict"): "collections:OrderedDict",
    ("jaxlib", "ArrayImpl"): "jax.numpy:asarray",
    ("keras", "Variable"): "keras:Variable",
    ("tensorflow", "EagerTensor"): "tensorflow:constant",
    ("tensorflow", "ResourceVariable"): "tensorflow:Variable",
    ("torch", "Tensor"): "torch:as_tensor",
}
_FACTORIES = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)}
_CHUNK_ITEMS = 256


class _Unsavable(TypeError):
    """The error for a value that a checkpoint cannot hold."""


class Encoder:
    """An encoder for one state after another, which does not encode again what they share.

    A long list is stored in chunks. While a chunk holds the very same objects, as the start of a
    history does, its bytes are reused. So an item of such a list must never change in place.
    """

    def __init__(self) -> None:
        self._chunks: dict[tuple[str, int], tuple[list[Any], bytes]] = {}

    def encode(self, value: Any, path: str = "state") -> tuple[bytes, bytes]:
        """Returns the JSON, in which every object is a tag, and the bytes that tags point to."""
        self._data = bytearray()
        text = json.dumps(self._convert(value, path)).encode()
        return text, vars(self).pop("_data")

    def _convert(self, value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return value
        plainer, kind = self._plainer(value, path), _type_tag(value)
        return {"typed": plainer, **kind} if kind else plainer

    def _plainer(self, value: Any, path: str) -> Any:
        convert = self._convert
        if isinstance(value, bytes | bytearray):
            return {"bytes": self._stored(value)}
        if isinstance(value, Mapping):
            return {
                "dict": [[convert(k, path), convert(v, f"{path}[{k!r}]")] for k, v in value.items()]
            }
        if isinstance(value, list):
            return self._list(value, path)
        if isinstance(value, collections.deque):
            return {"deque": convert(list(value), path), "maxlen": value.maxlen}
        if isinstance(value, tuple | set | frozenset):
            return {"tuple" if isinstance(value, tuple) else "set": convert(list(value), path)}
        if not hasattr(value, "__array__"):
            raise _refusal(value, path)
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind == "O":
            return {"objects": convert(array.ravel().tolist(), path), "shape": array.shape}
        tag, dtype = "scalar" if isinstance(value, np.generic) else "array", dtype_name(array.dtype)
        return {tag: self._stored(array.tobytes()), "dtype": dtype, "shape": array.shape}

    def _list(self, items: list[Any], path: str) -> Any:
        starts = range(0, len(items) - _CHUNK_ITEMS, _CHUNK_ITEMS)
        chunks = [self._stored(self._chunk(items, start, path)) for start in starts]
        rest = items[len(chunks) * _CHUNK_ITEMS :]
        rest = [item if type(item) in _PLAIN else self._convert(item, path) for item in rest]
        return {"chunks": chunks, "rest": rest} if chunks else rest

    def _chunk(self, items: list[Any], start: int, path: str) -> bytes:
        items, known = items[start : start + _CHUNK_ITEMS], self._chunks.get((path, start))
        if known is None or not all(map(operator.is_, known[0], items)):
            encoded = zlib.compress(to_bytes(items, path), level=1)
            known = self._chunks[path, start] = items, encoded
        return known[1]

    def _stored(self, data: bytes | bytearray) -> list[int]:
        self._data += data
        return [len(self._data) - len(data), len(self._data)]


def dtype_name(dtype: np.dtype) -> str:
    """Types such as bfloat16 are known by name only."""
    return dtype.str if np.dtype(dtype.str) == dtype else dtype.name


def decode(text: bytes, data: bytes) -> Any:
    def revive(tagged: dict[str, Any]) -> Any:
        tag, content = next(iter(tagged.items()))
        if tag == "dict":
            return dict(content)
        if tag == "typed":
            return _with_type(content, tagged)
        if tag == "chunks":
            chunks = (zlib.decompress(data[start:end]) for start, end in content)
            return [item for chunk in chunks for item in from_bytes(chunk)] + tagged["rest"]
        if tag == "deque":
            return collections.deque(content, tagged["maxlen"])
        if tag in ("tuple", "set"):
            return tuple(content) if tag == "tuple" else set(content)
        if tag == "objects":
            return np.fromiter(content, object).reshape(tagged["shape"])
        chunk = data[slice(*content)]
        if tag == "bytes":
            return bytes(chunk)
        array = np.frombuffer(chunk, tagged["dtype"]).reshape(tagged["shape"]).copy()
        return array[()] if tag == "scalar" else array

    return json.loads(text, object_hook=revive)


def to_bytes(value: Any, path: str = "state") -> bytes:
    """Returns both results of `Encoder.encode` as one. The JSON has no newline."""
    return b"\n".join(Encoder().encode(value, path))


def from_bytes(encoded: bytes) -> Any:
    return decode(*encoded.split(b"\n", 1))


def check_types(value: Any, path: str, allows_variables: bool = True) -> None:
    """Refuses a value of which any part would come back as another type."""
    kind = type(value)
    if kind in _PLAIN or kind is bytes:
        return
    is_numpy = (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.names
    is_known = is_numpy or kind in _CONTAINERS or _type_tag(value)
    if not is_known or (hasattr(value, "assign") and not allows_variables):
        raise _refusal(value, path)
    if isinstance(value, Mapping):
        for key, item in value.items():
            check_types(key, path, allows_variables)
            check_types(item, f"{path}[{key!r}]", allows_variables)
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        for item in value:
            check_types(item, path, allows_variables)
    elif is_numpy and value.dtype.kind == "O":
        check_types(value.ravel().tolist(), path, allows_variables)


def check_early(check: Callable[[], Any]) -> None:
    """Lets only a refusal through, since a `state_dict` may need what a later hook sets."""
    try:
        check()
    except Exception as error:
        if isinstance(error, _Unsavable):
            raise


def is_plain(value: Any) -> bool:
    """Tells whether a copy can stand for the value. That of a variable would be another one."""
    try:
        check_types(value, "value", allows_variables=False)
    except (TypeError, RecursionError):
        return False
    return True


def _type_tag(value: Any) -> dict[str, str] | None:
    """Returns how to get back this value's type, if it is stored as a plainer one."""
    kind = type(value)
    if getattr(value, "is_cpu", True) is False and not hasattr(value, "assign"):
        return {"maker": _MAKERS["torch", "Tensor"], "device": value.device.type}
    if maker := _MAKERS.get((kind.__module__.partition(".")[0], kind.__name__)):
        return {"maker": maker}
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return {"factory": value.default_factory.__name__}
    name = f"{kind.__module__}:{kind.__qualname__}"
    return {"record": name} if isinstance(value, tuple) and _named_tuple(name) is kind else None


def _with_type(value: Any, tag: dict[str, Any]) -> Any:
    if tag.get("maker") in _MAKERS.values():
        made = pkgutil.resolve_name(tag["maker"])(value)
        # Keras's device, since the run may have moved to another kind.
        return made.to(keras.ops.zeros(()).device) if "device" in tag else made
    if "factory" in tag:
        return collections.defaultdict(_FACTORIES[tag["factory"]], value)
    if kind := _named_tuple(tag["record"]):
        return kind(*value)
    raise ValueError(
        f"The checkpoint holds the named tuple {tag['record']}. Define it before the call."
    )


def _named_tuple(name: str) -> Any:
    """Imports nothing, so that opening a checkpoint runs no code of its choice."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), found)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    return found if is_tuple and hasattr(found, "_fields") else None


def _refusal(value: Any, path: str) -> TypeError:
    return _Unsavable(
        f"Cannot save {path}, a {type(value).__name__}, so that it comes back as one. A checkpoint "
        "holds numbers, strings, bytes, arrays, tensors, and lists, tuples, sets and dicts of them."
    )
