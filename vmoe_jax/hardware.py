"""Defaults that depend on the hardware, and the checks of their overrides."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_WIDEST_CUDNN_HEAD = 128


class Target(NamedTuple):
    """The device that a module is built for, in the terms of `gatework.targets.Target`."""

    platform: str
    fast_dtypes: tuple[str, ...]
    has_cudnn: bool


def local_target() -> Target:
    """JAX's default device, for a module that is given no target."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Target("cpu", ("float32",), has_cudnn=False)
    if device.platform != "gpu" or device.compute_capability.startswith("gfx"):
        return Target(device.platform, ("float32", "bfloat16"), has_cudnn=False)
    if float(device.compute_capability) < 8:
        return Target("cuda", ("float32",), has_cudnn=False)
    return Target("cuda", ("float32", "bfloat16"), has_cudnn=True)


def matmul_dtype(dtype: DTypeLike | None, target: Target) -> DTypeLike:
    """`dtype`, or else the fastest that the target has hardware for."""
    return jnp.dtype(target.fast_dtypes[-1] if dtype is None else dtype)


def matmul_precision(dtype: DTypeLike, target: Target) -> str | None:
    """Keeps accelerators from rounding float32 operands. A CPU does not, and is slower if told."""
    is_rounded = jnp.dtype(dtype) == jnp.float32 and target.platform != "cpu"
    return "highest" if is_rounded else None


def attention_kernel(kernel: str | None, dtype: DTypeLike, head_width: int, target: Target) -> str:
    """`kernel`, or else the fastest attention that the target can run."""
    if kernel is not None:
        one_of("attention", kernel, ("cpu", "cudnn", "xla"))
    is_16_bit = jnp.dtype(dtype).itemsize == 2
    fits_cudnn = is_16_bit and head_width % 8 == 0 and head_width <= _WIDEST_CUDNN_HEAD
    if kernel in (None, "cudnn") and fits_cudnn and target.has_cudnn:
        return "cudnn"
    if kernel == "cudnn":
        raise ValueError(
            "attention is 'cudnn', which needs an NVIDIA GPU from Ampere on or its compiler, a "
            f"16-bit dtype and a head width that is a multiple of 8 up to {_WIDEST_CUDNN_HEAD} "
            f"(here {head_width}); use 'xla'."
        )
    # For bfloat16, JAX's attention asks for an algorithm that GPUs before Ampere lack.
    if target.platform == "cuda" and is_16_bit and "bfloat16" not in target.fast_dtypes:
        return "cpu"
    return kernel or ("cpu" if target.platform == "cpu" else "xla")


def expert_layout(layout: str | None, target: Target, *, buffers_fill: bool) -> str:
    """`layout`, or else tiles where a CPU would spend its time on empty slots of the buffers."""
    if layout is not None:
        return one_of("layout", layout, ("tiles", "buffers"))
    return "tiles" if target.platform == "cpu" and not buffers_fill else "buffers"


def one_of(field: str, value: str, choices: Collection[str]) -> str:
    """Returns `value`, or raises ValueError if it is not among `choices`."""
    if value not in choices:
        raise ValueError(f"{field} is {value!r}; use one of {', '.join(choices)}.")
    return value
