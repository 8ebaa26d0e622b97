"""An accelerator for PyTorch that exists only here. Import this before Keras.

Its tensors hold real numbers in the host's memory. Like a GPU's, they refuse NumPy, do not mix with
the host's tensors, and draw from a generator of their own. `TRAFFIC` counts what passes.
"""

import collections
import contextlib
import os
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

NAME = os.environ["KERAS_TORCH_DEVICE"] = "simulated"
TRAFFIC = collections.Counter()
aten = torch.ops.aten
_generator = torch.Generator()
_memory = weakref.WeakSet()


class DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def synchronize(self, device=None):
        TRAFFIC["waits"] += 1

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, DeviceModule())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device(NAME, 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **layout
        )
        self.numbers = numbers
        if (storage := numbers.untyped_storage()) not in _memory:
            _memory.add(storage)
            TRAFFIC["live bytes"] += storage.nbytes()
            TRAFFIC["peak bytes"] = max(TRAFFIC["peak bytes"], TRAFFIC["live bytes"])
            weakref.finalize(storage, TRAFFIC.subtract, {"live bytes": storage.nbytes()})
        return self

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        return _execute(op, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({self.numbers})"

    def numpy(self, **_):
        raise TypeError("A tensor on a device has no NumPy array. Call `cpu()` first.")

    def tolist(self):
        return self.detach().cpu().tolist()


class Factories(TorchDispatchMode):
    """Catches the operations that name the device, and have no tensor on it."""

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        return _execute(op, args, kwargs or {})


def _execute(op, args, kwargs):
    inputs = []

    def unwrapped(tensor):
        inputs.append(tensor)
        return tensor.numbers if isinstance(tensor, OnDevice) else tensor

    plain, options = _mapped(unwrapped, args), {k: _mapped(unwrapped, v) for k, v in kwargs.items()}
    reads_device = any(isinstance(one, OnDevice) for one in inputs)
    named = kwargs.get("device")
    makes_there = torch.device(named).type == NAME if named else reads_device
    if not (reads_device or makes_there):
        return op(*args, **kwargs)
    _count(op, args, inputs, makes_there)
    if named and makes_there:
        options["device"] = torch.device("cpu")
    draws = torch.Tag.nondeterministic_seeded in op.tags and not options.get("generator")
    with _own_generator() if draws else contextlib.nullcontext():
        result = op(*plain, **options)
    if op._schema.is_mutable and any(one.alias_info for one in op._schema.returns):
        return kwargs.get("out", args[0])
    return _mapped(OnDevice, result) if makes_there else result


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _count(op, args, inputs, makes_there):
    if op in (aten.copy_.default, aten._to_copy.default):
        source = args[op is aten.copy_.default]
        target_is_there = isinstance(args[0], OnDevice) if source is not args[0] else makes_there
        if target_is_there != isinstance(source, OnDevice):
            _transfer("uploads" if target_is_there else "downloads", source)
    elif torch.Tag.data_dependent_output in op.tags:
        _transfer("downloads", torch.empty(()))
    elif strays := [one for one in inputs if one.ndim and not isinstance(one, OnDevice)]:
        if op is not aten.index.Tensor and "_like" not in op.__name__:
            raise RuntimeError(f"{op} got tensors on the host and on the device.")
        for indices in strays if op is aten.index.Tensor else ():
            _transfer("uploads", indices)


def _transfer(kind, tensor):
    """The host waits for each download."""
    TRAFFIC.update({kind: 1, f"bytes of {kind}": tensor.nbytes, "waits": kind == "downloads"})


@contextlib.contextmanager
def _own_generator():
    of_host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


@contextlib.contextmanager
def counting():
    """Yields a counter that is filled at the end. Its peak is of the bytes beyond the present."""
    TRAFFIC["peak bytes"] = TRAFFIC["live bytes"]
    before, found = TRAFFIC.copy(), collections.Counter()
    yield found
    found.update(TRAFFIC - before)


def _by_way_of_the_host(make):
    """These functions fill a tensor before any mode sees it."""

    def made(data, dtype=None, device=None, **options):
        if device is None or torch.device(device).type != NAME:
            return make(data, dtype=dtype, device=device, **options)
        return make(data, dtype=dtype, **options).to(DEVICE)

    return made


def _seeded_generator(seed):
    """Python cannot make a `torch.Generator` for a new device, so Keras gets one of the host."""
    if keras_random.get_device() != "meta":
        return torch.Generator().manual_seed(int(keras_random.draw_seed(seed).sum()) % 2**32)


torch.as_tensor, torch.tensor = map(_by_way_of_the_host, (torch.as_tensor, torch.tensor))
from keras.src.backend.torch import random as keras_random  # noqa: E402

keras_random.torch_seed_generator = _seeded_generator
Factories().__enter__()
