"""Arranges devices in a (data, expert) mesh, and places arrays on it."""

import math
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gatework.task import Model, Params

AXES = ("data", "expert")


def for_training(expert: int) -> Mesh:
    """All devices, with exactly `expert` of them along the expert axis."""
    devices = jax.device_count()
    if devices % expert:
        fitting = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise ValueError(
            f"mesh.expert is {expert}, which does not divide the {devices} "
            f"{jax.default_backend()} device(s) here; use one of: {fitting}."
        )
    return jax.make_mesh((devices // expert, expert), AXES, axis_types=(AxisType.Auto,) * 2)


def for_inference(expert: int) -> Mesh:
    """All devices, with as much of the training run's expert axis as they allow."""
    return for_training(math.gcd(expert, jax.device_count()))


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Rows split over all devices."""
    return NamedSharding(mesh, P(AXES))


def abstract_params(model: Model, mesh: Mesh) -> Params:
    """The shape, dtype and sharding of each parameter, with nothing allocated."""
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    return jax.tree.map(
        lambda shape, spec: placed(shape, NamedSharding(mesh, spec)),
        shapes,
        model.partition_specs(shapes),
    )


def placed(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    """An abstract array like `array`, with this sharding."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def shardings(tree: Any) -> Any:
    """The sharding of each real or abstract array in `tree`."""
    return jax.tree.map(lambda array: array.sharding, tree)
