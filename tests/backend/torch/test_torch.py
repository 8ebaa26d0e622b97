"""What is particular to PyTorch: its modules, its global generator, and `torch.compile`."""

import itertools
import signal

import keras
import numpy as np
import pytest
import runs
import torch
from adversarial import wgan
from helpers import (
    Tape,
    assert_close,
    counting,
    regression,
    saved_step,
    two_layers,
    user_warnings,
    without_kernels,
)
from recipes import FIT, MeanTeacher
from torch.utils.data import DataLoader, TensorDataset

import kerasloop
from kerasloop import Checkpoint, Update

X, Y = regression(20)
DEVICE = keras.ops.zeros(()).device
LABELS = torch.tensor(Y[:, 0] > 0).long()


class Native(kerasloop.CustomFitModel, keras.Model):
    """Made of torch's modules, loss, optimizer and schedule."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        nn = torch.nn
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
        self.adam = torch.optim.Adam(self.net.parameters(), 0.1)
        self.decay = torch.optim.lr_scheduler.StepLR(self.adam, 3, 0.5)
        self.compile()

    def call(self, x):
        return self.net(x)

    def train_step(self, data):
        x, labels = (part.to(DEVICE) for part in data)
        loss = torch.nn.functional.cross_entropy(self(x), labels)
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        self.decay.step()
        return {"loss": loss}

    def numbers(self):
        return [value.tolist() for value in self.net.module.state_dict().values()]


def test_a_step_made_of_torchs_parts_equals_a_plain_loop():
    plain = Native()
    for start in [*range(0, 20, 4)] * 2:
        plain.train_step((torch.tensor(X[start : start + 4]), LABELS[start : start + 4]))
    model = Native()
    model.fit_custom(X, LABELS, 4, 2, shuffle=False, verbose=0)
    assert model.numbers() == plain.numbers()


@pytest.mark.parametrize("stop", [3, 5, 12])
def test_it_resumes_bit_for_bit_from_a_shuffled_loader(tmp_path, stop):
    def train(folder, *callbacks):
        model = Native()
        loader = DataLoader(TensorDataset(torch.tensor(X), LABELS), 4, shuffle=True)
        model.fit_custom(loader, epochs=3, checkpoint=folder, callbacks=callbacks, verbose=0)
        return model.numbers(), torch.rand(1).item()

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, runs.Interrupter(stop))
    with user_warnings() as warned:
        assert train(tmp_path) == train(None)
    assert warned == []


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_sparse_tensor_trains_as_its_dense_form(shuffle):
    def train(x):
        model = two_layers()
        return model, model.fit_custom(x, Y, 8, 2, 0, shuffle=shuffle, validation_split=0.2)

    assert_close(train(torch.tensor(X).relu().to_sparse()), train(X.clip(0)))


def shuffled():
    torch.manual_seed(0)
    return DataLoader(torch.arange(9.0)[:, None], shuffle=True)


class Dropping(Tape):
    def step(self, data):
        return super().step(data) | {"noise": torch.rand(())}


@pytest.mark.parametrize("block", [1, 4, None])
def test_a_loader_has_the_order_of_a_plain_loop_whatever_the_step_draws(block):
    loader = shuffled()
    expected = [int(batch) for _ in range(3) for batch in loader]
    model, loader = Dropping(), shuffled()
    noise = model.fit_custom(loader, epochs=3, max_block_steps=block, verbose=0).history["noise"]
    assert model.trained() == expected
    assert noise == Dropping().fit_custom(shuffled(), epochs=3, verbose=0).history["noise"]


def test_a_second_call_and_a_fresh_start_get_another_order(tmp_path):
    model, loader = Tape(), shuffled()
    for _ in range(2):
        model.fit_custom(loader, verbose=0)
    assert model.trained()[:9] != model.trained()[9:]
    for epochs in (1, 2):
        model = Tape()
        with user_warnings():
            model.fit_custom(
                shuffled(), epochs=epochs, checkpoint=Checkpoint(tmp_path, replay="none")
            )
    assert model.trained()[:9] != model.trained()[9:]


def test_one_generator_keeps_its_stream_over_several_calls(tmp_path):
    def train(folder, *budgets):
        torch.manual_seed(0)
        model, batches = Dropping(), (torch.randint(999, (1, 1)) for _ in itertools.count())
        for steps in budgets:
            model.fit_custom(batches, max_steps=steps, checkpoint=folder, verbose=0)
        return model.trained()

    assert train(tmp_path, 3, 8) == train(None, 8)


def test_the_model_is_in_training_mode_just_for_training_steps():
    class Telling(Tape):
        def step(self, data):
            return {"mode": float(self.training)}

        def test_step(self, data):
            return {"mode": float(self.training), "gradients": float(torch.is_grad_enabled())}

    model, modes = Telling(), []
    hooks = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: model.eval(),  # As `predict` would.
        on_epoch_end=lambda *_, **__: modes.append(model.training),
    )
    logs = model.fit_custom(X, batch_size=10, validation_data=X, callbacks=hooks, verbose=0).history
    assert (logs, modes) == ({"mode": [1], "val_mode": [0], "val_gradients": [0]}, [False])


def test_a_step_may_stop_training_or_fail_in_the_middle_of_a_block():
    class Stopping(Tape):
        def step(self, data):
            self.stop_training = int(self.count) == 6
            return super().step(data) | {"ratio": 1 / (12 - int(self.count))}

    model, rows = Stopping(), np.arange(50.0)[:, None]
    model.fit_custom(rows, batch_size=1, shuffle=False, verbose=0)
    assert model.trained() == list(range(7))
    with pytest.raises(ZeroDivisionError, match="Raised at batch 4 of the training data"):
        model.fit_custom(rows, batch_size=1, verbose=0)


def test_a_step_that_changes_its_batch_in_place_leaves_the_source_alone():
    class Spoiling(Tape):
        def test_step(self, data):
            return {"mean": data[0].add_(1).mean()}

    history = Spoiling().fit_custom(X, validation_data=counting(3), epochs=2, verbose=0)
    assert history.history["val_mean"] == [3, 3]


def test_what_the_step_changes_outside_the_model_is_saved(tmp_path):
    def train(epochs, folder):
        seeds = keras.random.SeedGenerator(1)
        model = two_layers(loss=lambda y, p: (p - keras.random.normal((), seed=seeds)) ** 2)
        return runs.outcome(model, model.fit_custom(X, Y, 5, epochs, 0, checkpoint=folder))

    train(2, tmp_path)
    assert train(3, tmp_path) == train(3, None)


def test_a_model_that_keras_compiles_is_not_taken_for_one_with_its_own_compile(tmp_path):
    model = two_layers(optimizer={"body": "adam", "head": "sgd"})
    model.save(tmp_path / "model.keras")
    assert list(keras.models.load_model(tmp_path / "model.keras").optimizers) == ["body", "head"]


@pytest.mark.slow
def test_torch_compile_runs_an_after_and_a_validation_of_its_own():
    def train(engine):
        model, options = MeanTeacher.model(), FIT | {"validation_data": (X[:4], Y[:4])}
        return model, model.fit_custom(*MeanTeacher.data, engine=engine, **options)

    with without_kernels():
        assert_close(train("compile"), train("eager"), tolerance=1e-4)


def shared_gan():
    model = wgan()
    model.compile({name: Update("sgd", loss="both_losses") for name in ("critic", "generator")})
    return model


@pytest.mark.slow
@pytest.mark.parametrize("make", [two_layers, lambda: wgan(repeat=2, every=2), shared_gan])
def test_torch_compile_trains_as_the_eager_engine_does_and_resumes(tmp_path, make):
    def train(engine, epochs, folder=None):
        model = make()
        data = (X, Y) if make is two_layers else (X,)
        options = {"epochs": epochs, "checkpoint": folder, "engine": engine, "verbose": 0}
        history = model.fit_custom(
            *data, batch_size=10, record_steps=make is not shared_gan, **options
        )
        return model, history, {key: np.nan_to_num(v, nan=-1) for key, v in history.steps.items()}

    with without_kernels(make is not two_layers):
        train("compile", 1, tmp_path)
        resumed = train("auto", 2, tmp_path)
    assert resumed[1].engine == "compile"
    assert_close(resumed, train("eager", 2), tolerance=1e-4)


def test_a_group_of_one_trains_alone_and_processes_without_one_are_refused(tmp_path, monkeypatch):
    model, alone = two_layers(), two_layers()
    alone.fit_custom(X, Y, **FIT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model.fit_custom(X, Y, **FIT)
    finally:
        torch.distributed.destroy_process_group()
    assert_close(model, alone, 0)
    monkeypatch.setenv("WORLD_SIZE", "2")  # As `torchrun` does.
    for call in (model.fit_custom, model.evaluate_custom):
        with pytest.raises(ValueError, match=r"distribution\.initialize"):
            call(X, Y)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_dropout_resumes_exactly_after_an_error_in_a_loaders_dataset(tmp_path, error):
    class Failing(TensorDataset):
        def __getitem__(self, index):
            if next(self.reads) == self.bad:
                signal.raise_signal(
                    signal.SIGINT
                ) if error is KeyboardInterrupt else tmp_path.read_text()
            return super().__getitem__(index)

    def train(folder, bad=None):
        keras.utils.set_random_seed(0)
        model, rows = runs.network(), Failing(torch.tensor(X), torch.tensor(Y))
        rows.reads, rows.bad = itertools.count(), bad
        model.compile("sgd", "mse")
        loader = DataLoader(rows, 4, shuffle=True)
        return runs.outcome(model, model.fit_custom(loader, epochs=3, checkpoint=folder, verbose=0))

    with pytest.raises(error):
        train(tmp_path, bad=30)
    assert (saved_step(tmp_path), train(tmp_path)) == (7, train(None))


class Summing(kerasloop.CustomFitModel, keras.Model):
    """Adds up the gradients of two batches in `.grad`."""

    def __init__(self):
        super().__init__()
        self.w, self.is_second = self.add_weight((), "ones"), False
        self.compile(keras.optimizers.SGD(0.125))

    def train_step(self, data):
        (self.w.value * data.sum()).backward()
        if self.is_second:
            with torch.no_grad():
                self.optimizer.apply([self.w.value.grad], [self.w])
            self.zero_grad()
        self.is_second = not self.is_second
        return {}


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_gradients_that_a_step_has_added_up_are_saved(tmp_path, stop):
    for steps in (stop, 4):
        model, gradients = Summing(), np.array([[1.0], [2.0], [1.0], [2.0]])
        options = {"max_steps": steps, "checkpoint": tmp_path, "shuffle": False, "verbose": 0}
        model.fit_custom(gradients, batch_size=1, **options)
    assert model.w.numpy() == 0.25


def test_the_best_weights_come_with_their_buffers(tmp_path):
    for epochs in (2, 4):
        keras.utils.set_random_seed(0)
        norm = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3))
        model = kerasloop.mix_in(keras.Sequential([norm, keras.layers.Dense(1)]))
        model.compile("sgd", "mse")
        stopper = keras.callbacks.EarlyStopping(min_delta=99, patience=9, restore_best_weights=True)
        options = {"validation_data": (X, Y), "callbacks": [stopper], "checkpoint": tmp_path}
        history = model.fit_custom(X + 5, Y, 4, epochs, verbose=0, **options)
        assert_close(model.evaluate(X, Y, verbose=0), history.history["val_loss"][0])
