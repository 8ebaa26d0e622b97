"""The engine "graph": when it records, when it stays eager, and what it leaves as `fit` would."""

import logging

import keras
import numpy as np
import pytest
import torch
from helpers import after_step, assert_close, on_host, regression, two_layers, user_warnings, values
from keras import layers, ops

import kerasloop

pytestmark = on_host

X, Y = regression(200)
FIT = {"batch_size": 2, "shuffle": False, "verbose": 0}


@pytest.fixture
def calls(monkeypatch):
    """Gets the rows of each batch for which Keras's Python has run, in a real step or not."""
    rows, call = [], layers.Dense.call

    def counted(layer, x, **options):
        rows.extend([len(x)] * (layer.name == "head" and not x.is_meta))
        return call(layer, x, **options)

    monkeypatch.setattr(layers.Dense, "call", counted)
    return rows


def around(layer, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3), layer, layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return kerasloop.mix_in(model)


def test_python_runs_for_three_steps_and_one_recording_and_not_in_a_later_call(calls):
    model = two_layers()
    assert [model.fit_custom(X, Y, **FIT).engine for _ in range(2)] == ["graph"] * 2
    assert len(calls) == 4


def test_a_validation_is_recorded_too_and_outdates_no_recording(calls):
    two_layers().fit_custom(X, Y, epochs=3, validation_data=(X, Y), **FIT)
    assert len(calls) == 8


def test_a_change_is_recorded_anew_once_it_has_lasted(calls):
    model = two_layers()
    change = after_step(lambda step: step == 9 and setattr(model.layers[0], "trainable", False))
    model.fit_custom(X, Y, callbacks=[change], **FIT)
    assert len(calls) == 4 + 32 + 3


def test_what_keeps_changing_stays_eager_and_is_seldom_recorded(calls):
    model = two_layers()
    change = after_step(lambda step: setattr(model.optimizer, "weight_decay", step / 1000))
    assert model.fit_custom(X, Y, callbacks=[change], **FIT).engine == "eager"
    assert len(calls) == 100 + 3  # At the second step, and after each 32 more.
    calls.clear()
    two_layers().fit_custom(((X[:rows], Y[:rows]) for rows in [*range(1, 21)] * 3), verbose=0)
    assert len(calls) == 60 + 1


def test_the_gradients_stay_where_a_callback_finds_them_under_fit():
    def gradients(method):
        model, seen = two_layers(), []
        look = after_step(lambda _: seen.append(values(w.value.grad for w in model.weights)))
        getattr(model, method)(X[:16], Y[:16], callbacks=[look], **FIT)
        return seen

    assert_close(gradients("fit_custom"), gradients("fit"), tolerance=0)


class Counting(layers.Layer):
    def __init__(self, seen):
        super().__init__()
        self.note = lambda: seen.append(1)

    def call(self, x):
        self.note()
        return x


def with_loss(seen):
    return two_layers(loss=lambda y, p: seen.append(1) or ops.square(y - p))


def with_hook(register):
    def make(seen):
        model = two_layers()
        seen.append(register(model, lambda *_: seen.append(1)))
        return model

    return make


OWN_CODE = {
    "layer": lambda seen: around(Counting(seen)),
    "activation": lambda seen: around(layers.Activation(lambda x: seen.append(1) or x)),
    "loss": with_loss,
    "metric": lambda seen: two_layers(metrics=[lambda y, p: seen.append(1) or y - p]),
    "rate": lambda seen: two_layers(optimizer=keras.optimizers.SGD(lambda: seen.append(1) or 0.01)),
    "layer's hook": with_hook(lambda model, hook: model.layers[0].register_forward_hook(hook)),
    "weight's hook": with_hook(lambda model, hook: model.weights[0].value.register_hook(hook)),
    "global hook": with_hook(lambda _, f: torch.nn.modules.module.register_module_forward_hook(f)),
}


@pytest.mark.parametrize("kind", OWN_CODE)
def test_the_users_code_runs_as_often_as_on_the_eager_engine(kind):
    def runs(engine):
        seen = []
        history = OWN_CODE[kind](seen).fit_custom(X[:20], Y[:20], engine=engine, **FIT)
        if "hook" in kind:
            seen[0].remove()
        return history.engine, len(seen)

    assert runs("auto") == runs("eager")


def test_a_hook_that_comes_later_is_called_at_each_later_step():
    model, seen = two_layers(), []
    register = model.weights[0].value.register_hook
    model.fit_custom(X, Y, callbacks=after_step(lambda i: i == 9 and register(seen.append)), **FIT)
    assert len(seen) == 90


def test_an_array_that_is_changed_in_place_takes_effect():
    def train(method):
        model = around(rescaling := layers.Rescaling(np.ones(3, "float32")))
        change = after_step(lambda step: step == 9 and rescaling.scale.fill(0.5))
        return model, getattr(model, method)(X, Y, callbacks=[change], **FIT)

    ours = train("fit_custom")
    assert ours[1].engine == "graph"
    assert_close(ours, train("fit"), tolerance=0)


def test_inputs_that_were_also_the_targets_may_later_differ_from_them():
    class Custom(kerasloop.CustomFitModel, keras.Sequential):
        def train_step(self, data):  # Only such a step gets the source's very tensors.
            return super().train_step(data)

    def train(engine):
        keras.utils.set_random_seed(0)
        model = Custom([keras.Input((3,)), layers.Dense(3)])
        model.compile("sgd", "mse")
        clean = torch.tensor(X[:4])
        batches = ((clean if step < 6 else clean + 1, clean) for step in range(12))
        return model, model.fit_custom(batches, engine=engine, verbose=0)

    ours = train("graph")
    assert ours[1].engine == "graph"
    assert_close(ours, train("eager"), tolerance=0)


def test_when_named_it_records_the_users_code_too():
    def train(engine):
        model = around(layers.Lambda(ops.sin))
        return model, model.fit_custom(X, Y, engine=engine, **FIT)

    ours = train("graph")
    assert ours[1].engine == "graph"
    assert_close(ours, train("eager"), tolerance=0)


class Adding(layers.Layer):
    """Counts its calls in a plain tensor."""

    def build(self, shape):
        self.count = torch.zeros((), device="cpu")

    def call(self, x):
        return x if x.is_meta else x + self.count.add_(0.01)


def lambda_of(function):
    return lambda: layers.Lambda(function, output_shape=(3,))


OUTSIDE = torch.ones(3)
UNRECORDABLE = {
    "depends on the values": lambda_of(lambda x: x * 2 if x.sum() > 0 else x),
    "depends on the values in its `index": lambda_of(lambda x: x + len(x[x > 0])),
    "reads the values of a tensor": lambda_of(lambda x: x + x.tolist()[0][0]),
    "does not hold": lambda_of(lambda x: x * OUTSIDE),
    "no variable of the model": Adding,
    "did not give the bits": lambda_of(lambda x: x + np.random.rand()),
}


@pytest.mark.parametrize("reason", UNRECORDABLE)
def test_a_step_that_no_replay_can_follow_trains_eagerly_and_says_why(reason):
    def train(engine):
        model = around(UNRECORDABLE[reason]())
        return model, model.fit_custom(X[:20], Y[:20], engine=engine, **FIT)

    with user_warnings() as warned:
        ours = train("graph")
    assert (ours[1].engine, len(warned), reason in warned[0]) == ("eager", 1, True)
    assert_close(ours, train("eager"), tolerance=0)


def test_auto_leaves_a_step_whose_recording_rounds_otherwise(caplog):
    """While it is watched, torch takes the gradient of a product by another formula."""

    def train(method):
        keras.utils.set_random_seed(0)
        x = keras.Input((3,))
        model = kerasloop.mix_in(keras.Model(x, ops.prod(layers.Dense(5)(x), 1, keepdims=True)))
        model.compile("adam", "mse")
        return model, getattr(model, method)(X, Y, **FIT)

    with caplog.at_level(logging.INFO, "kerasloop"), user_warnings() as warned:
        assert_close(train("fit_custom"), train("fit"), tolerance=0)
    assert ("did not give the bits" in caplog.text, warned) == (True, [])


def test_auto_obeys_run_eagerly_and_copies_no_large_model(monkeypatch):
    assert two_layers(run_eagerly=True).fit_custom(X[:20], Y[:20], **FIT).engine == "eager"
    monkeypatch.setattr("kerasloop.runners.torch_graph._MOST_WEIGHTS", 20)  # It has 21.
    assert two_layers().fit_custom(X[:20], Y[:20], **FIT).engine == "eager"


@pytest.mark.parametrize("held", [np.zeros(10**6), [0] * 10**6, torch.eye(2).to_sparse()], ids=type)
def test_a_model_with_data_that_cannot_be_watched_trains_eagerly(held):
    vars(model := two_layers())["data"] = held
    assert model.fit_custom(X[:20], Y[:20], **FIT).engine == "eager"


def test_a_class_that_only_adds_the_mixin_is_recorded():
    class Net(kerasloop.CustomFitModel, keras.Sequential): ...

    model = Net([keras.Input((3,)), layers.Dense(2, name="body"), layers.Dense(1)])
    model.compile({"body": "adam", "default": "sgd"}, "mse")
    assert model.fit_custom(X[:20], Y[:20], **FIT).engine == "graph"


def test_a_bad_label_is_an_error_at_its_own_batch():
    labels = np.where(np.arange(200) == 41, 7, 0)
    model = two_layers(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.raises(IndexError, match="Raised at batch 20 of"):
        model.fit_custom(X, labels, **FIT)
    assert (int(model.optimizer.iterations), torch.is_grad_enabled()) == (20, True)


@pytest.mark.parametrize("engines", [("auto", "eager"), ("eager", "graph"), ("graph", "auto")])
def test_a_run_resumes_exactly_on_either_engine(tmp_path, engines):
    def train(engine, steps, folder):
        model = around(layers.Dropout(0.5))
        options = {"engine": engine, "max_steps": steps, "checkpoint": folder, "record_steps": True}
        history = model.fit_custom(X, Y, **options, **FIT)
        assert history.engine == engine.replace("auto", "graph")
        return model, history, history.steps

    with user_warnings() as warned:
        train(engines[0], 9, tmp_path)
        assert_close(train(engines[1], 20, tmp_path), train("eager", 20, None), tolerance=0)
    assert warned == []


@pytest.mark.slow
def test_torch_compile_gets_as_few_graphs_as_in_fit():
    class Subclass(kerasloop.CustomFitModel, keras.Sequential):
        pass

    def graphs(method, make=kerasloop.mix_in, engine=None, **options):
        torch.compiler.reset()
        found, model = [], make(two_layers(mixed=False))
        model.compile("sgd", "mse", jit_compile=engine is None)
        options |= {"engine": engine} if engine else {}
        with torch.compiler.set_stance(force_backend=lambda graph, _: found.append(1) or graph):
            getattr(model, method)(X[:8], Y[:8], **FIT, **options)
        return len(found)

    ours = [graphs("fit"), graphs("fit_custom"), graphs("fit_custom", engine="compile")]
    ours.append(graphs("fit_custom", lambda plain: Subclass([keras.Input((3,)), *plain.layers])))
    assert ours == [graphs("fit", lambda plain: plain)] * 4
