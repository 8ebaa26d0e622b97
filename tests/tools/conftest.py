"""These tests need the `tools` extra. They keep every tool offline, with its telemetry off."""

import os

import pytest

from kerasloop.loop.inner import InnerLoop

os.environ.update(
    DO_NOT_TRACK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_SILENT="true",
)


@pytest.fixture
def blocks(monkeypatch):
    """Collects the lengths of the blocks of training."""
    lengths, run_block = [], InnerLoop.run_block

    def counted(self, *args):
        self.runner.step_seconds = min(self.runner.step_seconds, 1e-4)  # On any machine.
        steps = run_block(self, *args)
        lengths.extend([steps] * (steps > 0 and self.feed.source.name == "the training data"))
        return steps

    monkeypatch.setattr(InnerLoop, "run_block", counted)
    return lengths
