"""The containers that a batch may come in."""

import collections
import dataclasses

import attrs
import numpy as np
import pytest
from helpers import BACKEND, BLOCKWISE, FIT_ENGINE, Tape
from native import library


class Columns(Tape):
    """Records the first of its inputs, in the order in which it gets them."""

    def step(self, data):
        return super().step(next(iter(data[0].values())))


@pytest.mark.parametrize("engine", BLOCKWISE)
def test_the_columns_of_a_csv_dataset_stay_in_place(tmp_path, engine):
    tf = pytest.importorskip("tensorflow")
    (tmp_path / "rows.csv").write_text("width,age,label\n" + "1,100,0\n" * 200)
    model = Columns()
    for names in (["width", "age", "label"], ["age", "width", "label"]):
        rows = tf.data.experimental.make_csv_dataset(
            str(tmp_path / "rows.csv"), 4, names, label_name="label", num_epochs=1, shuffle=False
        )
        model.fit_custom(rows, engine=engine, verbose=0)
    assert model.trained() == [1] * 100


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_a_step_sees_a_dict_in_the_order_that_fit_gives_it(kind):
    batch = kind(width=np.ones((2, 1)), age=np.full((2, 1), 100)), np.zeros(2)
    model = Columns()
    model.fit_custom(*batch, engine=FIT_ENGINE, verbose=0)
    model.compile()
    model.fit_custom(iter([batch]), engine=FIT_ENGINE, verbose=0)
    is_sorted = BACKEND == "jax" and kind is not collections.OrderedDict
    assert model.trained() == [100 if is_sorted else 1] * 2


@dataclasses.dataclass
class Plain:
    width: object
    age: object


@dataclasses.dataclass
class Flattened(Plain):
    unit: tuple = ("cm",)

    def __tf_flatten__(self):
        return self.unit, (self.width, self.age)

    @classmethod
    def __tf_unflatten__(cls, unit, parts):
        return cls(*parts, unit)


@attrs.define
class Attributes:
    width: object
    age: object


RECORDS = [Plain, Flattened, Attributes]
if BACKEND == "tensorflow":

    class Extension(library.experimental.BatchableExtensionType):
        width: library.Tensor
        age: library.Tensor

    RECORDS.append(Extension)


@pytest.mark.parametrize("kind", RECORDS)
def test_a_batch_may_be_a_record(kind):
    class Reading(Tape):
        def step(self, data):
            assert type(data) is kind
            return super().step(data.width * 100 + data.age)

    width, age = np.arange(45.0), np.full(45, 7.0)
    sources = [(kind(width[at : at + 2], age[at : at + 2]) for at in range(0, 45, 2))]
    # tf.data takes no other dataclass than one that can flatten itself.
    if kind is not Plain and BACKEND == "tensorflow":
        sources.append(library.data.Dataset.from_tensor_slices(kind(width, age)).batch(2))
    for source in sources:
        model = Reading()
        model.fit_custom(source, engine=FIT_ENGINE, verbose=0)
        assert model.trained() == [100 * at + 7 for at in range(0, 45, 2)]
