"""The page on other tools, and the examples of fine-tuning. All download a pretrained model."""

import re

import fine_tuning
import h5py
import language_model
import numpy as np
import pytest
from helpers import ROOT, code_of, run_python

pytestmark = pytest.mark.slow


def test_the_code_of_the_page_runs_and_trains(tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    output = run_python("-c", code_of(ROOT / "docs/tools.md"), cwd=tmp_path, **folders)
    assert "Best val_noisy_loss So Far" in output
    assert output.count("Epoch 1/") >= 5


def test_each_phase_of_fine_tuning_gains(tmp_path):
    head, whole = fine_tuning.main(tmp_path, epochs=1)
    assert 0.5 < head < whole
    assert whole > 0.85


def test_the_language_model_learns_and_its_perplexities_are_those_by_hand(tmp_path, capsys):
    task = language_model.main(tmp_path, updates=4, held=6)
    printed = re.findall(r"(\S+) halfway, (\S+) now, (\S+) by hand", capsys.readouterr().out)
    halfway, now, by_hand = np.array(printed, float).T
    assert (now < halfway).tolist() == [True, True]
    np.testing.assert_allclose(now, by_hand, rtol=2e-4)
    with h5py.File(tmp_path / "adapter.lora.h5") as file:
        saved = [
            one["vars/lora_kernel_b"][()] for key, one in file["lora"].items() if key != "vars"
        ]
    trained = [weight.numpy() for weight in task.trainable_weights if "kernel_b" in weight.path]
    assert sorted(abs(one).sum() for one in saved) == sorted(abs(one).sum() for one in trained)
    assert len(saved) == 12 and all(one.any() for one in saved)
