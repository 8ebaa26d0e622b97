"""How much a resume reads again, and the sources of other libraries that save their position."""

import gc
import itertools

import keras
import numpy as np
import pytest
from helpers import (
    EAGER,
    Kill,
    Listed,
    Tape,
    after_step,
    counting,
    numbered,
    raising,
    regression,
    two_layers,
    user_warnings,
)
from rereading import ROWS, Augmenting, Reads, train

from kerasloop import Checkpoint


def shuffled(read):
    tf = pytest.importorskip("tensorflow")
    batches = tf.data.Dataset.from_tensor_slices(ROWS).batch(2)
    # In front of the shuffle, so that its buffer costs a whole pass to fill.
    slow = batches.map(lambda x: tf.ensure_shape(tf.numpy_function(read, [x], x.dtype), x.shape))
    return slow.shuffle(5).prefetch(1)


def generator_function(read):
    rng = np.random.default_rng(0)

    def batches():
        for index in rng.permutation(5):
            yield read(numbered(100 * index + np.random.randint(100)))

    return batches


def with_noise_of_its_own(read):
    rng = np.random.default_rng(0)
    return lambda: (read(numbered(rng.integers(1000))) for _ in range(5))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [40, 37])
@pytest.mark.parametrize(
    ("make", "to_skip"), [(Augmenting, 0), (shuffled, 0), (generator_function, 6)]
)
def test_a_slow_source_is_read_again_for_one_pass(tmp_path, clock, make, to_skip, stop):
    read, options = Reads(clock, 1), {"steps_per_epoch": 5, "epochs": 9}
    with pytest.raises(Kill):
        train(
            make, read, Checkpoint(tmp_path, stop), callbacks=[raising(Kill, stop + 1)], **options
        )
    resumed = train(make, read, tmp_path, **options)
    first = 5 if make is shuffled else 1  # What it takes to show the step one batch.
    assert read.count <= first + to_skip + 5 + 5
    assert resumed == train(make, read, None, **options)


def test_the_time_spent_reading_a_source_adds_up_over_calls(tmp_path, clock):
    read, counts = Reads(clock, 0.44), []

    def call(epochs, folder):
        options = {"validation_data": Augmenting(read), "epochs": epochs}
        return train(Augmenting, read, folder, **options)

    for epochs in (2, 4, 5, 6, 7):
        resumed = call(epochs, tmp_path)
        counts.append(read.count)
    assert counts == [20, 40, 50, 21, 21]
    assert resumed == call(7, None)


@pytest.mark.parametrize(("replay", "seconds"), [("all", 1), ("auto", 0.4), ("auto", 1)])
def test_a_source_that_cannot_skip_needs_a_whole_replay(tmp_path, clock, replay, seconds):
    read, checkpoint = Reads(clock, seconds), Checkpoint(tmp_path, replay=replay)
    train(with_noise_of_its_own, read, checkpoint, epochs=4)
    resumed = train(with_noise_of_its_own, read, checkpoint, epochs=5)
    if (replay, seconds) == ("auto", 1):
        assert ['replay="all"' in text for text in resumed[2]] == [True]
    else:
        assert read.count == 25
        assert resumed == train(with_noise_of_its_own, read, None, epochs=5)


def test_a_replay_that_turns_out_slow_skips_the_passes_that_are_left(tmp_path, clock):
    train(Augmenting, Reads(clock, 0), tmp_path, epochs=12)
    read = Reads(clock, 7)
    resumed = train(Augmenting, read, tmp_path, epochs=13)
    assert read.count <= 25
    assert resumed == train(Augmenting, read, None, epochs=13)


@pytest.mark.parametrize("replay", ["auto", "all", "none"])
def test_a_finished_run_reads_one_batch_of_each_source(tmp_path, clock, replay):
    def call():
        options = {"validation_data": Augmenting(read), "epochs": 3}
        *found, warned = train(generator_function, read, checkpoint, **options)
        return found, np.random.random(), ["trains nothing" in text for text in warned]

    read, checkpoint = Reads(clock, 0), Checkpoint(tmp_path, replay=replay)
    assert (*call()[:2], [True]) == call()
    assert read.count == (1 if replay == "none" else 2)


def test_a_finished_call_leaves_an_iterator_to_the_next_one(tmp_path):
    options = {"steps_per_epoch": 3, "checkpoint": tmp_path, **EAGER}
    Tape().fit_custom(counting(), epochs=2, **options)
    model, batches = Tape(), counting()
    with user_warnings() as warned:
        for epochs in (2, 3, 3, 4):
            model.fit_custom(batches, epochs=epochs, **options)
    assert model.trained() == list(range(12))
    assert ["trains nothing" in text for text in warned] == [True, True]


def test_with_no_replay_the_data_starts_afresh_and_the_call_says_so_once(tmp_path, clock):
    def make(read):
        return map(read, counting())

    read, checkpoint = Reads(clock, 0), Checkpoint(tmp_path, replay="none")
    for epochs in (2, 3):
        options = {"validation_data": make(read), "validation_steps": 1, "steps_per_epoch": 2}
        trained, _, warned = train(make, read, checkpoint, epochs=epochs, **options)
    assert (trained, read.count) == ([0, 1, 2, 3, 0, 1], 3)
    assert ["starts afresh" in text for text in warned] == [True]


def test_with_no_replay_short_calls_end_their_epochs_and_see_new_orders(tmp_path, clock):
    read, checkpoint = Reads(clock, 0), Checkpoint(tmp_path, replay="none")
    options = {"callbacks": [after_step(lambda _: clock.sleep(1))], "max_time": 2, "epochs": 2}
    for _ in range(5):
        trained, history, _ = train(Augmenting, read, checkpoint, **options)
    assert history["steps"] == [5, 10]
    assert len({value // 100 for value in trained[::2]}) > 1


@pytest.mark.parametrize("replay", ["all", "none"])
def test_arrays_go_on_exactly_whatever_replay_says(tmp_path, clock, replay):
    read, options = Reads(clock, 0), {"batch_size": 2, "steps_per_epoch": 3}
    for epochs in (1, 3):
        checkpoint = Checkpoint(tmp_path, replay=replay)
        resumed = train(lambda _: ROWS, read, checkpoint, epochs=epochs, **options)
    assert resumed == train(lambda _: ROWS, read, None, epochs=3, **options)


def test_a_replay_takes_nothing_from_max_time(tmp_path, clock):
    read, found = Reads(clock, 1), []
    options = {"steps_per_epoch": 100, "max_time": 10, "max_block_steps": 1}
    for _ in range(3):
        trained, _, warned = train(lambda read: map(read, counting()), read, tmp_path, **options)
        found.append((len(trained), warned))
    assert found == [(10, []), (19, []), (28, [])]  # A resume's first batch only shows the shapes.
    assert trained == list(range(28))


# Sources with a state


def hugging_face(shuffles):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": np.arange(32.0)}).to_iterable_dataset(2)
    rows = rows.shuffle(seed=1, buffer_size=8) if shuffles else rows
    return rows.batch(4).with_format("numpy")


def stateful_loader(workers, seed=None):
    torch = pytest.importorskip("torch")
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    torch.manual_seed(0)
    rows = torch.utils.data.TensorDataset(torch.arange(31.0)[:, None])
    own = seed and torch.Generator().manual_seed(seed)
    return loaders.StatefulDataLoader(rows, 4, shuffle=True, num_workers=workers, generator=own)


def after_kills(folder, make, stops):
    """Returns what a run gives that is killed after each of these steps, and the warnings."""

    def call(checkpoint, *callbacks):
        model, data = Tape(), make()
        set_epoch = getattr(data, "set_epoch", lambda epoch: None)
        reshuffle = keras.callbacks.LambdaCallback(on_epoch_end=lambda e, _: set_epoch(e + 1))
        options = {"validation_data": make(), "validation_steps": 3, "checkpoint": checkpoint}
        history = model.fit_custom(
            data, epochs=4, callbacks=[reshuffle, *callbacks], **options, **EAGER
        )
        return model.trained(), history.history

    with user_warnings() as warned:
        for done, stop in itertools.pairwise([0, *stops]):
            with pytest.raises(Kill):
                call(Checkpoint(folder, stop), raising(Kill, stop - done + 1))
        result = call(folder)
    return result, [text for text in warned if "exact" in text]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "stops"),
    [
        (lambda: hugging_face(shuffles=False), [5, 8, 13, 23]),
        (lambda: hugging_face(shuffles=True), [5, 8, 13, 24]),
        (lambda: stateful_loader(workers=0), [5, 8, 13, 23]),
        (lambda: stateful_loader(workers=1), [13, 24]),
        (lambda: stateful_loader(workers=0, seed=1), [5, 8, 13]),
    ],
    ids=["datasets", "shuffled datasets", "torchdata", "with a worker", "with a generator"],
)
def test_the_sources_of_other_libraries_resume_exactly(tmp_path, make, stops):
    resumed, warned = after_kills(tmp_path, make, stops)
    assert (resumed[1]["steps"], warned) == ([8, 16, 24, 32], [])
    assert resumed == after_kills(None, make, [])[0]


@pytest.mark.slow
def test_the_passes_after_a_resumed_one_of_hugging_face_are_whole(tmp_path):
    def train(checkpoint, *callbacks):
        model, options = Tape(), {"checkpoint": checkpoint, "callbacks": callbacks, **EAGER}
        history = model.fit_custom(hugging_face(shuffles=False), epochs=3, **options)
        return model.trained(), history.history

    with pytest.raises(Kill):
        train(Checkpoint(tmp_path, 5), raising(Kill, 6))
    resumed = train(tmp_path)
    assert (resumed[1]["steps"], resumed) == ([8, 16, 24], train(None))


@pytest.mark.slow
def test_shuffled_torchdata_loaders_go_on_from_the_end_of_an_epoch(tmp_path):
    torch = pytest.importorskip("torch")
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def train(epochs, checkpoint):
        model = two_layers()
        rows = torch.utils.data.TensorDataset(*map(torch.tensor, regression(32)))
        torch.manual_seed(0)
        x, held = (loaders.StatefulDataLoader(rows, 4, shuffle=True) for _ in range(2))
        options = {"validation_data": held, "validation_steps": 3, "checkpoint": checkpoint}
        return model.fit_custom(x, epochs=epochs, **options, **EAGER).history

    train(2, tmp_path)
    assert train(4, tmp_path) == train(4, None)


@pytest.mark.slow
@pytest.mark.parametrize("shuffles", [False, True])
def test_a_hugging_face_stream_in_a_stateful_loader_has_whole_passes(tmp_path, shuffles):
    def train(checkpoint, **options):
        loaders = pytest.importorskip("torchdata.stateful_dataloader")
        model, data = Tape(), loaders.StatefulDataLoader(hugging_face(shuffles), batch_size=None)
        with user_warnings() as warned:
            history = model.fit_custom(data, checkpoint=checkpoint, **options, **EAGER)
        return model.trained(), history.history["steps"], warned

    train(tmp_path, epochs=1)
    train(tmp_path, max_steps=11)
    resumed = train(tmp_path, epochs=3)
    assert (resumed[1:], resumed) == (([8, 16, 24], []), train(None, epochs=3))
    gc.collect()  # A loader keeps its half-read stream, and so that one's threads, while it lives.


def test_a_loaded_state_that_cuts_every_pass_short_gets_a_warning(tmp_path):
    class Sticky:
        start = place = 0

        def __iter__(self):
            for place in range(self.start + 1, 9):
                self.place = place
                yield numbered(place)

        def state_dict(self):
            return self.place

        def load_state_dict(self, state):
            self.start = state

    Tape().fit_custom(Sticky(), max_steps=5, checkpoint=tmp_path, **EAGER)
    with pytest.warns(UserWarning, match="gave only the 3 batches that were left"):
        Tape().fit_custom(Sticky(), epochs=3, checkpoint=tmp_path, **EAGER)


def test_a_dataset_that_is_shuffled_afresh_may_begin_with_its_short_batch(tmp_path):
    batches, model = [numbered(0), numbered(1, rows=1)], Tape()
    for steps in range(1, 17, 2):  # Each call stops inside a pass, and the next has a new order.
        checkpoint = Checkpoint(tmp_path, replay="none")
        with user_warnings():
            model.fit_custom(Listed(batches), max_steps=steps, checkpoint=checkpoint, **EAGER)
    assert len(model.trained()) == 15
    assert set(model.trained()[1::2]) == {0, 1}
