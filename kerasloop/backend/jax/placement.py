"""Where the state and the batches lie: on the default device, or on a mesh of devices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kerasloop import _keras
from kerasloop.backend.cluster import Cluster


def make_cluster(model: keras.Model) -> Cluster:
    if (hosts := jax.process_count()) > 1:
        raise ValueError(
            f"`fit_custom` cannot train on several JAX hosts, and this is one of {hosts} "
            "processes. Use `fit`, or the devices of one host."
        )
    if _keras.JAX_STEP_NEEDS_FIT:
        raise RuntimeError(f"On JAX, `fit_custom` needs Keras 3.12. This is {keras.__version__}.")
    if keras.config.is_nnx_enabled():
        raise ValueError("`fit_custom` does not support Flax NNX. Unset `KERAS_NNX_ENABLED`.")
    if keras.distribution.distribution() is None:
        return Cluster(1)
    placement = Placement.of(model)
    if strays := [w for w in model.weights if w.value.sharding.device_set != placement.devices]:
        raise ValueError(
            f"The weight {strays[0].path!r} is not on the devices of the distribution. Call "
            "`keras.distribution.set_distribution` before you make or load the model."
        )
    return Cluster(placement.replicas)


@dataclasses.dataclass(frozen=True)
class Placement:
    """The shardings of a step's arguments. Without a mesh there are none, and JAX decides.

    The step is still written for one device and one whole batch. XLA splits it.
    """

    mesh: Mesh | None = None
    distribution: Any = None  # It says how a batch is split.

    @classmethod
    def of(cls, model: keras.Model) -> "Placement":
        """Outside the scope of its distribution, a model stays where its weights are."""
        if (distribution := keras.distribution.distribution()) is not None:
            return cls(distribution.get_data_layout((1,)).backend_layout.mesh, distribution)
        meshes = (getattr(weight.value.sharding, "mesh", None) for weight in model.weights)
        return cls(next((mesh for mesh in meshes if mesh is not None and mesh.size > 1), None))

    @property
    def devices(self) -> set[Any]:
        return set() if self.mesh is None else set(self.mesh.devices.flat)

    @property
    def replicas(self) -> int:
        """Among how many groups of devices the rows of a batch are split."""
        if self.mesh is None or self.distribution is None:
            return 1
        return self.mesh.shape.get(self.distribution.batch_dim_name, 1)

    def of_batch(self, shape: Sequence[int], is_stacked: bool) -> NamedSharding | None:
        """An array whose rows do not divide goes whole to every device, which changes no number."""
        if self.mesh is None:
            return None
        axes: Sequence[Any] = ()
        if self.distribution and shape:
            axes = self.distribution.get_data_layout(shape).axes
            sizes = (self.mesh.shape.get(axis, 1) for axis in axes)
            axes = [None if n % size else a for a, n, size in zip(axes, shape, sizes, strict=False)]
        return NamedSharding(self.mesh, PartitionSpec(*[None] * is_stacked, *axes))

    def of_values(self, values: list[Any]) -> list[NamedSharding] | None:
        """Each keeps its layout. One that was made outside the distribution is replicated."""
        if self.mesh is None:
            return None
        devices, whole = self.devices, NamedSharding(self.mesh, PartitionSpec())
        return [v.sharding if v.sharding.device_set == devices else whole for v in values]
