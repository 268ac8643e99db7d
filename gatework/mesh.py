"""Arranges devices in a (data, expert) mesh, and places arrays on it."""

import functools
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gatework import compilation
from gatework.targets import Target
from gatework.task import Model, Params, Sharded

log = logging.getLogger(__name__)

AXES = ("data", "expert")
_AUTO = (AxisType.Auto,) * len(AXES)


def for_training(expert: int, devices: Sequence[Any] | None = None) -> Mesh:
    """The `devices`, by default all, with exactly `expert` of them along the expert axis."""
    devices = devices or jax.devices()
    shape = _shape(len(devices), expert, f"{devices[0].platform} device(s) here")
    return Mesh(arrange(devices, shape), AXES, axis_types=_AUTO)


def abstract(devices: int, expert: int, target: Target) -> Any:
    """The same mesh, of chips that are not here."""
    chip = AbstractDevice(device_kind=target.kind, num_cores=None, platform=target.platform)
    shape = _shape(devices, expert, "device(s)")
    return AbstractMesh(shape, AXES, axis_types=_AUTO, abstract_device=chip)


def _shape(devices: int, expert: int, what: str) -> tuple[int, int]:
    if devices % expert:
        fitting = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise ValueError(
            f"mesh.expert is {expert}, which does not divide the {devices} {what}; use one of: "
            f"{fitting}."
        )
    return devices // expert, expert


def arrange(devices: Sequence[Any], shape: tuple[int, int]) -> np.ndarray:
    """`devices` in an array of `shape`, each row of which spans as few slices as it can.

    A slice is a set of devices with fast links: a TPU slice, or the GPUs that share NVLink.
    """
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    per_slice = len(devices) // slices
    inside = math.gcd(shape[1], per_slice)
    if (spanned := shape[1] // inside) > 1:
        log.warning(
            "mesh.expert is %d and a slice has %d devices, so tokens cross the slower network. A "
            "divisor of %d would keep them inside.",
            *(shape[1], per_slice, per_slice),
        )
    return mesh_utils.create_hybrid_device_mesh(
        (per_slice // inside, inside),
        (slices // spanned, spanned),
        devices,
        allow_split_physical_axes=True,
    )


def for_inference(expert: int, devices: Sequence[Any] | None = None) -> Mesh:
    """The `devices`, by default all, with as much of a run's expert axis as they allow."""
    devices = devices or jax.devices()
    return for_training(math.gcd(expert, len(devices)), devices)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Rows split over all devices."""
    return NamedSharding(mesh, P(AXES))


@functools.lru_cache(maxsize=32)  # So that models which differ only in a traced dial compile once.
def row_by_row(function: Callable[..., Any], mesh: Mesh, *fixed: Hashable) -> Any:
    """Jits `function(*fixed, shared, rows)`; each device runs its own loops over its own rows."""
    bound = functools.partial(function, *fixed)
    sharded = jax.shard_map(bound, mesh=mesh, in_specs=(P(), P(AXES)), out_specs=P(AXES))
    return compilation.jit(sharded, mesh, is_inference=True)


def abstract_params(model: Model, mesh: Mesh) -> Params:
    """The shape, dtype and sharding of each parameter, with nothing allocated."""
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0)))
    specs = jax.tree.map(lambda _: P(), shapes)
    if isinstance(model, Sharded):
        specs = model.partition_specs(shapes)
    return jax.tree.map(lambda shape, spec: placed(shape, NamedSharding(mesh, spec)), shapes, specs)


def spread(param: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """A matrix or larger `param`, split along the axes of the mesh that would repeat it too."""
    mesh, spec = param.sharding.mesh, param.sharding.spec
    entries = [*spec, *[None] * (param.ndim - len(spec))]
    axes = [(entry,) if isinstance(entry, str) else entry or () for entry in entries]
    left = list(param.sharding.shard_shape(param.shape))
    free = [axis for axis in AXES if not any(axis in taken for taken in axes) and param.ndim > 1]
    for axis in sorted(free, key=mesh.shape.get, reverse=True):
        if fitting := [i for i, size in enumerate(left) if size % mesh.shape[axis] == 0]:
            longest = max(fitting, key=left.__getitem__)
            axes[longest] += (axis,)
            left[longest] //= mesh.shape[axis]
    return placed(param, NamedSharding(mesh, P(*(taken or None for taken in axes))))


def placed(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    """An abstract array like `array`, with this sharding."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def shardings(tree: Any) -> Any:
    """The sharding of each real or abstract array in `tree`."""
    return jax.tree.map(lambda array: array.sharding, tree)
