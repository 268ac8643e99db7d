"""Defaults that depend on the hardware, and the checks of their overrides."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def matmul_dtype(dtype: DTypeLike | None) -> DTypeLike:
    """`dtype`, or else float32 on a CPU and bfloat16 on an accelerator."""
    if dtype is not None:
        return dtype
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def attention_kernel(kernel: str | None, dtype: DTypeLike, head_width: int) -> str:
    """`kernel`, or else the fastest attention that this hardware can run."""
    if kernel not in (None, "cudnn"):
        return one_of("attention", kernel, ("cpu", "cudnn", "xla"))
    fits = jnp.dtype(dtype).itemsize == 2 and head_width % 8 == 0 and head_width <= 128
    if fits and _has_fused_attention():
        return "cudnn"
    if kernel == "cudnn":
        raise ValueError(
            "attention is 'cudnn', which needs an NVIDIA GPU from Ampere on, a 16-bit dtype and a "
            f"head width that is a multiple of 8 up to 128 (here {head_width}); use 'xla'."
        )
    return "cpu" if jax.default_backend() == "cpu" else "xla"


def _has_fused_attention() -> bool:
    device = jax.local_devices()[0]
    # cuDNN's needs Ampere or later, which rules out Colab's T4.
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def expert_layout(layout: str | None, *, buffers_fill: bool) -> str:
    """`layout`, or else tiles where a CPU would spend its time on empty slots of the buffers."""
    if layout is not None:
        return one_of("layout", layout, ("tiles", "buffers"))
    return "tiles" if jax.default_backend() == "cpu" and not buffers_fill else "buffers"


def one_of(field: str, value: str, choices: Collection[str]) -> str:
    """Returns `value`, or raises ValueError if it is not among `choices`."""
    if value not in choices:
        raise ValueError(f"{field} is {value!r}; use one of {', '.join(choices)}.")
    return value
