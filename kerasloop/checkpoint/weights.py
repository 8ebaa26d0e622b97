"""The weights and the optimizers' state, on their way to the files and back."""

import contextlib
import functools
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasloop import _keras, backend
from kerasloop.checkpoint import hdf5
from kerasloop.checkpoint.store import ARRAYS, LARGE_BYTES, SHARED, WEIGHTS, Saved, Store
from kerasloop.updates.variables import attribute_optimizers, weights_and_optimizer_state
from kerasloop.utils import codec
from kerasloop.utils.codec import State
from kerasloop.utils.nest import LazyDict
from kerasloop.utils.wrapping import patched

Place = tuple[str, int, str, tuple[int, ...]]  # An array's file, offset, dtype and shape.

# Frozen weights are shared from so many bytes, and from this part of all that is saved.
_LEAST_SHARED_BYTES, _LEAST_SHARED_PART = 4 << 20, 0.1


class HostCopy(NamedTuple):
    """All the variables at one moment. It holds no frozen weight that is in a shared file."""

    groups: list[hdf5.Group]  # Those of Keras's file. There are none if weights are shared.
    arrays: list[np.ndarray]  # The large ones that are in neither.
    state: State  # The small ones that are in neither, and the places of the others.
    trainable: list[np.ndarray]

    def files(self) -> dict[str, list[Any]]:
        files = {WEIGHTS: self.groups and hdf5.file_pieces(self.groups), ARRAYS: self.arrays}
        return {name: pieces for name, pieces in files.items() if pieces}


class Weights:
    """The variables of a model and of its optimizers, as a checkpoint stores them."""

    def __init__(self, model: keras.Model, store: Store) -> None:
        self._model = model
        self._store = store
        self._shared: dict[int, tuple[int, Place]] = {}  # By a weight's id, with its checksum.
        self._copies: dict[int, np.ndarray] = {}  # By that too. New memory is slow, and piles up.

    def copy(self) -> HostCopy:
        model, arrays = self._model, dict[int, np.ndarray]()
        self._store.wait()  # The last copy is about to be overwritten.
        variables = weights_and_optimizer_state(model)
        shared = self._share(variables)
        self._copies = {id(v): self._copied(v) for v in variables if id(v) not in shared}
        copies: dict[int, Any] = self._copies | shared
        with contextlib.ExitStack() as stack:
            for variable in variables[len(model.weights) :]:  # Optimizers would copy them again.
                stand_in = functools.partial(copies.get, id(variable))
                stack.enter_context(patched(variable, numpy=stand_in))
            groups, reached = ([], set()) if shared else _keras.saved_groups(model)
            skipped = {i: _written(x) for i, x in _owners(model).items() if id(x) not in reached}
        stores = [*(store for *_, store in groups), *skipped.values()]
        given = {id(value) for store in stores for value in store.values()}
        copies |= {id(array): array for array in copies.values()}

        def on_host(value: Any) -> Any:
            return copies[id(value)] if id(value) in copies else keras.ops.convert_to_numpy(value)

        def stored(value: Any) -> Any:
            array = on_host(value)
            return _placed(array, ARRAYS, arrays) if _size(array) >= LARGE_BYTES else array

        weights = dict(enumerate(model.weights))
        state = {
            "skipped": {i: {k: stored(v) for k, v in one.items()} for i, one in skipped.items()},
            # A layer with LoRA, for one, saves its kernel with the factors merged in.
            "altered": {i: stored(w) for i, w in weights.items() if id(w) not in given},
            "shared": {i: shared[id(w)] for i, w in weights.items() if id(w) in shared},
        }
        groups = [(*head, {k: on_host(v) for k, v in store.items()}) for *head, store in groups]
        return HostCopy(groups, [*arrays.values()], state, [*map(on_host, model.trainable_weights)])

    def load(self, saved: Saved, with_optimizers: bool) -> None:
        with backend.assigning_in_parts(weights_and_optimizer_state(self._model)):
            self._load(saved, with_optimizers)

    def _load(self, saved: Saved, with_optimizers: bool) -> None:
        model, state = self._model, saved.state["extra_weights"]
        left_out = [] if with_optimizers else attribute_optimizers(model)
        if not state["shared"]:
            hdf5.load_file(model, saved.folder / WEIGHTS, left_out)
        read, weights = functools.partial(_read, saved), model.weights
        for key, owner in _owners(model).items():
            if state["skipped"].get(key) and owner not in left_out:
                owner.load_own_variables(LazyDict(read, state["skipped"][key]))
                backend.wait_for(getattr(owner, "weights", ()))
        for index, value in state["altered"].items():
            weights[index].assign(read(value))
            backend.wait_for([weights[index]])
        self._shared = {}
        for weight, place in ((weights[index], place) for index, place in state["shared"].items()):
            is_spread = backend.is_spread(weight)
            found = backend.array_checksum(read(place)) if is_spread else backend.checksum(weight)
            self._shared[id(weight)] = found, place

    def put_places(self, callbacks: State) -> None:
        """The best weights of `EarlyStopping` hold the frozen ones too."""
        for state in callbacks.values():
            if self._shared and (best := state.get("best_weights")):
                state["best_weights"] = best = list(best)
                for index, weight in enumerate(self._model.weights[: len(best)]):
                    checksum, place = self._shared.get(id(weight), (None, None))
                    if place and checksum == backend.array_checksum(best[index]):
                        best[index] = place

    def _copied(self, variable: keras.Variable) -> np.ndarray:
        view, copy = backend.host_view(variable), self._copies.get(id(variable))
        if copy is None or (copy.shape, copy.dtype) != (view.shape, view.dtype):
            return np.array(view)
        copy[...] = view
        return copy

    def _share(self, variables: list[Any]) -> dict[int, Place]:
        """Writes the large frozen weights that are new or have changed. Returns where all are."""
        frozen = [w for w in self._model.weights if not w.trainable and _size(w) >= LARGE_BYTES]
        least = max(_LEAST_SHARED_BYTES, _LEAST_SHARED_PART * sum(map(_size, variables)))
        frozen = frozen if sum(map(_size, frozen)) >= least else []
        with ThreadPoolExecutor(2) as threads:  # One cannot read as fast as the memory allows.
            checksums = list(threads.map(backend.checksum, frozen))
        before = {key: one for key, one in self._shared.items() if self._store.has(one[1][0])}
        self._shared, name, changed = {}, SHARED.format(secrets.token_hex(8)), dict[int, Any]()
        for weight, checksum in zip(frozen, checksums, strict=True):
            old, place = before.get(id(weight), (None, None))
            place = place if place and old == checksum else _placed(weight, name, changed)
            self._shared[id(weight)] = checksum, place
        places = {key: place for key, (_, place) in self._shared.items()}
        if changed:
            views = map(backend.host_view, changed.values())
            in_use = {place[0] for place in places.values()}
            # New ones may be most of the model, so the run waits and spares the copy.
            is_new = any(id(weight) not in before for weight in changed.values())
            self._store.share(name, views if is_new else list(map(np.array, views)), in_use)
            if is_new:
                self._store.wait()
        return places


def fill_places(callbacks: State, saved: Saved) -> None:
    """Undoes `put_places`."""
    for state in callbacks.values():
        if best := state.get("best_weights"):
            state["best_weights"] = [_read(saved, value) for value in best]


def _owners(model: keras.Model) -> dict[int, Any]:
    """Returns what may save variables. Adding a layer without any renumbers nothing."""
    layers, default = _keras.all_layers(model), keras.Layer.save_own_variables
    usual = [layer for layer in layers if layer.weights] + attribute_optimizers(model)
    others = (x for x in layers if not x.weights and type(x).save_own_variables is not default)
    return dict(enumerate(usual)) | {-number: x for number, x in enumerate(others, 1)}


def _written(owner: Any) -> dict[str, Any]:
    written: dict[str, Any] = {}
    # These would make a copy of their frozen weights, and have nothing else to say.
    is_torch_module = isinstance(owner, keras.layers.TorchModuleWrapper)
    if not (is_torch_module or getattr(owner, "lora_enabled", False)):
        owner.save_own_variables(written)
    return written


def _size(value: Any) -> int:
    """Returns the bytes of an array or a variable of numbers, and 0 for anything else."""
    if isinstance(value, tuple) or value.dtype is np.dtype(object) or str(value.dtype) == "string":
        return 0
    return math.prod(value.shape) * np.dtype(value.dtype).itemsize


def _placed(value: Any, name: str, contents: dict[int, Any]) -> Place:
    """Adds an array or a variable to a file's contents, which are keyed by where they end."""
    offset = next(reversed(contents), 0)
    contents[offset + _size(value)] = value
    return name, offset, codec.dtype_name(np.dtype(value.dtype)), tuple(value.shape)


def _read(saved: Saved, value: np.ndarray | Place) -> np.ndarray:
    if not isinstance(value, tuple):
        return value
    name, offset, dtype, shape = value
    return np.fromfile(saved.folder / name, dtype, math.prod(shape), offset=offset).reshape(shape)
