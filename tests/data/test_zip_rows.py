"""The rows in the batches of a `Zip` whose members differ in size, and what each batch weighs."""

import numpy as np
import pytest
from helpers import EAGER, Tape, assert_close, only_on, two_layers
from keras import ops

from kerasloop import Update, Zip


def rows(length):
    return np.arange(length, dtype="float32")[:, None]


def mean_of(name):
    """Returns a model whose loss is the mean of one member's batch."""

    def loss(model, data, training):
        return ops.mean(data[name]) + 0 * ops.sum(model.weights[0])

    return two_layers(optimizer={"default": Update("sgd", loss=loss)})


def as_stream(array, size):
    return lambda: (array[at : at + size] for at in range(0, len(array), size))


@pytest.mark.parametrize(
    ("leader", "other", "options"),
    [
        (rows(96), rows(65), {}),
        (rows(70), rows(33), {"batch_size": {"l": 8}}),
        (rows(70), as_stream(rows(33), 32), {"batch_size": {"l": 8}}),
        (as_stream(rows(70), 8), rows(33), {}),
        (as_stream(rows(70), 8), rows(900), {"until": "shortest"}),
    ],
)
def test_the_logs_are_weighted_by_the_leaders_rows_whatever_the_names(leader, other, options):
    model, expected = (
        mean_of("l"),
        np.mean(np.concatenate([*leader()]) if callable(leader) else leader),
    )
    for members in ({"l": leader, "a": other}, {"u": other, "l": leader}):
        data = Zip(members, **options)
        found = model.evaluate_custom(data, **EAGER)["loss"]
        logs = model.fit_custom(data, validation_data=data, shuffle=False, **EAGER).history
        assert_close([found, *logs["loss"], *logs["val_loss"]], [expected] * 3)


def test_that_holds_in_a_trace_that_two_sets_could_share():
    sets = {until: Zip({"l": rows(6), "a": rows(7)}, 4, until) for until in "la"}
    logs = mean_of("l").evaluate_custom(sets, verbose=0)
    assert_close([logs["l_loss"], logs["a_loss"]], [2.5, (4 * 1.5 + 3 * 4.5) / 7])


class Collecting(Tape):
    """Keeps the rows of each member's batches."""

    def step(self, data):
        for name, batch in data.items():
            found = ops.convert_to_numpy(batch)[:, 0].astype(int).tolist()
            vars(self).setdefault("rows", {}).setdefault(name, []).append(found)
        return {"loss": 0.0}


@pytest.mark.parametrize("leader", [rows(128), as_stream(rows(128), 32)])
@pytest.mark.parametrize("length", [10, 50, 90])
def test_arrays_that_start_again_fill_their_batches_from_the_next_pass(leader, length):
    model = Collecting()
    model.fit_custom(Zip({"a": rows(length), "b": leader}, 32), epochs=3, **EAGER)
    found = np.array(model.rows["a"])
    assert found.shape == (12, 32)
    passes = found.ravel()[: 384 // length * length].reshape(-1, length)
    assert (np.sort(passes) == np.arange(length)).all()
    assert len(set(map(tuple, passes))) == len(passes)


@pytest.mark.parametrize("until", ["longest", "shortest"])
@pytest.mark.parametrize("other", [rows(7), as_stream(rows(7), 3)])
def test_members_that_end_together_stay_side_by_side(until, other):
    model = Collecting()
    model.fit_custom(Zip({"a": rows(7), "b": other}, 3, until), epochs=2, shuffle=False, **EAGER)
    assert model.rows["a"] == model.rows["b"] == [[0, 1, 2], [3, 4, 5], [6]] * 2


@only_on("jax")
def test_members_of_five_sizes_need_two_traces():
    class Counting(Tape):
        def step(self, data):
            shapes.append([len(data[name]) for name in "abcde"])
            return super().step(data)

    shapes, sizes = [], dict(zip("abcde", [50, 71, 100, 133, 310], strict=True))
    data = Zip({name: rows(size) for name, size in sizes.items()}, 32)
    Counting().fit_custom(data, epochs=3, verbose=0)
    assert shapes == [[32] * 5, [32] * 4 + [22]]
