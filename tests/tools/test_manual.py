"""The page on other tools, and the example of fine-tuning. Both download a pretrained model."""

import fine_tuning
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
