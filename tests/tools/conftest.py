"""These tests need the `tools` extra. They keep every tool offline, with its telemetry off."""

import os

import pytest

from kerasloop.loop.steps import Steps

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
    lengths, read, run = [], Steps.read, Steps.run

    def as_if_quick(self, *args):
        self._step_seconds = min(self._step_seconds, 1e-4)  # On any machine.
        return read(self, *args)

    def counted(self, *args):
        steps = run(self, *args)
        lengths.extend([steps] * (self.feed.source.name == "the training data"))
        return steps

    monkeypatch.setattr(Steps, "read", as_if_quick)
    monkeypatch.setattr(Steps, "run", counted)
    return lengths
