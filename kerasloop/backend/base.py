"""The functions of a backend, in the form that suits one with nothing particular to do."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasloop import _keras

# Computes scalars, each under a name and a label, and nested tensors that its caller wants back.
Objectives = Callable[[], tuple[dict[tuple[str, Any], Any], Any]]
Scalars = dict[str, Any]  # Of float32.
Context = contextlib.AbstractContextManager[Any]

IS_STATELESS = False  # Whether Keras's steps take the variables' values, and return new ones.
_FOLDED_WORDS = 8191


class Scope(keras.StatelessScope):
    """A scope that starts from the present values, and keeps to itself what is assigned in it.

    Keras's own scope hides the values of one around it, gives a regularizer None for a variable
    that is not mapped, and by default drops what `add_loss` adds.
    """

    def __init__(self, mapping: Iterable[tuple[keras.Variable, Any]] = ()) -> None:
        super().__init__(list(mapping), collect_losses=True)
        self.assigned: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        super().add_update(update)
        self.assigned[id(update[0])] = update[0]

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        return self.inherited_value(variable) if value is None else value

    def inherited_value(self, variable: keras.Variable) -> Any:
        outer = self.original_scope
        if outer is not None and (value := outer.get_current_value(variable)) is not None:
            return value
        with keras.StatelessScope(initialize_variables=False):
            return variable.value

    def assigned_values(self) -> list[Any]:
        return list(map(self.get_current_value, self.assigned.values()))


class GradientScope(Scope):
    """A scope for code that is differentiated, where an assignment acts as it does on TensorFlow.

    No gradient flows into an assigned value. Whatever reads the variable afterwards sends its
    gradient to the variable itself.
    """

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = update[0], keras.ops.stop_gradient(update[1])
        if variable.trainable and keras.backend.is_float_dtype(variable.dtype):
            before = self.get_current_value(variable)
            value = value + (before - keras.ops.stop_gradient(before))
        super().add_update((variable, value))


@dataclasses.dataclass
class Shard:
    """One replica's rows of a batch. The batch's loss is the weighted mean of theirs."""

    data: Any
    replicas: int = 1
    fraction: Any = 1  # Of the batch's rows. A number, or a float64 tensor.
    _: dataclasses.KW_ONLY
    is_copy: bool = False  # The batch could not be split, and every replica has all of it.
    is_empty: bool = False  # It has no rows of the batch, and `data` may be made up.
    loss_scale: float = 1  # By which Keras's losses are multiplied.
    counts: list[Any] = dataclasses.field(default_factory=list)  # By which they were weighed.

    def weigh(self, mean: Any) -> Any:
        """Returns this replica's term of a mean over the batch."""
        return mean if self.replicas == 1 else mean * ops.cast(self.fraction, mean.dtype)

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Returns what the sum over the replicas turns into the batch's logs."""
        return logs


# Inside a step


def call_step(model: keras.Model, step: Callable, *args: Any, **kwargs: Any) -> Any:
    """Runs `step(data)`, with the arguments and the result of Keras's steps on this backend."""
    return step(*args, **kwargs)


def gradients(function: Objectives, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns each scalar's gradients for the variables of its name, and the other result."""
    raise NotImplementedError


def input_gradients(function: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
    """Returns differentiable gradients of a scalar function, by tensors or Keras variables."""
    raise NotImplementedError


def apply(optimizer: keras.Optimizer, gradients: Any, variables: Any) -> None:
    optimizer.apply(gradients, variables)


def when(condition: Any, action: Callable[[], Scalars], otherwise: Scalars) -> Scalars:
    """Runs the action if a boolean tensor is true. Returns its result, or else `otherwise`."""
    return action() if condition else otherwise


def repeat(times: int, action: Callable[[], Scalars], zeros: Scalars) -> Scalars:
    """Runs the action so many times. Returns the mean of its results."""
    results = [action() for _ in range(times)]
    return {key: sum(found[key] / times for found in results) for key in zeros}


def row_count(leaf: Any) -> Any:
    return leaf.shape[0]


def replica_count() -> int:
    """Returns among how many replicas Keras has split the batch of the running step."""
    return 1


def sum_over_replicas(value: Any) -> Any:
    """Waits for the other replicas, and returns the sum of what all give."""
    return value


def meeting_replicas(model: keras.Model) -> Context:
    """Surrounds a loss in which that may be called."""
    return contextlib.nullcontext()


def untraceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function that `torch.compile` must run as it is."""
    return function


def probing() -> Context:
    """Surrounds operations that only measure, and must not sway the choice of an engine."""
    return contextlib.nullcontext()


def squared_norms(tensors: list[Any]) -> list[Any]:
    """Returns a float32 scalar for each. A sparse gradient counts as the dense one would."""
    raise NotImplementedError


def is_tracing() -> bool:
    """Tells whether the running Python code is being recorded, and will not run again."""
    return False


def current_trace() -> Any:
    """Returns a value that differs inside a traced branch, loop or function."""
    return None


def is_eager(model: keras.Model) -> bool:
    """Tells whether an assignment now takes effect at once, on one device."""
    return True


# Variables


def outside_step(model: keras.Model) -> Context:
    """Leaves any trace, for the scope in which the model's variables must be made."""
    return contextlib.nullcontext()


def lifting_variables(model: keras.Model) -> Context:
    """Gives new variables their values at once, even inside `when` or `repeat`."""
    return contextlib.nullcontext()


def build_by_calling(model: keras.Model, function: Callable, batch: Any) -> None:
    """Builds the layers that `function(batch)` calls, and changes nothing."""
    with Scope():
        function(batch)


def copies(variable: Any) -> Sequence[Any]:
    """Returns the variable of each local replica. Metrics and RNN states differ among them."""
    return [variable]


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    """Returns a call that gives the variables their present values again."""
    raise NotImplementedError


def wait_for(variables: Iterable[Any]) -> None:
    """Returns when their values have arrived. Until then, what was assigned stays in memory."""


def is_spread(variable: keras.Variable) -> bool:
    """Tells whether parts of it are only on other workers."""
    return False


def assigning_in_parts(variables: Iterable[Any]) -> Context:
    """Returns a context in which an array goes from the host straight to each device's part."""
    return contextlib.nullcontext()


def host_view(variable: keras.Variable) -> np.ndarray:
    """Returns the value. On a CPU that is no copy, so let go of it before the next step."""
    raise NotImplementedError


def checksum(variable: keras.Variable) -> int:
    """Returns what `array_checksum` would give for the value."""
    raise NotImplementedError


def array_checksum(array: np.ndarray) -> int:
    """Takes as long as reading the array, which is a third of what a CRC of it takes."""
    return crc_of(folded(np.ravel(array).view(np.uint8), lambda part: part.view(np.int32)))


def folded(data: Any, as_words: Callable[[Any], Any]) -> list[Any]:
    """Returns the wrapping sums of the columns of flat data's 32-bit words, and what is left over.

    The width is a prime, so the rows, columns and blocks of a weight do not line up with it.
    """
    end = len(data) - len(data) % (_FOLDED_WORDS * max(1, 4 // data.itemsize))
    words = as_words(data[:end]).reshape(-1, _FOLDED_WORDS)
    return [words.sum(0, dtype=words.dtype), data[end:]]


def crc_of(arrays: list[Any]) -> int:
    return zlib.crc32(b"".join(np.asarray(array).tobytes() for array in arrays))


def generator_variables(model: keras.Model) -> list[Any]:
    """Returns the states of the backend's random generators that the model holds."""
    return []


def extra_variables(model: keras.Model) -> dict[str, Any]:
    """Returns whatever else the model holds and Keras does not save, by checkpoint key."""
    return {}


def replica_states(model: keras.Model) -> dict[str, Any]:
    """Each replica has its own moving means, and Keras saves only the first one's."""
    states = (w for layer in _keras.all_layers(model) for w in _keras.never_trained_weights(layer))
    # A quantized kernel is no state, and every worker would send a copy of it at each save.
    return {f"replica/{n}": w for n, w in enumerate(states) if not w.dtype.endswith("int8")}


def extra_state(model: keras.Model) -> dict[str, Any]:
    """Returns a copy of the model's state that is in no variable, as plain data."""
    return {}


def restore_extra_state(model: keras.Model, state: dict[str, Any]) -> None:
    """Takes that state back."""


# Data


def composite_dtype(value: Any) -> Any:
    """Returns a stand-in for the dtype of a tensor that NumPy cannot hold, and otherwise None."""
    return None


def sparse_tensor(indices: np.ndarray, values: np.ndarray, shape: Any) -> Any:
    """Returns a sparse tensor of these entries, which may come in any order."""
    raise NotImplementedError


def dense_if_needed(value: Any) -> Any:
    """Makes a sparse tensor dense if the operations of Keras take no other."""
    return value


def is_on_device(value: Any) -> bool:
    """Tells a dense tensor on an accelerator, which reaches the step without passing the host."""
    return False


def device_generator() -> Any:
    """Returns the state of the accelerator's global generator as a variable, if there is one."""
    return None


def to_components(value: Any) -> list[Any]:
    """Returns the dense arrays that a leaf is made of."""
    return [value]


def as_plain(leaf: Any) -> Any:
    """Returns a tensor in a form that a message can hold."""
    return leaf


def from_plain(plain: Any) -> Any:
    return plain


def rows_of(leaf: Any, start: int, stop: int) -> Any:
    return leaf[start:stop]


def as_pipeline(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Returns a function of a batch in the form in which `fit` would run it ahead of a step."""
    return function


def random_state() -> Any:
    """Returns a value that changes at each draw from a global generator that cannot be saved."""
    return None
