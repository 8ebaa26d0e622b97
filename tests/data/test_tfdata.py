"""What is particular to `tf.data` as a source."""

import time

import keras
import numpy as np
import pytest
from helpers import AUTO_ENGINE, EAGER, Tape, constant_model, targets
from rereading import ROWS, Reads, train

tf = pytest.importorskip("tensorflow")


def dataset(length):
    rows = np.repeat(np.arange(length, dtype="float32"), 2)[:, None]
    return tf.data.Dataset.from_tensor_slices((rows, rows)).batch(2)


def test_an_endless_an_empty_and_another_strategys_dataset_are_refused():
    distributed = tf.distribute.OneDeviceStrategy("CPU:0").experimental_distribute_dataset
    for data, message in [
        (dataset(2).repeat(), "endless, so `steps_per_epoch`"),
        (dataset(2).take(0), "it is empty"),
        (distributed(dataset(2)), "not made in the scope of that strategy"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Tape().fit_custom(data, verbose=0)


def test_the_iterator_of_a_dataset_is_one_pass():
    model = Tape()
    model.fit_custom(iter(dataset(3)), verbose=0)
    assert model.trained() == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("engine", sorted({"auto", AUTO_ENGINE}))
def test_shapes_may_change_at_any_batch(engine):
    lengths = [4] * 20 + [7, 4, 2] + [7] * 20
    batches = [np.full((2, length), index, "float32") for index, length in enumerate(lengths)]
    spec = tf.TensorSpec((2, None))
    for source in (
        iter(batches),
        tf.data.Dataset.from_generator(lambda: batches, output_signature=spec),
    ):
        model = Tape()
        model.fit_custom(source, verbose=0, engine=engine)
        assert model.trained() == list(range(43))


def test_a_file_cache_that_is_read_in_part_is_unlocked_for_the_next_pass(tmp_path):
    tape = Tape()

    def slowly(x):
        time.sleep(0.2)  # An iterator is not freed while it prefetches.
        return x

    def cached(name):
        return dataset(50).cache(str(tmp_path / name))

    slow = cached("b").map(lambda x, y: (tf.numpy_function(slowly, [x], x.dtype), y)).prefetch(1)
    history = tape.fit_custom(
        cached("a").take(3), validation_data=slow, validation_steps=1, epochs=3, verbose=0
    )
    assert tape.trained() == [0, 1, 2] * 3
    assert history.history["val_loss"] == [0, 0, 0]


def test_an_error_in_a_pipeline_comes_after_the_batches_before_it():
    tape = Tape()

    def check(x, y):
        return tf.debugging.check_numerics(x / (x - 37) * 0 + x, "at 37"), y

    with pytest.raises(tf.errors.InvalidArgumentError, match="batch 37 of the training data"):
        tape.fit_custom(dataset(50).map(check), verbose=0)
    assert tape.trained() == list(range(37))


def test_class_weights_reach_a_dataset():
    model = constant_model()
    model.compile(keras.optimizers.SGD(0.0), lambda y, y_pred: y_pred[:, 0] + 1)
    data = tf.data.Dataset.from_tensors((targets(0, 1)[0], np.eye(2, dtype="float32")))
    assert model.fit_custom(data, class_weight={0: 1, 1: 3}, **EAGER).history["loss"] == [2]


def from_python():
    rng = np.random.default_rng(0)
    spec = tf.TensorSpec((1,), tf.float64)
    return tf.data.Dataset.from_generator(lambda: rng.permutation(ROWS), output_signature=spec)


PIPELINES = {
    "twice shuffled": lambda rows: rows.shuffle(4).batch(2).shuffle(3).prefetch(2),
    "zipped": lambda rows: tf.data.Dataset.zip(rows.shuffle(9), rows.shuffle(9)).batch(2),
    "padded": lambda rows: rows.shuffle(9).skip(1).take(8).padded_batch(2).map(tf.abs),
    "joined": lambda rows: rows.take(2).concatenate(rows.take(2)).shuffle(9).batch(2, False, 2),
    "parallel": lambda rows: rows.shuffle(9).map(tf.abs, 2).filter(lambda x: x[0] > 1).batch(2),
    "cached after": lambda rows: rows.shuffle(9).cache().batch(2),
    "cached before": lambda rows: rows.cache().shuffle(4).batch(2),
    "interleaved": lambda rows: rows.shuffle(9).interleave(tf.data.Dataset.from_tensors).batch(2),
    "from Python": lambda rows: from_python().shuffle(3).batch(2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_skipping_leaves_the_later_order_of_a_pipeline_as_it_was(tmp_path, clock, capsys, name):
    def make(read):
        return PIPELINES[name](tf.data.Dataset.from_tensor_slices(ROWS))

    with clock.racing(True):
        train(make, Reads(clock, 0), tmp_path, epochs=4)
    resumed = train(make, Reads(clock, 0), tmp_path, epochs=6, verbose=2)
    one_pass = int(resumed[1]["steps"][0])
    assert f"Reading {one_pass} batches" in capsys.readouterr().out  # So the others were skipped.
    assert resumed == train(make, Reads(clock, 0), None, epochs=6)
