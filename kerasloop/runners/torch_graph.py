"""The engine "graph" on PyTorch: a step's operations, recorded once and replayed without Keras."""

import collections
import itertools
import re
import weakref
from collections.abc import Callable
from typing import Any

import keras
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from kerasloop import _keras
from kerasloop.runners.torch_holdings import Holdings, Unrecordable
from kerasloop.utils.wrapping import wrapped

Step = Callable[[list[torch.Tensor]], dict[str, Any]]  # From a batch's leaves to the logs.

_aten = torch.ops.aten
_READS = {"__array__", "__dlpack__", "__repr__", "data_ptr", "numpy", "tolist"}  # Without a kernel.
_MOST_RECORDINGS = 8
_MOST_WEIGHTS = 1 << 24  # To undo a step takes a copy of them, and of their moments.
_PATIENCE = 32  # Steps on one form of batch. A recording and its trial take as long as three.


class Recordings:
    """The recordings of one step by the form of its batches, and the state that they rest on."""

    def __init__(self) -> None:
        self.is_refused = self.has_proven = False
        self.proven: dict[Any, Step] = {}
        self.untried: dict[Any, Step] = {}
        self._holdings: Holdings | None = None
        self._seen: collections.Counter[Any] = collections.Counter()
        self._patience = 1

    def drop_if_outdated(self) -> None:
        if self._holdings and self._holdings.have_changed():
            self.proven, self.untried, self._holdings = {}, {}, None
            self._seen.clear()

    def is_due(self, form: Any) -> bool:
        """Counts a step. Only the first recording comes soon, since what varies may go on so."""
        self._seen[form] += 1
        has_room = len(self.proven) + len(self.untried) < _MOST_RECORDINGS
        return has_room and self._seen[form] > self._patience

    def recorder(self, model: keras.Model, variables: list[Any], is_named: bool) -> "Recorder":
        if not is_named and sum(weight.value.numel() for weight in model.weights) > _MOST_WEIGHTS:
            raise Unrecordable("so large a model would gain nothing")
        self._holdings = self._holdings or Holdings(model, variables, allows_own_code=is_named)
        self._patience = _PATIENCE
        return Recorder([variable.value for variable in variables], self._holdings.tensors)

    def prove(self, form: Any, replay: Step) -> None:
        self.proven[form], self.has_proven = replay, True

    def refuse(self) -> None:
        self.is_refused, self.proven, self.untried, self._holdings = True, {}, {}, None


class Recorder(TorchDispatchMode):
    """A writer of one line of Python for each of torch's operations, the backward ones too."""

    def __init__(self, variables: list[torch.Tensor], held: list[torch.Tensor]) -> None:
        """The step may change the `variables`, and read the other tensors that are `held`."""
        super().__init__()
        self._held = {id(tensor): tensor for tensor in held}
        self._read_only = set(_memories(held)) - set(_memories(variables))
        # Memory that holds the same at every step, such as the counter of a recurrent layer.
        self._fixed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._names = WeakIdKeyDictionary()  # Weak, so that activations are freed as usual.
        self._numbers = itertools.count()
        self._grad_mode: bool | None = None
        self._is_seeding = self._has_generator = False

    def record(self, step: Step, leaves: list[torch.Tensor]) -> Step:
        """Makes the step. Returns a function that does the same with any such batch."""
        if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise Unrecordable("its batches hold more than tensors")
        self._lines.append(f"{self._target(leaves)} = leaves")
        self._read_only.update(_memories(leaves))
        seeding = wrapped([_keras.random_module.target], _keras.SEEDED_GENERATOR, self._seeded)
        with seeding, _RefusingReads(), self:
            logs = step(leaves)
        for held in self._held.values():  # A callback may look for the gradients there.
            if held.is_leaf and held.grad is not None and held.grad in self._names:
                self._lines.insert(0, f"{self._constant(held)}.grad = None")
                self._lines.append(f"{self._constant(held)}.grad = {self._text(held.grad)}")
        items = (f"{self._constant(key)}: {self._text(log)}" for key, log in logs.items())
        body = _with_freeing([*self._lines, f"return {{{', '.join(items)}}}"])
        source = "\n    ".join(["def replay(leaves):", *body])
        exec(compile(source, "<the recorded step>", "exec"), self._constants)
        return torch.no_grad()(self._constants.pop("replay"))  # Which puts the mode back.

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_seeding:
            return op(*args, **kwargs)
        is_literal = op is _aten.lift_fresh.default  # A tensor of Python's or NumPy's numbers.
        inputs = [] if is_literal else _memories([*args, *kwargs.values()])
        is_fixed = all(one in self._fixed for one in inputs)
        is_fixed &= torch.Tag.nondeterministic_seeded not in op.tags
        if not is_fixed and _depends_on_values(op, args):
            raise Unrecordable(f"what it does depends on the values in its `{op.__name__}`")
        written = args[0] if "_." in op.__name__ else []  # As in `add_.Tensor`.
        self._check_writable(written)
        if is_literal:
            call = f"{self._constant(args[0].clone())}.clone()"
        else:
            given = [*map(self._text, args), *(f"{k}={self._text(v)}" for k, v in kwargs.items())]
            call = f"{self._constant(op)}({', '.join(given)})"
        result = op(*args, **kwargs)
        note = self._fixed.update if is_fixed else self._fixed.difference_update
        note(_memories([result, written]))
        if op is _aten.detach.default:  # No tensor of a replay takes a gradient.
            self._names[result] = self._text(args[0])
            return result
        if self._grad_mode != torch.is_grad_enabled():  # With it, a kernel may keep more.
            self._grad_mode = torch.is_grad_enabled()
            self._lines.append(f"{self._constant(torch.set_grad_enabled)}({self._grad_mode})")
        self._lines.append(f"{self._target(result)} = {call}")
        return result

    def _seeded(self, make: Callable[[Any], torch.Generator], seed: Any) -> torch.Generator:
        """Keras reads a seed on the host, so the replay calls that function too."""
        self._is_seeding = True
        if isinstance(seed, keras.random.SeedGenerator):
            self._check_writable(seed.state.value)
        self._lines.append(f"generator = {self._constant(make)}({self._constant(seed)})")
        generator = make(seed)
        self._is_seeding, self._has_generator = False, True
        return generator

    def _check_writable(self, tensors: Any) -> None:
        self._text(tensors)
        if not self._read_only.isdisjoint(_memories(tensors)):
            raise Unrecordable("it changes a tensor that is no variable of the model")

    def _text(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, torch.Generator) and self._has_generator:
            self._has_generator = False
            return "generator"
        if not isinstance(value, torch.Tensor):
            return self._constant(value)
        if value not in self._names:
            if id(value) not in self._held:
                raise Unrecordable("it uses a tensor that the model does not hold")
            self._names[value] = self._constant(value.detach())  # It shares the memory.
        return self._names[value]

    def _target(self, result: Any) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._target, result))}]"
        if not isinstance(result, torch.Tensor) or result in self._names:
            return "_"
        self._names[result] = name = f"t{next(self._numbers)}"
        return name

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name


class _RefusingReads(torch.overrides.TorchFunctionMode):
    """A watch on the ways to a tensor's values that the `Recorder` does not see."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", None)) in _READS:
            raise Unrecordable(f"it reads the values of a tensor, with `{name}`")
        return function(*args, **(kwargs or {}))


def form_of(leaves: list[Any]) -> tuple[Any, ...]:
    """Returns what sways a step beside the model and the spec."""
    settings = keras.config.floatx(), keras.config.epsilon(), torch.is_autocast_enabled("cpu")
    strides = (x.stride() for x in leaves if getattr(x, "layout", None) is torch.strided)
    ids = list(map(id, leaves))  # A recording has one name for a tensor that comes twice.
    return *settings, *strides, *map(ids.index, ids)


def _memories(value: Any) -> list[torch.UntypedStorage]:
    if isinstance(value, list | tuple):
        return [memory for item in value for memory in _memories(item)]
    return [value.untyped_storage()] if isinstance(value, torch.Tensor) else []


def _depends_on_values(op: Any, args: Any) -> bool:
    """Tells whether Python gets a value, or a shape that follows from values."""
    if op is _aten.index.Tensor:
        return any(one is not None and one.dtype in (torch.bool, torch.uint8) for one in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _with_freeing(lines: list[str]) -> list[str]:
    """Deletes each tensor after the last line that has it."""
    needed, freeing = set[str](), []
    for line in reversed(lines):
        last = set(re.findall(r"\bt\d+", line)) - needed
        needed |= last
        freeing.append(f"{line}; del {', '.join(last)}" if last else line)
    return freeing[::-1]
