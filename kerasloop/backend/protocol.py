"""The protocols that each backend implements, and what they hand to the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.backend.cluster import Cluster

if TYPE_CHECKING:
    from kerasloop.checkpoint.schema import RunnerState
    from kerasloop.data.block import Block, BlockSlice
    from kerasloop.data.buffer import Preprocessor
    from kerasloop.data.source import Source
    from kerasloop.mixin_state import MixinState
    from kerasloop.updates.probe import Probe
    from kerasloop.updates.replicas import Shard

# Computes a scalar for each name, and any nested tensors that its caller wants back.
Objectives = Callable[[], tuple[dict[str, Any], Any]]
Scalars = dict[str, Any]  # Of float32.
# A larger variable that the step only reads is likely of a frozen network, which needs no saving.
MOST_READ_ONLY_NUMBERS = 16_384


class Backend(Protocol):
    """The functions of a backend's package."""

    IS_STATELESS: bool  # Whether Keras's steps take the variables' values, and return new ones.
    KEEPS_FLOAT64: bool  # Whether such a batch reaches the layers as it is, in Keras's `fit`.

    # Inside a step

    def call_step(self, model: keras.Model, step: Callable, *args: Any, **kwargs: Any) -> Any:
        """Runs `step(data)`, with the arguments and the result of Keras's steps on this backend."""

    def input_gradients(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
        """Returns differentiable gradients of a scalar function, by tensors or Keras variables."""

    def gradients(self, function: Objectives, variables: Mapping[str, Any]) -> tuple[Any, Any]:
        """Returns by name the gradients of its scalar for its variables, and the other result."""

    def apply(self, optimizer: keras.Optimizer, gradients: Any, variables: Any) -> None:
        """Moves the variables."""

    def when(self, condition: Any, action: Callable[[], Scalars], otherwise: Scalars) -> Scalars:
        """Runs the action if a boolean tensor is true. Returns its result, or else `otherwise`."""

    def repeat(self, times: int, action: Callable[[], Scalars], zeros: Scalars) -> Scalars:
        """Runs the action so many times, and traces it once. Returns the mean of its results."""

    def row_count(self, leaf: Any) -> Any:
        """Returns the length of a tensor's first axis, even if its rank is not known."""

    def replica_count(self) -> int:
        """Returns among how many replicas Keras has split the batch of the running step."""

    def losses_of(self, model: keras.Model, shard: Shard) -> AbstractContextManager[Any]:
        """Makes Keras's losses in this replica add up, by its fraction, to those of one device."""

    # Looking into a step

    def probing(self) -> AbstractContextManager[Any]:
        """Surrounds operations that only measure, and must not sway the choice of an engine."""

    def squared_norms(self, tensors: list[Any]) -> list[Any]:
        """Returns a float32 scalar for each. A sparse gradient counts as the dense one would."""

    def is_tracing(self) -> bool:
        """Tells whether the running Python code is being recorded, and will not run again."""

    def current_trace(self) -> Any:
        """Returns a value that differs inside a traced branch, loop or function."""

    # Making variables

    def is_eager(self, model: keras.Model) -> bool:
        """Tells whether operations now run at once, on one device."""

    def outside_step(self, model: keras.Model) -> AbstractContextManager[Any]:
        """Leaves any trace, for the scope in which the model's variables must be made."""

    def lifting_variables(self, model: keras.Model) -> AbstractContextManager[Any]:
        """Gives new variables their values at once, even inside `when` or `repeat`."""

    def build_by_calling(self, model: keras.Model, function: Callable, batch: Any) -> None:
        """Builds the layers that `function(batch)` calls, and changes nothing."""

    def build_before_fit(self, mixin: MixinState, iterator: Any) -> bool:
        """Builds a model with updates from Keras's iterator. False leaves that to Keras."""

    # Around the step

    def training_mode(self, model: keras.Model) -> AbstractContextManager[Any]:
        """Surrounds the training steps of one epoch."""

    def make_runner(self, mixin: MixinState, method: str, engine: str, source: Source) -> Runner:
        """Returns what runs the model's `"train_step"` or `"test_step"` on one source."""

    def make_cluster(self, model: keras.Model) -> Cluster:
        """Returns the workers that train the model, or refuses its kind of distribution."""

    def make_preprocessor(self, mixin: MixinState, is_checkpointed: bool) -> Preprocessor:
        """Returns what applies the `preprocess_samples` of a KerasHub task."""

    def edit_error(self, error: BaseException, edit: Callable[[str], str]) -> None:
        """Edits the message of an error that lists frames in its text."""

    # State

    def copies(self, variable: Any) -> Sequence[Any]:
        """Returns the variable of each local replica. Metrics and RNN states differ among them."""

    def snapshot(self, variables: Iterable[Any]) -> Callable[[], None]:
        """Returns a call that gives the variables their present values again."""

    def generator_variables(self, model: keras.Model) -> list[Any]:
        """Returns the states of the backend's random generators that the model holds."""

    def extra_variables(self, model: keras.Model) -> dict[str, Any]:
        """Returns whatever else the model holds and Keras does not save, by checkpoint key."""

    def extra_state(self, model: keras.Model) -> dict[str, Any]:
        """Returns a copy of the model's state that is in no variable, as plain data."""

    def restore_extra_state(self, model: keras.Model, state: dict[str, Any]) -> None:
        """Takes that state back."""

    def random_state(self) -> Any:
        """Returns a value that changes at each draw from TensorFlow's seeded global generator."""

    # Batches that NumPy cannot hold

    def is_composite(self, value: Any) -> bool:
        """Tells whether the value is a ragged or sparse tensor."""

    def composite_dtype(self, leaf: Any) -> Any:
        """Returns a hashable description of such a tensor, without its sizes."""

    def sparse_tensor(self, indices: np.ndarray, values: np.ndarray, shape: Any) -> Any:
        """Returns a sparse tensor of these entries, which may come in any order."""

    def extension_spec(self, value: Any) -> Any:
        """Returns a description of one of the backend's containers of tensors, or else None."""

    def to_components(self, value: Any) -> list[Any]:
        """Returns the dense arrays that a value is made of."""

    def from_components(self, spec: Any, components: Sequence[Any]) -> Any:
        """Returns the container of an `extension_spec`."""


class Readings(NamedTuple):
    """What the probe saw of a training step, or in a table with a row a step, of a block."""

    weights: list[str]  # The paths of those that are watched.
    keys: list[str]  # Of the step record.
    values: Any  # The squared norm of each weight before the step, and then a value for each key.


NO_READINGS = Readings([], [], [])


class BlockLogs(NamedTuple):
    """How many steps a job made, and the logs of each."""

    steps: int
    logs: Callable[[int], dict[str, Any]]
    losses: np.ndarray | list[Any]  # What the steps logged as `loss`, if anything.
    readings: Readings

    @classmethod
    def of_one(cls, logs: dict[str, Any], readings: Readings) -> BlockLogs:
        """Takes the results of an eager step."""
        logs, row = _keras.pythonify_logs(logs), list(map(float, readings.values))
        table = readings._replace(values=np.array([row]))
        return cls(1, lambda _: dict(logs), [logs.get("loss")], table)


def flat_logs(logs: Any) -> dict[str, Any]:
    if logs is None:
        return {}
    if not isinstance(logs, Mapping):
        raise TypeError(f"A step must return a dict of logs. It returned a {type(logs).__name__}.")
    flat: dict[str, Any] = {}
    for key, value in sorted(logs.items()):
        flat |= flat_logs(value) if isinstance(value, Mapping) else {key: value}
    return flat


class Job(NamedTuple):
    """Steps that are ready to run.

    A job with a `launch` stays on the caller's thread: `launch` queues the steps on the device,
    and `run` waits for their logs. Any other job may run on any thread.
    """

    run: Callable[[], BlockLogs]  # It may make fewer than `steps`.
    steps: int
    log_names: list[str]  # Empty if only running can tell.
    explain: Callable[[Exception], None] | None = None  # May raise a clearer error.
    launch: Callable[[], None] | None = None
    failed_step: Callable[[], int] = lambda: 0  # After an error, its index among the steps.
    wait: Callable[[], Any] = lambda: None  # Until the launched steps are made. For any thread.
    compiles: bool = False  # It is the first to run a new trace.


class Effects(NamedTuple):
    """The state outside the model that a step uses, as far as a checkpoint must know."""

    stateful_random: str | None  # An operation that no checkpoint can rewind.
    changed: list[Any]  # Variables, in an order that is the same in every process.
    read_only: list[Any]
    unsaved: list[str]  # The names of the variables that are in neither list.


class Runner(Protocol):
    """What runs the model's step on the blocks of one source, on some engine.

    Between blocks, the Keras variables hold the current values.
    """

    step_seconds: float  # As last measured. 0 before the first step.
    watches_effects: bool  # Set before the first step, if a checkpoint will ask for them.
    probe: Probe | None  # Set before the first step, for training.

    @property
    def engine(self) -> str | None:
        """The engine's name, once it is chosen."""

    @property
    def runs_python(self) -> bool:
        """Whether the step's Python code runs for each batch, and not only in a trace."""

    def needs_batch(self) -> bool:
        """Tells whether `build` needs one."""

    def build(self, block: Block | None) -> None:
        """Makes the variables that `fit` makes before its callbacks begin, and changes nothing."""

    def dry_run(self, block: Block) -> None:
        """Makes all that the first step would make: optimizer state, metrics, seeds."""

    def prepare(self, batches: BlockSlice, halts_on_nan: bool) -> Job:
        """Traces and compiles whatever is missing, and moves nothing."""

    def stage(self, block: Block) -> None:
        """Starts to copy the next block to the device, while a job runs."""

    def effects(self, known: list[Any]) -> Effects:
        """Returns those of the step on the first batch, without the `known` variables."""

    def state(self) -> RunnerState:
        """Returns what makes a resume run the step alike."""

    def restore(self, state: RunnerState) -> None:
        """Takes that state back."""
