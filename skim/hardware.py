"""Defaults that depend on the hardware."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


class Target(NamedTuple):
    """The device that a module is built for, in the terms of `gatework.targets.Target`."""

    platform: str
    fast_dtypes: tuple[str, ...]


def local_target() -> Target:
    """JAX's default device, for a module that is given no target."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Target("cpu", ("float32",))
    if device.platform != "gpu" or device.compute_capability.startswith("gfx"):
        return Target(device.platform, ("float32", "bfloat16"))
    if float(device.compute_capability) < 8:
        return Target("cuda", ("float32",))
    return Target("cuda", ("float32", "bfloat16"))


def matmul_dtype(dtype: DTypeLike | None, target: Target) -> DTypeLike:
    """`dtype`, or else the fastest that the target has hardware for."""
    return jnp.dtype(target.fast_dtypes[-1] if dtype is None else dtype)


def matmul_precision(dtype: DTypeLike, target: Target) -> lax.PrecisionLike:
    """Makes a matmul with a float32 result multiply in `dtype`, in the backward pass too."""
    if target.platform == "cpu":  # It never rounds float32 operands, and is slower if told so.
        return None
    if jnp.dtype(dtype) == jnp.float32:
        return lax.Precision.HIGHEST
    # The result's cotangent is float32. A TPU rounds it, but a GPU would widen the other operand.
    if target.platform == "cuda" and jnp.dtype(dtype).name in target.fast_dtypes:
        return lax.DotAlgorithmPreset.BF16_BF16_F32
    return lax.Precision.DEFAULT


def full_float32(target: Target | None) -> contextlib.AbstractContextManager[Any]:
    """A context in which a matmul that names no precision does not round its operands."""
    on_cpu = (target or local_target()).platform == "cpu"
    return jax.default_matmul_precision(None if on_cpu else "highest")
