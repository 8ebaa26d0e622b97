"""The TensorFlow backend. `protocol.Backend` says what each of these names does."""

from ..shared.defaults import call_step, extra_state, restore_extra_state, training_mode
from ._tf import edit_error, extension_spec, random_state
from .building import build_before_fit, build_by_calling, lifting_variables, outside_step
from .cluster import make_cluster
from .ops import (
    apply,
    gradients,
    input_gradients,
    is_eager,
    is_tracing,
    repeat,
    replica_count,
    row_count,
    when,
)
from .preprocessing import TaskPreprocessor as make_preprocessor
from .probing import current_trace, probing, squared_norms
from .replica_losses import losses_of
from .runner import TensorFlowRunner as make_runner
from .state import copies, extra_variables, generator_variables, snapshot
from .tensors import composite_dtype, from_components, is_composite, sparse_tensor, to_components

IS_STATELESS = False
KEEPS_FLOAT64 = True
