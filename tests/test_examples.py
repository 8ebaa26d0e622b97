"""Each example, in a small form, really learns."""

import sys
from importlib.util import find_spec

import digits
import encoder_decoder
import keras
import lstm_with_states
import numpy as np
import pytest
import quickstart
import semi_supervised
import troubleshooting
import wgan_gp
import word2vec
from helpers import PLAIN_ENGINE, ROOT, only_on, run_isolated
from matplotlib import pyplot
from runs import Interrupter

pytestmark = pytest.mark.slow
needs_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")


def tags_in(folder):
    import tensorflow as tf

    events = (tf.compat.v1.train.summary_iterator(str(path)) for path in folder.rglob("events*"))
    return {value.tag for file in events for event in file for value in event.summary.value}


def test_quickstart(tmp_path):
    accuracy, engine = quickstart.main(tmp_path)
    assert accuracy >= 0.95
    assert engine == PLAIN_ENGINE


def test_quickstart_with_one_optimizer_under_mixed_float16(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    accuracy, _ = quickstart.main(tmp_path, optimizer=keras.optimizers.Adam(1e-3))
    assert accuracy >= 0.95
    optimizer = keras.models.load_model(tmp_path / "best.keras").optimizer
    assert float(optimizer.dynamic_scale) != optimizer.initial_scale


def test_the_troubleshooting_run_learns_then_dies_and_then_diverges(tmp_path):
    with pytest.warns(UserWarning, match="The loss is not finite"):
        steps = troubleshooting.main(5000, tmp_path).steps
    pyplot.close("all")
    assert (np.nanmin(steps["loss"]) < 0.2, steps["gradient_norm/first"][3800]) == (True, 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["steps.png", "sweep.png"]


def test_the_lstm_learns_what_only_its_carried_states_can_tell():
    assert lstm_with_states.main(epochs=2).history["error_at_start"][-1] < 0.1  # Guessing gives 1.


@needs_tensorflow
def test_classic_template(tmp_path):
    import classic_template

    logs = classic_template.main(tmp_path, epochs=4).history
    assert logs["val_clean_accuracy"][-1] > 0.9
    assert [len(logs[f"val_{name}_loss"]) for name in ("clean", "faint", "noisy")] == [4, 2, 1]
    assert pyplot.imread(tmp_path / "history.png").std() > 0


@needs_tensorflow
def test_the_encoder_and_decoder_learn_and_go_on_from_a_checkpoint(tmp_path, capsys):
    encoder_decoder.main(tmp_path, epochs=1)
    model = encoder_decoder.main(tmp_path, epochs=2)
    assert capsys.readouterr().out.count("Epoch 1/") == 1
    assert model.history.history["val_accuracy"][-1] > 0.8
    assert "epoch_accuracy" in tags_in(tmp_path / "logs")
    inputs, target = encoder_decoder.reversals(8)
    with_other_padding = np.where(target == encoder_decoder.PAD, 5, target)
    assert model.test_on_batch(inputs, target) == model.test_on_batch(inputs, with_other_padding)
    keras.utils.set_random_seed(0)
    vectors = encoder_decoder.pretrained_vectors()
    assert np.array_equal(model.get_layer("embedding").get_weights()[0], vectors)
    trained = encoder_decoder.translator(vectors, train_embedding=True)
    assert len(trained.trainable_weights) == len(model.trainable_weights) + 1


@needs_tensorflow
def test_word2vec_finds_the_topics_and_repeats_bit_for_bit(tmp_path):
    vectors = word2vec.main(tmp_path / "a", steps=3000)
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=-1) + 1e9 * np.eye(len(vectors))
    assert np.array_equal(word2vec.TOPIC_OF[distances.argmin(axis=1)], word2vec.TOPIC_OF)
    assert np.array_equal(word2vec.main(tmp_path / "b", steps=3000), vectors)
    with pytest.raises(KeyboardInterrupt):
        word2vec.main(tmp_path / "c", steps=3000, callbacks=[Interrupter(1234)])
    assert np.array_equal(word2vec.main(tmp_path / "c", steps=3000), vectors)
    tags = tags_in(tmp_path / "a/logs")
    assert {"batch_loss", "epoch_loss"} < tags
    assert any(tag.endswith("embeddings/histogram") for tag in tags)
    assert (tmp_path / "a/embedding.png").exists()


@only_on("tensorflow")
def test_the_eager_classifier_branches_and_reaches_its_breakpoint(monkeypatch):
    import eager_classifier

    rows = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: rows.append(len(sys._getframe(1).f_locals["labels"].numpy()))
    )
    model = eager_classifier.main(epochs=6, debug=True)
    assert rows == [48] * 6
    assert model.history.history["val_accuracy"][-1] > 0.9
    assert 0 < model.skipped == 6 * 19 - int(model.optimizer.iterations)


def test_unlabelled_digits_help_the_mean_teacher(capsys):
    alone, helped = semi_supervised.main(seeds=2, steps=3000)
    assert 0.8 < alone < helped - 0.02
    assert f"{helped:.1%}" in capsys.readouterr().out


def test_the_wgan_draws_varied_digits(tmp_path):
    samples = wgan_gp.main(tmp_path, epochs=2)
    (images, labels), _, _ = digits.load()
    distances = np.linalg.norm((samples[:, None] - images).reshape(100, -1, 64), axis=-1)
    assert distances.min(axis=1).mean() < 1.8  # Uniform noise is over 3 from the nearest digit.
    assert len(set(labels[distances.argmin(axis=1)])) >= 8
    assert pyplot.imread(tmp_path / "samples.png").shape[:2] == (500, 500)


def test_two_workers_start_and_learn(tmp_path):
    output = run_isolated(ROOT / "examples/two_workers.py", "--epochs", 5, cwd=tmp_path)
    assert output.count("Epoch 5/5") == 1
    assert float(output.partition("Validation accuracy:")[2].split()[0]) > 0.85
