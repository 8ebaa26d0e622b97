"""Callbacks for `fit_custom` and `fit`."""

from kerasloop.callbacks.for_optimizer import ForOptimizer
from kerasloop.callbacks.reset_states import ResetStates

__all__ = ["ForOptimizer", "ResetStates"]
