"""Checkpoints of large models: shared frozen weights, writes in the background, and `restore`."""

import contextlib
import errno
import functools
import gc
import shutil
import threading
import tracemalloc

import keras
import numpy as np
import pytest
import runs
from helpers import (
    AUTO_ENGINE,
    BACKEND,
    EAGER,
    FIT_ENGINE,
    Calls,
    Crash,
    Kill,
    Tape,
    after_step,
    assert_close,
    counting,
    disk_full_at,
    in_new_process,
    only_on,
    raising,
    saves,
    two_layers,
    user_warnings,
    values,
)
from keras import layers, ops
from native import library

from kerasloop import Checkpoint, Update, backend, mix_in
from kerasloop.checkpoint import store

MIB = 1 << 20
WIDTH = 768  # Two kernels of this width are enough to be shared.
X = np.random.default_rng(0).normal(size=(16, WIDTH)).astype("float32")


def adapted(seed=0, width=WIDTH, depth=2, rate=0.05, **options):
    keras.utils.set_random_seed(seed)
    stack = [layers.Dense(width, **options) for _ in range(depth)]
    model = mix_in(keras.Sequential([keras.Input((width,)), *stack]))
    for layer in stack:
        layer.enable_lora(8)
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def train(model, checkpoint, epochs=1, callbacks=(), **options):
    options = {"checkpoint": checkpoint, "callbacks": callbacks, **EAGER, **options}
    history = model.fit_custom(X, X, 8, epochs, **options)
    return values(model.weights + model.optimizer.variables), history.history


def shared_files(folder):
    return sorted(folder.glob("kerasloop-frozen-*"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def kernel_of(model, index=0):
    return model.layers[index].non_trainable_weights[0]


def at_epoch_end(action):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: action(epoch))


# Frozen weights


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_frozen_weights_are_written_once_in_all_calls_of_a_run(tmp_path, dtype):
    model = adapted(depth=4, dtype=dtype)
    train(model, tmp_path, epochs=2)
    (shared,) = shared_files(tmp_path)
    assert shared.stat().st_size == 4 * kernel_of(model).numpy().nbytes
    resumed = train(adapted(seed=1, depth=4, dtype=dtype), tmp_path, epochs=3)
    assert shared_files(tmp_path) == [shared]
    assert [bytes_in(one) < MIB for one in saves(tmp_path)] == [True, True]
    assert_close(resumed, train(adapted(depth=4, dtype=dtype), None, epochs=3), tolerance=0)


def one_bit(array):
    array.view("int32")[400, 3] ^= 1
    return array


CHANGES = [one_bit, np.negative, np.transpose, np.flipud, np.fliplr]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_a_frozen_weight_that_changes_is_written_again_alone(tmp_path, change):
    model = adapted()
    kernel, first = kernel_of(model, 1), np.array(kernel_of(model, 1).numpy())
    changer = at_epoch_end(lambda epoch: epoch == 1 and kernel.assign(change(first.copy()).copy()))
    train(model, tmp_path, 2, [changer])
    sizes = sorted(path.stat().st_size for path in shared_files(tmp_path))
    assert sizes == [first.nbytes, 2 * first.nbytes]
    for step, expected in [(2, first), (4, change(first.copy()))]:
        Checkpoint(tmp_path).restore(other := adapted(seed=1), step)
        assert_close(kernel_of(other, 1).numpy(), expected, tolerance=0)


def test_a_teacher_that_the_step_moves_resumes_and_leaves_no_files_behind(tmp_path):
    def run(folder, epochs):
        def drift(model):
            kernel_of(model).assign(kernel_of(model) * 0.5)

        model = adapted()
        model.compile({"default": Update("sgd", after=drift)}, "mse")
        return train(model, folder, epochs, engine=FIT_ENGINE)

    run(tmp_path, 4)
    assert len(shared_files(tmp_path)) == 3  # The first, and that of each checkpoint that is kept.
    assert_close(run(tmp_path, 5), run(None, 5), tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("size", [3, 4 * 8191, 100_001])
def test_a_checksum_is_the_same_on_a_device_as_on_the_host(dtype, size):
    variable = keras.Variable(np.arange(size) % 101 - 50, dtype=dtype, trainable=False)
    expected = backend.array_checksum(np.array(variable.numpy(), dtype))
    assert backend.checksum(variable) == expected
    if BACKEND != "tensorflow":
        assert backend.device_checksum(variable.value) == expected


@pytest.mark.parametrize(("before", "now"), [(2, None), (None, 2)])
def test_accumulation_is_turned_on_or_off_beside_a_shared_file(tmp_path, before, now):
    for epochs, steps in [(1, before), (2, now)]:
        model = adapted()
        model.compile(keras.optimizers.Adam(gradient_accumulation_steps=steps), "mse")
        with user_warnings() as warned:
            train(model, tmp_path, epochs)
    assert (int(model.optimizer.iterations), len(shared_files(tmp_path))) == (1 + 2, 1)
    assert ["gradient_accumulation_steps" in str(one) for one in warned] == [True]


def test_the_best_weights_of_early_stopping_do_not_repeat_the_frozen_ones(tmp_path):
    def run(folder, epochs):
        stopper = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
        spoiler = at_epoch_end(lambda epoch: model.optimizer.learning_rate.assign(9.0))
        return train(model := adapted(), folder, epochs, [stopper, spoiler]), stopper.best_epoch

    run(tmp_path, 2)
    assert [bytes_in(one) < MIB for one in saves(tmp_path)] == [True, True]
    assert_close(run(tmp_path, 3), unbroken := run(None, 3), tolerance=0)
    assert unbroken[1] == 0


def test_a_model_that_is_trained_whole_keeps_a_file_that_keras_reads(tmp_path):
    def made(seed):
        keras.utils.set_random_seed(seed)
        stack = [layers.Dense(WIDTH, dtype=dtype) for dtype in ("bfloat16", "float32")]
        model = keras.Sequential([keras.Input((WIDTH,)), *stack, layers.BatchNormalization()])
        model.compile("adam", "mse")
        return model

    expected, plain = train(mix_in(made(0)), tmp_path)[0], made(1)
    plain.optimizer.build(plain.trainable_weights)
    plain.load_weights(saves(tmp_path)[-1] / "model.weights.h5")
    assert_close(values(plain.weights + plain.optimizer.variables), expected, tolerance=0)
    assert shared_files(tmp_path) == []


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, lambda path: path.write_bytes(b""), lambda p: p.unlink()])
def test_a_damaged_shared_file_is_named_and_no_weight_changes(tmp_path, damage):
    train(adapted(), tmp_path, epochs=2)
    (shared,), model = shared_files(tmp_path), adapted(seed=1)
    damage(shared)
    before = values(model.weights)
    with pytest.raises(ValueError, match=shared.name):
        train(model, tmp_path, epochs=3)
    for step in (None, 2):
        with pytest.raises(ValueError, match=shared.name):
            Checkpoint(tmp_path).restore(model, step)
    assert_close(values(model.weights), before, tolerance=0)
    assert (Checkpoint(tmp_path).steps(), len(saves(tmp_path))) == ([], 2)


def test_a_shared_file_that_is_deleted_during_the_run_is_written_again(tmp_path):
    model = adapted()
    deleter = after_step(lambda _: [path.unlink() for path in shared_files(tmp_path)])
    train(model, tmp_path, 3, [deleter])
    other = adapted(seed=1)
    assert Checkpoint(tmp_path).restore(other) == 6
    assert_close(other, model, tolerance=0)


def test_a_shared_file_stays_while_a_copy_of_a_checkpoint_needs_it(tmp_path):
    train(model := adapted(), tmp_path)
    shutil.copytree(saves(tmp_path)[0], tmp_path / "best")
    (shared,) = shared_files(tmp_path)
    halve = at_epoch_end(lambda _: [w.assign(w / 2) for w in model.non_trainable_weights])
    train(model, Checkpoint(tmp_path, keep=1), 3, [halve])
    assert (shared.exists(), len(shared_files(tmp_path))) == (True, 2)


# Writing


@pytest.mark.parametrize("room", [4096, MIB])  # Too little for any save, or for a shared file.
def test_a_full_disk_loses_nothing(tmp_path, room):
    def run(folder, epochs):
        model = adapted()
        halve = at_epoch_end(lambda _: kernel_of(model).assign(kernel_of(model) / 2))
        return train(model, folder and Checkpoint(folder, keep=1), epochs, [halve])

    with disk_full_at(room, "earlier saves are whole"):
        run(tmp_path, 1)
    assert bytes_in(tmp_path) == 0
    run(tmp_path, 1)
    before = sorted(tmp_path.rglob("*"))
    with disk_full_at(room, "earlier saves are whole"):
        run(tmp_path, 3)
    assert sorted(tmp_path.rglob("*")) == before
    assert_close(run(tmp_path, 3), run(None, 3), tolerance=0)


@pytest.fixture
def slow_disk(monkeypatch):
    """Lets no file be written until the event is set."""
    is_ready, write = threading.Event(), store.write_through

    def waiting(*arguments):
        assert is_ready.wait(60)
        return write(*arguments)

    monkeypatch.setattr(store, "write_through", waiting)
    return is_ready


@pytest.mark.parametrize("ending", [None, Kill, Crash])
def test_steps_go_on_beside_a_write_and_the_call_waits_for_it(tmp_path, slow_disk, ending):
    def look(batch):
        seen.append((Checkpoint(tmp_path).steps(), values(model.weights)))
        if batch == 4:
            slow_disk.set()
            if ending:
                raise ending

    model, seen = two_layers(), []
    with pytest.raises(ending) if ending else contextlib.nullcontext():
        options = {"callbacks": [after_step(look)], "checkpoint": Checkpoint(tmp_path, 3)}
        model.fit_custom(runs.X[:20], runs.Y[:20], 4, **options, **EAGER)
    assert [steps for steps, _ in seen] == [[]] * 5
    assert Checkpoint(tmp_path).steps() == [3] + [5] * (ending is not Kill)
    Checkpoint(tmp_path).restore(model, 3)
    assert_close(values(model.weights), seen[2][1], tolerance=0)


def test_a_failed_write_is_raised_at_the_next_block(tmp_path, monkeypatch):
    def refuse(*_):
        assert has_gone_on.wait(60)
        raise OSError(errno.ENOSPC, "No space left on device")

    def write(self, *arguments):
        stores.append(self)
        return usual(self, *arguments)

    def wait_for_the_failure(batch):
        if batch == 10:
            has_gone_on.set()
            while not stores[0].has_failed():
                threading.Event().wait(0.001)

    stores, usual, has_gone_on, model = [], store.Store.write, threading.Event(), Tape()
    monkeypatch.setattr(store, "write_through", refuse)
    monkeypatch.setattr(store.Store, "write", write)
    options = {"callbacks": [after_step(wait_for_the_failure)], "max_steps": 19, **EAGER}
    with pytest.raises(OSError, match="No space left"):
        model.fit_custom(counting(), checkpoint=Checkpoint(tmp_path, 10), **options)
    assert (len(model.trained()), saves(tmp_path)) == (11, [])


@pytest.mark.parametrize(
    "data",
    [
        lambda: {"x": counting(), "steps_per_epoch": 4},
        lambda: {"x": np.zeros((7, 1)), "batch_size": 2},
        lambda: {"x": lambda: counting(4)},
    ],
    ids=["steps", "arrays", "unknown length"],
)
def test_a_step_is_kept_once(tmp_path, data):
    Tape().fit_custom(**data(), epochs=3, checkpoint=Checkpoint(tmp_path, 4), **EAGER)
    assert (Checkpoint(tmp_path).steps(), len(saves(tmp_path))) == ([8, 12], 2)
    if not callable(data()["x"]):  # Only the next read shows that such an epoch is over.
        assert saves(tmp_path)[-1].name == "kerasloop-00000003"


# Memory


def traced(function, **arguments):
    """Returns the bytes of Python's and NumPy's that a call keeps, and the most that it takes."""
    tracemalloc.start()
    try:
        function(**arguments)
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_lora_on_194_mib_saves_and_resumes_in_little_room(tmp_path):
    x, model = np.ones((8, 2048), "float32"), adapted(width=2048, depth=12, rate=1e-6)
    options = {"validation_data": (x, x), "verbose": 0, "engine": FIT_ENGINE}
    model.fit_custom(x, x, **options)  # Tracing takes memory too.
    run = functools.partial(model.fit_custom, x, x, checkpoint=tmp_path, **options)
    assert traced(run, epochs=2)[1] < 50 * MIB
    if BACKEND == "jax":  # On a CPU it may take an array that was read as the weight's own memory.
        kept, peak = traced(Checkpoint(tmp_path).restore, model=model)
        assert peak - kept < 50 * MIB
    else:
        assert traced(run, epochs=3)[1] < 50 * MIB
    assert [bytes_in(one) < 10 * MIB for one in saves(tmp_path)] == [True, True]
    assert bytes_in(tmp_path) < 210 * MIB


def live_bytes():
    gc.collect()
    if BACKEND == "jax":
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in library.live_arrays()}.values())
    tensors = (one for one in gc.get_objects() if issubclass(type(one), library.Tensor))
    return sum({one.data_ptr(): one.nbytes for one in tensors if not one.is_sparse}.values())


@only_on("jax", "torch")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_validation_holds_no_more_on_the_device_than_in_fit(tmp_path, is_frozen):
    def during_validation(method, **options):
        model, found, before = adapted(), [], live_bytes()
        for weight in model.weights:
            weight.trainable |= not is_frozen
        watch = keras.callbacks.LambdaCallback(on_test_begin=lambda _: found.append(live_bytes()))
        getattr(model, method)(X, X, 8, 2, 0, [watch], validation_data=(X, X), **options)
        return max(found) - before

    usual = during_validation("fit")
    assert during_validation("fit_custom", checkpoint=tmp_path) < usual + MIB / 2


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("is_adapted_again", [False, True])
def test_a_second_call_traces_again_only_for_what_a_restore_has_changed(tmp_path, is_adapted_again):
    def run(epochs, folder):
        options = {"checkpoint": folder, "validation_data": (runs.X[:4], runs.Y[:4])}
        model.fit_custom(runs.X[:8], runs.Y[:8], 4, epochs, 0, engine=AUTO_ENGINE, **options)

    traces, normalization = [], layers.Normalization()
    noting = layers.Lambda(lambda x: traces.append(1) or x, lambda shape: shape)
    model = mix_in(keras.Sequential([keras.Input((3,)), normalization, noting, layers.Dense(1)]))
    model.compile("adam", "mse")
    normalization.adapt(runs.X)
    run(1, tmp_path)
    if is_adapted_again:
        normalization.adapt(runs.X * 2)
    traces.clear()
    run(2, tmp_path)
    assert bool(traces) == is_adapted_again


# `steps` and `restore`


@pytest.mark.parametrize("width", [4, WIDTH])
def test_restore_gives_the_adapter_and_leaves_the_optimizer(tmp_path, width):
    model, other = adapted(width=width), adapted(seed=1, width=width, rate=1e-5)
    model.fit_custom(X[:, :width], X[:, :width], 8, checkpoint=tmp_path, **EAGER)
    other.optimizer.build(other.trainable_weights)
    before = values(other.optimizer.variables)
    assert Checkpoint(tmp_path).restore(other) == 2
    assert_close(other, model, tolerance=0)
    assert float(ops.max(ops.abs(other.layers[0].lora_kernel_b))) > 0.01
    assert_close(values(other.optimizer.variables), before, tolerance=0)


def test_restore_takes_a_step_and_a_plain_model_and_changes_no_file(tmp_path):
    model, weights = two_layers(optimizer={"body": "adam", "head": "sgd"}), []
    note = at_epoch_end(lambda _: weights.append(values(model.weights)))
    model.fit_custom(runs.X, runs.Y, 11, 3, callbacks=[note], checkpoint=tmp_path, **EAGER)
    plain, files = keras.models.clone_model(two_layers(mixed=False)), sorted(tmp_path.rglob("*"))
    assert Checkpoint(tmp_path).steps() == [4, 6]
    with user_warnings() as warned:
        for step, expected in [(4, weights[1]), (None, weights[2])]:
            Checkpoint(tmp_path).restore(plain, step)
            assert_close(values(plain.weights), expected, tolerance=0)
    assert (warned, sorted(tmp_path.rglob("*"))) == ([], files)


@only_on("tensorflow")
@pytest.mark.slow
def test_restore_works_on_another_backend(tmp_path):
    pytest.importorskip("torch")
    train(model := adapted(), tmp_path)
    output = in_new_process(print_restored, tmp_path, KERAS_BACKEND="torch")
    assert output == f"{[weight.sum() for weight in values(model.weights)]}\n"


def print_restored(folder):
    Checkpoint(folder).restore(model := adapted(seed=1))
    print([weight.sum() for weight in values(model.weights)])


def test_restore_refuses_what_it_cannot_find_or_fit(tmp_path):
    model, checkpoint = two_layers(), Checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match=r"run' has no whole checkpoint\. Its steps are \[\]"):
        checkpoint.restore(model)
    assert (checkpoint.steps(), checkpoint.directory.exists()) == ([], False)
    model.fit_custom(runs.X, runs.Y, checkpoint=checkpoint, **EAGER)
    with pytest.raises(ValueError, match=r"no whole checkpoint of step 7\. Its steps are \[1\]"):
        checkpoint.restore(model, 7)
    with pytest.raises(TypeError, match="`model` must be"):
        checkpoint.restore("model.keras")
    for other in (keras.Sequential([layers.Dense(4), layers.Dense(1)]), adapted(width=3)):
        with pytest.raises(ValueError, match="is of another model"):
            checkpoint.restore(other)


def test_a_run_goes_on_exactly_from_a_save_that_a_kill_followed(tmp_path):
    with pytest.raises(Kill):
        train(adapted(), Checkpoint(tmp_path, 1), 3, [raising(Kill, 4)])
    resumed = train(adapted(seed=1), tmp_path, 3, [calls := Calls()])
    assert len(calls.of("train_batch_end")) == 3
    assert_close(resumed, train(adapted(), None, 3), tolerance=0)
