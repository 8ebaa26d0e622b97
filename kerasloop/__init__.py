"""A faster Keras training loop: several optimizers, several validation sets, exact resume."""

from kerasloop import callbacks
from kerasloop.checkpoint.options import Checkpoint
from kerasloop.data.zip import Zip
from kerasloop.diagnostics.plots import plot_history
from kerasloop.mixing import mix_in
from kerasloop.model import CustomFitModel
from kerasloop.rate_finder import find_learning_rate
from kerasloop.replacing import replace_fit
from kerasloop.updates.grad import grad
from kerasloop.updates.update import Update

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CustomFitModel",
    "Update",
    "Zip",
    "__version__",
    "callbacks",
    "find_learning_rate",
    "grad",
    "mix_in",
    "plot_history",
    "replace_fit",
]
