"""The PyTorch backend. `protocol.Backend` says what each of these names does."""

from ..shared.defaults import (
    call_step,
    copies,
    current_trace,
    edit_error,
    extension_spec,
    from_components,
    is_tracing,
    lifting_variables,
    losses_of,
    outside_step,
    probing,
    random_state,
    repeat,
    replica_count,
    row_count,
    when,
)
from ..shared.preprocessing import EagerPreprocessor as make_preprocessor
from .building import build_before_fit, build_by_calling
from .ops import apply, gradients, input_gradients, is_eager, squared_norms
from .runner import TorchRunner as make_runner
from .runner import make_cluster, training_mode
from .state import extra_state, extra_variables, generator_variables, restore_extra_state, snapshot
from .tensors import composite_dtype, is_composite, sparse_tensor, to_components

IS_STATELESS = False
KEEPS_FLOAT64 = False
