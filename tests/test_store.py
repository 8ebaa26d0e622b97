"""Checkpoints on the disk: damage, refusals, locks and the format."""

import collections
import json
import resource
import shutil
import signal

import keras
import numpy as np
import pytest
from helpers import (
    Tape,
    after_step,
    assert_close,
    batches_of,
    counting,
    regression,
    two_layers,
    user_warnings,
    values,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import kerasloop
from kerasloop import Checkpoint
from kerasloop.checkpoint import codec

X, Y = regression(8)
FILES = ["manifest.json", "model.weights.h5", "state.bin", "state.json"]


def train(folder, epochs, **options):
    model = Tape()
    model.fit_custom(
        counting(),
        steps_per_epoch=2,
        epochs=epochs,
        checkpoint=folder,
        engine="eager",
        verbose=0,
        **options,
    )
    return model


def saves(folder):
    return sorted(folder.glob("kerasloop-0*"))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-3])


@pytest.mark.parametrize("damage", [flip, truncate, lambda path: path.unlink()])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_skipped_and_all_damaged_is_an_error(tmp_path, name, damage):
    train(tmp_path, 2)
    damage(saves(tmp_path)[-1] / name)
    steps = []
    with user_warnings() as warned:
        model = train(tmp_path, 3, callbacks=[after_step(steps.append)])
    assert (model.trained(), len(steps), len(warned)) == (list(range(6)), 4, 1)
    assert "damaged" in warned[0]
    for folder in saves(tmp_path):
        damage(folder / name)
    with pytest.raises(ValueError, match="Every checkpoint is damaged"):
        train(tmp_path, 4)
    assert len(saves(tmp_path)) == 2


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    train(tmp_path, 2)
    manifest = saves(tmp_path)[-1] / "manifest.json"
    manifest.write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match=r"format version 2.* Upgrade kerasloop"):
        train(tmp_path, 3)
    assert manifest.exists()


def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path):
    class Large(keras.callbacks.Callback):
        def state_dict(self):
            return np.zeros(1 << 20)

        def load_state_dict(self, state):
            raise AssertionError("No save with this callback succeeds.")

    folder = Checkpoint(tmp_path, keep=1)
    train(folder, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier saves are whole"):
            train(folder, 2, callbacks=[Large()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "kerasloop-00000001",
        "kerasloop.lock",
    ]
    assert train(folder, 2).trained() == [0, 1, 2, 3]


def test_only_the_newest_are_kept_and_only_our_own_files_are_deleted(tmp_path):
    folder = tmp_path / "a [run] {é}?"
    train(Checkpoint(folder, keep=3), 1)
    theirs = [folder / "kerasloop-notes", folder / "checkpoint-1", saves(folder)[0] / "notes"]
    for path in theirs:
        path.write_text("mine")
    shutil.copytree(
        saves(folder)[0], folder / "kerasloop-partial", ignore=shutil.ignore_patterns("notes")
    )
    train(Checkpoint(folder, keep=3), 6)
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    whole = [path for path in saves(folder) if sorted(p.name for p in path.iterdir()) == FILES]
    assert [path.name[-1] for path in whole] == ["4", "5", "6"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(RuntimeError, match="Another run is using"):
        train(tmp_path, 1, callbacks=[after_step(lambda _: train(tmp_path, 1))])
    assert train(tmp_path, 1).trained() == [0, 1]


def wider():
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
    model.compile("adam", "mse")
    return model


def frozen():
    model = two_layers(optimizer="adam", seed=1)
    model.layers[0].trainable = False
    return model


@pytest.mark.parametrize("engine", ["eager", "graph"])
@pytest.mark.parametrize(
    ("make", "changes", "name"),
    [
        (wider, {}, "model's weights"),
        (lambda: two_layers(optimizer="rmsprop", seed=1), {}, "optimizers: .*Adam.*RMSprop"),
        (frozen, {}, "frozen weights"),
        (None, {"batch_size": 2}, "batch size: that was 4 and is now 2"),
        (None, {"x": X[:7], "y": Y[:7]}, "data length: that was 8 and is now 7"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_before_any_change(
    tmp_path, make, changes, name, engine
):
    log = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    options = {
        "x": X,
        "y": Y,
        "batch_size": 4,
        "checkpoint": tmp_path,
        "callbacks": [log],
        "verbose": 0,
    }
    two_layers(optimizer="adam").fit_custom(**options, engine="eager")
    model = make() if make else two_layers(optimizer="adam", seed=1)
    before, text = values(model.weights), (tmp_path / "log.csv").read_text()
    with pytest.raises(ValueError, match=f"another run. It differs in the {name}"):
        model.fit_custom(**options | changes, epochs=2, engine=engine)
    assert_close(values(model.weights), before, tolerance=0)
    assert ((tmp_path / "log.csv").read_text(), int(model.optimizer.iterations)) == (text, 0)


def test_a_stream_of_another_batch_size_is_refused(tmp_path):
    options = {"checkpoint": tmp_path, "verbose": 0, "engine": "eager"}
    Tape().fit_custom(lambda: batches_of(X, Y, 4), **options)
    with pytest.raises(ValueError, match="batch size: that was 4 and is now 2"):
        Tape().fit_custom(lambda: batches_of(X, Y, 2), epochs=2, **options)


def test_the_weights_file_is_one_that_keras_reads(tmp_path):
    model, plain = two_layers(), two_layers(mixed=False, seed=1)
    model.fit_custom(X, Y, checkpoint=tmp_path, verbose=0, engine="eager")
    plain.load_weights(saves(tmp_path)[-1] / "model.weights.h5")
    assert_close(plain, model, tolerance=0)


LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | npst.arrays(
        npst.scalar_dtypes() | npst.unicode_string_dtypes(),
        npst.array_shapes(min_dims=0, min_side=0),
    )
    | npst.from_dtype(np.dtype("float32"))
)
KEYS = st.text() | st.integers() | st.none() | st.tuples(st.integers())
PLAIN_DATA = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner)
        | st.lists(inner).map(lambda items: collections.deque(items, 9))
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(PLAIN_DATA)
def test_plain_data_comes_back_as_it_was(value):
    with np.printoptions(floatmode="unique"):
        assert repr(codec.decode(*codec.encode(value))) == repr(value)


def test_anything_else_is_refused_by_its_place():
    with pytest.raises(TypeError, match=r"state\['a'\]\['b'\], a object"):
        codec.encode({"a": {"b": object()}})
