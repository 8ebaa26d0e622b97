"""The checkpoint format: all that `state.json` holds. The tests hold every checkpoint to it.

Any change here needs a new `VERSION` in `migration.py`, and a step there. So three keys differ
from the names in the code: "mark" is an iterator state, "stock" is built-in, and "own" is custom.
"""

from typing import Any, TypedDict

import numpy as np

# By "numpy", "python" and, if it is imported, "torch", the states of their global generators.
# On PyTorch with an accelerator, "device" has the state of its generator.
# Those of a source may also have "keras": the state of its own global seed generator, or None.
Generators = dict[str, Any]
# By a variable's role and place, such as "seed/0", its value on each local replica. Among
# PyTorch's workers, "waiting/" holds accumulated gradients, whose mean is that of one process.
Variables = dict[str, list[np.ndarray]]
# By an attribute's name, and the keys of any dicts within it, a value as `codec.to_bytes` gives it.
Attributes = dict[tuple[Any, ...], bytes]
Shapes = tuple[tuple[int | None, ...], ...]  # One for each array of a batch.
# An array's file, as a path from the checkpoint's folder; its offset; its NumPy dtype; its shape.
Place = tuple[Any, ...]
SetName = str | None  # None is the one validation set that was passed as `fit` takes it.


class ModelSignature(TypedDict):
    """What a model must match to take the checkpoint."""

    weights: list[str]  # The dtype and shape of each.
    layers: list[str]  # The class of each one that has weights.
    frozen: list[int]  # Indices in `model.weights`, before any callback ran.
    optimizer_names: list[str]
    optimizers: list[str]  # Their classes.


class OptimizerSignature(TypedDict):
    """What the optimizers must match, once they are built."""

    trained: list[list[int] | None]  # For each, the indices of its weights in `model.weights`.
    variables: list[str]  # The dtype and shape of each.


class DataSignature(TypedDict, total=False):
    """What the training data must match. Each kind of source has some of these."""

    batch_size: int | None
    rows: int
    batches: int | None
    shuffle: bool | str
    shares: int  # Only if each worker has its own, and no strategy has made them.
    members: dict[str, "DataSignature"]  # This and the next are a `Zip`'s.
    until: str


class Settings(TypedDict):
    """What the script asked for, before any callback ran."""

    rates: list[float | None]  # For each optimizer. None stands for a schedule.
    optimizer_options: dict[str, str]
    losses: dict[str, str]
    other_options: dict[str, str]
    layers: list[dict[str, Any]] | None  # The flat config of each. None if they are not known.
    steering: dict[str, str]  # The seed, schedules and such. Only a finished run compares them.
    training_arrays: int | None  # A checksum, if the data is arrays.
    validation_arrays: dict[SetName, int | None]


class ProgressState(TypedDict):
    """How far the run has come."""

    epoch: int  # The open epoch, or the next one.
    epoch_step: int  # 0 between epochs.
    step: int
    validating: bool  # The open epoch has made all its steps.
    stopped: bool  # By a callback.
    epoch_logs: dict[str, Any] | None  # Of the last finished epoch.


class HistoryState(TypedDict):
    """The `History` of the finished epochs."""

    epochs: list[int]
    logs: dict[str, list[Any]]
    epochs_of: dict[str, list[int]]  # Only for the logs that some epochs lack.


class RecordState(TypedDict):
    """The step record, but for its full chunks, which are files beside the checkpoints."""

    keys: list[str]  # A chunk has the rows of those that the record had when it was written.
    names: list[str]  # The keys that name no layer, and then the layers that have weights.
    chunks: list[int]  # The checksum of each.
    rest: np.ndarray  # A row for each key, with the steps after the chunks.


class LastPass(TypedDict):
    """The pass that holds the last batch that was used."""

    number: int
    batches: int  # How many of it were used.
    origin: Generators | None  # Just before the pass before it ended.
    start: Generators | None  # Just before its first batch, unless it is the first pass.


class FeedState(TypedDict):
    """The place in a source just after the last batch that was used, and how to get back there."""

    passes: int  # Those that have ended.
    index: int  # Of the next batch in its pass.
    batches_used: int
    exhausted: bool  # The source has ended for good.
    mark: dict[str, Any] | None  # If the source saves its position: its "state" and "generators".
    fingerprint: int | None  # Of the last batch, if the source is replayed.
    next_fingerprint: int | None  # Of the next one, if it was read ahead of a mark.
    first_fingerprints: list[int] | None  # Of a stream's first batch, and of its first array.
    uses_model: bool  # Then `fingerprint` is of the first array alone.
    rows_vary: bool  # In more than the last batch of a pass.
    first_epoch: int  # The number that a sampler got for the first pass.
    order_seed: int | None  # If kerasloop shuffles the source.
    moves_chunks: bool  # Whether `shuffle="batch"` also changes the order of the batches.
    row: int | None  # Of arrays, the next in their order. A `Zip`'s member may be passes further.
    chunk_rows: int | None  # The batch size by which `shuffle="batch"` has ordered this pass.
    origin: Generators | None  # Just before the first batch.
    pass_origin: Generators | None  # Just before the latest pass to end did so.
    last_pass: LastPass
    cuts: list[tuple[int, int]]  # The passes that were ended early, each with its batches.
    drawn_from: list[str]  # The generators that reading ahead has moved past this place.
    read_seconds: float | None  # Spent in the source by all calls. None if that is not known.
    members: dict[str, "FeedState"]  # Those of a `Zip`.
    leaders: list[str]  # The members with which its pass may end.


class ShapesState(TypedDict):
    """The shapes for which the step was traced."""

    exact: list[Shapes]
    loose: Shapes | None
    short: list[Shapes] | None  # No longer used.


class RunnerState(TypedDict):
    """How the step is run."""

    engine: str | None
    shapes: ShapesState


class InnerLoopState(TypedDict):
    """Training, or one validation set."""

    data: FeedState
    runner: RunnerState
    logs: dict[str, Any]  # Of the last step.
    is_announced: bool  # The callbacks have had the first hook of the next step.


class WorkerState(TypedDict):
    """What differs between workers. The first one's data counts, unless each has a share."""

    variables: Variables  # Those that are no weights.
    training: InnerLoopState
    validation: dict[SetName, InnerLoopState]  # The first is the one that logs plain `val_` keys.
    # All three by a callback's class, its monitor and its number among those alike.
    stock_callbacks: dict[str, dict[str, Any]]  # What Keras's callbacks have learned.
    own_callbacks: dict[str, Any]  # What `state_dict` gave.
    callback_attributes: dict[str, Attributes]  # Without that method, what the run has changed.
    layer_attributes: dict[int, Attributes]  # The same, by index in the model and all its layers.
    generators: Generators
    backend_state: dict[str, Any]  # What else a backend needs: torch's optimizers and gradients.


class ExtraWeights(TypedDict):
    """What `model.weights.h5` lacks."""

    # What `save_own_variables` gave for the layers and optimizers that Keras does not reach.
    # Layers without weights count down from -1.
    skipped: dict[int, dict[str, np.ndarray | Place]]
    altered: dict[int, np.ndarray | Place]  # By index in `model.weights`, those not saved as such.
    shared: dict[int, Place]  # By that index. If there are any, there is no `model.weights.h5`.


class PhaseState(TypedDict):
    """What callbacks may have changed of the script's model."""

    trainable: list[bool]  # For each weight, then each layer that has any. Empty if not known.
    traced: list[bool] | None  # The same when the step was last traced, if that trace still runs.
    compiled: dict[str, Any]  # Keras's configs of the arguments in which a later `compile` differs.


class UpdatesState(TypedDict):
    """The variables that the updates have made. Their values are among each worker's."""

    # The name of each mean. An update's loss also has its term of `loss`: the first update with
    # that loss function, and the first entry with that value.
    logs: dict[str, tuple[str | None, ...] | None]
    # The shape and dtype, by optimizer, term, and the index of a variable or -1 for the count.
    accumulation: dict[tuple[str | int, ...], tuple[list[int] | str, ...]]


class RunState(TypedDict):
    """One checkpoint, but for `model.weights.h5`."""

    backend: str  # As `keras.config.backend()` names it.
    replicas: int  # On all workers.
    accumulation: list[int]  # The steps of each optimizer that has a rate. Empty if not known.
    phase: PhaseState
    updates: UpdatesState | None
    model: ModelSignature
    optimizers: OptimizerSignature
    data: DataSignature
    settings: Settings | None  # None if they are not known.
    progress: ProgressState
    history: HistoryState
    record: RecordState | None
    extra_weights: ExtraWeights
    workers: list[WorkerState]
