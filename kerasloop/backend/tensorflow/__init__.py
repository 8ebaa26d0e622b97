"""The TensorFlow backend. `protocol.Backend` says what each of these names does."""

from ._tf import edit_error, extension_spec, random_state
from .building import build_by_calling, lifting_variables, outside_step
from .cluster import make_cluster
from .ops import apply, gradients, is_eager, repeat, replica_count, row_count, when
from .preprocessing import TaskPreprocessor as make_preprocessor
from .runner import TensorFlowRunner as make_runner
from .state import copies, extra_variables, generator_variables, snapshot
from .tensors import composite_dtype, from_components, is_composite, sparse_tensor, to_components
